"""The bytes that a team touches in an event, and where two such accesses meet.

Each has a bit, so that a set of them is one integer. The bit stands for the latest time that the team made it.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.pipelines.actions import Queue, is_of_an_mbarrier, queue_of
from kernellib.audit.analysis.pipelines.traces import Event
from kernellib.audit.ptx.synchronisation import is_atomic

# `wgmma` may read only a part of each swizzled row, and no row is longer.
_LONGEST_ROW = 128
# The block's rank, and the address of the shared array.
Array = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Touch:
    """Runs of bytes in one array, each with the thread that touches it."""

    number: int
    team: int
    event: int
    access: MemoryAccess
    array: Array
    threads: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    sure: np.ndarray

    @cached_property
    def bit(self) -> int:
        return 1 << self.number

    @cached_property
    def queue(self) -> Queue | None:
        return None if is_of_an_mbarrier(self.access) else queue_of(self.access.instruction)

    @cached_property
    def is_atomic(self) -> bool:
        instruction, operation = self.access.instruction, self.access.operation
        return operation == "atomic" or (is_atomic(instruction) and instruction.opcode != "mbarrier")

    @cached_property
    def possibly(self) -> int:
        """A bit for each byte of the array."""
        return _bytes_of(self.starts, self.ends)

    @cached_property
    def surely(self) -> int:
        return self.possibly if self.sure.all() else _bytes_of(self.starts[self.sure], self.ends[self.sure])

    def certain_among(self, byte_set: int) -> int:
        """Those of the bytes that it surely touches. For a `wgmma`, the starts of the rows of which it reads some."""
        found = byte_set & self.surely
        if self.access.instruction.opcode != "wgmma":
            return found
        row = (1 << _LONGEST_ROW) - 1
        starts = range(0, found.bit_length(), _LONGEST_ROW)
        return next((1 << start for start in starts if found >> start & row == row), 0)

    def threads_at(self, byte: int, *, surely: bool) -> list[int]:
        return self.threads[(self.starts <= byte) & (byte < self.ends) & (self.sure | (not surely))].tolist()


def _bytes_of(starts: np.ndarray, ends: np.ndarray) -> int:
    if not len(starts):
        return 0
    low, size = int(starts.min()), int(ends.max() - starts.min()) + 1
    depth = np.cumsum(np.bincount(starts - low, minlength=size) - np.bincount(ends - low, minlength=size))
    return _as_bits(depth > 0) << low


def _as_bits(flags: np.ndarray) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


@dataclass(frozen=True)
class Meeting:
    byte: int
    threads: tuple[int, int]
    is_certain: bool


def meeting(first: Touch, second: Touch, *, of_two_threads: bool) -> Meeting | None:
    """Where both touch a byte. With `of_two_threads`, it does not count that a thread meets itself."""
    if not first.possibly & second.possibly:
        return None
    if not of_two_threads:
        certain = first.certain_among(second.surely) and second.certain_among(first.surely)
        byte = lowest(min(first.certain_among(certain), certain) or certain or first.possibly & second.possibly)
        one, other = (it.threads_at(byte, surely=bool(certain)) for it in (first, second))
        # Of a team that has only partly arrived at a barrier, any thread may be the last.
        return Meeting(byte, (one[0], other[-1]), bool(certain))
    meets = (first.starts[:, None] < second.ends) & (second.starts < first.ends[:, None])
    meets &= first.threads[:, None] != second.threads
    for is_certain, pairs in ((True, meets & first.sure[:, None] & second.sure), (False, meets)):
        if pairs.any():
            at, other_at = np.unravel_index(pairs.argmax(), pairs.shape)
            byte = int(max(first.starts[at], second.starts[other_at]))
            return Meeting(byte, (int(first.threads[at]), int(second.threads[other_at])), is_certain)
    return None


class Touches:
    """Hands out the bits, to accesses and to whatever else a thread may know of, for one division into teams."""

    def __init__(self) -> None:
        self.by_number: dict[int, Touch] = {}
        self._of_event: dict[tuple[int, int], list[Touch]] = {}
        self._marks: dict[Hashable, int] = {}
        self._arrays: dict[Array, int] = {}
        # For each bit: the array, the first byte, the end, whether it writes and whether it is atomic.
        self._hulls: list[tuple[int, int, int, bool, bool]] = []
        self._table = np.zeros((5, 0), np.int64)
        self._has_new_touches = False
        self._rivals: dict[int, int] = {}
        # By the number of an access, those that it is known never to meet, and never to meet in another thread.
        self.apart: dict[int, int] = {}
        self.apart_in_a_team: dict[int, int] = {}
        # The bits that are no accesses, with those of `mbarrier.init`. Then those that a warp or a warpgroup shares.
        self.of_barriers = self.of_matrices = self.of_products = 0

    def mark(self, key: Hashable) -> int:
        """The bit for something that is no access."""
        if key not in self._marks:
            self._marks[key] = 1 << len(self._hulls)
            self._hulls.append((-1, 0, 0, False, False))
            self.of_barriers |= self._marks[key]
        return self._marks[key]

    def all_but(self, bits: int) -> int:
        """Python takes several times as long for `x & ~bits`, since that is negative."""
        return (1 << len(self._hulls)) - 1 ^ bits

    def of(self, team: int, threads: np.ndarray, number: int, event: Event) -> list[Touch]:
        if (team, number) not in self._of_event:
            self._of_event[team, number] = list(self._new(team, threads[event.live[threads]], number, event))
            self._rivals.clear()
            self._has_new_touches = True
        return self._of_event[team, number]

    def _new(self, team: int, live: np.ndarray, number: int, event: Event) -> Iterator[Touch]:
        access = event.action.access
        assert access is not None
        storage, steps = access.tensor.storage, np.zeros(1, np.int64)
        if access.box is not None:
            steps += access.box.first.constant
            for count, stride in access.box.axes:
                steps = np.add.outer(steps, np.arange(count.constant) * stride.constant).ravel()
        for rank in sorted(set(event.operands[0][live].tolist())):
            threads = live[event.operands[0][live] == rank]
            if access.box is not None:
                threads = threads[np.unique(event.operands[1][threads], return_index=True)[1]]
            starts = np.add.outer(event.operands[1][threads] - storage.address, steps).ravel()
            threads = np.repeat(threads, len(steps))
            # What lies outside the array is left to the check of bounds.
            starts, ends = (np.clip(it, 0, storage.nbytes) for it in (starts, starts + event.operands[2][threads]))
            threads, starts, ends = (it[starts < ends] for it in (threads, starts, ends))
            if len(threads):
                runs = (threads, starts, ends, event.sure[threads])
                yield self._added(Touch(len(self._hulls), team, number, access, (rank, storage.address), *runs))

    def _added(self, touch: Touch) -> Touch:
        array, instruction = self._arrays.setdefault(touch.array, len(self._arrays)), touch.access.instruction
        writes = touch.access.operation != "load"
        self._hulls.append((array, int(touch.starts.min()), int(touch.ends.max()), writes, touch.is_atomic))
        self.by_number[touch.number] = touch
        self.of_barriers |= touch.bit * (instruction.opcode == "mbarrier")
        self.of_matrices |= touch.bit * (instruction.opcode in ("ldmatrix", "stmatrix"))
        self.of_products |= touch.bit * (instruction.opcode == "wgmma")
        return touch

    def rivals(self, touch: Touch) -> int:
        """The accesses that lie near enough to race with this one."""
        if touch.number not in self._rivals:
            if self._has_new_touches:
                self._table, self._has_new_touches = np.array(self._hulls, np.int64).T.copy(), False
            arrays, starts, ends, writes, atomic = self._table
            array, start, end, is_write, is_atomic_ = self._hulls[touch.number]
            near = (arrays == array) & (starts < end) & (start < ends)
            self._rivals[touch.number] = _as_bits(near & (writes | is_write > 0) & (atomic & is_atomic_ == 0))
        return self._rivals[touch.number]
