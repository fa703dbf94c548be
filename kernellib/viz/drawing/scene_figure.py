"""Draws scenes with matplotlib. Everything is placed in CSS pixels, as in an explorer."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.transforms import Affine2D, Transform

from kernellib.viz.drawing.plots import LETTER, LINE, SMALLEST_BORDERED, Box, Plot, Scene
from kernellib.viz.style import GREY, INK, MARKS, PALE, PURPLE, RED, TINTS, WIDTH_INCHES, new_figure, wrap_title

PIXELS_PER_INCH = 96
WIDTH, MARGIN = WIDTH_INCHES * PIXELS_PER_INCH, 7
QUIET = "#5c6773"
_MOST_SCENES = 24

_NO_OUTLINE: dict[str, Any] = {"linewidth": 0}
PAINTS: dict[str, dict[str, Any]] = {
    **{state: {"facecolor": mark.colour, "hatch": mark.hatch, "edgecolor": "white"} for state, mark in MARKS.items()},
    **{f"tint-{number}": {"facecolor": tint} for number, tint in enumerate(TINTS)},
    **{
        f"shared-{number}": {"facecolor": tint, "hatch": "oo", "edgecolor": "white"}
        for number, tint in enumerate(TINTS)
    },
    "clash": {"facecolor": RED, "hatch": "oo", "edgecolor": "white"},
    "first": {"facecolor": INK},
    "tensor": {"facecolor": PALE},
    "meant": {"facecolor": "#f7e9f1", "edgecolor": PURPLE, "linewidth": 1.4, "linestyle": "--"},
    "cut-rows": {"facecolor": "white", "edgecolor": GREY, "linewidth": 0.8, "linestyle": ":"},
}


@dataclass
class Page:
    """Collects what to draw, since the figure's height is known only at the end."""

    title: str
    steps: list[Callable[[Figure, Transform], object]] = field(default_factory=list)

    @property
    def top(self) -> float:
        return 16 + 19 * len(wrap_title(self.title).split("\n"))

    def write(self, text: str, left: float, top: float, width: float, **style: Any) -> float:
        """Wrap a text to `width`, and return the height that it takes."""
        letter = LETTER * (1.15 if style.get("fontweight") else 0.97)
        lines = textwrap.wrap(text, int(width / letter))
        style = {"va": "top", "fontsize": 9, "parse_math": False, **style}
        self.steps.append(lambda figure, pixels: figure.text(left, top, "\n".join(lines), transform=pixels, **style))
        return len(lines) * (LINE + 1)

    def add_axes(self, left: float, top: float, width: float, height: float, draw: Callable[[Axes], object]) -> None:
        def add(figure: Figure, _: Transform) -> None:
            total = figure.get_figheight() * PIXELS_PER_INCH
            draw(figure.add_axes((left / WIDTH, 1 - (top + height) / total, width / WIDTH, height / total)))

        self.steps.append(add)

    def add_legend(self, lines: Sequence[tuple[str, str]], left: float, top: float, width: float) -> float:
        x, y, tallest = left, top, 0.0
        for paint, text in lines:
            needed = 44 + len(text) * LETTER * 0.95
            if x > left and x + needed > left + width:
                x, y, tallest = left, y + tallest, 0
            swatch = Rectangle((x, y), 22, 11, **_NO_OUTLINE | PAINTS[paint])
            self.steps.append(lambda figure, pixels, it=swatch: figure.add_artist(it).set_transform(pixels))  # type: ignore[misc]
            tallest = max(tallest, self.write(text, x + 28, y, width - 28) + 3)
            x += needed
        return y + tallest - top

    def finish(self, height: float) -> Figure:
        figure = new_figure(self.title, height / PIXELS_PER_INCH)
        figure.set_layout_engine("none")
        figure.texts[0].set_y(1 - 7 / height)
        pixels = Affine2D().scale(1 / WIDTH, -1 / height).translate(0, 1) + figure.transFigure
        for step in self.steps:
            step(figure, pixels)
        return figure


def draw_scenes(title: str, scenes: Sequence[tuple[str, Scene]], two_across: bool = False) -> Figure:
    """A panel for each labelled scene. Panels go two across if asked to, or if they are narrow anyway."""
    if len(scenes) > _MOST_SCENES:
        raise ValueError(f"a figure holds {_MOST_SCENES} panels, and this needs {len(scenes)}; choose fewer tensors")
    narrow = all(_fits_half_the_width(plot) for _, scene in scenes for plot in scene.plots)
    across = 2 if len(scenes) > 1 and (narrow or two_across) else 1
    page, width = Page(title), WIDTH / across - 2 * MARGIN
    top = page.top
    for first in range(0, len(scenes), across):
        row = enumerate(scenes[first : first + across])
        top = max(_add_scene(page, *each, MARGIN + column * WIDTH / across, top, width) for column, each in row) + 16
    return page.finish(top - 12)


def _add_scene(page: Page, label: str, scene: Scene, left: float, top: float, width: float) -> float:
    if label and (len(label) * 1.2 + len(scene.heading) + 3) * LETTER < width > WIDTH / 2:
        page.write(scene.heading, left + width, top + 1, width, color=QUIET, ha="right")
        top += page.write(label, left, top, width, fontweight="bold", fontsize=10) + 4
    else:
        top += page.write(label, left, top, width, fontweight="bold", fontsize=10) + 2
        top += page.write(scene.heading, left, top, width, color=QUIET) + 2
    for plot in scene.plots:
        top += page.write(plot.caption, left, top, width) + 5
        margin = max(_left_margin(each) for each in scene.plots)
        size = plot.size(width - margin - 20)
        # A title that is longer than its axis stands above the row labels instead.
        title = plot.placement.rows.title
        upright = len(title) * LETTER <= size[1] + 16
        if not upright:
            top += page.write(f"{title} ↓", left, top, width, color=QUIET)
        page.add_axes(left + margin, top, *size, lambda axes, it=(plot, *size, upright): _draw_plot(axes, *it))  # type: ignore[misc]
        top += size[1] + 40
    return top + page.add_legend(scene.legend, left, top, width)


