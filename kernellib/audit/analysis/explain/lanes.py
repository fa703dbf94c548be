"""Each lane's offset and state, for one access in one program."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kernellib.audit.analysis.execution.global_memory import initial_range
from kernellib.audit.analysis.execution.kernel import execute
from kernellib.audit.analysis.execution.results import Execution, MemoryAccess
from kernellib.audit.analysis.execution.state import Options
from kernellib.audit.analysis.explain.explainer import describe_doubts
from kernellib.audit.analysis.explain.sites import Site, site_of
from kernellib.audit.analysis.geometry import storage_extent
from kernellib.audit.analysis.proof.evaluation import variables_in
from kernellib.audit.analysis.proof.solver import Solver, is_unbounded
from kernellib.audit.analysis.symbolic.expression import FALSE, Atom, Expr, constant, expression_pool
from kernellib.audit.analysis.symbolic.logic import all_of
from kernellib.audit.analysis.symbolic.rewrite import Arguments, Rewrite, intended, machine, rebuild
from kernellib.audit.model.findings import Access, Lane, LaneState, LaneTrace
from kernellib.audit.model.records import Launch, SourceLine, TensorArgument, ValueRange
from kernellib.audit.ptx.flow import Loop, UnstructuredFlowError

_ALL_CROSSING_ATOMS = 1 << 14
# No card has more shared memory, so a larger bound on a bulk copy's size says nothing.
_LARGEST_COPY_BYTES = 1 << 18
# A shared array that only copies touch is taken to hold words of this many bytes.
_WORD_BYTES = 4


class ThreadValues(NamedTuple):
    """What `expressions_of` gives for one thread. Offsets count bytes."""

    offset: int
    meant: int
    runs: int
    should_run: int
    nbytes: int
    # Of a tiled copy: how far its first element lies from `offset`, and the count and stride of each axis.
    box: tuple[int, ...]

    @classmethod
    def of(cls, values: Sequence[int]) -> "ThreadValues":
        offset, meant, runs, should_run, nbytes, *box = values
        return cls(offset, meant, runs, should_run, nbytes, tuple(box))

    def pieces(self) -> list[int]:
        """How far each run of `nbytes` lies from `offset`. Only a tiled copy has several."""
        if not (self.box and self.runs):
            return [0]
        shifts = [self.box[0]]
        for count, stride in zip(self.box[1::2], self.box[2::2], strict=True):
            shifts = [shift + index * stride for index in range(count) for shift in shifts]
        return shifts


def accesses(launch: Launch, *, shared: bool = False) -> tuple[Access, ...]:
    """The launch's global-memory accesses in the order of the code, and with `shared` then those to shared memory."""
    with expression_pool():
        return tuple(grouped(launch, execute_for_tracing(launch, instrumented=shared)))


def trace(
    launch: Launch,
    access: Access,
    program: tuple[int, int, int] = (0, 0, 0),
    iterations: Sequence[int] = (),
    loaded: Mapping[str, int] | None = None,
) -> LaneTrace:
    """Run one program's lanes through one of `accesses(launch)`.

    `iterations` has an index for each of `access.loops`: 0 if left out, and -1 for the last one. `loaded` gives, by
    tensor name, a value for all its elements; otherwise a load yields the contents, or the top of the declared range.
    """
    if not all(0 <= index < size for index, size in zip(program, launch.grid, strict=True)):
        raise ValueError(f"program {program} is outside the grid {launch.grid}")
    if len(iterations) > len(access.loops):
        raise ValueError(f"{len(iterations)} iterations were given, but the access is inside {len(access.loops)} loops")
    loaded = loaded or {}
    launch = _holding(launch, loaded)
    with expression_pool():
        execution = execute_for_tracing(launch, instrumented=not is_argument(launch, access.tensor))
        group = next((group for found, group in grouped(launch, execution).items() if _same(found, access)), None)
        if group is None:
            raise ValueError(f"{launch.kernel} makes no such access; take one from accesses(launch)")
        # A compiler that unrolls a loop adds another for the iterations left over. Only the first is traced.
        group = [member for member in group if member.passes == group[0].passes]
        values = {p.atom: index for p, index in zip(execution.programs, program, strict=True) if p.atom}
        chosen = _choose_iterations(
            group[0], values, loaded, [*iterations, *[0] * (len(access.loops) - len(iterations))]
        )
        fixed, tensor = _fixed(values, loaded), in_elements(group[0].tensor, execution)
        threads = [_thread_values(launch, member, fixed) for member in group]
        return lane_trace(access, tensor, program, chosen, zip(group, threads, strict=True))


def is_argument(launch: Launch, name: str) -> bool:
    return any(tensor.name == name for tensor in launch.tensors)


