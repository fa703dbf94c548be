"""The result of an audit, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from kernellib.audit.model.findings import Assumption, Finding, Gap, Headroom
from kernellib.audit.model.operators import PassedOver
from kernellib.audit.model.ranges.proofs import RangeProof
from kernellib.audit.model.runs import Outcome, Run
from kernellib.audit.model.verdict import Check, Status, Verdict


@dataclass(frozen=True)
class Search:
    """`tried` has the outcome at each size that was run, in order. Only `proof` speaks of the others."""

    name: str
    sizes: range
    tried: dict[int, Outcome]
    # False if the time limit or a crash cut it short.
    complete: bool
    # At each size, the offset of every tensor's last element, by kernel and tensor.
    last_offsets: dict[int, dict[tuple[str, str], int]] = field(default_factory=dict, repr=False)
    proof: RangeProof = field(default_factory=RangeProof, repr=False)

    @property
    def proved(self) -> bool:
        """Whether every size in the range, or every size below the first failing one, is proved."""
        # A range may be huge, but this ends at the first size that was not tried.
        outcomes = (self.tried.get(size) for size in self.sizes)
        return self.proof.is_whole or next((outcome for outcome in outcomes if outcome != "clean"), "fault") == "fault"


@dataclass(frozen=True, repr=False)
class Result:
    """The findings, gaps and headroom are those at `sizes`.

    That is the first size that failed. If none did, it is an undecided size, or else the largest clean one.
    """

    verdict: Verdict
    first_failing: dict[str, int] | None
    findings: tuple[Finding, ...]
    gaps: tuple[Gap, ...]
    headroom: Headroom | None
    notes: tuple[str, ...]
    case: str
    sizes: dict[str, Any]
    arch: str
    search: Search | None
    seconds: float
    _run: Run = field(compare=False)
    # The checks cover `sizes` and every size without a fault. The assumptions cover every size that was run.
    checks: dict[Check, Status] = field(default_factory=dict)
    assumptions: tuple[Assumption, ...] = ()
    # The precompiled operators that were called at any size that was run.
    passed_over: tuple[PassedOver, ...] = ()

    @property
    def faults(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "fault")
