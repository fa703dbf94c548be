"""Figures of FP4 blocks, and of their scales in tiles."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import matplotlib
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from numpy.typing import NDArray

from kernellib.ops.fp4._reference import E2M1, encode
from kernellib.viz.style import BLUE, GREEN, GREY, MARKS, ORANGE, PALE, PURPLE, Mark, new_figure, picture

# By the number of a lane's two accesses that are live.
LANE_MARKS = (
    Mark("masked: neither read nor written", MARKS["masked"].colour, MARKS["masked"].hatch),
    Mark(
        "padding: not read, and written as 0", MARKS["masked-out-of-range"].colour, MARKS["masked-out-of-range"].hatch
    ),
    Mark("a scale: read and written", MARKS["live"].colour, MARKS["live"].hatch),
)


@picture
def draw_block(weights: Sequence[float], decoded: Sequence[float], scale_byte: int) -> Figure:
    """One MXFP4 block, before and after."""
    exponent, places = scale_byte - 127, range(len(weights))
    bits = 4 + 8 / len(weights)
    figure = new_figure(f"{len(weights)} weights share one scale, and take {bits} bits each", 3.7)
    axes = figure.subplots()
    levels = sorted({sign * level for level in E2M1 for sign in (1, -1)})
    for level in levels:
        axes.axhline(level * 2.0**exponent, color=PALE, zorder=0)
    axes.vlines(places, weights, decoded, color=GREY, linewidth=1)
    axes.plot(places, weights, "o", color=GREY, markerfacecolor="white", markersize=5, label="bf16")
    axes.plot(places, decoded, "_", color=BLUE, markersize=11, markeredgewidth=2.2, label="MXFP4")
    axes.set(xlabel="place in the block", ylabel="weight")
    codes = axes.secondary_yaxis("right")
    codes.set_yticks([level * 2.0**exponent for level in levels], [f"{level:g}" for level in levels], fontsize=7.5)
    codes.set_ylabel(f"code, times the scale of $2^{{{exponent}}}$")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2, borderaxespad=0)
    return figure


@picture
def draw_code_lines() -> Figure:
    """The reference's code for each magnitude, beside the three lines from which the kernel computes it."""
    sizes = np.arange(6 * 256 + 1) / 256
    codes = encode(torch.from_numpy(sizes)).numpy()
    lines = {"2 * size": 2 * sizes, "size + 2": sizes + 2, "0.5 * size + 4": 0.5 * sizes + 4}
    agreeing = int((np.min(list(lines.values()), 0).round() == codes).sum())
    share = "all" if agreeing == len(sizes) else f"{agreeing:,} of"
    figure = new_figure(f"The lowest line, rounded, gives the code at {share} {len(sizes):,} sizes tried", 3.6)
    axes = figure.subplots()
    axes.plot(sizes, codes, color=BLUE, linewidth=2.2, drawstyle="steps-mid", label="the reference's code")
    for (label, line), colour, dashes in zip(lines.items(), (ORANGE, GREEN, PURPLE), ("--", "-.", ":"), strict=True):
        axes.plot(sizes, line, color=colour, linestyle=dashes, label=label)
    axes.plot(E2M1, range(len(E2M1)), "o", color=BLUE, markerfacecolor="white", label="the value of a code")
    axes.set(xlabel="size", ylabel="code", xticks=E2M1, yticks=range(len(E2M1)), ylim=(-0.4, 7.8))
    axes.legend(loc="lower right")
    return figure


@picture
def draw_band_lanes(lanes: Mapping[int, NDArray], first_row: int) -> Figure:
    """For each K, one program's lanes by row and column, as indices into LANE_MARKS."""
    *others, last = map(str, lanes)
    counts = f"{', '.join(others)} and {last}" if others else last
    figure = new_figure(f"One kernel takes K = {counts}: what it cannot read, it writes as zero", 3.9)
    ratios = [1 if states.shape[1] <= 8 else 2.5 for states in lanes.values()]
    panels = figure.subplots(1, len(lanes), sharey=True, squeeze=False, width_ratios=ratios)[0]
    for axes, (columns, states) in zip(panels, lanes.items(), strict=True):
        _draw_states(axes, states, first_row)
        written = int(states.any(0).sum())
        axes.set(xlabel="column", xlim=(0, states.shape[1]), ylim=(first_row + len(states), first_row))
        axes.set_title(f"K = {columns}: {written} written")
        axes.set_xticks(sorted({0, columns, states.shape[1]}))
    panels[0].set(ylabel="row, in the last band", yticks=range(first_row, first_row + 129, 32))
    panels[0].yaxis.set_major_formatter("{x:,.0f}")
    handles = [Patch(label=mark.label, **_paint(mark)) for mark in reversed(LANE_MARKS)]
    figure.legend(handles=handles, loc="outside lower center", ncols=3)
    return figure


