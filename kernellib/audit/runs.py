"""What the caller and the worker say to each other about one run of a case."""

from dataclasses import dataclass, field
from typing import Any, Literal

from kernellib.audit.findings import Finding, Gap, LaunchResult
from kernellib.audit.records import Launch, SourceLine

OUT_OF_TIME = "The time limit passed before the audit ended. --timeout raises it, or in a survey the key `timeout`."

Outcome = Literal["clean", "fault", "undecided", "raised", "no launch"]
# The lines around each place that a report may quote, by number.
Excerpts = dict[SourceLine, dict[int, str]]


@dataclass(frozen=True)
class Request:
    sizes: dict[str, Any]
    # Stop at the first fault of each launch, and look for no warnings, notes or headroom.
    quick: bool
    # A `time.monotonic()` value, which Linux shares between processes.
    deadline: float
    seconds_per_launch: float
    keep_launches: bool = False


@dataclass(frozen=True)
class Audited:
    """One launch. It is sent at once, so that a fault is reported even if the case never ends."""

    result: LaunchResult
    grid: tuple[int, int, int]
    # What its tensors would take on a card.
    tensor_bytes: int
    variant: str
    config: str | None
    seconds: float
    excerpts: Excerpts
    # Kept where there is a fault to trace, or on request.
    launch: Launch | None


@dataclass(frozen=True)
class Ending:
    gaps: tuple[Gap, ...] = ()
    notes: tuple[str, ...] = ()
    excerpts: Excerpts = field(default_factory=dict)
    error: str | None = None
    # No other size can be run after this one.
    final: bool = False
    # The most that the tensors made in this run would take on a card at one time.
    peak_bytes: int = 0


@dataclass(frozen=True)
class Run:
    sizes: dict[str, Any]
    launches: tuple[Audited, ...]
    ending: Ending

    @property
    def findings(self) -> list[Finding]:
        return [finding for audited in self.launches for finding in audited.result.findings]

    @property
    def gaps(self) -> list[Gap]:
        return [*(gap for audited in self.launches for gap in audited.result.gaps), *self.ending.gaps]

    @property
    def outcome(self) -> Outcome:
        if any(finding.severity == "fault" for finding in self.findings):
            return "fault"
        if self.ending.error is not None:
            return "raised"
        if self.gaps:
            return "undecided"
        return "clean" if self.launches else "no launch"

    @property
    def excerpts(self) -> Excerpts:
        parts = [*(audited.excerpts for audited in self.launches), self.ending.excerpts]
        return {place: lines for excerpts in parts for place, lines in excerpts.items()}

    def config_of(self, finding: Finding) -> str | None:
        return next(audited.config for audited in self.launches if finding in audited.result.findings)
