"""What symbolic execution produces."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kernellib.audit.analysis.symbolic.expression import Atom, Expr
from kernellib.audit.analysis.symbolic.words import IntendedWrap
from kernellib.audit.model.findings import Operation
from kernellib.audit.model.records import SourceLine, TensorArgument
from kernellib.audit.ptx.flow import Flow, Loop
from kernellib.audit.ptx.syntax import Instruction
from kernellib.audit.ptx.triton_ir import Cause

# Wider than any word, so that viewing such a value as a word always leaves a possible wrap to account for.
UNBOUNDED = 1 << 80


@dataclass(frozen=True, slots=True)
class Read:
    """A load of the element `offset` bytes into a tensor, made if `guard` holds."""

    tensor: TensorArgument
    offset: Expr
    guard: Expr
    value: Expr


@dataclass(slots=True, eq=False)
class Value:
    """A register's contents and how they came about, which is what blame follows."""

    expr: Expr
    # None where the value was only passed on: a constant, a merge of branches, a loop's variable.
    instruction: Instruction | None = None
    operands: tuple[Value, ...] = ()
    # Set if the operands belong to another thread or iteration. It turns their expressions into this value's terms.
    via: Callable[[Expr], Expr] | None = None
    read: Read | None = None

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Value:
        expr = rewrite(self.expr)
        return self if expr is self.expr else Value(expr, None, (self,), rewrite)


@dataclass(frozen=True, slots=True)
class PureFunction:
    """The origin of an unknown value that its arguments determine, such as a sum of two floats."""

    name: Hashable
    # True of a float in memory, whose one argument is its place in the storage.
    is_load: bool = False


# A tensor map's fields, by their name in PTX and their axis.
MapFields = dict[tuple[str, int], Value]


@dataclass(frozen=True, slots=True)
class Pass:
    """The iteration in progress: a symbol, or a constant if the loop is unrolled."""

    loop: SourceLine
    index: Expr


class Moment(NamedTuple):
    """How far a thread has come when it makes an access."""

    # The access's place in the code.
    position: int
    # The barriers that it has passed, and the groups of `cp.async` that it has committed.
    block_barriers: Expr
    warp_barriers: Expr
    commits: Expr
    # How many of those groups have arrived, as far as the thread itself, its warp and its block know.
    arrived_for_thread: Expr
    arrived_for_warp: Expr
    arrived_for_block: Expr


@dataclass(frozen=True, eq=False)
class Step:
    """A marked instruction, which a thread executes if `path` holds."""

    instruction: Instruction
    path: Expr
    passes: tuple[Pass, ...]
    # The predicate of a `selp`, the lane and the clamp of a shuffle, the size of a copy, or a `wgmma`'s descriptors.
    selectors: tuple[Expr, ...]


@dataclass(frozen=True)
class Box:
    """All that a tiled copy touches: from the byte `first`, the number of elements and their stride along each axis."""

    first: Expr
    axes: tuple[tuple[Expr, Expr], ...]


@dataclass(frozen=True, eq=False)
class MemoryAccess:
    """One instruction's access to the bytes from `offset` on, counted from the start of the view."""

    instruction: Instruction
    operation: Operation
    tensor: TensorArgument
    offset: Expr
    nbytes: Expr
    # The address must be a multiple of this.
    alignment: int
    # Whether the thread gets here, and whether the instruction's own predicate holds.
    path: Expr
    mask: Expr
    address: Value
    controls: tuple[Value, ...]
    passes: tuple[Pass, ...]
    # The registers stored, if the slice follows them.
    stored: tuple[Expr, ...] | None = None
    # Set if the kernel was instrumented.
    moment: Moment | None = None
    # Set for a tiled copy, of which `offset` and `nbytes` are only the last element. `first` counts from `offset`.
    box: Box | None = None


@dataclass(frozen=True, eq=False)
class Transfer:
    """One element of a store to shared memory, or of a load from it whose store may be in another warp's branch."""

    # The instruction, and how many bytes into its access the element lies.
    element: tuple[Instruction, int]
    is_store: bool
    address: Expr
    nbytes: int
    live: Expr
    passes: tuple[Pass, ...]
    value: Value


@dataclass(frozen=True, eq=False)
class LoopBound:
    """Everything in and after a loop assumes that it repeats when `assumed` holds. The code tests `tested`."""

    branch: Instruction
    path: Expr
    tested: Expr
    assumed: Expr
    controls: tuple[Value, ...]
    passes: tuple[Pass, ...]


@dataclass(frozen=True, eq=False)
class Obstacle:
    """Something that is not modelled. It matters only if `path` can hold."""

    instruction: Instruction | None
    path: Expr
    reason: str
    may_write: bool
    # True of an access to another block's shared memory: its place in that block's arrays is known, and no more.
    is_remote: bool = False


@dataclass(frozen=True, eq=False)
class Excuse:
    """An instruction whose wrap was taken to be intended."""

    instruction: Instruction
    path: Expr
    wrap: IntendedWrap


@dataclass
class Execution:
    programs: tuple[Expr, ...]
    # The kernel's blocks, with its calls inlined and any markers added.
    flow: Flow
    accesses: list[MemoryAccess] = field(default_factory=list)
    loop_bounds: list[LoopBound] = field(default_factory=list)
    obstacles: list[Obstacle] = field(default_factory=list)
    excuses: list[Excuse] = field(default_factory=list)
    # The narrowings of Triton's IR that the compiler has merged with other operations.
    folded_away: set[Cause] = field(default_factory=set)
    # What is known of an unknown atom beyond its bounds.
    facts: dict[Atom, Expr] = field(default_factory=dict)
    # Loops whose variables or trip count have no closed form.
    approximated: set[Loop] = field(default_factory=set)
    # Whether a value that crossed threads was too large to keep, and only its bounds were.
    coarsened: bool = False
    # Addresses of the storages read after the kernel may have written them.
    reread: set[int] = field(default_factory=set)
    # Empty unless some threads wait for others that are not their whole block.
    transfers: list[Transfer] = field(default_factory=list)
    # These three stay empty unless the kernel was instrumented.
    steps: list[Step] = field(default_factory=list)
    shared_accesses: list[MemoryAccess] = field(default_factory=list)
    shared_obstacles: list[Obstacle] = field(default_factory=list)

    @property
    def records(self) -> tuple[list[Any], ...]:
        """The lists that grow as instructions are executed."""
        of_markers = (self.steps, self.shared_accesses, self.shared_obstacles)
        return self.accesses, self.loop_bounds, self.obstacles, self.excuses, self.transfers, *of_markers
