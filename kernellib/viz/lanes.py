"""The lanes of one access on its tensor, and the index at which an offset wraps."""

from collections.abc import Mapping

from kernellib.viz.drawing.indices import AxisNames
from kernellib.viz.drawing.tile import Lanes
from kernellib.viz.style import Picture
from kernellib.viz.thresholds import draw_offsets
from kernellib.viz.tiles import draw_tiles

__all__ = ["draw_lanes", "draw_offsets"]


def draw_lanes(traces: Mapping[str, Lanes], title: str | None = None, axes: AxisNames = None) -> Picture:
    """One panel for each labelled trace. The default title says what happens in the worst of them."""
    return draw_tiles(traces, title, axes)
