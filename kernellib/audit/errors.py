"""The two ways in which an audit ends without a verdict. The command exits with status 2 for both."""


class UsageError(ValueError):
    """The case, a size or an option is not one that can be audited."""


class CaseError(RuntimeError):
    """The case itself raised. The message holds its traceback, without the auditor's frames."""
