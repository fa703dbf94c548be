"""Works out the integers that a persistent kernel leaves in a workspace of floats, such as the splits of a request.

The kernel that merges those splits takes its addresses from them.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from kernellib.audit.analysis.execution.global_memory import element_word
from kernellib.audit.analysis.execution.kernel import execute
from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.proof import points
from kernellib.audit.analysis.proof.evaluation import Evaluator, variables_in
from kernellib.audit.analysis.symbolic.expression import Expr
from kernellib.audit.analysis.symbolic.logic import all_of, conjuncts, less
from kernellib.audit.analysis.symbolic.rewrite import machine
from kernellib.audit.checks.subject import View
from kernellib.audit.checks.uninitialised.memory import Memory
from kernellib.audit.model.written import NOTE_BYTES, Notes
from kernellib.audit.ptx.dataflow import dataflow
from kernellib.audit.ptx.slicing import address_slice

# A cell is one thread in one program and iteration.
_MOST_CELLS = 1 << 21
_MOST_WORDS = 1 << 14


class _Store(NamedTuple):
    # The program and the thread.
    actor: tuple[int, ...]
    # Grows with time, among the stores of one actor.
    time: tuple[int, ...]
    value: int


def left_in(memory: Memory) -> Notes | None:
    """The first run of words whose last values are known."""
    view, tensor = memory.view, memory.accesses[0].tensor
    if view.launch.compiler_manages_shared_memory or element_word(tensor):
        return None
    is_persistent = address_slice(view.execution.flow).has_partial_barriers
    # The times of stores are told from the loops' counters, and a tiled store's offset is only its last element.
    if not is_persistent or view.options.unrolled or any(it.box for it in memory.accesses):
        return None
    followed = {it.instruction for it in memory.accesses if _may_be_a_note(view, it)}
    if not followed:
        return None
    options = replace(view.options, followed_stores=view.options.followed_stores | followed)
    execution = execute(view.launch, options, view.deadline)
    stores = [it for it in execution.accesses if it.instruction in followed]
    by_word: dict[int, list[_Store]] = defaultdict(list)
    for store in (it for it in stores if it.tensor.storage.address == tensor.storage.address):
        if not store.stored or not _can_be_listed(view, store, execution.programs):
            return None
        listed = list(islice(_listed(view, store, stores, execution.programs), _MOST_WORDS))
        if len(listed) == _MOST_WORDS:
            return None
        for word, made in listed:
            by_word[word].append(made)
    last = {word: it for word, made in by_word.items() if (it := _last_value(made)) is not None}
    start = end = min(last, default=0)
    while end in last:
        end += NOTE_BYTES
    others = (view.member(it) for it in memory.accesses if it.operation != "load" and it.instruction not in followed)
    reaching = (all_of([it.live, less(it.offset, end), less(-it.offset - it.nbytes, -start)]) for it in others)
    if start == end or not all(map(view.solver.refutes_quickly, reaching)):
        return None
    return Notes(start, np.array([last[it] for it in range(start, end, NOTE_BYTES)], "<u4").tobytes())


def _may_be_a_note(view: View, access: MemoryAccess) -> bool:
    """Whether it stores words that come from integers alone."""
    instruction = access.instruction
    if instruction.opcode != "st" or instruction.types[-1].bits != 8 * NOTE_BYTES:
        return False
    loads = dataflow(view.execution.flow).sources([instruction], all_possible=False).loads
    are_integers = all(element_word(it.tensor) for it in view.execution.accesses if it.instruction in loads)
    return are_integers and _can_be_listed(view, access, view.execution.programs)


def _storing_threads(view: View, store: MemoryAccess) -> np.ndarray:
    parts = conjuncts(machine(all_of([store.path, store.mask])))
    return np.flatnonzero(all_of(it for it in parts if it.is_per_thread).thread_values(view.n_threads))


def _can_be_listed(view: View, store: MemoryAccess, programs: tuple[Expr, ...]) -> bool:
    exprs = [machine(it) for it in (store.path, store.mask, store.offset, *(store.stored or ()))]
    variables = variables_in([*programs, *(it.index for it in store.passes)])
    is_small = points.n_points(variables) * len(_storing_threads(view, store)) <= _MOST_CELLS
    return (
        is_small
        and 1 << min(machine(store.offset).zeros, 8) >= NOTE_BYTES
        and set(variables_in(exprs)) <= set(variables)
    )


def _listed(
    view: View, store: MemoryAccess, stores: list[MemoryAccess], programs: tuple[Expr, ...]
) -> Iterator[tuple[int, _Store]]:
    """Each word that is stored. A loop has the place of its first store, and its iteration comes next in a time."""
    assert store.stored
    places = [
        next(at for at, other in enumerate(stores) if other.passes[: depth + 1] == store.passes[: depth + 1])
        for depth in range(len(store.passes))
    ]
    indices, threads = [it.index for it in store.passes], _storing_threads(view, store)
    variables = variables_in([*programs, *indices])
    evaluate, shape = Evaluator(points.grid(variables), threads), (points.n_points(variables), len(threads))
    is_made = np.broadcast_to(evaluate(machine(all_of([store.path, store.mask]))) != 0, shape)

    def rows(*exprs: Expr) -> list[list[int]]:
        return [np.broadcast_to(evaluate(machine(it)), shape)[is_made].tolist() for it in exprs]

    (offsets,) = rows(store.offset + (store.tensor.address - store.tensor.storage.address))
    actors = zip(*rows(*programs), threads[np.nonzero(is_made)[1]].tolist(), strict=True)
    iterations, values = rows(*indices), rows(*store.stored)
    for at, actor in enumerate(actors):
        in_loops = (it for place, column in zip(places, iterations, strict=True) for it in (place, column[at]))
        time = (*in_loops, stores.index(store))
        for part, column in enumerate(values):
            yield offsets[at] + part * NOTE_BYTES, _Store(actor, time, column[at] % (1 << 8 * NOTE_BYTES))


def _last_value(stores: list[_Store]) -> int | None:
    """None if threads disagree, so that their order would decide."""
    ends = {it.actor: it.value for it in sorted(stores)}
    return next(iter(ends.values())) if len(set(ends.values())) == 1 else None
