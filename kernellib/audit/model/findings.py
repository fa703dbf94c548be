"""What the analysis says about one launch, as plain data."""

from dataclasses import dataclass, field
from typing import Literal

from kernellib.audit.model.records import SourceLine, ValueRange
from kernellib.audit.model.regions import Region
from kernellib.audit.model.verdict import CHECKS, Check, Status, Verdict, all_proved, verdict_of
from kernellib.audit.model.written import Written

Severity = Literal["fault", "warning", "note"]
Kind = Check | Literal["fragile", "outside-view", "clipped-box", "repeated-index", "masked-lanes"]
Operation = Literal["load", "store", "atomic"]
LaneState = Literal["live", "masked", "masked-out-of-range", "out-of-range", "wrapped"]

SEVERITIES: dict[Kind, Severity] = {
    **dict.fromkeys(CHECKS, "fault"),
    "fragile": "warning",
    "outside-view": "warning",
    "clipped-box": "warning",
    "repeated-index": "warning",
    "masked-lanes": "note",
}


@dataclass(frozen=True)
class Iteration:
    """Iteration number `index`, counted from 0, of the loop at `loop`."""

    loop: SourceLine
    index: int


@dataclass(frozen=True)
class LoadedValue:
    """An integer that the kernel read. `element` counts from the start of the view that was passed."""

    tensor: str
    element: int
    value: int
    source: SourceLine


@dataclass(frozen=True)
class Witness:
    """A counterexample: one thread at one moment. Loops are listed outermost first."""

    program: tuple[int, int, int]
    thread: tuple[int, int, int]
    iterations: tuple[Iteration, ...] = ()
    loaded: tuple[LoadedValue, ...] = ()


@dataclass(frozen=True)
class Landing:
    """Where the counterexample's address points. Offsets count bytes from the start of the view that was passed."""

    offset_bytes: int
    # The offset that exact arithmetic gives. It differs from `offset_bytes` only after a wrap.
    intended_offset_bytes: int
    itemsize: int
    storage_bytes: int
    inside_storage: bool
    # Such as "4.29 GB before the start of X".
    description: str


@dataclass(frozen=True)
class RacingAccess:
    """One side of a race."""

    operation: Operation
    tensor: str
    source: SourceLine
    witness: Witness


@dataclass(frozen=True)
class Race:
    """Two accesses that nothing orders. They meet `offset_bytes` after the start of the first one's tensor or array."""

    space: Literal["global", "shared"]
    offset_bytes: int
    first: RacingAccess
    second: RacingAccess


@dataclass(frozen=True)
class Unwritten:
    """What nothing wrote of a tensor or a shared array. Offsets count bytes from the start of the view."""

    is_shared: bool
    # The unwritten byte that the counterexample reads.
    offset_bytes: int
    # That element, and the bytes that no store reaches with any input, in this launch or before it.
    boxes: Region
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Finding:
    """`file` and `line` are the place to blame: the operation that wrapped, the access, or the launch."""

    kind: Kind
    kernel: str
    file: str
    line: int
    # One sentence that says what goes wrong, and one that says what to widen or mask.
    message: str
    advice: str = ""
    # The calls through which `line` was inlined, innermost first.
    inlined_at: tuple[SourceLine, ...] = ()
    access: SourceLine | None = None
    operation: Operation | None = None
    tensor: str | None = None
    witness: Witness | None = None
    # Such as "3,971 x 540,672 + 475,136 = 2,147,483,648, wraps to -2,147,483,648".
    arithmetic: str | None = None
    landing: Landing | None = None
    race: Race | None = None
    unwritten: Unwritten | None = None

    @property
    def severity(self) -> Severity:
        return SEVERITIES[self.kind]


@dataclass(frozen=True)
class Gap:
    """Something that was neither proved nor refuted."""

    kernel: str
    file: str
    line: int
    reason: str
    covered: str = ""
    # The checks that it leaves unproved, if skipping them would remove it.
    checks: tuple[Check, ...] = ()


@dataclass(frozen=True)
class Assumption:
    """Something that a proof takes on trust. `statement` is a full sentence."""

    kernel: str
    file: str
    line: int
    statement: str


@dataclass(frozen=True)
class Headroom:
    """The narrow offset that comes nearest to wrapping. `largest` is an upper bound over the unmasked lanes."""

    largest: int
    limit: int
    source: SourceLine
    tensor: str

    @property
    def share(self) -> float:
        return self.largest / self.limit


@dataclass(frozen=True)
class Write:
    """A storage that the launch may write.

    `values` bounds the integers stored, or is None if they are unknown. The bound need not be tight.
    Elements that the launch skips keep what they held.
    """

    storage_address: int
    values: ValueRange | None = None
    # True if it certainly skips none.
    complete: bool = False
    # The whole storage afterwards, if that is known.
    contents: bytes | None = field(default=None, repr=False)
    # True if the launch reads these integers too, so that a repeat of it may do something else.
    is_also_read: bool = False
    # The bytes that it writes of a storage that was not wholly written. With None, all count as written from now on.
    written: Written | None = None
    # True if it stores nothing there, and is listed because its read makes a `torch.empty` stand for an input.
    only_reads: bool = False


@dataclass(frozen=True)
class LaunchResult:
    kernel: str
    findings: tuple[Finding, ...] = ()
    gaps: tuple[Gap, ...] = ()
    headroom: Headroom | None = None
    writes: tuple[Write, ...] = ()
    n_accesses: int = 0
    # The checks that proved every event of the launch, and those that the user left out.
    proved: frozenset[Check] = frozenset()
    skipped: frozenset[Check] = frozenset()
    assumptions: tuple[Assumption, ...] = ()

    @property
    def faults(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "fault")

    @property
    def checks(self) -> dict[Check, Status]:
        def status(check: Check) -> Status:
            if any(fault.kind == check for fault in self.faults):
                return "fault"
            return "skipped" if check in self.skipped else "proved" if check in self.proved else "undecided"

        return {check: status(check) for check in CHECKS}

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.faults, self.gaps, complete=all_proved(self.checks))


@dataclass(frozen=True)
class Access:
    """The global-memory instructions that one source line aims at one tensor. `index` is its place in the launch."""

    index: int
    operation: Operation
    tensor: str
    source: SourceLine
    # The loops around it, outermost first.
    loops: tuple[SourceLine, ...] = ()


@dataclass(frozen=True)
class Lane:
    """One element that one thread points at. Offsets count elements from the start of the view that was passed."""

    thread: int
    offset: int
    intended_offset: int
    state: LaneState
    # Which of the access's instructions it belongs to. A thread's lanes of one instruction form a vector.
    instruction: int = 0


@dataclass(frozen=True)
class LaneTrace:
    """The lanes of one access in one program, sorted by intended offset, then by state and thread.

    A tile smaller than the block is held by several threads at once, and appears once for each.
    """

    access: Access
    program: tuple[int, int, int]
    iterations: tuple[int, ...]
    lanes: tuple[Lane, ...]
    # The storage spans the offsets `first_offset` to `end_offset - 1`.
    first_offset: int
    end_offset: int
    itemsize: int
    # Those of the view that was passed. Without them, pictures show the storage as one row.
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
