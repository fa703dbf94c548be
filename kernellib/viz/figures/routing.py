"""The routing notebooks' figures: one token's choice of experts, and the load that many tokens put on them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from numpy.typing import NDArray

from kernellib.viz.figures.timings import draw_times
from kernellib.viz.style import BLUE, GREY, INK, ORANGE, PALE, RED, SKY, Picture, new_figure, picture

# A token's "logits", "scores", "merits" and "weights", one for each expert, and its "group_merits".
Steps = Mapping[str, Sequence[float]]


@picture
def draw_steps(steps: Steps) -> Figure:
    """From left to right, for a router with few experts and a bias."""
    scores, merits, chosen = steps["scores"], steps["merits"], _chosen(steps)
    experts, unbiased = range(len(scores)), _best(scores, len(chosen))
    title = f"The token goes to experts {_listed(chosen)}. Without the bias, it would go to {_listed(unbiased)}"
    figure = new_figure(title, 3.1)
    panels = figure.subplots(1, 4, sharey=True)
    columns = [
        ("1. Logits", steps["logits"], ()),
        ("2. Scores", scores, ()),
        ("3. Add the bias, and choose", merits, chosen),
        ("4. Weights, from the scores", steps["weights"], chosen),
    ]
    for axes, (heading, values, marked) in zip(panels, columns, strict=True):
        bars = axes.barh(experts, values, 0.7, color=[BLUE if expert in marked else PALE for expert in experts])
        axes.bar_label(bars, [f"{value:.2f}" if value else "" for value in values], padding=4, fontsize=8.5)
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.set(title=heading, xticks=[], xlim=(1.7 * min(0, *values), 1.35 * max(values)))
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
    for expert in experts:
        if merits[expert] != scores[expert]:
            arrow = {"arrowstyle": "-|>", "color": ORANGE, "linewidth": 1.6, "shrinkA": 0, "shrinkB": 0}
            height = expert + 0.48
            panels[2].annotate("", (merits[expert], height), (scores[expert], height), arrowprops=arrow)
    for axes in panels[1:3]:
        axes.set_xlim(0, 1.35 * max(*scores, *merits))
    panels[0].set(ylabel="expert", yticks=experts, ylim=(len(scores) - 0.3, -0.5))
    return figure


@picture
def draw_groups(steps: Steps, kept_groups: int) -> Figure:
    merits, group_merits, chosen = steps["merits"], steps["group_merits"], _chosen(steps)
    groups, kept = len(group_merits), _best(group_merits, kept_groups)
    size, bar = len(merits) // groups, min(merits[expert] for expert in chosen)
    passed_over = [expert for expert, merit in enumerate(merits) if merit > bar and expert not in chosen]
    title = f"One token takes {len(chosen)} of {len(merits)} experts"
    if len(kept) < groups:
        title += f" from {len(kept)} of {groups} groups, and passes over {len(passed_over)} in the others"
    figure = new_figure(title, 3.7)
    axes = figure.subplots()
    for number, group in enumerate(sorted(set(range(groups)) - set(kept))):
        span = (group * size - 0.5, (group + 1) * size - 0.5)
        axes.axvspan(*span, facecolor=PALE, label=None if number else "dropped group")
    for group in range(1, groups):
        axes.axvline(group * size - 0.5, color=GREY, linewidth=0.8)
    others = sorted(set(range(len(merits))) - {*chosen, *passed_over})
    marks = [(others, ".", GREY, "other"), (chosen, "o", BLUE, "chosen"), (passed_over, "X", ORANGE, "passed over")]
    for experts, marker, colour, label in marks:
        if experts:
            axes.plot(experts, [merits[n] for n in experts], marker, color=colour, markersize=7, label=label)
    axes.axhline(bar, color=INK, linewidth=0.8, linestyle="--", label="the last choice")
    axes.set(xlabel="expert", ylabel="merit: the score, plus any bias")
    axes.margins(x=0.01)
    if groups > 1:
        axes.set_xticks(range(0, len(merits), size))
        top = axes.secondary_xaxis("top")
        top.set_xticks([(group + 0.5) * size for group in range(groups)], [f"{merit:.3f}" for merit in group_merits])
        top.set_xlabel("the group's merit")
        top.tick_params(length=0)
        for group in kept:
            top.get_xticklabels()[group].set(color=BLUE, fontweight="bold")
    figure.legend(loc="outside lower center", ncols=5)
    return figure


@picture
def draw_turns(merits: NDArray, is_candidate: NDArray, turns: Sequence[Mapping[str, Any]]) -> Figure:
    """The arrays are [thread, place within the thread]. A turn has each thread's offered "places", and a "winner"."""
    threads, per_thread = merits.shape
    won = [(turn["winner"], turn["places"][turn["winner"]]) for turn in turns]
    places = [thread * per_thread + place for thread, place in won]
    figure = new_figure(f"Each thread offers its best, and the turns go to places {_listed(places)}", 3.3)
    paints: dict[str, dict[str, Any]] = {
        "the winner": {"facecolor": BLUE},
        "another offer": {"facecolor": SKY},
        "waiting": {"facecolor": "white"},
        "taken: below its thread's floor": {"facecolor": ORANGE},
        "excluded": {"facecolor": PALE},
    }
    winner, offer, waiting, taken, excluded = paints.values()
    panels = figure.subplots(1, len(turns), sharey=True, squeeze=False)[0]
    for number, (axes, turn) in enumerate(zip(panels, turns, strict=True)):
        for (thread, place), merit in np.ndenumerate(merits):
            paint = offer if place == turn["places"][thread] else waiting
            paint = winner if (thread, place) == won[number] else taken if (thread, place) in won[:number] else paint
            paint = paint if is_candidate[thread, place] else excluded
            axes.add_patch(Rectangle((place - 0.5, thread - 0.5), 1, 1, edgecolor=GREY, linewidth=0.6, **paint))
            colour = "white" if paint is winner else GREY if paint is excluded else INK
            axes.text(place, thread, f"{merit:.2f}".replace("inf", "∞"), ha="center", va="center", color=colour)
        axes.set(title=f"Turn {number}: place {places[number]}", xlabel="place within the thread")
        axes.set(xlim=(-0.5, per_thread - 0.5), xticks=range(per_thread))
    panels[0].set(ylabel="thread", ylim=(threads - 0.5, -0.5), yticks=range(threads))
    handles = [Patch(label=label, edgecolor=GREY, linewidth=0.6, **paint) for label, paint in paints.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    return figure


@picture
def draw_load(biased: Sequence[float], ignored: Sequence[float], rerouted: float) -> Figure:
    """Each expert's tokens over an even share, with the bias and without. `rerouted` is a share of the tokens."""
    title = f"Without the bias, the busiest expert gets {max(ignored):.1f} times its share, and not {max(biased):.1f}"
    figure = new_figure(title, 3.5)
    axes = figure.subplots()
    order = sorted(range(len(ignored)), key=lambda expert: -ignored[expert])
    places = range(len(order))
    axes.bar(places, [ignored[expert] for expert in order], 1, color=RED, alpha=0.55, label="bias ignored")
    axes.plot(places, [biased[expert] for expert in order], ".", color=BLUE, label="bias applied")
    axes.axhline(1, color=INK, linewidth=0.8, linestyle="--", label="an even share")
    axes.set(xlabel="experts, the most popular first", ylabel="load, in multiples of an even share")
    axes.set_title(f"Made-up logits for {len(order)} experts: {rerouted:.0%} of the tokens get a wrong expert")
    axes.margins(x=0.005)
    axes.legend(loc="upper right")
    return figure


def draw_speed(result: Mapping[str, Any]) -> Picture:
    """A launch alone takes about a microsecond, so a floor below that would only stretch the axis."""
    rows = [row if row["floor_us"] >= 1 else {**row, "floor_us": math.nan} for row in result["rows"]]
    return draw_times(rows, "vllm", result["device"])


def _chosen(steps: Steps) -> list[int]:
    return [expert for expert, weight in enumerate(steps["weights"]) if weight]


def _best(values: Sequence[float], count: int) -> list[int]:
    return sorted(sorted(range(len(values)), key=lambda place: -values[place])[:count])


def _listed(experts: Sequence[int]) -> str:
    *others, last = map(str, experts)
    return f"{', '.join(others)} and {last}" if others else last
