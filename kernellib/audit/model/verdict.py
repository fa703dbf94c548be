"""The one rule that turns evidence into a verdict, for a launch, a run, a kernel, a survey's case or a test session."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, get_args

Verdict = Literal["clean", "fault", "undecided"]
# A check has the name of the fault that it rules out.
Check = Literal[
    "overflow", "out-of-bounds", "grid-limit", "misaligned", "shared-bounds", "barrier", "race", "uninitialised"
]
CHECKS: tuple[Check, ...] = get_args(Check)
# The others take the addresses in global memory to be right.
OF_ADDRESSES = CHECKS[: CHECKS.index("shared-bounds")]
Status = Literal["proved", "fault", "undecided", "skipped"]
Statuses = Mapping[Check, Status]


def verdict_of(faults: Collection[object], unproved: Collection[object], *, complete: bool) -> Verdict:
    """A fault stands whatever else is unknown. Nothing but this function may answer `clean`.

    `complete` says that there was something to check, and that it was followed to its end.
    """
    if faults:
        return "fault"
    return "clean" if complete and not unproved else "undecided"


def all_proved(checks: Statuses) -> bool:
    """Whether every check that was not skipped is proved, and there is at least one."""
    return {checks[check] for check in CHECKS} - {"skipped"} == {"proved"}


def combined(parts: Sequence[Statuses], *, complete: bool) -> dict[Check, Status]:
    """Each check's status over several launches or runs. It is proved only if it is proved in all of them."""

    def status(check: Check) -> Status:
        found = {part[check] for part in parts}
        if "fault" in found:
            return "fault"
        if found == {"skipped"}:
            return "skipped"
        return "proved" if complete and found == {"proved"} else "undecided"

    return {check: status(check) for check in CHECKS}
