"""Makes accesses by hand, and reads back what a picture has painted."""

import numpy as np

from kernellib.audit.model.records import SourceLine
from kernellib.stepping import STATES, Access, Tensor

# Where lanes share an element, the later of these is the one that shows.
LAYERS = ["masked", "masked-out-of-range", "live", "out-of-range", "wrapped"]


def tensor(shape, strides=None, name="x", itemsize=4):
    strides = strides or [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    end = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return Tensor(name, tuple(shape), tuple(strides), "float32", itemsize, 0, end)


def access(on, offsets, mask=True, *, intended=None, program=0, operation="load", width=1):
    offsets = np.asarray(offsets, dtype=np.int64)
    intended = offsets if intended is None else np.asarray(intended)
    inside = (on.first_offset <= offsets) & (offsets + width <= on.end_offset)
    mask = np.broadcast_to(mask, offsets.shape)
    codes = np.select([mask & (offsets != intended), mask & inside, mask, inside], [4, 0, 3, 1], 2).astype(np.uint8)
    where = SourceLine("kernel.py", 7)
    return Access("kernel", (program, 0, 0), operation, on, where, "", 0, offsets, intended, codes, width)


def boxes_in_figure(axes):
    """Each filled rectangle as (paint, left, top, right, bottom), in cells."""
    return [
        (collection.get_gid(), *path.vertices.min(0), *path.vertices.max(0))
        for collection in axes.collections
        if collection.get_gid()
        for path in collection.get_paths()
    ]


def boxes_in_data(data, plot):
    across, down = plot.placement.columns.length / 100, plot.placement.rows.length / 100
    return [
        (paint, left * across, top * down, (left + width) * across, (top + height) * down)
        for paint, left, top, width, height, *_ in data["boxes"]
    ]


def cells(boxes, plot, paints=STATES):
    """The paint at the middle of each cell, by the cell's index in the tensor. No cell may be painted twice."""
    rows, columns, found = plot.placement.rows, plot.placement.columns, {}
    for paint, left, top, right, bottom in boxes:
        if paint not in paints:
            continue
        down = rows.indices[(top < rows.starts + 0.5) & (rows.starts + 0.5 < bottom)].tolist()
        across = columns.indices[(left < columns.starts + 0.5) & (columns.starts + 0.5 < right)].tolist()
        assert abs(len(down) - (bottom - top)) < 0.3, "a box reaches over a cut"
        assert abs(len(across) - (right - left)) < 0.3, "a box reaches over a cut"
        for row in down:
            for column in across:
                index = plot.placement.fixed | dict(
                    zip(rows.dimensions + columns.dimensions, row + column, strict=True)
                )
                key = tuple(index[axis] for axis in sorted(index))
                assert key not in found
                found[key] = paint
    return found


def assert_paints_exactly(found, strides, offsets, states):
    """Every painted cell has a lane in that state, and every lane has a cell, unless a graver lane hides it."""
    # The memory between strided elements is a last dimension, which is drawn only if a lane falls into it.
    painted = {(int(np.dot(index, strides[: len(index)])), state) for index, state in found.items()}
    lanes = set(zip(np.ravel(offsets).tolist(), np.ravel(states).tolist(), strict=True))
    assert painted <= lanes
    for offset, state in lanes - painted:
        assert any((offset, graver) in painted for graver in LAYERS[LAYERS.index(state) + 1 :]), (offset, state)
