"""What the pictures of faults share: the tensor's view, the elements that threads touch, and who the witness is."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kernellib.audit.model.findings import LaneTrace
from kernellib.audit.model.traces import Vector, WitnessTrace
from kernellib.viz.drawing import lane_words as words
from kernellib.viz.drawing.indices import AxisNames, View, view_of
from kernellib.viz.drawing.placement import Placement
from kernellib.viz.drawing.tile import as_tiles

WARP = 32


def with_shape(trace: WitnessTrace, shape: Sequence[int] | None) -> WitnessTrace:
    return replace(trace, lanes=reshaped(trace.lanes, shape))


def reshaped(lanes: LaneTrace, shape: Sequence[int] | None) -> LaneTrace:
    """A shared array is flat in PTX, and so is a tensor that was passed flat. `shape` gives either its dimensions."""
    if shape is None:
        return lanes
    if lanes.strides != (1,) or math.prod(shape) != lanes.shape[0] or min(shape) < 1:
        raise ValueError(
            f"shape is {tuple(shape)}, but {lanes.access.tensor} has the shape {lanes.shape}, in elements of "
            f"{words.count(lanes.itemsize, 'byte')}; give a shape only for a flat array, and with as many elements"
        )
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return replace(lanes, shape=tuple(shape), strides=strides)


def view_for(lanes: LaneTrace, axes: AxisNames, row: int | None = None) -> View:
    """A flat array whose tile implies no rows is drawn in rows of `row` elements, if those divide it."""
    # Threads that hold copies of a small tile would hide its shape.
    once = {lane.intended_offset: lane for lane in sorted(lanes.lanes, key=lambda lane: -lane.thread)}
    view = view_of(as_tiles(replace(lanes, lanes=tuple(once.values()))), axes)
    (size, *others), is_dense = view.tensor.shape, view.tensor.strides == (1,)
    if others or not is_dense or not row or size <= row or size % row:
        return view
    tensor = replace(view.tensor, shape=(size // row, row), strides=(row, 1))
    return View(tensor, ("row", "column"), f"drawn in rows of {row:,}")


def caption(trace: WitnessTrace, view: View, placement: Placement) -> str:
    (tile,) = as_tiles(trace.lanes)
    where = f", in shared memory, {words.count(trace.lanes.itemsize, 'byte')} each" * trace.is_shared
    return words.caption(tile.tensor, view, placement.fixed) + where


def elements_of(vectors: Sequence[Vector], itemsize: int, shift_bytes: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The offset of each element that a vector covers wholly or in part, and the place of that vector in the list."""
    starts = np.array([it.offset_bytes + shift_bytes for it in vectors], dtype=np.int64)
    ends = starts + np.array([it.nbytes for it in vectors], dtype=np.int64)
    counts = -(-ends // itemsize) - starts // itemsize
    owners = np.repeat(np.arange(len(vectors)), counts)
    return starts[owners] // itemsize + np.arange(len(owners)) - (counts.cumsum() - counts)[owners], owners


def element_name(lanes: LaneTrace, offset_bytes: int) -> str:
    """Such as "x[3, 4]". Memory that the view does not hold is named by its byte."""
    (tile,) = as_tiles(lanes)
    index, is_inside = tile.tensor.locate(np.array(offset_bytes // lanes.itemsize))
    if not is_inside:
        return f"byte {offset_bytes:,} from the start of {tile.tensor.name}"
    name, place = tile.tensor.name, f"[{', '.join(map(str, index.tolist()))}]"
    # Dynamic shared memory has no name that could take an index.
    return f"element {place} of {name}" if " " in name else name + place


def thread_name(thread: int, block: Sequence[int]) -> str:
    """As in a report: a number, or a place in the block."""
    return words.program_name((thread % block[0], thread // block[0] % block[1], thread // (block[0] * block[1])))


def iterations(indices: Sequence[int]) -> str:
    return f" in iteration {', '.join(f'{index:,}' for index in indices)}" if indices else ""


def left_out(*traces: WitnessTrace) -> str:
    if not any(trace.n_left_out for trace in traces):
        return ""
    return ". Threads that depend on data which the witness does not give are left out."