def in_elements(tensor: TensorArgument, execution: Execution) -> TensorArgument:
    """PTX declares a shared array in bytes, so its element is taken to be the narrowest type that accesses it."""
    instructions = [it.instruction for it in execution.shared_accesses if it.tensor is tensor]
    if not instructions:
        return tensor
    itemsize = min((max(it.types[-1].bits // 8, 1) for it in instructions if it.types), default=_WORD_BYTES)
    return replace(tensor, itemsize=itemsize, shape=(tensor.storage.nbytes // itemsize,))


def expressions_of(access: MemoryAccess) -> list[Expr]:
    live = all_of([access.path, access.mask])
    box = [access.box.first, *(expr for axis in access.box.axes for expr in axis)] if access.box else []
    both_ways = [reading(expr) for expr in (access.offset, live) for reading in (machine, intended)]
    return [*both_ways, *map(machine, (access.nbytes, *box))]


def lane_trace(
    access: Access,
    tensor: TensorArgument,
    program: tuple[int, int, int],
    iterations: tuple[int, ...],
    members: Iterable[tuple[MemoryAccess, Mapping[int, ThreadValues]]],
) -> LaneTrace:
    """`members` has each instruction of the access, with the values of its threads."""
    lanes = [
        lane
        for number, (member, threads) in enumerate(members)
        for thread, values in without_repeated_boxes(threads).items()
        for lane in _lanes(tensor, member, thread, values, number)
    ]
    start, end = (offset // tensor.itemsize for offset in storage_extent(tensor))
    ordered = tuple(sorted(lanes, key=lambda lane: (lane.intended_offset, lane.state, lane.thread)))
    return LaneTrace(access, program, iterations, ordered, start, end, tensor.itemsize, tensor.shape, tensor.strides)


def without_repeated_boxes(threads: Mapping[int, ThreadValues]) -> dict[int, ThreadValues]:
    """One elected thread makes a tiled copy, so the first of those that could make it stands for them all."""
    firsts = {values: thread for thread, values in reversed(list(threads.items()))}
    return {thread: it for thread, it in threads.items() if not (it.box and it.runs) or firsts[it] == thread}


def _same(first: Access, second: Access) -> bool:
    """Other loaded values may make more accesses reachable, and so change the numbering."""
    return replace(first, index=second.index) == second


def execute_for_tracing(
    launch: Launch, *, instrumented: bool, unrolled: Iterable[Loop] = (), deadline: float = math.inf
) -> Execution:
    options = Options(unrolled=frozenset(unrolled), max_crossing_atoms=_ALL_CROSSING_ATOMS, instrumented=instrumented)
    try:
        return execute(launch, options, deadline)
    except UnstructuredFlowError as error:
        raise ValueError(f"{launch.kernel} cannot be traced: {error}") from None


def _holding(launch: Launch, loaded: Mapping[str, int]) -> Launch:
    """Widen ranges to take in the chosen values. With that one value alone, an access might be unreachable."""
    names = {tensor.name for tensor in launch.tensors}
    if unknown := sorted(loaded.keys() - names):
        raise ValueError(f"{launch.kernel} has no tensor {', '.join(unknown)}; it has {', '.join(sorted(names))}")
    tensors = []
    for tensor in launch.tensors:
        if tensor.name in loaded:
            value = loaded[tensor.name]
            low, high = initial_range(tensor) or (value, value)
            values = ValueRange(min(low, value), max(high, value), tensor.itemsize)
            tensor = replace(tensor, storage=replace(tensor.storage, contents=None, values=values))
        tensors.append(tensor)
    return replace(launch, tensors=tuple(tensors))


def grouped(launch: Launch, execution: Execution) -> dict[Access, list[MemoryAccess]]:
    groups: dict[tuple[Site, tuple[SourceLine, ...]], list[MemoryAccess]] = {}
    for member in (*execution.accesses, *execution.shared_accesses):
        groups.setdefault((site_of(member, launch), tuple(p.loop for p in member.passes)), []).append(member)
    return {
        Access(index, group[0].operation, group[0].tensor.name, site[0], loops): group
        for index, ((site, loops), group) in enumerate(groups.items())
    }


def _fixed(values: Mapping[Atom, int], loaded: Mapping[str, int]) -> Rewrite:
    def resolve(atom: Atom, args: Arguments) -> Expr:
        if atom in values:
            return constant(values[atom])
        if atom.op == "load" and atom.data.name in loaded:
            return constant(loaded[atom.data.name])
        if atom.op == "load" and not is_unbounded(atom):
            return constant(atom.high)
        return rebuild(atom, args)

    return Rewrite(resolve, lambda _: True)


def _choose_iterations(
    access: MemoryAccess, values: dict[Atom, int], loaded: Mapping[str, int], wanted: list[int]
) -> tuple[int, ...]:
    """Adds each loop's counter to `values`."""
    chosen = []
    for loop, index in zip(access.passes, wanted, strict=True):
        path = _fixed(values, loaded)(intended(access.path))
        last = Solver({}, math.inf).upper_bound(loop.index, path)
        if path is FALSE or not -last - 1 <= index <= last:
            count = 0 if path is FALSE else last + 1
            raise ValueError(f"the loop at line {loop.loop.line} makes {count:,} iterations here, so none is {index}")
        chosen.append(index % (last + 1))
        values[loop.index.terms[0][0]] = chosen[-1]
    return tuple(chosen)


def _thread_values(launch: Launch, access: MemoryAccess, fixed: Rewrite) -> dict[int, ThreadValues]:
    exprs = [fixed(expr) for expr in expressions_of(access)]
    if doubts := variables_in(exprs):
        raise ValueError(f"this access cannot be traced: {describe_doubts(doubts, launch)}")
    columns = zip(*(expr.thread_values(math.prod(launch.block)) for expr in exprs), strict=True)
    return dict(enumerate(map(ThreadValues.of, columns)))


def _lanes(
    tensor: TensorArgument, access: MemoryAccess, thread: int, values: ThreadValues, instruction: int
) -> list[Lane]:
    (start, end), itemsize = storage_extent(tensor), tensor.itemsize
    width = access.nbytes.high if access.nbytes.high <= _LARGEST_COPY_BYTES else values.nbytes
    lanes = []
    for piece in values.pieces():
        for shift in range(0, width, itemsize):
            offset, meant = values.offset + piece + shift, values.meant + piece + shift
            inside = start <= offset <= end - itemsize
            state: LaneState = "masked" if inside else "masked-out-of-range"
            if values.runs != values.should_run or (values.runs and offset != meant):
                state = "wrapped"
            elif values.runs and shift < values.nbytes:
                state = "live" if inside else "out-of-range"
            lanes.append(Lane(thread, offset // itemsize, meant // itemsize, state, instruction))
    return lanes
