"""Shows that the boxes of TMA stores never overlap, by listing them all.

A persistent kernel finds its tile through a swizzle of its program, iteration and warpgroup, which no equation undoes.
"""

import math
from collections.abc import Sequence

import numpy as np

from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.explain.sites import site_of
from kernellib.audit.analysis.proof import points
from kernellib.audit.analysis.proof.evaluation import INT64_SAFE, Evaluator, distinct_threads, variables_in
from kernellib.audit.analysis.symbolic.expression import ZERO, Expr, remembered, table
from kernellib.audit.analysis.symbolic.logic import all_of, conjuncts
from kernellib.audit.analysis.symbolic.rewrite import machine
from kernellib.audit.checks.races import ordering
from kernellib.audit.checks.races.pairs import Pair
from kernellib.audit.checks.races.sides import Side
from kernellib.audit.checks.subject import View

# Listing this many takes about a second.
_MOST_BOXES = 1 << 21


def are_apart(view: View, pair: Pair, first: Side, second: Side, *, same_program: bool) -> bool:
    """False if that is not shown, as when the boxes do not lie on one grid."""
    if first.access.box is None or second.access.box is None or view.launch.compiler_manages_shared_memory:
        return False
    storage = first.access.tensor.storage.address

    def decide() -> bool:
        at_sites = (it for it in view.execution.accesses if site_of(it, view.launch) in pair)
        stores = [it for it in at_sites if it.tensor.storage.address == storage]
        is_tiled = all(it.box and it.operation == "store" and it.tensor is first.access.tensor for it in stores)
        return bool(stores) and is_tiled and _have_one_owner_each(view, stores, same_program)

    return remembered(("tiles", view, pair, storage, same_program), decide)


def _have_one_owner_each(view: View, stores: list[MemoryAccess], same_program: bool) -> bool:
    layouts = {tuple(machine(stride) for _, stride in it.box.axes) for it in stores if it.box}
    (strides, *others), listed = layouts, []
    if others or not all(it.is_constant for it in strides):
        return False
    by_warp = same_program and ordering.are_alike_in_a_warp(view, stores)
    actor = table([it // WARP_SIZE if by_warp else it for it in range(view.n_threads)]) if same_program else ZERO
    for store in stores:
        if (rows := _boxes(view, store, actor, _MOST_BOXES // len(stores))) is None:
            return False
        listed.append(rows)
    programs, starts, *counts = np.concatenate(listed, axis=1)
    if not len(starts):
        return True
    if (cells := _cells(starts, counts, [it.constant for it in strides])) is None:
        return False
    order = np.lexsort([programs, *cells])
    in_one_cell = ~np.diff(np.stack(cells)[:, order]).any(axis=0)
    return not (in_one_cell & ((np.diff(programs[order]) == 0) == same_program)).any()


def _boxes(view: View, store: MemoryAccess, actor: Expr, most: int) -> np.ndarray | None:
    """A column for each box that each actor stores, with its program, its first byte and its length along each axis."""
    assert store.box is not None
    program = ZERO
    for it in view.execution.programs:
        program = program * (it.high + 1) + it
    live = machine(all_of([store.path, store.mask]))
    exprs = [program, *(machine(it) for it in (store.offset + store.box.first, *(n for n, _ in store.box.axes)))]
    variables = variables_in([program, *(it.index for it in store.passes)])
    if not set(variables_in([live, *exprs])) <= set(variables):
        return None
    threads = distinct_threads([live, actor, *exprs])
    may_store = all_of(part for part in conjuncts(live) if part.is_per_thread).thread_values(view.n_threads)
    threads = threads[np.array(may_store)[threads] != 0]
    shape = points.n_points(variables), len(threads)
    if math.prod(shape) > most or any(it.op != "symbol" for it in variables):
        return None
    evaluate = Evaluator(points.grid(variables), threads)
    is_made = np.broadcast_to(evaluate(live) != 0, shape)
    rows = np.stack([np.broadcast_to(evaluate(it), shape)[is_made] for it in exprs])
    # Lanes of one warp that the mask alone tells apart make the same store.
    places, columns = np.nonzero(is_made)
    actors = np.array(actor.thread_values(view.n_threads))[threads][columns]
    if actor is not ZERO:
        rows = rows[:, np.unique(places * view.n_threads + actors, return_index=True)[1]]
    return rows.astype(np.int64) if not rows.size or abs(rows).max() < INT64_SAFE else None


def _cells(starts: np.ndarray, counts: Sequence[np.ndarray], strides: Sequence[int]) -> list[np.ndarray] | None:
    """Each box's place in a grid of the largest box. None if one crosses a line of that grid, or the end of a row."""
    axes = [
        (stride, count)
        for at, (stride, count) in enumerate(zip(strides, counts, strict=True))
        if not at or count.max() > 1
    ]
    axes.sort(key=lambda it: -it[0])
    reach = sum((count - 1) * stride for stride, count in axes) + strides[0]
    cells, rest = [], starts
    for stride, count in axes:
        if stride <= 0:
            return None
        index, rest = np.divmod(rest, stride)
        reach, longest = reach - (count - 1) * stride, count.max()
        if (rest + reach > stride).any() or (index % longest + count > longest).any():
            return None
        cells.append(index // longest)
    return cells
