"""From offsets to the indices of a tensor. An index may lie outside the tensor, but always adds up to its offset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernellib.stepping.access import Tensor
from kernellib.viz.drawing.tile import Tile, is_masked

# The names of a tensor's dimensions, or those of several tensors by name.
AxisNames = Sequence[str] | Mapping[str, Sequence[str]] | None


@dataclass(frozen=True)
class View:
    """The dimensions along which a tensor's addresses change, with their names."""

    tensor: Tensor
    names: tuple[str, ...]
    # What a reader has to know about the dimensions that were left out or rearranged.
    remark: str = ""
    # Whether a last dimension was added for the memory between two elements, as in x[::2].
    has_gaps: bool = False

    def locate(self, offsets: np.ndarray) -> np.ndarray:
        indices, _ = self.tensor.locate(offsets)
        if self.has_gaps:
            indices[..., -1] = offsets - indices @ np.array(self.tensor.strides)
        return indices

    def holds(self, indices: np.ndarray) -> np.ndarray:
        return np.all((indices >= 0) & (indices < self.tensor.shape), axis=-1)


def view_of(tiles: Sequence[Tile], axes: AxisNames = None) -> View:
    tensor = tiles[0].tensor
    names = _names(tensor, axes)
    moving = [axis for axis, size in enumerate(tensor.shape) if size > 1 and tensor.strides[axis]]
    repeated = [names[axis] for axis, size in enumerate(tensor.shape) if size > 1 and not tensor.strides[axis]]
    remark = f"the same for every {' and '.join(repeated)}" if repeated else ""

    def reshaped(shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        return replace(tensor, shape=tuple(shape), strides=tuple(strides))

    if 0 in tensor.shape or not moving:
        return View(reshaped([0 if 0 in tensor.shape else 1], [1]), names[-1:] or ("element",), remark)
    shape, strides = [tensor.shape[axis] for axis in moving], [tensor.strides[axis] for axis in moving]
    reach, overlaps = 0, False
    for stride, size in sorted(zip(strides, shape, strict=True)):
        overlaps |= stride <= reach
        reach += (size - 1) * stride
    if overlaps:
        return View(reshaped([reach + 1], [1]), ("offset",), "drawn as memory, since its dimensions interleave")
    if len(tensor.shape) == 1 and strides == [1] and (row := _row_length(tiles[0])) and shape[0] % row == 0:
        return View(reshaped([shape[0] // row, row], [row, 1]), ("row", "column"), f"drawn in rows of {row:,}")
    names = tuple(names[axis] for axis in moving)
    if min(strides) > 1:
        return View(reshaped([*shape, 1], [*strides, 1]), (*names, "elements after it"), remark, has_gaps=True)
    return View(reshaped(shape, strides), names, remark)


def lane_indices(view: View, tile: Tile) -> np.ndarray:
    """The index of each element of each lane, in the shape [*tile, width, dimensions].

    A lane that is not masked is where its address is. So is a masked lane, in a sense, but the 101st lane of a row of
    100 is meant as column 100 and not as column 0 of the next row. So it continues the line of its live neighbours.
    """
    offsets = tile.elements(tile.offsets)
    indices = view.locate(offsets)
    active = np.broadcast_to(~is_masked(tile.codes)[..., None], offsets.shape)
    if active.all():
        return indices
    lines = [axis for axis in reversed(range(offsets.ndim)) if offsets.shape[axis] > 1]
    placed = active.copy()
    placed.flat[0] |= not active.any()
    # The second round serves rows with no live lane at all, as in a gather. They start where their address is.
    for axis, from_start in [(axis, False) for axis in lines] + [(axis, True) for axis in lines[:2]]:
        if not placed.all():
            arrays = (np.moveaxis(each, axis, 0) for each in (offsets, indices, active, placed))
            _continue_lines(view.tensor.strides, from_start, *arrays)
    return indices


def _continue_lines(
    strides: Sequence[int],
    from_start: bool,
    offsets: np.ndarray,
    indices: np.ndarray,
    active: np.ndarray,
    placed: np.ndarray,
) -> None:
    """Along the first axis, place lanes beside the nearest one that is placed. Updates `indices` and `placed`."""
    steps = np.diff(offsets, axis=0)
    sizes, counts = np.unique(steps[steps != 0], return_counts=True)
    step = int(sizes[counts.argmax()]) if len(sizes) else 1
    stride = max((stride for stride in strides if stride <= abs(step)), default=0)
    if not stride or step % stride:
        return
    dimension = list(strides).index(stride)
    linked = (steps == step) | (steps == 0)
    if (linked & active[1:] & active[:-1] & (np.diff(indices[..., dimension], axis=0) != steps // stride)).any():
        return  # Live lanes run on into the next row, so this tile treats the tensor as flat.
    starts = np.concatenate([np.ones_like(linked[:1]), ~linked])
    line = starts.cumsum(0)
    place = np.indices(offsets.shape)[0]
    anchors = placed | starts if from_start else placed
    before = np.maximum.accumulate(np.where(anchors, place, 0))
    after = np.minimum.accumulate(np.where(anchors, place, len(place) - 1)[::-1])[::-1]
    for nearest in (before, after):
        chosen = ~placed & np.take_along_axis(anchors, nearest, 0) & (np.take_along_axis(line, nearest, 0) == line)
        continued = np.take_along_axis(indices, nearest[..., None], 0)
        continued[..., dimension] += (offsets - np.take_along_axis(offsets, nearest, 0)) // stride
        indices[chosen] = continued[chosen]
        placed |= chosen


def _row_length(tile: Tile) -> int | None:
    """The row stride of a two-dimensional tile, which tells how a kernel reads a tensor that was passed flat."""
    offsets = tile.intended_offsets.squeeze()
    if offsets.ndim != 2 or not offsets.size:
        return None
    steps = sorted((np.unique(np.diff(offsets, axis=axis)).tolist() for axis in (0, 1)), key=max)
    return steps[1][0] if steps[0] == [tile.width] and len(steps[1]) == 1 and steps[1][0] > tile.width else None


def _names(tensor: Tensor, axes: AxisNames) -> tuple[str, ...]:
    given = axes.get(tensor.name) if isinstance(axes, Mapping) else axes
    if given is None:
        usual = {1: ("element",), 2: ("row", "column")}
        return usual.get(len(tensor.shape), tuple(f"dim {axis}" for axis in range(len(tensor.shape))))
    names = (given,) if isinstance(given, str) else tuple(given)
    if len(names) != len(tensor.shape):
        raise ValueError(
            f"axes has {len(names)} names, but {tensor.name} has the shape {tensor.shape}; give one name for each "
            f"dimension, or name each tensor's axes as in {{{tensor.name!r}: (...)}}"
        )
    return names
