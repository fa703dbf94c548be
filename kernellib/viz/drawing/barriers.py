"""The threads of a block, by whether they come to a barrier."""

from itertools import groupby

import numpy as np

from kernellib.audit.model.traces import BarrierTrace
from kernellib.stepping.access import Tensor
from kernellib.viz.drawing import lane_words as words
from kernellib.viz.drawing.indices import View
from kernellib.viz.drawing.placement import place
from kernellib.viz.drawing.plots import Box, Plot, Scene
from kernellib.viz.drawing.witnesses import WARP, iterations

_MARKS = {
    True: ("tint-0", "comes to the barrier"),
    False: ("clash", "does not come"),
    None: ("tensor", "depends on data that the witness does not give"),
}


def barrier_scene(trace: BarrierTrace) -> Scene:
    n_threads, n_warps = len(trace.arrives), -(-len(trace.arrives) // WARP)
    block = Tensor("block", (n_warps, min(WARP, n_threads)), (WARP, 1), "", 1, 0, n_threads)
    view, threads = View(block, ("warp", "place in the warp")), np.arange(n_threads)
    indices = np.stack(np.divmod(threads, WARP), -1)
    placement = place(view, indices)
    runs = [list(run) for _, run in groupby(range(n_threads), lambda it: (it // WARP, trace.arrives[it]))]
    labels = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    boxes = [
        Box(_MARKS[trace.arrives[runs[number][0]]][0], *where, labels[number])
        for number, where in placement.rectangles(indices, np.repeat(range(len(runs)), [len(run) for run in runs]))
    ]
    legend = [
        (paint, f"{text}: {words.count(trace.arrives.count(state), 'thread')}")
        for state, (paint, text) in _MARKS.items()
        if state in trace.arrives
    ]
    n_absent = trace.arrives.count(False)
    found = f"{'at least ' * (None in trace.arrives)}{n_absent:,} of {n_threads:,} threads "
    found += f"{'does' if n_absent == 1 else 'do'} not come to the barrier on line {trace.source.line}"
    if not n_absent:
        found = f"the data decides which threads come to the barrier on line {trace.source.line}"
    heading = f"program {words.program_name(trace.program)}{iterations(trace.iterations)}"
    return Scene(found, heading, [Plot("The block's threads, by number", placement, boxes, row_height=13)], legend)
