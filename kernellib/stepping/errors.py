"""The one error that the stepper raises."""


class SteppingError(ValueError):
    """The case cannot be interpreted or recorded as it was asked for. The message says why, and what would work."""
