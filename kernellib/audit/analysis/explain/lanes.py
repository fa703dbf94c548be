"""Each lane's offset and state, for one access in one program."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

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
from kernellib.audit.model.records import Launch, SourceLine, ValueRange
from kernellib.audit.ptx.flow import UnstructuredFlowError

_ALL_CROSSING_ATOMS = 1 << 14


def accesses(launch: Launch) -> tuple[Access, ...]:
    """The launch's global-memory accesses, in the order of the code."""
    with expression_pool():
        return tuple(_grouped(launch, _execute(launch)))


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
        execution = _execute(launch)
        group = next((group for found, group in _grouped(launch, execution).items() if _same(found, access)), None)
        if group is None:
            raise ValueError(f"{launch.kernel} makes no such access; take one from accesses(launch)")
        values = {p.atom: index for p, index in zip(execution.programs, program, strict=True) if p.atom}
        chosen = _choose_iterations(
            group[0], values, loaded, [*iterations, *[0] * (len(access.loops) - len(iterations))]
        )
        fixed = _fixed(values, loaded)
        lanes = [lane for number, member in enumerate(group) for lane in _lanes(launch, member, fixed, number)]
    tensor = group[0].tensor
    start, end = (offset // tensor.itemsize for offset in storage_extent(tensor))
    ordered = tuple(sorted(lanes, key=lambda lane: (lane.intended_offset, lane.state, lane.thread)))
    return LaneTrace(access, program, chosen, ordered, start, end, tensor.itemsize, tensor.shape, tensor.strides)


def _same(first: Access, second: Access) -> bool:
    """Other loaded values may make more accesses reachable, and so change the numbering."""
    return replace(first, index=second.index) == second


def _execute(launch: Launch) -> Execution:
    try:
        return execute(launch, Options(max_crossing_atoms=_ALL_CROSSING_ATOMS), math.inf)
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


def _grouped(launch: Launch, execution: Execution) -> dict[Access, list[MemoryAccess]]:
    groups: dict[tuple[Site, tuple[SourceLine, ...]], list[MemoryAccess]] = {}
    for member in execution.accesses:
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


def _lanes(launch: Launch, access: MemoryAccess, fixed: Rewrite, instruction: int) -> list[Lane]:
    live = all_of([access.path, access.mask])
    exprs = [fixed(reading(expr)) for expr in (access.offset, live) for reading in (machine, intended)]
    exprs.append(fixed(machine(access.nbytes)))
    if doubts := variables_in(exprs):
        raise ValueError(f"this access cannot be traced: {describe_doubts(doubts, launch)}")
    n_threads, itemsize = math.prod(launch.block), access.tensor.itemsize
    start, end = storage_extent(access.tensor)
    lanes = []
    columns = zip(*(expr.thread_values(n_threads) for expr in exprs), strict=True)
    for thread, (offset, meant, runs, should_run, nbytes) in enumerate(columns):
        for shift in range(0, access.nbytes.high, itemsize):
            inside = start <= offset + shift <= end - itemsize
            state: LaneState = "masked" if inside else "masked-out-of-range"
            if runs != should_run or (runs and offset != meant):
                state = "wrapped"
            elif runs and shift < nbytes:
                state = "live" if inside else "out-of-range"
            lanes.append(Lane(thread, (offset + shift) // itemsize, (meant + shift) // itemsize, state, instruction))
    return lanes
