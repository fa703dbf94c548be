"""Lanes on their tensor, as a scene that a figure or an explorer can draw."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from kernellib.stepping.access import STATES
from kernellib.viz.drawing import lane_words as words
from kernellib.viz.drawing.indices import AxisNames, View, lane_indices, view_of
from kernellib.viz.drawing.placement import Placement, place
from kernellib.viz.drawing.plots import LINE, NARROW, Box, Plot, Scene, cut_legend
from kernellib.viz.drawing.tile import LIVE, MASKED, MASKED_OUTSIDE, OUTSIDE, WRAPPED, Lanes, Tile, as_tiles

# Where lanes share an element, the one that comes later here is seen. A lane that runs hides one that is masked.
_LAYERS = [MASKED, MASKED_OUTSIDE, LIVE, OUTSIDE, WRAPPED]
_LAYER_OF_CODE = np.argsort(_LAYERS)
# A trace has no tile, so only a small one is worth showing lane by lane.
_MOST_LANES_IN_A_STRIP = 512
# If a tile points at more pages or rows than this, there is no room to name them.
_MOST_TARGETS = 64


def scene_of(lanes: Lanes | Iterable[Lanes], axes: AxisNames = None) -> Scene:
    """One picture of accesses or traces, which all touch one tensor."""
    tiles = as_tiles(lanes)
    if len(tensors := {tile.tensor for tile in tiles}) != 1:
        raise ValueError(f"a picture needs accesses to one tensor, and these touch {len(tensors)}")
    return scene_of_tiles(tiles, axes)


def scene_of_tiles(tiles: Sequence[Tile], axes: AxisNames = None) -> Scene:
    view = view_of(tiles, axes)
    n_dimensions = len(view.names)
    located = [lane_indices(view, tile) for tile in tiles]
    indices = np.concatenate([each.reshape(-1, n_dimensions) for each in located])
    codes = np.concatenate([tile.codes.ravel().repeat(tile.width) for tile in tiles])
    missed = [it.intended_offsets[(it.codes == WRAPPED) & (it.intended_offsets != it.offsets)] for it in tiles]
    meant = view.locate(
        np.concatenate([it.elements(offsets).ravel() for it, offsets in zip(tiles, missed, strict=True)])
    )

    placement = place(view, np.concatenate([indices, meant]))
    boxes = [
        Box("meant", *where, text="meant to go here")
        for _, where in placement.rectangles(meant, np.zeros(len(meant), dtype=int))
    ]
    painted = placement.rectangles(indices, _LAYER_OF_CODE[codes])
    # Faults come first, so that an explorer which cannot draw every box still has them.
    painted.sort(key=lambda rectangle: _LAYERS[rectangle[0]] < OUTSIDE)
    boxes += [Box(STATES[_LAYERS[layer]], *where) for layer, where in painted]
    on_tensor = Plot(words.caption(tiles[0].tensor, view, placement.fixed), placement, boxes)

    def n_beyond_the_edge(code: int) -> int:
        pairs = zip(tiles, located, strict=True)
        return sum(int(((tile.codes == code) & ~view.holds(each).all(-1)).sum()) for tile, each in pairs)

    n_outside_view = n_beyond_the_edge(LIVE)
    legend = words.legend(tiles, n_beyond_the_edge(MASKED))
    legend += [("meant", "where the lanes were meant to go")] if len(meant) else []
    in_order = _in_own_order(tiles[0], view, located[0][..., 0, :], placement) if len(tiles) == 1 else None
    worst = int(codes.max(initial=0))
    return Scene(
        conclusion=words.conclusion(tiles, n_outside_view),
        heading=words.heading(tiles),
        plots=[in_order, on_tensor] if in_order else [on_tensor],
        legend=legend + cut_legend(on_tensor),
        gravity=max(2 * worst, (2 * OUTSIDE - 1) * bool(n_outside_view)),
    )


def _in_own_order(tile: Tile, view: View, indices: np.ndarray, placement: Placement) -> Plot | None:
    """The tile by itself, if the tensor cannot show it: when lanes share elements, or visit them out of order."""
    if tile.codes.size < 2:
        return None
    rows, columns = placement.rows.find(indices), placement.columns.find(indices)
    cells = rows * len(placement.columns.keys) + columns
    shares = len(np.unique(cells)) < cells.size
    codes = tile.codes
    if tile.threads is not None and tile.instructions is not None:
        if not shares or cells.size > _MOST_LANES_IN_A_STRIP:
            return None
        order = np.lexsort((tile.intended_offsets.ravel(), tile.threads.ravel(), tile.instructions.ravel()))
        codes, indices = codes.ravel()[order], indices.reshape(cells.size, -1)[order]
        caption = "the lanes, thread by thread"
    elif shares or any((np.diff(cells, axis=axis) < 0).any() for axis in range(cells.ndim)):
        caption = f"the tile: {' x '.join(f'{size:,}' for size in codes.shape)} lanes, in their own order"
    else:
        return None

    # Each piece is labelled with the outermost index that tells the pieces apart, such as the page.
    indices = indices.reshape(codes.size, -1)
    drawn = placement.rows.dimensions + placement.columns.dimensions
    varying = [axis for axis in drawn if np.ptp(indices[:, axis])] or [drawn[-1]]
    targets, piece = np.unique(indices[:, varying[0]], return_inverse=True)
    is_labelled = len(targets) <= _MOST_TARGETS
    if not is_labelled and not np.ptp(codes):
        return None
    shape = codes.squeeze().shape
    names = {1: ("lane",), 2: ("tile row", "tile column")}.get(len(shape), [f"tile dim {n}" for n in range(len(shape))])
    lanes = np.indices(shape).reshape(len(shape), -1).T
    own = place(View(replace(view.tensor, shape=shape), tuple(names)), lanes)
    boxes = [
        Box(STATES[value % len(STATES)], *where, f"{targets[value // len(STATES)]:,}" * is_labelled)
        for value, where in own.rectangles(lanes, piece * len(STATES) * is_labelled + codes.ravel())
    ]
    plot, unit = Plot(caption, own, boxes, row_height=6, most_height=200), view.names[varying[0]]
    if not is_labelled:
        return plot
    named = [box._replace(text=f"{unit}{' =' * unit[-1:].isdigit()} {box.text}") for box in boxes]
    if all(box.fits_text(plot.size(2 * NARROW)[0] / own.columns.length, LINE) for box in named):
        return replace(plot, boxes=named)
    return replace(plot, caption=f"{caption}. A number is the {unit} that they point at")
