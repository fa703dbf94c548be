"""What the caller and the worker say to each other about the parts of a range, and what those add up to."""

from dataclasses import dataclass
from typing import Any

from kernellib.audit.model.findings import Assumption, Gap
from kernellib.audit.model.ranges.fingerprints import VaryingFingerprint
from kernellib.audit.model.ranges.parts import Part
from kernellib.audit.model.verdict import Check

OUT_OF_TIME_FOR_THE_RANGE = Gap("", "", 0, "its share of the time limit ran out")


@dataclass(frozen=True)
class PartRequest:
    """Asks for the part of `searched` that holds `sizes[name]`."""

    sizes: dict[str, Any]
    name: str
    searched: range
    deadline: float
    seconds_per_launch: float
    skip: tuple[Check, ...]


@dataclass(frozen=True)
class PartProof:
    """It has no `part` if the host code could not be followed, or the addresses were not proved."""

    part: Part | None = None
    # The checks that hold for every launch at every size of the part.
    proved: frozenset[Check] = frozenset()
    fingerprints: tuple[VaryingFingerprint, ...] = ()
    assumptions: tuple[Assumption, ...] = ()
    # The first thing that kept a check from being proved.
    gap: Gap | None = None
    # A size at which some check has a counterexample, or at which a storage that is read may be partly unwritten.
    suspect: int | None = None
    # Whether the run was given up because its part had shrunk to its own size.
    is_for_one_size: bool = False


@dataclass(frozen=True)
class RangeProof:
    """`checks` hold at every size in the range, or at every size below the first failing one."""

    checks: tuple[Check, ...] = ()
    # Whether those are all the checks that were asked for.
    is_whole: bool = False
    n_parts: int = 0
    # Why they are not, if a proof was attempted.
    gap: Gap | None = None
