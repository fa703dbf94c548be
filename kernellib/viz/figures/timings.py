"""Figures of a benchmark's rows, as `kernellib bench --json` stores them."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from kernellib.viz.style import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, new_figure, picture

Row = Mapping[str, Any]
PEER_MARKS = ((ORANGE, "s"), (GREEN, "^"), (PURPLE, "D"))


def speed_up(row: Row) -> float:
    """Over the faster peer."""
    return float(min(row["peers_us"].values()) / row["kernellib_us"])


@picture
def draw_speed(rows: Sequence[Row], device: str) -> Figure:
    """Each kernel's time as a share of the memory roofline."""
    title = f"Speed on an {device}"
    if compared := [speed_up(row) for row in rows if row["peers_us"]]:
        # A mean would let one large win hide several losses.
        wins = sum(round(ratio, 2) > 1 for ratio in compared)
        title += f": ahead in {wins} of {len(compared)}, at {min(compared):.2f}x to {max(compared):.2f}x the best peer"
    figure = new_figure(title, 1.3 + 0.27 * len(rows))
    axes = _one_line_each(figure, rows)
    ratios = {n: speed_up(row) for n, row in enumerate(rows) if row["peers_us"]}
    _mark_kernels(axes, rows, lambda row, time: row["floor_us"] / time, ratios)
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set(xlabel="the floor as a share of the time taken (right is faster)")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter("{x:.0%}")
    figure.legend(loc="outside lower center", ncols=4)
    return figure


@picture
def draw_times(rows: Sequence[Row], peer: str, device: str) -> Figure:
    """Times on a logarithmic axis, for peers that lie far apart. The ratios are against `peer`."""
    ratios = {n: row["peers_us"][peer] / row["kernellib_us"] for n, row in enumerate(rows) if peer in row["peers_us"]}
    title = f"Times on an {device}"
    if ratios:
        title += f": {min(ratios.values()):.1f}x to {max(ratios.values()):.1f}x as fast as {peer}"
    figure = new_figure(title, 1.3 + 0.27 * len(rows))
    axes = _one_line_each(figure, rows)
    axes.plot([row["floor_us"] for row in rows], range(len(rows)), "|", color=INK, markersize=10, label="floor")
    _mark_kernels(axes, rows, lambda row, time: time, ratios)
    axes.set(xlabel="microseconds", xscale="log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.xaxis.set_minor_formatter("")
    figure.legend(loc="outside lower center", ncols=4)
    return figure


@picture
def draw_cost(rows: Sequence[Row], variant: str, subject: str, device: str) -> Figure:
    """What our kernel pays for `subject`, against the `variant` that does without it."""
    costs = [row["kernellib_us"] / row["variants_us"][variant] - 1 for row in rows]
    title = f"{subject} change the time by {statistics.median(costs):+z.1%} at the median, on an {device}"
    figure = new_figure(title, 1.0 + 0.24 * len(rows))
    axes = _one_line_each(figure, rows)
    differences = [f"{row['kernellib_us'] - row['variants_us'][variant]:+.2f} µs" for row in rows]
    axes.bar_label(axes.barh(range(len(rows)), costs, 0.6, color=BLUE), differences, padding=4)
    axes.axvline(0, color=GREY, linewidth=0.8)
    reach = max(0.05, *map(abs, costs)) * 1.3
    axes.set(xlabel=f"time against the same kernel with {variant} (left is faster)", xlim=(-reach, reach))
    axes.xaxis.set_major_formatter("{x:+.0%}")
    return figure


def _one_line_each(figure: Figure, rows: Sequence[Row]) -> Axes:
    axes = figure.subplots()
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(axis="y")
    return axes


def _mark_kernels(
    axes: Axes, rows: Sequence[Row], place: Callable[[Row, float], float], ratios: Mapping[int, float]
) -> None:
    """A mark for each kernel's time, with ours and its ratio in the margin."""
    peers = dict.fromkeys(name for row in rows for name in row["peers_us"])
    for name, (colour, marker) in zip(peers, PEER_MARKS, strict=False):
        places = {n: place(row, row["peers_us"][name]) for n, row in enumerate(rows) if name in row["peers_us"]}
        axes.plot(list(places.values()), list(places), marker, color=colour, label=name)
    axes.plot([place(row, row["kernellib_us"]) for row in rows], range(len(rows)), "o", color=BLUE, label="kernellib")
    heading = "our time, speed-up" if ratios else "  our time"
    axes.text(1.01, 1, heading, va="bottom", family="monospace", size=9, color=GREY, transform=axes.transAxes)
    for line, row in enumerate(rows):
        text = f"{row['kernellib_us']:7.1f} µs" + (f" {ratios[line]:5.2f}x" if line in ratios else "")
        axes.text(1.01, line, text, va="center", family="monospace", size=9, transform=axes.get_yaxis_transform())
