"""The two sides of a race on their tensor: two programs, or two threads of one block."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from kernellib.audit.model.traces import RaceTrace, WitnessTrace
from kernellib.viz.drawing import lane_words as words
from kernellib.viz.drawing import witnesses
from kernellib.viz.drawing.indices import AxisNames, View
from kernellib.viz.drawing.placement import Placement, place
from kernellib.viz.drawing.plots import Box, Plot, Scene, cut_legend

# The paint of what the first side alone touches, the second alone, and both.
PAINTS = ("tint-0", "tint-2", "clash")


@dataclass(frozen=True, eq=False)
class _Side:
    trace: WitnessTrace
    # The elements that it touches, as offsets in the first side's tensor, and the thread that touches each.
    offsets: np.ndarray
    threads: np.ndarray

    @property
    def of_the_witness(self) -> np.ndarray:
        return self.offsets[self.threads == self.trace.thread]

    @property
    def verb(self) -> str:
        if self.trace.is_copy:
            return "copies to" if self.trace.lanes.access.operation == "store" else "copies from"
        return words.VERBS[self.trace.lanes.access.operation][0]

    @property
    def participle(self) -> str:
        return words.VERBS[self.trace.lanes.access.operation][1]

    @property
    def when(self) -> str:
        return f"on line {self.trace.lanes.access.source.line}{witnesses.iterations(self.trace.lanes.iterations)}"

    @property
    def thread(self) -> str:
        return f"thread {witnesses.thread_name(self.trace.thread, self.trace.block)}"


def race_scene(trace: RaceTrace, axes: AxisNames = None) -> Scene:
    first, second = (_side(each, trace.first) for each in (trace.first, trace.second))
    if trace.first.lanes.program != trace.second.lanes.program:
        return _two_programs(first, second, witnesses.view_for(trace.first.lanes, axes))
    width, height, _ = trace.first.block
    view = witnesses.view_for(trace.first.lanes, axes, row=width if height > 1 else witnesses.WARP)
    return _two_threads(first, second, view, witnesses.element_name(trace.first.lanes, trace.race.offset_bytes))


def _side(trace: WitnessTrace, first: WitnessTrace) -> _Side:
    """Two views of one storage differ in where the storage starts."""
    shift_bytes = first.lanes.first_offset * first.lanes.itemsize - trace.lanes.first_offset * trace.lanes.itemsize
    offsets, owners = witnesses.elements_of(trace.vectors, first.lanes.itemsize, shift_bytes)
    return _Side(trace, offsets, np.array([it.thread for it in trace.vectors])[owners])


def _two_programs(first: _Side, second: _Side, view: View) -> Scene:
    offsets = np.union1d(first.offsets, second.offsets)
    kinds = np.isin(offsets, first.offsets) + 2 * np.isin(offsets, second.offsets) - 1
    indices, programs = view.locate(offsets), [side.trace.lanes.program for side in (first, second)]
    n_axes = max(axis + 1 for program in programs for axis, index in enumerate(program) if index)
    one, other = (words.program_name(program, n_axes) for program in programs)
    labels, placement = (one, other, "both"), place(view, indices)
    boxes = [Box(PAINTS[kind], *where, labels[kind]) for kind, where in placement.rectangles(indices, kinds)]
    plot = Plot(witnesses.caption(first.trace, view, placement), placement, boxes)

    counts, name = np.bincount(kinds, minlength=3).tolist(), view.tensor.name
    common = words.count(counts[2], "element")
    if first.verb == second.verb:
        found = f"programs {one} and {other} both {first.verb.removesuffix('s')} {common} of {name}"
        both = f"{first.participle} by both"
    else:
        found = f"program {one} {first.verb} {common} of {name} that program {other} {second.verb}"
        both = f"{first.participle} by {one} and {second.participle} by {other}"
    texts = (f"{first.participle} by program {one} alone", f"{second.participle} by program {other} alone", both)
    lines = zip(PAINTS, texts, counts, strict=True)
    legend = [(paint, f"{text}: {words.count(number, 'element')}") for paint, text, number in lines if number]
    heading = f"program {one} {first.verb} {name} {first.when}, and program {other} {second.verb} "
    heading += f"{_name_of(second, first)} {second.when}{witnesses.left_out(first.trace, second.trace)}"
    return Scene(f"{found}, and nothing orders the two", heading, [plot], legend + cut_legend(plot))


def _name_of(second: _Side, first: _Side) -> str:
    one, other = (side.trace.lanes.access.tensor for side in (first, second))
    return "it" if one == other else f"the same memory, as {other},"


def _two_threads(first: _Side, second: _Side, view: View, element: str) -> Scene:
    common = np.intersect1d(first.of_the_witness, second.of_the_witness)
    placement = place(view, view.locate(np.union1d(first.offsets, second.offsets)))
    numbered = partial(_numbered_by_thread, view=view, placement=placement, common=common)
    plots = [
        numbered(first, PAINTS[0], f"The thread that {first.verb} each element {first.when}"),
        numbered(second, PAINTS[1], f"The thread that {second.verb} each element {second.when}"),
    ]
    if first.trace.is_copy != second.trace.is_copy:
        copy, other = (first, second) if first.trace.is_copy else (second, first)
        whose = "its own copy" if copy.thread == other.thread else f"the copy by {copy.thread}"
        found = f"{other.thread} {other.verb} {element}, and nothing orders that with {whose}"
    else:
        at = [witnesses.iterations(side.trace.lanes.iterations) for side in (first, second)]
        at = at if at[0] != at[1] else ["", ""]
        found = f"{first.thread} {first.verb} {element}{at[0]} and {second.thread} {second.verb} it{at[1]}"
        found += ", and nothing orders the two"

    who = f"{first.thread} twice" if first.thread == second.thread else f"both {first.thread} and {second.thread}"
    texts = {
        PAINTS[0]: f"{first.participle} by another thread",
        PAINTS[1]: f"{second.participle} by another thread",
        "clash": f"touched by {who}: {words.count(len(common), 'element')}",
        "first": "the witness's other elements",
    }
    used = {box.paint for plot in plots for box in plot.boxes}
    legend = [(paint, text) for paint, text in texts.items() if paint in used]
    heading = f"{witnesses.caption(first.trace, view, placement)}; program "
    heading += words.program_name(first.trace.lanes.program) + witnesses.left_out(first.trace, second.trace)
    return Scene(found, heading, plots, legend + cut_legend(plots[0]))


def _numbered_by_thread(
    side: _Side, paint: str, caption: str, *, view: View, placement: Placement, common: np.ndarray
) -> Plot:
    """Where threads share an element, the witness's shows, or else the lowest."""
    last, witness = int(side.threads.max()), side.trace.thread
    values = np.where(side.threads == witness, last + 1 + np.isin(side.offsets, common), last - side.threads)
    boxes = [
        Box(("first", "clash")[value - last - 1], *where, str(witness))
        if value > last
        else Box(paint, *where, str(last - value))
        for value, where in placement.rectangles(view.locate(side.offsets), values)
    ]
    return Plot(caption, placement, boxes, row_height=13 if len(placement.rows.keys) <= 32 else 7, most_height=320)
