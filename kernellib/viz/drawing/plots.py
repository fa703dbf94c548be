"""A picture as plain boxes, so that a figure and an explorer draw the very same thing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kernellib.viz.drawing.placement import Axis, Placement

# Sizes are in CSS pixels. A digit of a label is about this wide, and a line of text this high.
LETTER, LINE = 6.8, 14
# Cells smaller than this get no borders, which would hide them.
SMALLEST_BORDERED = 4.5
# More boxes than this would make a page slow and large.
_MOST_BOXES_IN_HTML, _MOST_LABELS = 4096, 1024
# The widths of a plot on a desktop and on a phone.
_WIDE, NARROW = 700, 230


class Box(NamedTuple):
    """A rectangle, measured in cells. `paint` is a lane state, or another class of templates/scene.css."""

    paint: str
    left: float
    top: float
    width: float
    height: float
    text: str = ""

    def fits_text(self, cell_width: float, cell_height: float) -> bool:
        return self.width * cell_width >= len(self.text) * LETTER * 0.92 + 2 and self.height * cell_height >= 11


@dataclass(frozen=True, eq=False)
class Plot:
    caption: str
    placement: Placement
    boxes: list[Box]
    # The height that a row should have if there is room, and that the plot may have in all.
    row_height: float = 9
    most_height: float | None = None

    def size(self, most_width: float) -> tuple[float, float]:
        """The width and the height in pixels. Cells are square where they can be."""
        n_rows, n_columns = self.placement.rows.length, self.placement.columns.length
        cell_width = min(most_width / n_columns, 64 if n_rows == 1 else 26 if n_columns > 4 else 44)
        most_height = self.most_height or min(max(260, 3.5 * n_rows), 480) * self.row_height / 9
        height = min(n_rows * max(min(cell_width, 26), self.row_height, min(16, 150 / n_rows)), most_height)
        if height / n_rows < cell_width and n_rows > 1:
            cell_width = min(
                cell_width,
                max(height / n_rows, min(26, 300 / n_columns) if n_columns > n_rows else min(16, 260 / n_columns)),
            )
        return n_columns * cell_width, max(height, 24)

    def backdrop(self) -> list[Box]:
        """The tensor's own elements, as far as they are shown."""
        rows, columns = self.placement.rows, self.placement.columns
        across, down = columns.stretches(columns.inside), rows.stretches(rows.inside)
        if len(across) * len(down) > 512:
            # Cuts are drawn over the backdrop anyway, so a scattered gather needs no box between each two.
            across, down = _bridge_cuts(columns, across), _bridge_cuts(rows, down)
        return [Box("tensor", left, top, width, height) for top, height in down for left, width in across]

    def cuts(self) -> list[Box]:
        rows, columns = self.placement.rows, self.placement.columns
        return [
            *(Box("cut-rows", 0, top, columns.length, rows.cut_size) for top in _cut_starts(rows)),
            *(Box("cut-columns", left, 0, columns.cut_size, rows.length) for left in _cut_starts(columns)),
        ]

    def dividers(self, width: float, height: float) -> list[Box]:
        """Lines between the groups of rows or columns, such as pages, where there is room for them."""
        rows, columns = self.placement.rows, self.placement.columns
        return [
            *(Box("divider", 0, top, columns.length, 0) for top in _divider_starts(rows, height)),
            *(Box("divider", left, 0, 0, rows.length) for left in _divider_starts(columns, width)),
        ]

    def labelled(self, cell_width: float, cell_height: float) -> list[Box]:
        """The boxes whose text fits. Where most do not, the few that do would only look odd."""
        wanted = [box for box in self.boxes if box.text]
        fitting = [box for box in wanted if box.fits_text(cell_width, cell_height)]
        covered, whole = (sum(box.width * box.height for box in each) for each in (fitting, wanted))
        return fitting if len(fitting) <= _MOST_LABELS and 3 * covered >= whole else []

    def row_ticks(self, height: float) -> list[tuple[float, str]]:
        return self.placement.rows.ticks(height, lambda _: LINE)

    def column_ticks(self, width: float) -> list[tuple[float, str]]:
        return self.placement.columns.ticks(width, lambda text: len(text) * LETTER + 9)

    def in_percent(self, boxes: Sequence[Box]) -> list[list[Any]]:
        across, down = 100 / self.placement.columns.length, 100 / self.placement.rows.length
        scales = (across, down, across, down)
        return [[box.paint, *(_short(a * b) for a, b in zip(box[1:5], scales, strict=True))] for box in boxes]

    def as_data(self, most_width: float = _WIDE) -> dict[str, Any]:
        """What templates/scene.html and scene.js draw. A box is [class, left, top, width, height, text or cells]."""
        rows, columns = self.placement.rows, self.placement.columns
        width, height = self.size(most_width)
        cell_width, cell_height = width / columns.length, height / rows.length
        painted = self.boxes[:_MOST_BOXES_IN_HTML]
        boxes = self.in_percent([*self.backdrop(), *painted])

        def add(box: Box, extra: object) -> None:
            boxes.append([*self.in_percent([box])[0], extra])

        narrow_cell_width = min(width, NARROW) / columns.length
        if cell_width >= SMALLEST_BORDERED:
            paint = "columns" + " kl-wide-only" * (narrow_cell_width < SMALLEST_BORDERED)
            for left, cells in columns.stretches():
                add(Box(paint, left, 0, cells, rows.length), cells)
        if cell_height >= SMALLEST_BORDERED:
            for top, cells in rows.stretches():
                add(Box("rows", 0, top, columns.length, cells), cells)
        boxes += self.in_percent([*self.dividers(width, height), *self.cuts()[:_MOST_BOXES_IN_HTML]])
        for box in self.labelled(cell_width, cell_height):
            paint = "label" + " kl-wide-only" * (not box.fits_text(narrow_cell_width, cell_height))
            add(box._replace(paint=paint), box.text)

        left_out = len(self.boxes) - len(painted)
        row_ticks = [(_short(100 * position / rows.length), text) for position, text in self.row_ticks(height)]
        return {
            "caption": self.caption
            + (f" (too scattered: the last {left_out:,} pieces are not drawn)" * bool(left_out)),
            "size": [round(width), round(height), round(max((len(text) for _, text in row_ticks), default=0) * LETTER)],
            "titles": [rows.title, columns.title],
            "boxes": boxes,
            "rows": row_ticks,
            "columns": self._column_ticks_in_html(width),
        }

    def _column_ticks_in_html(self, width: float) -> list[list[Any]]:
        """Each is [position, text, classes]. A phone has room for fewer, and a long one at either end moves inwards."""

        def room(text: str) -> float:
            return len(text) * LETTER * (2 if len(text) > 5 else 1) + 9

        columns = self.placement.columns
        wide, narrow = (set(columns.ticks(min(width, most), room)) for most in (2 * NARROW, NARROW))
        ticks = []
        for tick in sorted(wide | narrow):
            position, text = 100 * tick[0] / columns.length, tick[1]
            classes = ["kl-wide-only"] * (tick not in narrow) + ["kl-narrow-only"] * (tick not in wide)
            classes += ["kl-at-start"] * (len(text) > 5 and position < 12) + ["kl-at-end"] * (
                len(text) > 5 and position > 88
            )
            ticks.append([_short(position), text, " ".join(classes)])
        return ticks


