"""Checks, for every program and pass, that a thread's n-th load from a slot was given the value of its n-th store."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from kernellib.audit.analysis.execution.markers import BLOCK_STRIDE
from kernellib.audit.analysis.execution.messages import Element
from kernellib.audit.analysis.execution.results import Execution, Transfer
from kernellib.audit.analysis.messages.guessing import rank_of
from kernellib.audit.analysis.proof import points
from kernellib.audit.analysis.proof.evaluation import Evaluator, distinct_threads, variables_in
from kernellib.audit.analysis.symbolic.arithmetic import divide, modulo
from kernellib.audit.analysis.symbolic.expression import ZERO, Expr
from kernellib.audit.analysis.symbolic.rewrite import machine
from kernellib.audit.model.records import Launch

# Programs times passes times kinds of thread, for one instruction. Each takes about 100 bytes.
_MOST_POINTS = 1 << 20


class _Table(NamedTuple):
    """A row for each time that a thread makes a load or a store. The first three columns name the slot."""

    cluster: np.ndarray
    block: np.ndarray
    address: np.ndarray
    # The thread, and its block's rank.
    actor: np.ndarray
    # These three give the order in which that thread makes them.
    stretch: np.ndarray
    iteration: np.ndarray
    position: np.ndarray
    nbytes: np.ndarray
    value: np.ndarray


def values_agree(launch: Launch, execution: Execution, elements: frozenset[Element]) -> bool:
    """False also if that cannot be worked out, as when a message depends on random integers."""
    transfers = [it for it in execution.transfers if it.element in elements]
    exprs = [machine(expr) for it in transfers for expr in (it.live, it.address, it.value.expr)]
    # Threads that no expression tells apart store the same messages, which the run of the barriers does not accept.
    threads = distinct_threads(exprs)
    tables: dict[bool, list[_Table]] = {True: [], False: []}
    for stretch, (_, group) in enumerate(itertools.groupby(transfers, lambda it: it.passes)):
        for position, transfer in enumerate(group):
            if (rows := _rows(launch, execution, transfer, threads, stretch, position)) is None:
                return False
            tables[transfer.is_store].append(rows)
    if not (tables[True] and tables[False]):
        return not tables[False]
    stores, loads = (_in_order(tables[is_store]) for is_store in (True, False))
    slots = np.concatenate([np.stack(it[:3], axis=1) for it in (stores, loads)])
    stored_to, loaded_from = np.split(np.unique(slots, axis=0, return_inverse=True)[1].ravel(), [len(stores.value)])
    if ((np.diff(stored_to) == 0) & (np.diff(stores.actor) != 0)).any():
        return False
    places = np.arange(len(loaded_from))
    is_first = (np.diff(loaded_from, prepend=-1) != 0) | (np.diff(loads.actor, prepend=-1) != 0)
    source = np.searchsorted(stored_to, loaded_from) + places - np.maximum.accumulate(places * is_first)
    if (source >= np.searchsorted(stored_to, loaded_from, side="right")).any():
        return False
    return bool(((stores.value[source] == loads.value) & (stores.nbytes[source] == loads.nbytes)).all())


def _in_order(tables: list[_Table]) -> _Table:
    columns = [np.concatenate(parts) for parts in zip(*tables, strict=True)]
    order = np.lexsort(columns[::-1])
    return _Table(*(column[order] for column in columns))


def _rows(
    launch: Launch, execution: Execution, transfer: Transfer, threads: np.ndarray, stretch: int, position: int
) -> _Table | None:
    indices = [it.index for it in transfer.passes]
    variables = variables_in([*execution.programs, *indices])
    live, address, value = (machine(it) for it in (transfer.live, transfer.address, transfer.value.expr))
    is_known = set(variables_in([live, address, value])) <= set(variables)
    if len(indices) > 1 or not is_known or points.n_points(variables) * len(threads) > _MOST_POINTS:
        return None
    evaluate, shape = Evaluator(points.grid(variables), threads), (points.n_points(variables), len(threads))
    is_made = np.broadcast_to(evaluate(live) != 0, shape)

    def column(expr: Expr) -> np.ndarray:
        return np.broadcast_to(evaluate(expr), shape)[is_made].astype(np.int64)

    cluster = ZERO
    for program, size in zip(execution.programs, launch.cluster, strict=True):
        cluster = cluster * (program.high + 1) + divide(program, size)
    own = column(rank_of(execution.programs, launch.cluster))
    named, place = np.divmod(column(address), BLOCK_STRIDE)
    actor = own * math.prod(launch.block) + np.broadcast_to(threads, shape)[is_made]
    n_values = 1 << 8 * transfer.nbytes
    bits = column(modulo(value, n_values) - n_values // 2)
    order = (np.full_like(own, stretch), column(sum(indices, ZERO)), np.full_like(own, position))
    block = np.where(named > 0, named - 1, own)
    return _Table(column(cluster), block, place, actor, *order, np.full_like(own, transfer.nbytes), bits)