@picture
def draw_cut(holds_a_scale: NDArray, rows: int, columns: int) -> Figure:
    """[bands, tiles, bytes], and what is lost by keeping only the first `rows * columns` bytes."""
    bands, tiles, size = holds_a_scale.shape
    kept = rows * columns
    lost = int(holds_a_scale.flatten()[kept:].sum())
    figure = new_figure(f"Cutting to {rows:,} x {columns} keeps {lost:,} zeros, and throws away {lost:,} scales", 4.2)
    axes = figure.subplots()
    shares = holds_a_scale.mean(2)
    for (band, tile), share in np.ndenumerate(shares):
        cut_from = np.clip(kept / size - band * tiles - tile, 0, 1)
        axes.add_patch(Rectangle((tile, band), share, 1, facecolor=BLUE, linewidth=0))
        if share < 1:
            axes.add_patch(Rectangle((tile + share, band), 1 - share, 1, **_paint(LANE_MARKS[1])))
        if cut_from < share:
            axes.add_patch(Rectangle((tile + cut_from, band), share - cut_from, 1, **_paint(MARKS["out-of-range"])))
    axes.vlines(range(tiles), 0, bands, color="white", linewidth=0.6)
    axes.hlines(range(bands), 0, tiles, color="white", linewidth=0.6)
    axes.set(xlim=(0, tiles), ylim=(bands, 0), xlabel=f"tile of {size} bytes", ylabel="band of 128 rows")
    axes.set_title("One expert's memory, read like a page. Each tile is coloured by its share of padding")
    keys = {"scales": LANE_MARKS[2], "padding": LANE_MARKS[1], "scales beyond the cut": MARKS["out-of-range"]}
    handles = [Patch(label=label, **_paint(mark)) for label, mark in keys.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3)
    return figure


@picture
def draw_round_trip(scales: NDArray, tiled: NDArray, recovered: NDArray) -> Figure:
    """`tiled` is [Mp, Kp]: the flat result, cut into lines of a padded row's length. Its zeros are padding."""
    same = int((scales == recovered).sum())
    shapes = [f"{len(values):,} x {values.shape[1]}" for values in (scales, tiled)]
    count = f"all {same:,}" if same == scales.size else f"only {same:,}"
    title = f"{shapes[0]} scales are padded to {shapes[1]} and tiled, and {count} come back"
    figure = new_figure(title, 4.0)
    panels = figure.subplots(1, 3, sharey=True)
    stages = {"Quantised": scales, "Shuffled and tiled": tiled, "Recovered": recovered}
    low, high = int(scales.min()) - 127, int(scales.max()) - 127
    colours = matplotlib.colormaps["Blues"].resampled(high - low + 1).with_extremes(bad=ORANGE)
    for axes, (name, values) in zip(panels, stages.items(), strict=True):
        exponents = np.ma.masked_equal(values.astype(int), 0) - 127
        options = {"cmap": colours, "vmin": low - 0.5, "vmax": high + 0.5, "aspect": "auto", "interpolation": "nearest"}
        image = axes.imshow(exponents, **options)
        axes.set(title=name, xticks=[])
    panels[0].set(ylabel="row", ylim=(len(tiled), 0))
    panels[0].yaxis.set_major_formatter("{x:,.0f}")
    figure.colorbar(image, ax=panels, label="the scale's power of two", ticks=range(low, high + 1), pad=0.02)
    panels[1].set_xlabel(f"memory, {tiled.shape[1]} bytes across")
    figure.legend(handles=[Patch(facecolor=ORANGE, label="padding")], loc="lower left", borderaxespad=0)
    return figure


def _paint(mark: Mark) -> dict:
    return {"facecolor": mark.colour, "hatch": mark.hatch, "edgecolor": "white", "linewidth": 0}


def _draw_states(axes: Axes, states: NDArray, first_row: int) -> None:
    """One box for each run of equal rows and of equal columns."""
    row_edges, column_edges = (
        [0, *np.flatnonzero(np.diff(states, axis=axis).any(1 - axis)) + 1, states.shape[axis]] for axis in (0, 1)
    )
    for top, bottom in pairwise(row_edges):
        for left, right in pairwise(column_edges):
            paint = _paint(LANE_MARKS[states[top, left]])
            axes.add_patch(Rectangle((left, first_row + top), right - left, bottom - top, **paint))
