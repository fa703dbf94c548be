"""Groups the threads into teams, whose members pass the same barriers in the same way and so can run as one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.pipelines.actions import WARPGROUP_SIZE, NotModelledError
from kernellib.audit.analysis.pipelines.traces import NOTHING, Event, Events
from kernellib.audit.ptx.synchronisation import barrier_operands

_GROUP_SIZES = {"warp": WARP_SIZE, "matrices": WARP_SIZE, "products": WARPGROUP_SIZE}


@dataclass(frozen=True, eq=False)
class Team:
    rank: int
    threads: np.ndarray
    # The events in which some member takes part, with `NOTHING` after the last, and their times.
    trace: np.ndarray
    times: np.ndarray
    # Each of those events once.
    events: list[int]


def teams_of(traces: Sequence[np.ndarray], events: Events, n_threads: int, *, by_warp: bool) -> list[Team]:
    """`traces` has one for each block of the cluster."""
    teams = []
    for rank, trace in enumerate(traces):
        is_present = np.zeros(len(events), bool)
        is_present[trace] = True
        present = [int(it) for it in np.flatnonzero(is_present) if it != NOTHING]
        for event in (events[number] for number in present):
            if event.action.access is not None and event.operands[0].view(np.uint64).max() >= len(traces):
                raise NotModelledError(event.action.instruction, "the address may be in no block of the cluster")
        rows = [np.arange(n_threads) // WARP_SIZE * by_warp]
        rows += [row for number in present for row in _what_tells_apart(events[number])]
        distinct = np.stack(list({row.tobytes(): row for row in rows}.values()), axis=1)
        members: dict[bytes, list[int]] = {}
        for thread, row in enumerate(distinct):
            members.setdefault(row.tobytes(), []).append(thread)
        live = np.array([events[number].live for number in present], bool).reshape(-1, n_threads)
        selections: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}
        for threads in map(np.array, members.values()):
            takes_part = np.zeros(len(events), bool)
            takes_part[present] = live[:, threads].any(axis=1)
            if takes_part.tobytes() not in selections:
                times = np.flatnonzero(takes_part[trace])
                selections[takes_part.tobytes()] = np.append(trace[times], np.int32(NOTHING)), times
            teams.append(Team(rank, threads, *selections[takes_part.tobytes()], np.flatnonzero(takes_part).tolist()))
    return teams


def _what_tells_apart(event: Event) -> Iterator[np.ndarray]:
    kind, threads = event.action.kind, np.arange(len(event.live))
    if kind == "access":
        return
    yield event.live.astype(np.int64)
    yield from event.operands
    if kind in _GROUP_SIZES:
        yield threads // _GROUP_SIZES[kind]
    if kind == "warp":
        yield from (lanes >> threads % WARP_SIZE & 1 for lanes in set(event.operands[1][event.live].tolist()))
    is_counted = kind == "block" and len(barrier_operands(event.action.instruction)) > 1
    if is_counted and (len(threads) % WARP_SIZE or (event.live != event.live[threads - threads % WARP_SIZE]).any()):
        raise NotModelledError(event.action.instruction, "only a part of a warp reaches this barrier for whole warps")
