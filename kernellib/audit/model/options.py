"""The settings of one audit."""

from collections.abc import Iterable
from dataclasses import dataclass

from kernellib.audit.model.advice import FOR_PYTHON, Advice
from kernellib.audit.model.devices import DEVICES
from kernellib.audit.model.errors import UsageError, suggestion
from kernellib.audit.model.verdict import CHECKS, Check

DEFAULT_ARCH = "sm_90"
DEFAULT_TIMEOUT = 120.0


@dataclass(frozen=True)
class Options:
    arch: str = DEFAULT_ARCH
    all_configs: bool = True
    timeout: float = DEFAULT_TIMEOUT
    advice: Advice = FOR_PYTHON
    skip: tuple[Check, ...] = ()

    def __post_init__(self) -> None:
        if self.arch not in DEVICES:
            raise UsageError(f"arch is {self.arch!r}. It must be one of {', '.join(DEVICES)}.")
        if not self.timeout > 0:
            raise UsageError(f"timeout is {self.timeout}. It must be a positive number of seconds.")


def checks_to_skip(given: object) -> tuple[Check, ...]:
    """Takes a name, names separated by commas, or a list of either."""
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(item, str) for item in items):
        raise UsageError(f"skip is {given!r}. It must name checks, which are: {', '.join(CHECKS)}.")
    names = " ".join(map(str, items)).lower().replace(",", " ").replace("_", "-").split()
    for name in names:
        if name not in CHECKS:
            raise UsageError(f"{name!r} is no check to skip. There are: {', '.join(CHECKS)}.{suggestion(name, CHECKS)}")
    if set(names) == set(CHECKS):
        raise UsageError("Every check is skipped, so there is nothing to audit.")
    return tuple(check for check in CHECKS if check in names)