def _fits_half_the_width(plot: Plot) -> bool:
    """It does if it is that narrow already, or if its cells stay large enough to tell apart."""
    room = WIDTH / 2 - 34 - _left_margin(plot)
    return plot.size(WIDTH)[0] <= room or room / plot.placement.columns.length >= 7


def _left_margin(plot: Plot) -> float:
    ticks = plot.row_ticks(plot.size(WIDTH)[1])
    return 30 + max(len(text) for _, text in ticks) * LETTER if ticks else 12


def _draw_plot(axes: Axes, plot: Plot, width: float, height: float, with_row_title: bool) -> None:
    rows, columns = plot.placement.rows, plot.placement.columns
    cell_width, cell_height = width / columns.length, height / rows.length
    axes.set(xlim=(0, columns.length), ylim=(rows.length, 0))
    axes.spines[:].set_visible(False)
    backdrop = plot.backdrop()
    fill_boxes(axes, backdrop, **PAINTS["tensor"], gid="tensor")
    for paint in dict.fromkeys(box.paint for box in plot.boxes):
        boxes = [box for box in plot.boxes if box.paint == paint]
        fill_boxes(axes, boxes, **PAINTS[paint], gid=paint)
        if paint in ("masked-out-of-range", "out-of-range", "wrapped", "clash"):
            # One stray lane among thousands would be thinner than a pixel.
            slivers = [box for box in boxes if min(box.width * cell_width, box.height * cell_height) < 2]
            fill_boxes(axes, slivers, facecolor="none", edgecolor=PAINTS[paint]["facecolor"], linewidth=1.5, zorder=4)
    if cell_width >= SMALLEST_BORDERED:
        axes.vlines(columns.starts, 0, rows.length, color="white", linewidth=0.4, alpha=0.7)
    if cell_height >= SMALLEST_BORDERED:
        axes.hlines(rows.starts, 0, columns.length, color="white", linewidth=0.4, alpha=0.7)
    labelled = [box for box in plot.boxes if box.text]
    outlined = [
        box
        for box in labelled
        if min(box.width * cell_width, box.height * cell_height) >= SMALLEST_BORDERED and box.paint != "meant"
    ]
    fill_boxes(axes, outlined, facecolor="none", edgecolor="white", linewidth=1.1, zorder=2)
    fill_boxes(axes, backdrop + plot.dividers(width, height), facecolor="none", edgecolor=INK, linewidth=0.6, zorder=3)
    _draw_cuts(axes, plot, cell_width, cell_height)
    for box in plot.labelled(cell_width, cell_height):
        _write_in(axes, box)

    for axis, ticks in ((axes.xaxis, plot.column_ticks(width)), (axes.yaxis, plot.row_ticks(height))):
        axis.set_ticks([position for position, _ in ticks], [text for _, text in ticks], fontsize=8.5)
    axes.tick_params(length=2.5, pad=2)
    axes.set_xlabel(columns.title, color=QUIET, fontsize=9, labelpad=1, parse_math=False)
    axes.set_ylabel(rows.title * with_row_title, color=QUIET, fontsize=9, parse_math=False)


def _write_in(axes: Axes, box: Box) -> None:
    is_patterned = box.paint == "meant" or PAINTS[box.paint].get("hatch")
    backing = {"facecolor": "white", "linewidth": 0, "pad": 1} if is_patterned else None
    colour = "white" if box.paint in ("live", "first") else INK
    middle = (box.left + box.width / 2, box.top + box.height / 2)
    axes.text(*middle, box.text, ha="center", va="center_baseline", fontsize=7.5, color=colour, bbox=backing, zorder=5)


def _draw_cuts(axes: Axes, plot: Plot, cell_width: float, cell_height: float) -> None:
    cuts = plot.cuts()
    fill_boxes(axes, cuts, facecolor="white", edgecolor="white", linewidth=0, zorder=3)
    for paint, pixels in (("cut-rows", cell_height), ("cut-columns", cell_width)):
        lines = [
            box._replace(top=box.top + box.height / 2, height=0)
            if paint == "cut-rows"
            else box._replace(left=box.left + box.width / 2, width=0)
            for box in cuts
            if box.paint == paint and (box.height if paint == "cut-rows" else box.width) * pixels >= 2
        ]
        ends = [[(box.left, box.top), (box.left + box.width, box.top + box.height)] for box in lines]
        dotted = PolyCollection(ends, closed=False, edgecolor=GREY, linewidth=0.9, linestyle=":", zorder=3)
        axes.add_collection(dotted, autolim=False)


def fill_boxes(axes: Axes, boxes: Sequence[Box], **style: Any) -> None:
    if boxes:
        left, top, width, height = np.array([box[1:5] for box in boxes]).T
        right, bottom = left + width, top + height
        corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]]).transpose(2, 0, 1)
        axes.add_collection(PolyCollection(list(corners), clip_on=False, **_NO_OUTLINE | style), autolim=False)
