"""What the caller and the worker say to each other about one run of a case."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from kernellib.audit.model.counts import Count
from kernellib.audit.model.findings import Assumption, Finding, Gap, LaunchResult
from kernellib.audit.model.operators import PassedOver
from kernellib.audit.model.ranges.fingerprints import Fingerprint
from kernellib.audit.model.records import Launch, SourceLine
from kernellib.audit.model.verdict import Check, Status, Verdict, all_proved, combined, verdict_of

OUT_OF_TIME = "The time limit passed before the audit ended."
OUT_OF_TIME_FOR_CONFIGS = "The time limit passed before every autotune configuration was audited."
FIRST_CONFIG_ONLY = "Only the first autotune configuration was audited."
SOME_CONFIGS_ONLY = "At some sizes that are not clean, only some of the autotune configurations were audited."

Outcome = Verdict | Literal["raised", "no launch"]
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
    skip: tuple[Check, ...] = ()
    # If this is set, only these autotune configurations and the first are audited.
    also_configs: frozenset[str] | None = None
    # Whether to simulate the kernels that compute integers.
    simulates: bool = False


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
    fingerprint: Fingerprint
    # The offset of each tensor's last element.
    last_offsets: dict[str, int] = field(default_factory=dict)
    # The integers that its code and arguments show, from which the search takes sizes to try.
    numbers: tuple[int, ...] = ()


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
    passed_over: tuple[PassedOver, ...] = ()
    # Whether Python or a launch may have taken integers that a kernel computed, and whose values were not known.
    lacks_computed_values: bool = False
    counts: tuple[Count, ...] = ()


@dataclass(frozen=True)
class Run:
    """A search asks each run the same questions many times, so the answers are kept. Callers must not change them."""

    sizes: dict[str, Any]
    launches: tuple[Audited, ...]
    ending: Ending

    @cached_property
    def kernels(self) -> list[str]:
        return list(dict.fromkeys(audited.result.kernel for audited in self.launches))

    @cached_property
    def faulty_kernels(self) -> set[str]:
        return {audited.result.kernel for audited in self.launches if audited.result.faults}

    @property
    def left_out_configs(self) -> bool:
        return SOME_CONFIGS_ONLY in self.ending.notes

    @property
    def findings(self) -> list[Finding]:
        return [finding for audited in self.launches for finding in audited.result.findings]

    @property
    def gaps(self) -> list[Gap]:
        return [*(gap for audited in self.launches for gap in audited.result.gaps), *self.ending.gaps]

    @property
    def assumptions(self) -> list[Assumption]:
        return list(dict.fromkeys(it for audited in self.launches for it in audited.result.assumptions))

    @cached_property
    def checks(self) -> dict[Check, Status]:
        complete = self.ending.error is None and not self.ending.gaps
        return combined([audited.result.checks for audited in self.launches], complete=complete)

    @cached_property
    def verdict(self) -> Verdict:
        faults = [fault for audited in self.launches for fault in audited.result.faults]
        return verdict_of(faults, self.gaps, complete=all_proved(self.checks))

    @cached_property
    def outcome(self) -> Outcome:
        """The verdict, with two reasons for `undecided` told apart."""
        if self.verdict != "undecided":
            return self.verdict
        if self.ending.error is not None:
            return "raised"
        return "undecided" if self.gaps else "no launch"

    @cached_property
    def last_offsets(self) -> dict[tuple[str, str], int]:
        """By kernel and tensor. Of several launches of one kernel, the largest counts."""
        found = [((it.result.kernel, name), last) for it in self.launches for name, last in it.last_offsets.items()]
        return dict(sorted(found))

    @property
    def excerpts(self) -> Excerpts:
        parts = [*(audited.excerpts for audited in self.launches), self.ending.excerpts]
        return {place: lines for excerpts in parts for place, lines in excerpts.items()}

    def config_of(self, finding: Finding) -> str | None:
        return next(audited.config for audited in self.launches if finding in audited.result.findings)
