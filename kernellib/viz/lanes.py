"""The lanes of one access, and where in memory they point."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Polygon, Rectangle

from kernellib.audit.findings import LaneState, LaneTrace
from kernellib.viz._lane_layout import MARKS, Layout, conclusion, gravity, lay_out
from kernellib.viz.style import GREY, INK, PALE, new_figure, picture

__all__ = ["draw_lanes"]

# The bottom and the top of each part of a row.
_STRIP, _MEMORY = (0.74, 1.0), (0.26, 0.40)


@picture
def draw_lanes(traces: Mapping[str, LaneTrace], title: str | None = None) -> Figure:
    """One row for each labelled trace. The default title says what happens in the worst of them."""
    if not traces:
        raise ValueError("traces is empty; give at least one label with its trace")
    worst = max(traces, key=lambda label: gravity(traces[label]))
    figure = new_figure(title or f"{worst}: {conclusion(traces[worst])}", 0.4 + 1.75 * len(traces))
    for axes, (label, trace) in zip(figure.subplots(len(traces), squeeze=False)[:, 0], traces.items(), strict=True):
        layout = lay_out(trace)
        axes.set_title(label, fontweight="bold", parse_math=False)
        axes.set_title(layout.heading, loc="right", color=GREY, fontsize=9, parse_math=False)
        _draw_row(axes, layout)
    return figure


def _paint(state: LaneState) -> dict:
    return {"facecolor": MARKS[state].colour, "hatch": MARKS[state].hatch, "edgecolor": "white", "linewidth": 0}


def _box(span: tuple[float, float], height: tuple[float, float], **style: object) -> Rectangle:
    return Rectangle((span[0], height[0]), span[1] - span[0], height[1] - height[0], **style)  # type: ignore[arg-type]


def _draw_row(axes: Axes, layout: Layout) -> None:
    axes.set(xlim=(-0.075, 1.002), ylim=(0, 1))
    axes.set_axis_off()
    axes.plot([0, 1], [sum(_MEMORY) / 2] * 2, color=GREY, linewidth=0.8, linestyle=":", zorder=0)
    axes.add_patch(_box(layout.tensor, _MEMORY, facecolor=PALE, linewidth=0))
    for stretch in layout.stretches:
        axes.add_patch(_box(stretch.strip, _STRIP, **_paint(stretch.state)))
        axes.add_patch(_box(stretch.memory, _MEMORY, **_paint(stretch.state)))
        if layout.draws_bands:
            corners = [(x, _STRIP[0]) for x in stretch.strip] + [(x, _MEMORY[1]) for x in reversed(stretch.memory)]
            axes.add_patch(Polygon(corners, facecolor=MARKS[stretch.state].colour, alpha=0.18, linewidth=0))
    axes.add_patch(_box(layout.tensor, _MEMORY, fill=False, edgecolor=INK, linewidth=0.8))
    axes.vlines(layout.cell_borders, *_STRIP, color="white", linewidth=0.6)
    for name, height in (("lanes", _STRIP), ("memory", _MEMORY)):
        axes.text(-0.075, sum(height) / 2, name, va="center", color=GREY)
    on_right = layout.tensor[0] > 0.5
    alignment = "right" if on_right else "left"
    axes.text(layout.tensor[on_right], 0.21, layout.tensor_label, va="top", ha=alignment, fontsize=9, parse_math=False)
    handles = [Patch(label=text, **_paint(state)) for state, text in layout.states.items()]
    long_lines = any(len(text) > 55 for text in layout.states.values())
    options = {"ncols": 1 if long_lines else 2, "fontsize": 9, "borderpad": 0, "borderaxespad": 0}
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(0.07, 0.03), **options)
