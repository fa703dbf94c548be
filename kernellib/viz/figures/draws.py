"""Figures of a sampler's random choices: one choice by running sums, and the rounds of drawing again."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from kernellib.viz.style import BLUE, GREY, INK, ORANGE, PALE, SKY, new_figure, picture


@picture
def draw_picks(picks: Mapping[str, tuple[np.ndarray, float, int]]) -> Figure:
    """Each choice has a name such as "block", its weights, its random number, and the index that the kernel chose."""
    choices = " and ".join(f"{name} {chosen}" for name, (_, _, chosen) in picks.items())
    figure = new_figure(f"The random numbers choose {choices}", 0.5 + 1.25 * len(picks))
    for axes, (name, (weights, uniform, chosen)) in zip(
        figure.subplots(len(picks), squeeze=False)[:, 0], picks.items(), strict=True
    ):
        indices = np.flatnonzero(weights > 0)
        ends = np.cumsum(weights[indices])
        for index, end in zip(indices, ends, strict=True):
            weight, is_chosen = weights[index], index == chosen
            axes.barh(0, weight, 1, end - weight, color=SKY if is_chosen else PALE, edgecolor="white", linewidth=2)
            label = f"{name} {index}\nweighs {weight:.3g}"
            axes.text(end - weight / 2, 0, label, ha="center", va="center", weight="bold" if is_chosen else "normal")
        target = uniform * ends[-1]
        axes.plot(target, 0.62, "v", color=INK)
        axes.text(target, 0.8, f"{uniform:.3f} \N{MULTIPLICATION SIGN} {ends[-1]:.3g} = {target:.3g}", ha="center")
        axes.set(xlim=(0, ends[-1]), ylim=(-0.5, 1.2), yticks=[])
        axes.set_xticks([0, *ends], [f"{end:.3g}" for end in (0, *ends)])
        axes.spines["left"].set_visible(False)
    axes.set_xlabel("running sum of the weights")
    return figure


@picture
def draw_rounds(probabilities: Mapping[int, float], drawn: Sequence[int]) -> Figure:
    """A panel for each token that was drawn from a short row. Every one but the last was refused."""
    tokens = sorted(probabilities, key=lambda token: -probabilities[token])
    heights = np.array([probabilities[token] for token in tokens])
    refused = len(drawn) - 1
    title = f"Token {drawn[-1]} is kept after {refused} refusal{'s' * (refused != 1)}"
    figure = new_figure(title + ", each of which shrinks the next draw" * (refused > 0), 3.1)
    panels, pivot = figure.subplots(1, len(drawn), sharey=True, squeeze=False)[0], 0.0
    for number, (axes, token) in enumerate(zip(panels, drawn, strict=True)):
        places, value = np.arange(len(tokens)), probabilities[token]
        is_drawn = np.equal(tokens, token)
        kinds = {
            "drawn": (is_drawn, {"color": ORANGE, "edgecolor": INK}),
            "likelier, so summed by the sweep": (heights > value, {"color": BLUE}),
            "not likelier": ((heights <= value) & (heights > pivot) & ~is_drawn, {"color": PALE}),
            "ruled out earlier": (heights <= pivot, {"color": "white", "edgecolor": GREY, "hatch": "////"}),
        }
        for label, (chosen, style) in kinds.items():
            if chosen.any():
                axes.bar(places[chosen], heights[chosen], label=label, **style)
        axes.axhline(value, color=INK, linewidth=0.8, linestyle=":")
        verdict = "refused" if number < refused else "kept"
        axes.set_title(f"Draw {number + 1}: {heights[heights > value].sum():.2f} above, {verdict}")
        axes.set_xticks(places, map(str, tokens))
        axes.set_xlabel("token")
        pivot = value
    panels[0].set_ylabel("probability")
    marks = {label: mark for axes in panels for mark, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(marks.values(), marks.keys(), loc="outside lower left", ncols=4)
    return figure