@dataclass(frozen=True, eq=False)
class Scene:
    """The plots of one tensor, with what they show in words. The legend has a (paint, text) for each line."""

    conclusion: str
    heading: str
    plots: list[Plot]
    legend: list[tuple[str, str]] = field(default_factory=list)
    # Higher for a graver conclusion.
    gravity: int = 0

    def as_data(self, most_width: float = _WIDE) -> dict[str, Any]:
        plots = [plot.as_data(most_width) for plot in self.plots]
        return {"conclusion": self.conclusion, "heading": self.heading, "plots": plots, "legend": self.legend}


def cut_legend(plot: Plot) -> list[tuple[str, str]]:
    axes = {"rows": plot.placement.rows, "columns": plot.placement.columns}
    cut = [name for name, axis in axes.items() if axis.is_after_cut.any()]
    return [("cut-rows", f"{' and '.join(cut)} with no lane are left out here")] if cut else []


def _cut_starts(axis: Axis) -> list[float]:
    return (axis.starts[axis.is_after_cut] - axis.cut_size).tolist()


def _divider_starts(axis: Axis, pixels: float) -> list[float]:
    places = axis.group_starts()
    return axis.starts[places[~axis.is_after_cut[places]]].tolist() if len(places) * 10 <= pixels else []


def _bridge_cuts(axis: Axis, stretches: Sequence[tuple[float, float]]) -> list[tuple[float, Any]]:
    joined: list[tuple[float, Any]] = []
    cuts = {round(start + axis.cut_size, 6): start for start in _cut_starts(axis)}
    for start, length in stretches:
        if joined and abs(cuts.get(round(start, 6), -1) - sum(joined[-1])) < 1e-6:
            joined[-1] = joined[-1][0], start + length - joined[-1][0]
        else:
            joined.append((start, length))
    return joined


def _short(number: float) -> float:
    rounded = round(float(number), 3)
    return int(rounded) if rounded.is_integer() else rounded
