"""Figures of next-token distributions: what a filter keeps, how its cut is found, and a misread `top_k`."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from kernellib.viz.style import BLUE, GREEN, GREY, INK, ORANGE, PALE, RED, new_figure, picture

FILTER_MARKS = ((BLUE, "solid"), (ORANGE, "dashed"), (GREEN, "dotted"))
SMALLEST_SHOWN = 1e-7


@picture
def draw_kept_sets(
    prompts: Sequence[str], likeliest: Sequence[Sequence[str]], probs: ArrayLike, kept: Mapping[str, ArrayLike]
) -> Figure:
    """`kept` has a mask like `probs` for each filter. The title is about the one whose count varies most."""
    counts = {name: np.sum(mask, axis=1) for name, mask in kept.items()}
    widest = max(counts, key=lambda name: np.ptp(counts[name]))
    low, high = counts[widest].min(), counts[widest].max()
    figure = new_figure(f"With one setting, {widest}, the tokens kept range from {low:,} to {high:,}", 4.3)
    curves, bars = figure.subplots(2, len(prompts), sharex=True, sharey="row", squeeze=False, height_ratios=[3, 1])
    for column, row in enumerate(np.asarray(probs)):
        _draw_ranks(curves[column], row, likeliest[column])
        curves[column].set_title(f"“{prompts[column]} …”", size=9, parse_math=False)
        for line, (name, (colour, style)) in enumerate(zip(kept, FILTER_MARKS, strict=True)):
            count, mass = counts[name][column], row[np.asarray(kept[name])[column]].sum()
            curves[column].axvline(count + 0.5, color=colour, linestyle=style, linewidth=1.2)
            bars[column].barh(line, count, 0.6, 0.5, color=colour)
            bars[column].annotate(f"{count:,} ({mass:.0%})", (count + 0.5, line), (4, -3), textcoords="offset points")
        bars[column].set(xlabel="rank", xlim=(0.8, len(row)), ylim=(len(kept) - 0.4, -0.6))
    curves[0].set_ylabel("probability")
    bars[0].set_yticks(range(len(kept)), list(kept))
    bars[0].xaxis.set_major_formatter("{x:,.0f}")
    figure.supxlabel("Bars give the tokens kept, and their share of the mass.", x=0.008, ha="left", size=9, color=GREY)
    return figure


def _draw_ranks(axes: Axes, probs: np.ndarray, likeliest: Sequence[str]) -> None:
    ranked = np.sort(probs)[::-1]
    axes.loglog(np.arange(1, len(ranked) + 1), ranked, color=INK, linewidth=1.3)
    listing = "\n".join(f"{text.strip()}  {share:.0%}" for text, share in zip(likeliest, ranked, strict=False))
    axes.text(1, 1, listing, ha="right", va="top", size=8.5, transform=axes.transAxes, parse_math=False)
    axes.set_ylim(SMALLEST_SHOWN, 1)
    axes.minorticks_off()


@picture
def draw_blocks_read(prompts: Sequence[str], is_read: np.ndarray) -> Figure:
    """`is_read` has a row for each prompt, which says of each block whether that row's program loads from it."""
    counts, n_blocks = is_read.sum(1), is_read.shape[1]
    title = f"After the summary, no program reads more than {counts.max()} of its row's {n_blocks} blocks"
    figure = new_figure(title, 1.1 + 0.6 * len(prompts))
    axes = figure.subplots()
    for row, prompt in enumerate(prompts):
        axes.broken_barh([(0, n_blocks)], (row, 0.5), color=PALE, label="skipped" if row == 0 else None)
        spans = [(block, 1) for block in np.flatnonzero(is_read[row]).tolist()]
        axes.broken_barh(spans, (row, 0.5), color=BLUE, linewidth=0, label="read again" if row == 0 else None)
        axes.text(0, row - 0.08, f"Program {row}, after “{prompt} …”: {counts[row]} blocks", parse_math=False)
    axes.set(xlim=(0, n_blocks), ylim=(len(prompts) - 0.4, -0.4), yticks=[], xlabel="block of the vocabulary")
    axes.spines["left"].set_visible(False)
    figure.legend(loc="outside lower left", ncols=2)
    return figure


@picture
def draw_search(
    maxima: ArrayLike, pivots: Sequence[float], blocks: Sequence[int], tokens: Sequence[int], k: int
) -> Figure:
    """Each block's largest probability, and for each sweep its pivot, the blocks it read and the tokens above it."""
    tops = np.asarray(maxima)
    title = f"The cut of top-k {k} is found by reading {max(blocks)} of the {len(tops)} blocks again"
    figure = new_figure(title, 3.7)
    row, steps = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    numbers, is_live = np.arange(len(tops)), tops > pivots[0]
    row.plot(numbers[~is_live], tops[~is_live], "x", color=GREY, markersize=3, label="never read again")
    row.plot(numbers[is_live], tops[is_live], "o", color=BLUE, markersize=3.5, label="may hold a kept token")
    row.axhline(pivots[0], color=INK, linewidth=0.8, label="first pivot, from the maxima alone")
    row.set(yscale="log", ylim=(max(pivots[0] / 100, SMALLEST_SHOWN), 1), xlabel="block of the vocabulary")
    row.set_ylabel("the block's largest probability")
    sweeps = range(1, len(pivots) + 1)
    steps.plot(sweeps, pivots, "o-", color=ORANGE, label="pivot")
    for sweep, pivot, count in zip(sweeps, pivots, tokens, strict=True):
        steps.annotate(
            f"{count:,}", (sweep, pivot), (0, 7 if count <= k else -14), textcoords="offset points", ha="center"
        )
    steps.set(xlabel="sweep, with the number of tokens above its pivot", xticks=sweeps, xlim=(0.4, len(pivots) + 0.6))
    figure.legend(loc="outside lower left", ncols=4)
    return figure


@picture
def draw_misread(top_k: Sequence[Sequence[int]], kept: Sequence[int]) -> Figure:
    """`top_k` has a row for each request, whose columns agree. `kept` is how many tokens each was left with."""
    columns, flat = len(top_k[0]), [value for row in top_k for value in row]
    wrong = [row[0] != flat[request] for request, row in enumerate(top_k)]
    figure = new_figure(f"{sum(wrong)} of {len(top_k)} requests get another's top-k, and nothing faults", 2.5)
    axes = figure.subplots()
    for place, value in enumerate(flat):
        box = {"facecolor": PALE if place // columns % 2 else "white", "edgecolor": GREY}
        axes.bar(place, 0.5, 1, 1.5, **box)  # type: ignore[arg-type]
        axes.text(place, 1.75, str(value), ha="center", va="center", color=INK if place < len(top_k) else GREY)
    for request, row in enumerate(top_k):
        centre, colour = request * columns + (columns - 1) / 2, RED if wrong[request] else BLUE
        axes.text(centre, 2.08, f"top_k[{request}]", ha="center", family="monospace")
        axes.annotate("", (request, 1.5), (centre, 0.75), arrowprops={"arrowstyle": "->", "color": colour})
        outcome = f"request {request}\nasks for {row[0]}\nkeeps {kept[request]}" + " ✗" * wrong[request]
        axes.text(centre, 0.7, outcome, ha="center", va="top", color=colour)
    axes.set(xlim=(-0.6, len(flat) - 0.4), ylim=(0, 2.3))
    axes.set_axis_off()
    return figure
