"""What each warp knows to have ended, and how barriers add to that. Any access that could race ends the proof.

The threads run in step, which is one schedule. It stands for all others, since the operations on an mbarrier count as
accesses too: an arrival or a wait must know of all the waits of the phases before its own.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.lockstep.touches import Touch, Touches, whole_warps
from kernellib.audit.analysis.lockstep.values import NotInStepError, SuspicionError

_MOST_MBARRIERS = 16


class Phase(NamedTuple):
    """Of the mbarriers that all the blocks have at one address."""

    column: int
    expected: int
    parity: int
    # For each block: the arrivals so far, and the bytes that are expected less those that are signalled.
    arrivals: tuple[int, ...]
    nbytes: tuple[int, ...]


@dataclass
class Order:
    touches: Touches
    # The words that were written on every way here.
    written: np.ndarray
    # For each access that some warp may not know of, a row for each source and a column for each knower. Those are the
    # warps, then the cluster's barrier, and then each block's mbarriers. The arrays are shared, and never changed.
    knowledge: dict[Touch, np.ndarray] = field(default_factory=dict)
    # The groups of `cp.async` in flight, of which the last is still open.
    groups: tuple[frozenset[Touch], ...] = (frozenset(),)
    phases: dict[int, Phase] = field(default_factory=dict)
    has_arrived_in_cluster: bool = False

    def copy(self) -> "Order":
        return replace(self, knowledge=dict(self.knowledge), phases=dict(self.phases))

    def key(self) -> Hashable:
        """Only two orders that agree in this can be merged."""
        return self.groups, frozenset(self.phases.items()), self.has_arrived_in_cluster

    def merge(self, other: "Order") -> bool:
        """Keep only what holds in both. Returns whether anything was lost."""
        has_changed, self.written = bool((self.written & ~other.written).any()), self.written & other.written
        for touch, theirs in other.knowledge.items():
            own = self.knowledge.get(touch)
            if own is None or (own & ~theirs).any():
                self.knowledge[touch], has_changed = theirs if own is None else own & theirs, True
        return has_changed

    def access(self, touch: Touch, *, is_surely_written: bool = False) -> None:
        touches = self.touches
        for earlier, known in self.knowledge.items():
            needed = touches.meeting(earlier, touch)
            if needed is not None and (self._is_in_flight(earlier) or (needed & ~known[:, : touches.n_warps]).any()):
                raise SuspicionError("this access may race with an earlier one, perhaps of an earlier iteration")
        if touch.kind in ("load", "atomic") and not self.written[touch.words].all():
            raise SuspicionError("on some way through the kernel, this load may find what nothing wrote")
        if is_surely_written and not self.written[touch.words].all():
            self.written = self.written.copy()
            self.written[touch.words] = True
        known = np.ones((touches.n_warps, touches.n_warps + 1 + _MOST_MBARRIERS * touches.n_blocks), bool)
        known[touches.sources(touch)] = False
        self.knowledge[touch] = known
        if touch.kind == "copy":
            self.groups = (*self.groups[:-1], self.groups[-1] | {touch})

    def _is_in_flight(self, touch: Touch) -> bool:
        return touch.kind == "copy" and any(touch in group for group in self.groups)

    def commit(self) -> None:
        self.groups = (*self.groups, frozenset()) if any(self.groups) else self.groups

    def wait_for_groups(self, n_left: int) -> None:
        self.groups = self.groups[-1 - n_left :]
        while len(self.groups) > 1 and not self.groups[0]:
            self.groups = self.groups[1:]

    def meet(self, warps: np.ndarray, size: int) -> None:
        """The chosen `warps` wait for one another, in groups of `size`."""
        number = np.arange(len(warps))
        together = (number[:, None] // size == number // size) & warps
        self._pass_on(together, together, slice(len(warps)))

    def arrive_in_cluster(self, *, is_relaxed: bool) -> None:
        """A relaxed arrival passes on only that mbarriers are initialised."""
        if self.has_arrived_in_cluster:
            raise NotInStepError("the cluster's barrier is reached twice")
        everyone, column = np.ones((self.touches.n_warps, 1), bool), self.touches.n_warps
        self._pass_on(everyone, everyone, slice(column, column + 1), only_inits=is_relaxed)
        self.has_arrived_in_cluster = True

    def wait_in_cluster(self) -> None:
        if not self.has_arrived_in_cluster:
            raise NotInStepError("the cluster's barrier is awaited without an arrival")
        self._learn(np.full(self.touches.n_warps, self.touches.n_warps), np.ones(self.touches.n_warps, bool))
        self.has_arrived_in_cluster = False

    def initialise(self, address: int, expected: int) -> None:
        if address in self.phases or len(self.phases) == _MOST_MBARRIERS:
            raise NotInStepError("there are too many mbarriers, or one is initialised twice")
        touches, zeros = self.touches, (0,) * self.touches.n_blocks
        self.phases[address] = Phase(
            touches.n_warps + 1 + len(self.phases) * touches.n_blocks, expected, 0, zeros, zeros
        )

    def arrive(self, address: int, threads: np.ndarray, blocks: np.ndarray, arrivals: int, nbytes: int) -> None:
        """Each of the `threads` arrives, or signals bytes, at the mbarrier of its entry in `blocks`."""
        phase, n_blocks = self._phase(address), self.touches.n_blocks
        counts = np.zeros((self.touches.n_warps, n_blocks), int)
        np.add.at(counts, (threads // WARP_SIZE, blocks), 1)
        self._pass_on(counts > 0, counts == WARP_SIZE, slice(phase.column, phase.column + n_blocks))
        self.phases[address] = phase._replace(
            arrivals=tuple((phase.arrivals + arrivals * counts.sum(axis=0)).tolist()),
            nbytes=tuple((phase.nbytes + nbytes * counts.sum(axis=0)).tolist()),
        )

    def signal(self, address: int, touch: Touch) -> None:
        """Whoever waits for this phase in a block knows that the stores to that block have ended."""
        known, blocks = self.knowledge[touch].copy(), np.arange(self.touches.n_blocks)
        known[blocks * self.touches.block_warps, self._phase(address).column + blocks] = True
        self.knowledge[touch] = known

    def wait(self, address: int, threads: np.ndarray, parity: int) -> None:
        phase, touches = self._phase(address), self.touches
        is_complete = set(phase.arrivals) == {phase.expected} and not any(phase.nbytes) and parity == phase.parity
        if not is_complete or not threads.reshape(touches.n_blocks, -1).any(axis=1).all():
            raise NotInStepError("a wait is not for a phase that has just ended in every block")
        columns = phase.column + np.arange(touches.n_warps) // touches.block_warps
        self._learn(columns, whole_warps(threads))
        self.phases[address] = phase._replace(parity=1 - parity, arrivals=phase.nbytes)

    def end(self) -> None:
        if any(any(it.arrivals) or any(it.nbytes) for it in self.phases.values()):
            raise NotInStepError("the kernel ends during a phase")

    def _phase(self, address: int) -> Phase:
        if address not in self.phases:
            raise NotInStepError("an mbarrier is not initialised")
        return self.phases[address]

    def _pass_on(self, some: np.ndarray, all_: np.ndarray, knowers: slice, *, only_inits: bool = False) -> None:
        """The arrays say for each warp and knower whether some of its lanes, or all, tell it what they know."""
        links = some.astype(np.float32)
        for touch, known in list(self.knowledge.items()):
            if not self._is_in_flight(touch) and (touch.kind == "init" or not only_inits):
                known = known.copy()
                known[:, knowers] |= (known[:, : len(some)] @ links > 0) | (all_ & (touch.kind != "signal"))
                self._keep(touch, known)

    def _learn(self, columns: np.ndarray, warps: np.ndarray) -> None:
        for touch, known in list(self.knowledge.items()):
            known = known.copy()
            known[:, : len(warps)] |= known[:, columns] & warps
            self._keep(touch, known)

    def _keep(self, touch: Touch, known: np.ndarray) -> None:
        if known[:, : self.touches.n_warps].all():
            del self.knowledge[touch]
        else:
            self.knowledge[touch] = known
