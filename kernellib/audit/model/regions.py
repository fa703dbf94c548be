"""Sets of bytes as unions of strided boxes, whose size does not grow with that of the tensor."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

MOST_BOXES = 4096
# One operation on regions handles no more boxes than this, which takes some 0.2 s.
_MOST_STEPS = 60_000


class TooManyBoxesError(Exception):
    """The set is too irregular to be kept as boxes."""


class Axis(NamedTuple):
    stride: int
    size: int


@dataclass(frozen=True, order=True, slots=True)
class StridedBox:
    """`length` bytes from `start`, repeated along each axis. Axes run outwards, and each steps over those before it."""

    start: int
    length: int
    axes: tuple[Axis, ...] = ()

    @property
    def end(self) -> int:
        return self.start + self.length + sum(stride * (size - 1) for stride, size in self.axes)

    def moved(self, distance: int) -> "StridedBox":
        return StridedBox(self.start + distance, self.length, self.axes)

    def inner(self, index: int = 0) -> "StridedBox":
        """One step of the outermost axis."""
        return StridedBox(self.start + index * self.axes[-1].stride, self.length, self.axes[:-1])

    def __contains__(self, byte: int) -> bool:
        place = byte - self.start
        for stride, size in reversed(self.axes):
            index, place = divmod(place, stride)
            if not 0 <= index < size:
                return False
        return 0 <= place < self.length


Region = tuple[StridedBox, ...]


class Touched(NamedTuple):
    """`possibly` includes `surely`."""

    surely: Region
    possibly: Region


def span(start: int, end: int) -> Region:
    return (StridedBox(start, end - start),) if start < end else ()


def hull(boxes: Sequence[StridedBox]) -> Region:
    return span(min(box.start for box in boxes), max(box.end for box in boxes)) if boxes else ()


def strided(start: int, length: int, axes: Iterable[tuple[int, int]]) -> list[StridedBox]:
    """The boxes for any `(stride, size)` pairs, which may run backwards, overlap or interleave."""
    listed = list(axes)
    if length <= 0 or any(size <= 0 for _, size in listed):
        return []
    start += sum(stride * (size - 1) for stride, size in listed if stride < 0)
    (_, length), *kept = _joined([Axis(1, length), *(Axis(abs(it), size) for it, size in listed if it and size > 1)])
    reach = length
    for place, (stride, size) in enumerate(kept):
        if stride < reach:
            shortest = kept.pop(min(range(place + 1), key=lambda it: kept[it].size))
            parts = strided(start, length, kept)
            if shortest.size * len(parts) > MOST_BOXES:
                raise TooManyBoxesError
            return [part.moved(index * shortest.stride) for index in range(shortest.size) for part in parts]
        reach += stride * (size - 1)
    return [StridedBox(start, length, tuple(kept))]


def _joined(axes: list[Axis]) -> list[Axis]:
    """Joins each axis to a finer one that it continues without a gap."""
    axes = sorted(axes)
    for outer, (stride, size) in enumerate(axes):
        for inner, (step, count) in enumerate(axes[:outer]):
            if stride % step == 0 and stride <= step * count:
                axes[inner] = Axis(step, count + (size - 1) * (stride // step))
                return _joined(axes[:outer] + axes[outer + 1 :])
    return axes


def union(boxes: Iterable[StridedBox]) -> Region:
    return difference(boxes, ())


def intersection(first: Region, second: Region) -> Region:
    return difference(first, difference(first, second))


def difference(kept: Iterable[StridedBox], removed: Iterable[StridedBox]) -> Region:
    """The boxes of the result are disjoint, and sorted by their starts."""
    boxes = _Subtraction().of(frozenset(kept), frozenset(removed))
    if len(boxes) > MOST_BOXES:
        raise TooManyBoxesError
    return tuple(sorted(boxes))


def at_least(boxes: Sequence[StridedBox]) -> Region:
    """The union, or more where that is too irregular."""
    try:
        return union(boxes)
    except TooManyBoxesError:
        return hull(boxes)


def at_most(boxes: Sequence[StridedBox]) -> Region:
    """The union, or less where that is too irregular."""
    try:
        return union(boxes)
    except TooManyBoxesError:
        return tuple(boxes[:MOST_BOXES])


def left_over(kept: Region, removed: Iterable[StridedBox]) -> Region:
    """The difference, or more where that is too irregular."""
    try:
        return difference(kept, removed)
    except TooManyBoxesError:
        return kept


def clipped(box: StridedBox, low: int, high: int) -> list[StridedBox]:
    """The part of the box from `low` to just before `high`."""
    start, end = box.start, box.end
    if low <= start and end <= high:
        return [box]
    if end <= low or high <= start:
        return []
    if not box.axes:
        return list(span(max(start, low), min(end, high)))
    stride, size = box.axes[-1]
    first, last = max(0, -((start - low) // stride)), min(size - 1, (high - box.inner().end) // stride)
    parts = strided(start + first * stride, box.length, (*box.axes[:-1], (stride, last - first + 1)))
    return parts + [it for at in {first - 1, last + 1} if 0 <= at < size for it in clipped(box.inner(at), low, high)]


_Boxes = frozenset[StridedBox]


class _Subtraction:
    """Cuts memory into rows of the largest stride. Neighbouring rows mostly hold the same boxes, and are done once."""

    def __init__(self) -> None:
        self._steps = 0
        self._done: dict[tuple[_Boxes, _Boxes], list[StridedBox]] = {}

    def of(self, kept: _Boxes, removed: _Boxes) -> list[StridedBox]:
        self._spend(len(kept) + len(removed))
        if not kept or (len(kept) == 1 and not removed):
            return list(kept)
        if (kept, removed) not in self._done:
            period = max((box.axes[-1].stride for box in kept | removed if box.axes), default=0)
            self._done[kept, removed] = self._by_rows(kept, removed, period) if period else _of_runs(kept, removed)
        return self._done[kept, removed]

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise TooManyBoxesError

    def _by_rows(self, kept: _Boxes, removed: _Boxes, period: int) -> list[StridedBox]:
        changes: dict[int, list[tuple[int, StridedBox, int]]] = defaultdict(list)
        for side, boxes in enumerate((kept, removed)):
            for first, end, part in (piece for box in boxes for piece in self._rows(box, period)):
                changes[first].append((side, part, 1))
                changes[end].append((side, part, -1))
        active: tuple[dict[StridedBox, int], ...] = ({}, {})
        since: dict[StridedBox, int] = {}
        found = []
        for row in sorted(changes):
            for side, part, change in changes[row]:
                active[side][part] = active[side].get(part, 0) + change
                if not active[side][part]:
                    del active[side][part]
            current = self.of(frozenset(active[0]), frozenset(active[1]))
            for part in since.keys() - current:
                first = since.pop(part)
                found += strided(part.start + first * period, part.length, (*part.axes, (period, row - first)))
            since = dict.fromkeys(current, row) | since
        return [box for box in found if box.axes] + _of_runs([box for box in found if not box.axes], ())

    def _rows(self, box: StridedBox, period: int) -> Iterator[tuple[int, int, StridedBox]]:
        """Each `(first row, row after the last, what the box has in each of those rows)`."""
        stride, size = box.axes[-1] if box.axes else (1, 1)
        box, repeats = (box.inner(), size) if box.axes and stride == period else (box, 1)
        first, last = box.start // period, (box.end - 1) // period
        is_periodic = repeats == 1 and period % stride == 0
        self._spend(1 if is_periodic else last - first + 1)
        edges = sorted({first, first + 1, last, last + 1}) if is_periodic else range(first, last + 2)
        for row, end in pairwise(edges):
            for part in clipped(box, row * period, (row + 1) * period):
                yield row, end + repeats - 1, part.moved(-row * period)


def _of_runs(kept: Iterable[StridedBox], removed: Iterable[StridedBox]) -> list[StridedBox]:
    changes: dict[int, list[int]] = defaultdict(lambda: [0, 0])
    for side, boxes in enumerate((kept, removed)):
        for box in boxes:
            changes[box.start][side] += 1
            changes[box.start + box.length][side] -= 1
    found, start, n_kept, n_removed = [], None, 0, 0
    for place, (more_kept, more_removed) in sorted(changes.items()):
        n_kept, n_removed = n_kept + more_kept, n_removed + more_removed
        if n_kept and not n_removed:
            start = place if start is None else start
        elif start is not None:
            found.append(StridedBox(start, place - start))
            start = None
    return found
