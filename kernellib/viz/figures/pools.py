"""Figures of a pool of slots: its layout, each model's limit, and the damage that a wrap does."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from kernellib.limits import Limit
from kernellib.viz.style import BLUE, GREY, PALE, PURPLE, SKY, new_figure, picture

LIMIT = 2**31
BILLION = 1e9
# A wrapped offset is purple in every picture. This darker shade marks one that is back inside the pool.
SILENT = "#6f2c5c"


@picture
def draw_layout(shape: Sequence[int], strides: Sequence[int], limit: Limit) -> Figure:
    """The slots around the limit, head by head. `shape` and `strides` are those of [slots, heads, V, K]."""
    heads, places = shape[1], strides[0] // strides[1]
    slot, head = limit.element[:2]
    figure = new_figure(f"Head {head} of slot {slot:,} is the first whose offsets do not fit in int32", 2.5)
    axes = figure.subplots()
    slots = range(max(0, slot - 2), slot + 2)
    for row in slots:
        fitting = sum(row * strides[0] + n * strides[1] < LIMIT for n in range(heads))
        stretches: list[tuple[int, int, dict[str, Any]]] = [
            (0, fitting, {"color": BLUE, "label": f"a head, {shape[2]} x {shape[3]} elements"}),
            (fitting, heads, {"color": PURPLE, "hatch": "\\" * 4, "label": "past the end of int32"}),
            (heads, places, {"color": PALE, "label": "padding"}),
        ]
        for first, end, style in stretches:
            if first < end:
                axes.barh(row, 1, 0.8, np.arange(first, end) - 0.5, edgecolor="white", **style)
    axes.set_yticks(slots, [f"slot {row:,} starts at {row * strides[0]:,}" for row in slots])
    axes.set(xlabel="head", xlim=(-0.6, places - 0.4))
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines["left"].set_visible(False)
    handles = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    figure.legend(handles.values(), handles, loc="outside lower right", ncols=3)
    return figure


@picture
def draw_limits(limits: Mapping[str, Mapping[str, Limit]]) -> Figure:
    """`limits` has, for each model, the limit of each of two kinds of pool."""
    slots = [limit.first_failing for pools in limits.values() for limit in pools.values()]
    figure = new_figure(
        f"Every model fails between slot {min(slots):,} and slot {max(slots):,}", 0.9 + 0.55 * len(limits)
    )
    axes = figure.subplots()
    kinds = list(next(iter(limits.values())))
    for kind, shift, colour in zip(kinds, (-0.2, 0.2), (BLUE, SKY), strict=True):
        each = [pools[kind] for pools in limits.values()]
        widths = [limit.first_failing for limit in each]
        bars = axes.barh(np.arange(len(limits)) + shift, widths, 0.38, label=kind, color=colour)
        axes.bar_label(bars, [f"{it.first_failing:,}, at {it.gigabytes:.1f} GB" for it in each], padding=4)
    axes.set_yticks(range(len(limits)), list(limits))
    axes.set(xlabel="first slot that an int32 offset gets wrong", xlim=(0, max(slots) * 1.2))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    return figure


@picture
def draw_damage(rows: Sequence[Mapping[str, Any]], slot_stride: int, itemsize: int, device: str) -> Figure:
    """Each row has a `slot`, its `heads_right`, and the `stray_offsets` that were written instead."""
    figure = new_figure(
        f"On an {device}, the int32 variant writes before the pool, and then into other slots", 1.2 + 0.4 * len(rows)
    )
    axes = figure.subplots()
    gigabytes = itemsize / BILLION
    axes.axvspan(-LIMIT * gigabytes * 1.06, 0, color=PALE, alpha=0.6, linewidth=0)
    for line, row in enumerate(rows):
        intended = row["slot"] * slot_stride * gigabytes
        filling = BLUE if row["heads_right"] else "white"
        axes.plot(intended, line, "o", color=BLUE, markerfacecolor=filling, zorder=3)
        axes.annotate(f"{row['heads_right']} heads right", (intended, line), (8, -3), textcoords="offset points")
        if strays := row["stray_offsets"]:
            landed = strays[0] * gigabytes
            axes.plot([landed, intended], [line] * 2, color=GREY, linewidth=0.8)
            axes.plot(landed, line, "X", color=PURPLE if landed < 0 else SILENT, markersize=8)
            places = Counter("before the pool" if at < 0 else f"in slot {at // slot_stride:,}" for at in strays)
            text = ", ".join(f"{heads} heads {place}" for place, heads in places.items())
            axes.annotate(text, (landed, line), (8, 4), textcoords="offset points")
    axes.set_yticks(range(len(rows)), [f"slot {row['slot']:,}" for row in rows])
    farthest = max(row["slot"] for row in rows) * slot_stride * gigabytes
    axes.set(xlabel="GB from the pool's start", xlim=(-LIMIT * gigabytes * 1.06, farthest * 1.3))
    axes.set_ylim(len(rows) - 0.5, -0.6)
    return figure
