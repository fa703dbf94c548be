"""The error that stops an engine from starting."""


class PluginError(RuntimeError):
    """The switch is on, but it cannot do what it was asked to."""
