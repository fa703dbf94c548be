"""The two ways in which an audit ends without a verdict. The command exits with status 2 for both."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class UsageError(ValueError):
    """The case, a size or an option is not one that can be audited."""


class CaseError(RuntimeError):
    """The case itself raised. The message holds its traceback, without the auditor's frames."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no choice is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return "".join(f" Did you mean {by_lower_case[match]}?" for match in matches)


def similar_file(path: Path) -> str:
    return suggestion(path.name, (it.name for it in path.parent.glob("*") if it.name != path.name and it.is_file()))
