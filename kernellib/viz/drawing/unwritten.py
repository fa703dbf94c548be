"""What is written of a tensor and what is not, under the elements that one program reads."""

import math

import numpy as np

from kernellib.audit.model.findings import Unwritten
from kernellib.audit.model.regions import Region
from kernellib.audit.model.traces import WitnessTrace
from kernellib.viz.drawing import lane_words as words
from kernellib.viz.drawing import witnesses
from kernellib.viz.drawing.indices import AxisNames, View
from kernellib.viz.drawing.placement import Placement, place
from kernellib.viz.drawing.plots import Box, Plot, Scene, cut_legend

# A tensor of up to this many elements is drawn whole. Of a larger one, the part around the load is.
_WHOLE = 4096
# By 2 * is_unwritten + is_read. What is neither written nor read keeps the tensor's own pale colour.
_MARKS = (
    ("tint-0", "written or possibly written"),
    ("live", "written or possibly written, and read here"),
    ("tensor", "unwritten"),
    ("clash", "unwritten, and read here"),
)


def unwritten_scene(trace: WitnessTrace, unwritten: Unwritten, axes: AxisNames = None) -> Scene:
    lanes = trace.lanes
    view = witnesses.view_for(lanes, axes, row=witnesses.WARP if trace.is_shared else None)
    read = np.unique(witnesses.elements_of(trace.vectors, lanes.itemsize)[0])
    shape, around = view.tensor.shape, view.locate(read)
    is_whole = math.prod(shape) <= _WHOLE
    if is_whole:
        around = np.concatenate([around, np.indices(shape).reshape(len(shape), -1).T])
    placement = place(view, around)
    offsets = np.union1d(_offsets_shown(view, placement), read)
    kinds = 2 * _meets(unwritten.boxes, offsets, lanes.itemsize) + np.isin(offsets, read)
    rectangles = placement.rectangles(view.locate(offsets), kinds)
    boxes = [Box(_MARKS[kind][0], *where) for kind, where in rectangles if _MARKS[kind][0] != "tensor"]
    plot = Plot(witnesses.caption(trace, view, placement), placement, boxes)

    counts = np.bincount(kinds, minlength=len(_MARKS)).tolist()
    legend = [
        (paint, f"{text}: {words.count(number, 'element')}{'' if is_whole or kind % 2 else ' of those shown'}")
        for kind, ((paint, text), number) in enumerate(zip(_MARKS, counts, strict=True))
        if number
    ]
    access, program = lanes.access, f"program {words.program_name(lanes.program)}"
    found = f"{program} {words.VERBS[access.operation][0]} {words.count(counts[3], 'element')} of {access.tensor} "
    found += f"that {'none of its threads' if trace.is_shared else 'nothing'} has written"
    heading = f"{access.operation} on line {access.source.line}, {program}{witnesses.iterations(lanes.iterations)}"
    return Scene(found, heading + witnesses.left_out(trace), [plot], legend + cut_legend(plot))


def _offsets_shown(view: View, placement: Placement) -> np.ndarray:
    strides = np.array(view.tensor.strides)
    rows, columns = (
        axis.indices[axis.inside] @ strides[list(axis.dimensions)] for axis in (placement.rows, placement.columns)
    )
    return (rows[:, None] + columns).ravel() + sum(index * strides[axis] for axis, index in placement.fixed.items())


def _meets(region: Region, offsets: np.ndarray, itemsize: int) -> np.ndarray:
    """Whether the region holds any byte of each element. The offsets are sorted."""
    every_byte = (offsets[:, None] * itemsize + np.arange(itemsize)).ravel()
    found = np.zeros(len(every_byte), dtype=bool)
    for box in region:
        near = slice(*np.searchsorted(every_byte, (box.start, box.end)))
        places = every_byte[near] - box.start
        is_inside = np.ones(len(places), dtype=bool)
        for stride, size in reversed(box.axes):
            indices, places = np.divmod(places, stride)
            is_inside &= indices < size
        found[near] |= is_inside & (places < box.length)
    return np.asarray(found.reshape(-1, itemsize).any(-1))
