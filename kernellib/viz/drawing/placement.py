"""Places a tensor's elements in rows and columns, cropped to those that matter. Every picture of lanes uses this."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernellib.viz.drawing.indices import View

# Left, top, width and height, in cells.
Rectangle = tuple[float, float, int, int]

# An axis of up to this many rows or columns is shown whole, unless next to none of them has a lane.
_FEW_ROWS, _FEW_COLUMNS = 40, 160
# Above this many rows, they get too thin to see, and another dimension moves to the columns if there is room.
_MANY_ROWS, _MANY_COLUMNS = 160, 256


@dataclass(frozen=True, eq=False)
class Axis:
    """The rows or the columns that are shown. Several dimensions may share an axis, the last running fastest.

    A key numbers the indices of those dimensions, whose ranges are widened to take in lanes outside the tensor.
    """

    title: str
    dimensions: tuple[int, ...]
    sizes: tuple[int, ...]
    ranges: tuple[range, ...]
    keys: np.ndarray
    touched: np.ndarray

    @cached_property
    def indices(self) -> np.ndarray:
        """The index in each dimension, for every row or column."""
        rest = self.keys
        columns: list[np.ndarray] = []
        for each in reversed(self.ranges):
            rest, index = np.divmod(rest, len(each))
            columns.insert(0, index + each.start)
        return np.stack(columns, -1) if columns else np.zeros((1, 0), dtype=np.int64)

    @cached_property
    def inside(self) -> np.ndarray:
        return np.all((self.indices >= 0) & (self.indices < self.sizes), axis=-1)

    @cached_property
    def is_after_cut(self) -> np.ndarray:
        return np.diff(self.keys, prepend=self.keys[0]) > 1

    @cached_property
    def cut_size(self) -> float:
        return len(self.keys) * min(max(0.03, 0.8 / len(self.keys)), 0.4 / max(self.is_after_cut.sum(), 1))

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each row or column starts in the picture. Each is 1 wide, and a cut takes `cut_size`."""
        return np.arange(len(self.keys)) + self.is_after_cut.cumsum() * self.cut_size

    @property
    def length(self) -> float:
        return float(self.starts[-1] + 1)

    def find(self, indices: np.ndarray) -> np.ndarray:
        """The row or column of each index of the tensor."""
        return np.searchsorted(self.keys, _keys(indices, self.dimensions, self.ranges))

    def stretches(self, chosen: np.ndarray | None = None) -> list[tuple[float, int]]:
        """The start and the length of each run of chosen rows or columns that has no cut in it."""
        places = np.arange(len(self.keys)) if chosen is None else np.flatnonzero(chosen)
        runs = np.split(places, np.flatnonzero(np.diff(self.keys[places]) > 1) + 1)
        return [(float(self.starts[run[0]]), len(run)) for run in runs if len(run)]

    def group_starts(self) -> np.ndarray:
        """The places at which an outer index changes, as at the start of a page."""
        return np.flatnonzero(np.diff(self.indices[:, :-1], axis=0).any(-1)) + 1

    def label(self, place: int) -> str:
        return " · ".join(f"{index:,}" for index in self.indices[place])

    def ticks(self, pixels: float, room: Callable[[str], float]) -> list[tuple[float, str]]:
        """The most telling labels that do not collide, as (position, text). `room` gives the pixels that one needs."""
        if not self.dimensions:
            return []
        needed = max(room(self.label(0)), room(self.label(-1)), 20)
        scale = pixels / self.length
        taken: dict[int, tuple[float, float]] = {}
        for place in self._telling_places(step=2 ** max(0, math.ceil(math.log2(1.2 * needed / scale)))):
            middle = float(self.starts[place] + 0.5) * scale
            free = min([abs(middle - other) - half for other, half in taken.values()], default=math.inf)
            if free > 0 and free >= (half := room(self.label(place)) / 2):
                taken[place] = middle, half
        return [(float(self.starts[place] + 0.5), self.label(place)) for place in sorted(taken)]

    def _telling_places(self, step: int) -> Iterator[int]:
        """Where the lanes and the tensor start and end, then where groups start, then round numbers."""
        firsts, lasts = _ends_of_runs(self.keys, self.touched)
        inside, groups = np.flatnonzero(self.inside), self.group_starts()
        kinds = [firsts[:1], inside[-1:], firsts[-1:], firsts, inside[:1], lasts[-1:], groups[self.touched[groups]]]
        kinds += [groups, np.array([0, len(self.keys) - 1]), lasts]
        if len(groups) < 2:
            kinds.append(np.flatnonzero(self.indices[:, -1] % step == 0))
        for places in kinds:
            yield from places[:: len(places) // 32 + 1].tolist()


@dataclass(frozen=True, eq=False)
class Placement:
    rows: Axis
    columns: Axis
    # The dimensions that are not drawn, since every lane has the same index in them.
    fixed: dict[int, int]

    def rectangles(self, indices: np.ndarray, values: np.ndarray) -> list[tuple[int, Rectangle]]:
        """Cover exactly the cells at `indices`, with a value for each rectangle. A cell takes its largest value.

        Neighbouring cells with equal values are joined, but never across a cut or a cell that is not listed.
        """
        if not len(indices):
            return []
        cells = self.rows.find(indices) * len(self.columns.keys) + self.columns.find(indices)
        order = np.lexsort((values, cells))
        order = order[np.append(np.diff(cells[order]) > 0, True)]
        (rows, columns), values = np.divmod(cells[order], len(self.columns.keys)), values[order]
        joins = (np.diff(rows) == 0) & (np.diff(self.columns.keys[columns]) == 1) & (np.diff(values) == 0)
        firsts = np.flatnonzero(np.append(True, ~joins))
        widths = np.diff(firsts, append=len(order))
        rows, columns, values = rows[firsts], columns[firsts], values[firsts]

        order = np.lexsort((rows, values, widths, columns))
        rows, columns, values, widths = rows[order], columns[order], values[order], widths[order]
        joins = (np.diff(self.rows.keys[rows]) == 1) & ~np.diff([columns, values, widths]).any(0)
        firsts = np.flatnonzero(np.append(True, ~joins))
        heights = np.diff(firsts, append=len(order))
        left, top = self.columns.starts[columns[firsts]], self.rows.starts[rows[firsts]]
        found = zip(
            top.tolist(), left.tolist(), widths[firsts].tolist(), heights.tolist(), values[firsts].tolist(), strict=True
        )
        return [(value, (left, top, width, height)) for top, left, width, height, value in sorted(found)]


def place(view: View, indices: np.ndarray, surroundings: bool = True) -> Placement:
    """Lay out the part of a tensor that holds `indices`, of the shape [lanes, dimensions].

    With `surroundings`, the picture also has their neighbours and the tensor's ends, and the whole of a small tensor.
    """
    shape = view.tensor.shape
    origin = np.zeros((1, len(shape)), dtype=np.int64)
    low, high = (extreme(indices if len(indices) else origin, axis=0).tolist() for extreme in (np.min, np.max))
    ranges = [range(min(low[axis], 0), max(high[axis] + 1, size)) for axis, size in enumerate(shape)]
    shown = [axis for axis, size in enumerate(shape) if low[axis] < high[axis] or not 0 <= low[axis] < size]
    between = [shown.pop()] if view.has_gaps and len(shape) - 1 in shown else []
    others = [axis for axis in range(len(shape) - view.has_gaps) if axis not in shown]
    while len(shown) < 2 and others:
        shown = sorted([*shown, others.pop()])

    def touched(dimensions: Sequence[int]) -> np.ndarray:
        return np.unique(_keys(indices, dimensions, [ranges[axis] for axis in dimensions]))

    split = len(shown) - 1
    while split > 1 and len(touched(shown[:split])) > _MANY_ROWS and len(touched(shown[split - 1 :])) <= _MANY_COLUMNS:
        split -= 1

    def axis_of(dimensions: Sequence[int], few: int) -> Axis:
        sizes, spans = tuple(shape[axis] for axis in dimensions), tuple(ranges[axis] for axis in dimensions)
        keys = touched(dimensions)
        corners = np.array([[0] * len(shape), [max(size - 1, 0) for size in shape]])
        ends = _keys(corners, dimensions, spans)
        group = len(spans[-1]) if len(spans) > 1 else 1
        kept = _crop(keys, ends, few, group) if surroundings or not len(keys) else _fill_small_gaps(keys, 1)
        title = " · ".join(view.names[axis] for axis in dimensions)
        return Axis(title, tuple(dimensions), sizes, spans, kept, np.isin(kept, keys))

    fixed = {axis: low[axis] for axis in others}
    return Placement(axis_of(shown[:split], _FEW_ROWS), axis_of(shown[split:] + between, _FEW_COLUMNS), fixed)


def _keys(indices: np.ndarray, dimensions: Sequence[int], ranges: Sequence[range]) -> np.ndarray:
    keys = np.zeros(indices.shape[:-1], dtype=np.int64)
    for axis, each in zip(dimensions, ranges, strict=True):
        keys = keys * len(each) + (indices[..., axis] - each.start)
    return keys


def _crop(touched: np.ndarray, ends: np.ndarray, few: int, group: int) -> np.ndarray:
    """The keys to show. `group` is the number of keys that share their outer indices, such as the tokens of a page."""
    wanted = np.union1d(touched, ends)
    first, last = int(wanted[0]), int(wanted[-1])
    if last - first < max(min(few, few * (len(touched) + 1) // 5), 3 * len(touched)):
        return np.arange(first, last + 1)
    groups = np.unique(touched // group)
    if group > 1 and 0 < len(groups) * group <= max(few, 3 * len(touched)):
        return np.union1d(groups[:, None] * group + np.arange(group), ends)
    n_runs = int((np.diff(wanted) > 1).sum()) + 1
    # Neighbours show that a run of lanes ends. With many runs they would crowd out the lanes themselves.
    margin = max(len(touched), few // 3) // (4 * n_runs)
    edges = np.concatenate([wanted[ends_of_runs] for ends_of_runs in _ends_of_runs(wanted, np.full(len(wanted), True))])
    near = np.clip(edges[:, None] + np.arange(-margin, margin + 1), first, last)
    return _fill_small_gaps(np.union1d(wanted, near), max(2, margin))


def _fill_small_gaps(keys: np.ndarray, largest: int) -> np.ndarray:
    gaps = np.diff(keys, append=keys[-1] + 1)
    counts = np.where(gaps <= largest + 1, gaps, 1)
    return np.repeat(keys - (counts.cumsum() - counts), counts) + np.arange(counts.sum())


def _ends_of_runs(keys: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of the first and of the last key in each run of consecutive keys that are chosen."""
    joined = chosen[1:] & chosen[:-1] & (np.diff(keys) == 1)
    return np.flatnonzero(chosen & ~np.append(False, joined)), np.flatnonzero(chosen & ~np.append(joined, False))
