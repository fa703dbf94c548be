"""Which CUDA thread holds which element, from the auditor's traces of Triton, CuTe DSL or CUDA kernels."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from kernellib.audit.model.findings import LaneTrace
from kernellib.stepping.access import STATES
from kernellib.viz.drawing import lane_words as words
from kernellib.viz.drawing.indices import AxisNames, View, lane_indices, view_of
from kernellib.viz.drawing.placement import place
from kernellib.viz.drawing.plots import Box, Plot, Scene, cut_legend
from kernellib.viz.drawing.scene_figure import draw_scenes
from kernellib.viz.drawing.tile import LIVE, Tile, as_tiles, is_masked
from kernellib.viz.style import MARKS, TINTS, picture

__all__ = ["draw_threads"]

WARP = 32
# About the pixels that a figure leaves for a plot, and the cells whose numbers always fit into them.
_WIDTH, _CORNER_ROWS, _CORNER_COLUMNS = 730, 8, 32


@picture
def draw_threads(
    traces: LaneTrace | Mapping[str, LaneTrace], title: str | None = None, axes: AxisNames = None
) -> Figure:
    """The elements of one access, each with the number of the thread that holds it and the colour of its warp."""
    labelled = traces if isinstance(traces, Mapping) else {"": traces}
    if not labelled:
        raise ValueError("traces is empty; give at least one label with its trace")
    if not all(isinstance(trace, LaneTrace) for trace in labelled.values()):
        raise TypeError("threads are known only to the compiled kernel; pass a trace from audit.trace")
    scenes = [(str(label), thread_scene(trace, axes)) for label, trace in labelled.items()]
    found = "\n".join(f"{label}: {it.conclusion}" if label else words.sentence(it.conclusion) for label, it in scenes)
    return draw_scenes(title or found, scenes)


def thread_scene(trace: LaneTrace, axes: AxisNames = None) -> Scene:
    (tile,) = as_tiles(trace)
    assert tile.threads is not None
    view = view_of([tile], axes)
    indices = lane_indices(view, tile).reshape(-1, len(view.names))
    threads, codes = tile.threads.ravel(), tile.codes.ravel()
    first = int(threads[codes == LIVE].min(initial=threads.max(initial=0)))
    plot = _plot(view, indices, threads, codes, first)
    plots = [replace(plot, caption=words.caption(tile.tensor, view, plot.placement.fixed))]
    rows, columns = plot.placement.rows, plot.placement.columns
    width, height = plot.size(_WIDTH)
    if (codes == LIVE).any() and not plot.labelled(width / columns.length, height / rows.length):
        # The numbers do not fit, so the corner where the live lanes start is drawn again, larger.
        corner = np.full(len(codes), True)
        for axis, size in ((rows, _CORNER_ROWS), (columns, _CORNER_COLUMNS)):
            places = axis.find(indices)
            start = places[corner & (codes == LIVE)].min()
            corner &= (start <= places) & (places < start + size)
        plots.append(_plot(view, indices[corner], threads[corner], codes[corner], first))

    boxes = plot.boxes
    paints = {box.paint for box in boxes}
    warps = sorted({int(box.text) // WARP for box in boxes if box.text and box.paint != "first"})
    legend = [("first", f"thread {first}")] if "first" in paints else []
    for tint in dict.fromkeys(warp % len(TINTS) for warp in warps):
        own = [str(warp) for warp in warps if warp % len(TINTS) == tint]
        legend.append((f"tint-{tint}", f"warp{'s' * (len(own) > 1)} {', '.join(own)}"))
    legend += [(state, mark.label) for state, mark in MARKS.items() if state in paints]
    return Scene(_conclusion(tile), words.heading([tile]) + _remarks(tile), plots, legend + cut_legend(plot))


def _plot(view: View, indices: np.ndarray, threads: np.ndarray, codes: np.ndarray, first: int) -> Plot:
    placement = place(view, indices, surroundings=False)
    # A cell shows its largest value: a fault, else the lowest thread that is live there, else a masked lane.
    n_threads, codes = int(threads.max(initial=0)) + 1, codes.astype(int)
    values = np.select([is_masked(codes), codes == LIVE], [-codes, n_threads - threads], n_threads + codes)
    boxes = []
    for value, where in placement.rectangles(indices, values):
        if 0 < value <= n_threads:
            thread = n_threads - value
            boxes.append(
                Box("first" if thread == first else f"tint-{thread // WARP % len(TINTS)}", *where, str(thread))
            )
        else:
            boxes.append(Box(STATES[-value if value < 0 else value - n_threads], *where))
    few_rows = len(placement.rows.keys) <= 32
    return Plot("its first corner, enlarged", placement, boxes, row_height=13 if few_rows else 7, most_height=480)


def _conclusion(tile: Tile) -> str:
    assert tile.threads is not None
    assert tile.instructions is not None
    active, name = ~is_masked(tile.codes), tile.tensor.name
    if not active.any():
        return f"no thread touches {name} here"
    held = Counter(thread for thread, _ in set(zip(tile.threads[active], tile.offsets[active], strict=True)))
    vectors = Counter(zip(tile.threads[active], tile.instructions[active], strict=True))
    most = words.count(max(held.values()), "element")
    amount = most if len(set(held.values())) == 1 else f"up to {most}"
    who = f"each of {len(held):,} threads" if len(held) > 1 else f"thread {next(iter(held))} alone"
    at_once = words.count(max(vectors.values()) * tile.tensor.itemsize, "byte")
    return f"{who} {words.VERBS[tile.operation][0]} {amount} of {name}, {at_once} at a time"


def _remarks(tile: Tile) -> str:
    """How well the first warp's first instruction is coalesced, and whether threads hold copies."""
    assert tile.threads is not None
    assert tile.instructions is not None
    active = ~is_masked(tile.codes)
    if not active.any():
        return ""
    warp = active & (tile.threads // WARP == tile.threads[active].min() // WARP)
    offsets = np.unique(tile.offsets[warp & (tile.instructions == tile.instructions[warp].min())])
    n_pieces, nbytes = int((np.diff(offsets) > 1).sum()) + 1, len(offsets) * tile.tensor.itemsize
    text = f". One instruction of a warp covers {words.count(nbytes, 'byte')} in {words.count(n_pieces, 'piece')}."
    holders = Counter(offset for _, offset in set(zip(tile.threads[active], tile.offsets[active], strict=True)))
    if (copies := max(holders.values())) > 1:
        text += f" Up to {copies:,} threads hold the same element, and the lowest is shown."
    return text
