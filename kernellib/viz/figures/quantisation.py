"""Figures of a quantised KV cache: a slot's bytes, the rotation with its levels, and the errors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from kernellib.viz.style import BLUE, INK, ORANGE, PALE, SKY, new_figure, picture

Errors = Mapping[str, Mapping[str, Any]]
FIELD_COLOURS = {"key": BLUE, "norm": INK, "value": SKY, "step, minimum": ORANGE}


@picture
def draw_slots(slots: Mapping[str, Mapping[str, int]], uncompressed_bytes: int) -> Figure:
    """`slots` has, for each preset, the bytes of each field in order."""
    sizes = {name: sum(fields.values()) for name, fields in slots.items()}
    shares = [size / uncompressed_bytes for size in sizes.values()]
    title = f"A slot takes {min(shares):.0%} to {max(shares):.0%} of bf16's {uncompressed_bytes} bytes"
    figure = new_figure(title, 1.3 + 0.4 * len(slots))
    axes = figure.subplots()
    for line, fields in enumerate(slots.values()):
        start = 0
        for field, size in fields.items():
            bar = axes.barh(line, size, 0.7, start, color=FIELD_COLOURS[field], label=field if line == 0 else None)
            if size > 8:
                colour = "white" if field == "key" else INK
                axes.bar_label(bar, [f"{field}, {size}"], label_type="center", color=colour)
            start += size
        axes.text(start + 2, line, f"{start} bytes: aligned to {min(16, start & -start)}", va="center")
    axes.set_yticks(range(len(slots)), list(slots))
    axes.set(xlabel="byte of the slot", xlim=(0, max(sizes.values()) * 1.25))
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower right", ncols=len(FIELD_COLOURS))
    return figure


@picture
def draw_rotation(before: np.ndarray, after: np.ndarray, centroids: Sequence[float]) -> Figure:
    """Coordinates of unit keys, [keys, D], before and after the rotation."""
    errors = [_rounding_error(coordinates, centroids) for coordinates in (before, after)]
    title = f"Rotating first takes the error of {len(centroids)} fixed levels from {errors[0]:.0%} to {errors[1]:.0%}"
    figure = new_figure(title, 3.0)
    reach = float(np.abs(before).max())
    panels = figure.subplots(1, 2, sharey=True)
    for axes, coordinates, name in zip(panels, (before, after), ("As they come", "Rotated"), strict=True):
        axes.vlines(centroids, 0, 1, transform=axes.get_xaxis_transform(), color=ORANGE, linewidth=0.8, zorder=3)
        axes.hist(coordinates.ravel(), np.linspace(-reach, reach, 121).tolist(), color=BLUE, log=True)
        axes.set(title=name, xlabel="coordinate of a unit key (lines: the levels)")
    panels[0].set_ylabel("coordinates")
    return figure


@picture
def draw_errors(real: Errors, random: Errors) -> Figure:
    """Each has, for each kind of cache, the relative errors of several heads. The first kind is the baseline."""
    first, *others = (float(np.median(each["attention output"])) for each in real.values())
    title = f"On a real model, attention is off by {min(others):.0%} to {max(others):.0%} at the median"
    figure = new_figure(f"{title}, against {first:.0%} with {next(iter(real))}", 1.6 + 0.36 * len(real))
    parts, lines = list(next(iter(real.values()))), range(len(real))
    for axes, part in zip(figure.subplots(1, len(parts), sharex=True, sharey=True), parts, strict=True):
        heads = np.array([each[part] for each in real.values()])
        axes.barh(lines, np.median(heads, 1), 0.6, color=SKY, label="the median of the layers")
        axes.plot(heads.ravel(), np.repeat(lines, heads.shape[1]), ".", color=BLUE, label="one layer")
        on_random = [np.median(each[part]) for each in random.values()]
        axes.plot(on_random, lines, "|", color=ORANGE, markersize=20, markeredgewidth=2, label="random numbers")
        axes.set(title=part, xlabel="relative L2 error", ylim=(len(real) - 0.5, -0.5))
        axes.set_yticks(lines, list(real))
        axes.xaxis.set_major_formatter("{x:.0%}")
        axes.grid(axis="x")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


@picture
def draw_window(field_at: int, field_bytes: int, width: int) -> Figure:
    """How an unaligned field is read with aligned loads of `width` bytes."""
    skew = field_at % width
    start = field_at - skew
    title = f"{field_bytes // width + 1} aligned loads give a field that starts at byte {field_at}, rolled by {skew}"
    figure = new_figure(title, 2.0)
    axes = figure.subplots()
    rows = {
        "in memory": [(start, skew, PALE, "not ours"), (field_at, field_bytes - skew, BLUE, "the field's start")],
        "in registers": [(start, skew, SKY, "its end"), (field_at, field_bytes - skew, BLUE, "the field's start")],
    }
    rows["in memory"] += [(start + field_bytes, skew, SKY, "its end"), (field_at + field_bytes, width - skew, PALE, "")]
    for line, pieces in enumerate(rows.values()):
        for left, size, colour, text in pieces:
            bar = axes.barh(line, size, 0.7, left, color=colour)
            label = text if size > field_bytes / 12 else ""
            axes.bar_label(bar, [label], label_type="center", color="white" if colour == BLUE else INK)
    edges = range(start, start + field_bytes + width + 1, width)
    axes.vlines(edges, -0.5, 1.5, color=INK, linewidth=0.6, linestyle=":", zorder=0)
    axes.set_xticks(edges)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xlabel=f"byte of the token; a load covers {width}", ylim=(1.5, -0.5), xlim=(edges[0] - 1, edges[-1] + 1))
    return figure


def _rounding_error(coordinates: np.ndarray, centroids: Sequence[float]) -> float:
    misses = np.abs(coordinates[..., None] - np.asarray(centroids)).min(-1)
    return float(np.linalg.norm(misses) / np.linalg.norm(coordinates))
