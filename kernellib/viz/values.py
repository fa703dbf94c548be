"""The variables of one stage of a kernel, as labelled tiles."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, ListedColormap, Normalize, to_rgba
from matplotlib.figure import Figure

from kernellib.viz.drawing.numbers import Format, Variable, as_variable
from kernellib.viz.drawing.plots import LETTER, LINE, Box
from kernellib.viz.drawing.scene_figure import MARGIN, PAINTS, QUIET, WIDTH, Page, fill_boxes
from kernellib.viz.style import BLUE, GREY, INK, ORANGE, PALE, picture

__all__ = ["draw_values"]

_MOST_WRITTEN, _MOST_WRITTEN_ROWS = 512, 32
# A long vector is folded into as many as this many rows, if that makes room for its numbers.
_MOST_FOLDS = 4
_ROOM = WIDTH - 2 * MARGIN - 100
_NOT_FINITE = {"facecolor": "white", "edgecolor": GREY, "hatch": "////"}


@picture
def draw_values(
    values: Mapping[str, Any],
    title: str | None = None,
    formats: Mapping[str, Format] | None = None,
    axes: Mapping[str, Sequence[str]] | None = None,
    marked: Mapping[str, Any] | None = None,
) -> Figure:
    """A tile for each named array or number, shaded by value, with the numbers written in where they fit.

    A format is "hex", "bits", one such as ".3f", or the widths of bit fields from the highest down. `axes` names the
    dimensions of a variable, and `marked` has an index or a mask of the lanes to outline. The default title describes
    the last variable, which is usually the stage's result.
    """
    formats, axes, marked = formats or {}, axes or {}, marked or {}
    if not values:
        raise ValueError("values is empty; give at least one name with its array")
    if unknown := [name for name in (*formats, *axes, *marked) if name not in values]:
        raise ValueError(f"there is no variable {unknown[0]}; the variables are {', '.join(values)}")
    grids = [_lay_out(as_variable(name, each, formats.get(name)), axes.get(name)) for name, each in values.items()]
    grids = [_mark(grid, marked[grid.variable.name]) if grid.variable.name in marked else grid for grid in grids]
    page = Page(title or f"{grids[-1].variable.name} {grids[-1].variable.summary}")
    left, top, bottom = float(MARGIN), page.top, page.top
    for grid in grids:
        if left > MARGIN and left + grid.outer_width > WIDTH - MARGIN:
            left, top = MARGIN, bottom + 10
        bottom = max(bottom, _add_grid(page, grid, left, top))
        left += grid.outer_width + 22
    return page.finish(bottom + 4)


@dataclass(frozen=True, eq=False)
class _Grid:
    """A variable in rows and columns. `texts` is empty if the numbers are too many to write."""

    variable: Variable
    shape: tuple[int, int]
    cell: tuple[float, float]
    texts: list[str]
    titles: tuple[str, str]
    outlined: Sequence[Box] = ()

    @property
    def is_folded(self) -> bool:
        return self.variable.values.ndim == 1 and self.shape[0] > 1

    @property
    def description(self) -> str:
        variable = self.variable
        parts = [" x ".join(f"{size:,}" for size in variable.values.shape)] if variable.values.ndim else []
        parts = [f"{parts[0]} lane{'s' * (variable.values.size != 1)}"] if variable.values.ndim == 1 else parts
        parts += ["in hexadecimal"] * (variable.format == "hex") + [f"in rows of {self.shape[1]}"] * self.is_folded
        parts += [] if self.texts else [variable.summary]
        return ", ".join(parts)

    def row_ticks(self) -> dict[int, str]:
        leading = self.variable.values.shape[:-1]
        if self.is_folded:
            return {row: str(row * self.shape[1]) for row in range(self.shape[0])}
        rows = range(0, self.shape[0] if leading else 0, _tick_step(LINE, self.cell[1]))
        return {row: " · ".join(map(str, np.unravel_index(row, leading))) for row in rows}

    @property
    def margin(self) -> float:
        ticks = self.row_ticks().values()
        return max(map(len, ticks), default=0) * LETTER + 6 * bool(ticks) + 18 * bool(self.titles[0])

    @property
    def outer_width(self) -> float:
        words = max(len(self.variable.name) * 1.2, len(self.description)) * LETTER + 4
        return min(max(self.margin + self.shape[1] * self.cell[0] + 62 * self.has_scale, words), WIDTH - 2 * MARGIN)

    @property
    def has_scale(self) -> bool:
        values = self.variable.values
        return not self.texts and values.dtype != bool and len(np.unique(values[np.isfinite(values)])) > 1


def _lay_out(variable: Variable, names: Sequence[str] | None) -> _Grid:
    shape = variable.values.shape
    names = [names] if isinstance(names, str) else names
    if names is not None and len(names) != len(shape):
        raise ValueError(f"axes has {len(names)} names for {variable.name}, which has the shape {shape}")
    titles = (" · ".join(names[:-1]), names[-1]) if names else ("", "")
    rows, columns = math.prod(shape[:-1]), shape[-1] if shape else 1
    if 0 < rows * columns <= _MOST_WRITTEN and rows <= _MOST_WRITTEN_ROWS:
        sized = [(texts, _cell_width(texts)) for texts in (variable.texts(), variable.shorter_texts())]
        for texts, width in sized:
            if columns * width <= _ROOM:
                return _Grid(variable, (rows, columns), (max(width, min(26, _ROOM / columns)), 20), texts, titles)
        for texts, width in sized if len(shape) == 1 and variable.values.dtype != bool else ():
            fold = 2 ** int(math.log2(max(_ROOM / width, 1)))
            if columns <= fold * _MOST_FOLDS:
                return _Grid(variable, (math.ceil(columns / fold), fold), (width, 20), texts, titles)
    width = min(16, _ROOM / max(columns, 1))
    height = min(max(width, 6, 24 / max(rows, 1)), 220 / max(rows, 1))
    if height < width:
        width = min(width, max(height, 260 / max(columns, 1)))
    return _Grid(variable, (rows, columns), (width, height), [], titles)


def _mark(grid: _Grid, index: Any) -> _Grid:
    is_marked = np.zeros(grid.variable.values.shape, dtype=bool)
    is_marked[index] = True
    return replace(grid, outlined=_runs(is_marked.ravel(), grid.shape[1]))


def _cell_width(texts: Sequence[str]) -> float:
    """Capitals are wider than digits, and signs, points and spaces narrower."""
    return max(19, 9 + max(sum(3.6 if it in "-., " else 7.2 if it.isupper() else 6.4 for it in text) for text in texts))


def _add_grid(page: Page, grid: _Grid, left: float, top: float) -> float:
    top += page.write(grid.variable.name, left, top, grid.outer_width, fontweight="bold", fontsize=9.5) + 1
    top += max(page.write(grid.description, left, top, grid.outer_width, color=QUIET), LINE + 1) + 2
    if not grid.variable.values.size:
        return top
    width, height = grid.shape[1] * grid.cell[0], grid.shape[0] * grid.cell[1]
    page.add_axes(left + grid.margin, top, width, height, lambda axes: _draw_grid(axes, grid))
    if grid.has_scale:
        page.add_axes(left + grid.margin + width + 8, top, 7, min(height, 90), lambda axes: _draw_scale(axes, grid))
    return top + height + 18 * bool(grid.variable.values.ndim) + 16 * bool(grid.titles[1]) + 2


def _shading(variable: Variable) -> tuple[Colormap, Normalize]:
    """Blue grows with the value, and red with a negative one. Zero is the lightest wherever both signs occur."""
    finite = variable.values[np.isfinite(variable.values)].astype(float)
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    if variable.values.dtype == bool:
        return ListedColormap([PALE, BLUE]), Normalize(0, 1)
    if low < 0:
        largest = max(-low, high)
        return ListedColormap(matplotlib.colormaps["RdBu"](np.linspace(0.12, 0.88, 255))), Normalize(-largest, largest)
    return ListedColormap(matplotlib.colormaps["Blues"](np.linspace(0.05, 0.8, 255))), Normalize(low, high)


def _draw_grid(axes: Axes, grid: _Grid) -> None:
    variable, (rows, columns) = grid.variable, grid.shape
    values = variable.values.ravel().astype(float)
    shades, scale = _shading(variable)
    colours = np.zeros((rows * columns, 4))
    # The size of a packed word means nothing, so words that are written out are not shaded.
    colours[: len(values)] = to_rgba(PALE) if variable.shows_bits and grid.texts else shades(scale(values))
    colours[: len(values)][~np.isfinite(values)] = to_rgba(PALE)
    # With more lanes than pixels, neighbours are blended, so that none is dropped.
    sampling = "nearest" if min(grid.cell) >= 0.75 else "auto"
    axes.imshow(colours.reshape(rows, columns, 4), extent=(0, columns, rows, 0), aspect="auto", interpolation=sampling)
    if not grid.texts:
        is_mask = variable.values.dtype == bool
        hatched = _runs(values == 0 if is_mask else ~np.isfinite(values), columns)
        fill_boxes(axes, hatched, **PAINTS["masked"] if is_mask else _NOT_FINITE)
    if min(grid.cell) >= 5:
        axes.vlines(range(1, columns), 0, rows, color="white", linewidth=0.5)
        axes.hlines(range(1, rows), 0, columns, color="white", linewidth=0.5)
    if variable.values.ndim > 2 and (group := variable.values.shape[-2]) * grid.cell[1] >= 8:
        axes.hlines(range(group, rows, group), 0, columns, color=INK, linewidth=0.8)
    fill_boxes(axes, grid.outlined, facecolor="none", edgecolor=ORANGE, linewidth=2, zorder=4, gid="marked")
    for place, text in enumerate(grid.texts):
        colour = "white" if colours[place, :3] @ (0.3, 0.59, 0.11) < 0.52 else INK
        middle = (place % columns + 0.5, place // columns + 0.5)
        axes.text(*middle, text, ha="center", va="center_baseline", fontsize=7.5, color=colour)

    ticks = range(0, columns if variable.values.ndim else 0, _tick_step(len(str(columns)) * LETTER + 10, grid.cell[0]))
    axes.set_xticks([tick + 0.5 for tick in ticks], [f"{'+' * grid.is_folded}{tick}" for tick in ticks], fontsize=8)
    axes.set_yticks([tick + 0.5 for tick in grid.row_ticks()], list(grid.row_ticks().values()), fontsize=8)
    axes.tick_params(length=0 if grid.texts else 2, pad=2, labelcolor=QUIET)
    axes.spines[:].set(visible=not grid.is_folded, linewidth=0.6)
    axes.set_xlabel(grid.titles[1], color=QUIET, fontsize=9, labelpad=1, parse_math=False)
    axes.set_ylabel(grid.titles[0], color=QUIET, fontsize=9, labelpad=2, parse_math=False)


def _draw_scale(axes: Axes, grid: _Grid) -> None:
    shades, scale = _shading(grid.variable)
    finite = grid.variable.values[np.isfinite(grid.variable.values)]
    ramp = np.linspace(float(finite.max()), float(finite.min()), 64)
    axes.imshow(shades(scale(ramp))[:, None], extent=(0, 1, 0, 1), aspect="auto")
    axes.set_axis_off()
    for height, value, side in ((1, finite.max(), "top"), (0, finite.min(), "bottom")):
        axes.text(1.4, height, f"{value:.3g}", va=side, fontsize=7.5, color=QUIET)


def _runs(chosen: np.ndarray, columns: int) -> list[Box]:
    places = np.flatnonzero(chosen)
    runs = np.split(places, np.flatnonzero((np.diff(places) > 1) | (places[1:] % columns == 0)) + 1)
    return [Box("", run[0] % columns, run[0] // columns, len(run), 1) for run in runs if len(run)]


def _tick_step(room: float, cell: float) -> int:
    return 2 ** max(0, math.ceil(math.log2((room if cell >= room else 1.6 * room) / cell)))
