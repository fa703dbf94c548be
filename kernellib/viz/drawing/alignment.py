"""Each thread's vector on its tensor, by whether it starts at an address that its instruction allows."""

from kernellib.audit.model.traces import WitnessTrace
from kernellib.viz.drawing import lane_words as words
from kernellib.viz.drawing import witnesses
from kernellib.viz.drawing.indices import AxisNames
from kernellib.viz.drawing.placement import place
from kernellib.viz.drawing.plots import Box, Plot, Scene, cut_legend


def alignment_scene(trace: WitnessTrace, axes: AxisNames = None) -> Scene:
    lanes, view = trace.lanes, witnesses.view_for(trace.lanes, axes, row=witnesses.WARP)
    # Where vectors overlap, the later one shows.
    vectors = sorted(trace.vectors, key=lambda it: bool(it.remainder))
    offsets, owners = witnesses.elements_of(vectors, lanes.itemsize)
    indices = view.locate(offsets)
    placement = place(view, indices)
    boxes = [
        Box("clash" if vectors[owner].remainder else "tint-0", *where, f"byte {vectors[owner].offset_bytes:,}")
        for owner, where in placement.rectangles(indices, owners)
    ]
    caption = f"{witnesses.caption(trace, view, placement)}. A box is one thread's access, and says where it starts"
    plot = Plot(caption, placement, boxes, row_height=13)

    wrong = [it for it in vectors if it.remainder]
    own = next((it for it in wrong if it.thread == trace.thread), vectors[-1])
    found = f"thread {witnesses.thread_name(own.thread, trace.block)} {words.VERBS[lanes.access.operation][0]} "
    found += f"{words.count(own.nbytes, 'byte')} at {witnesses.element_name(lanes, own.offset_bytes)}, whose address "
    found += f"is {own.remainder} more than a multiple of {own.alignment}"
    counts = (len(vectors) - len(wrong), len(wrong))
    lines = zip(("tint-0", "clash"), ("aligned", "misaligned"), counts, strict=True)
    legend = [(paint, f"{text}: {number:,} access{'es' * (number > 1)}") for paint, text, number in lines if number]
    heading = f"{lanes.access.operation} on line {lanes.access.source.line}, program "
    heading += f"{words.program_name(lanes.program)}{witnesses.iterations(lanes.iterations)}{witnesses.left_out(trace)}"
    return Scene(found, heading, [plot], legend + cut_legend(plot))
