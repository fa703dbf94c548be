"""The lanes of one access, and where in memory they point."""

import sys
from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Polygon, Rectangle

from kernellib.audit.findings import Lane, LaneState, LaneTrace
from kernellib.viz._lane_layout import MARKS, Layout, conclusion, gravity, lay_out
from kernellib.viz.style import GREY, INK, PALE, new_figure, picture

__all__ = ["draw_lanes", "draw_offsets"]

# The bottom and the top of each part of a row.
_STRIP, _MEMORY = (0.74, 1.0), (0.26, 0.40)
_LIVE: dict[LaneState, str] = {"live": "o", "out-of-range": "X", "wrapped": "v"}


@picture
def draw_lanes(traces: Mapping[str, LaneTrace], title: str | None = None) -> Figure:
    """One row for each labelled trace. The default title says what happens in the worst of them."""
    if not traces:
        raise ValueError("traces is empty; give at least one label with its trace")
    worst = max(traces, key=lambda label: gravity(traces[label]))
    found = conclusion(traces[worst])
    found = f"{worst}: {found}" if len(traces) > 1 else found[0].upper() + found[1:]
    figure = new_figure(title or found, 0.45 + 1.9 * len(traces))
    figure.set_layout_engine("constrained", h_pad=0.09)
    for axes, (label, trace) in zip(figure.subplots(len(traces), squeeze=False)[:, 0], traces.items(), strict=True):
        layout = lay_out(trace)
        axes.set_title(label, fontweight="bold", parse_math=False)
        axes.set_title(layout.heading, loc="right", color=GREY, fontsize=9, parse_math=False)
        _draw_row(axes, layout)
    return figure


@picture
def draw_offsets(traces: Mapping[int, LaneTrace], index_name: str) -> Figure:
    """One lane's offset against an index, such as a row or a slot: the lane that wraps first, or else the furthest."""
    live = {index: [lane for lane in traces[index].lanes if lane.state in _LIVE] for index in sorted(traces)}
    wrapped = (place for every in live.values() for place, lane in enumerate(every) if lane.state == "wrapped")
    chosen = next(wrapped, sys.maxsize)
    lanes = {index: every[min(chosen, len(every) - 1)] for index, every in live.items() if every}
    if not lanes:
        raise ValueError("traces has no live lane; give at least one trace that has")
    tensor = next(iter(traces.values())).access.tensor
    first = next((index for index, lane in lanes.items() if lane.state == "wrapped"), None)
    title = (
        f"No offset into {tensor} wraps"
        if first is None
        else f"The offset into {tensor} wraps from {index_name} {first:,}"
    )
    figure = new_figure(title, 3.6)
    panels = figure.subplots(
        1, 1 if first is None else 2, squeeze=False, width_ratios=[1] if first is None else [3, 2]
    )[0]
    _plot_offsets(panels[0], lanes, index_name)
    panels[0].set_ylabel(f"offset into {tensor} (billions of elements)", parse_math=False)
    panels[0].legend(loc="lower right" if first is None else "lower left")
    panels[0].locator_params(axis="x", nbins=5)
    if first is not None:
        near = {index: lane for index, lane in lanes.items() if -2 <= index - first <= 1}
        _plot_offsets(panels[1], near, index_name)
        panels[1].set(title="The last good and the first bad", xticks=list(near), xlim=(first - 2.5, first + 1.5))
        panels[1].sharey(panels[0])
        for index in {first - 1, first} & set(near):
            place = (index, near[index].offset / 1e9)
            panels[1].annotate(f"{near[index].offset:,}", place, (0, 8), textcoords="offset points", ha="center")
    return figure


def _plot_offsets(axes: Axes, lanes: Mapping[int, Lane], index_name: str) -> None:
    intended = [lane.intended_offset / 1e9 for lane in lanes.values()]
    axes.plot(list(lanes), intended, color=GREY, linewidth=1, label="intended")
    axes.axhline(2**31 / 1e9, color=INK, linewidth=0.8, linestyle="--", label="$2^{31}$")
    axes.axhline(0, color=PALE, zorder=0)
    for state, marker in _LIVE.items():
        points = {index: lane.offset / 1e9 for index, lane in lanes.items() if lane.state == state}
        if points:
            axes.plot(
                list(points),
                list(points.values()),
                marker,
                color=MARKS[state].colour,
                markersize=5,
                label=MARKS[state].label,
            )
    axes.set_xlabel(index_name, parse_math=False)
    axes.xaxis.set_major_formatter("{x:,.0f}")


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
