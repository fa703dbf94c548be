"""One token's choice of experts, and the load that many tokens put on them."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from kernellib.viz.style import BLUE, GREY, INK, ORANGE, PALE, RED, new_figure, picture


@picture
def draw_choice(merits: Sequence[float], ids: Sequence[int], groups: int, kept: Sequence[int]) -> Figure:
    """`merits` are the scores with their bias, `ids` the chosen experts, and `kept` the groups not dropped."""
    size, bar = len(merits) // groups, min(merits[expert] for expert in ids)
    passed_over = [expert for expert, merit in enumerate(merits) if merit > bar and expert not in ids]
    title = f"One token takes {len(ids)} of {len(merits)} experts"
    if len(kept) < groups:
        title += f", from {len(kept)} of {groups} groups, and passes over {len(passed_over)} in the others"
    figure = new_figure(title, 3.5)
    axes = figure.subplots()
    for number, group in enumerate(sorted(set(range(groups)) - set(kept))):
        span = (group * size - 0.5, (group + 1) * size - 0.5)
        axes.axvspan(*span, facecolor=PALE, edgecolor="white", linewidth=2, label=None if number else "dropped group")
    others = sorted(set(range(len(merits))) - {*ids, *passed_over})
    marks = [(others, ".", GREY, "not chosen"), (ids, "o", BLUE, "chosen"), (passed_over, "X", ORANGE, "passed over")]
    for experts, marker, colour, label in marks:
        if experts:
            axes.plot(experts, [merits[n] for n in experts], marker, color=colour, markersize=7, label=label)
    axes.axhline(bar, color=INK, linewidth=0.8, linestyle="--", label="the last choice")
    axes.set(xlabel="expert", ylabel="score, plus any bias", xlim=(-0.5, len(merits) - 0.5))
    if groups > 1:
        axes.set_xticks(range(0, len(merits), size))
    figure.legend(loc="outside lower center", ncols=5)
    return figure


@picture
def draw_load(biased: Sequence[float], ignored: Sequence[float]) -> Figure:
    """Each expert's tokens over an even share, with the bias applied and with it ignored."""
    title = f"Ignoring the bias gives the busiest expert {max(ignored):.1f} times its share, not {max(biased):.1f}"
    figure = new_figure(title, 3.5)
    axes = figure.subplots()
    order = sorted(range(len(ignored)), key=lambda expert: -ignored[expert])
    places = range(len(order))
    axes.bar(places, [ignored[expert] for expert in order], 1, color=RED, alpha=0.55, label="bias ignored")
    axes.plot(places, [biased[expert] for expert in order], ".", color=BLUE, label="bias applied")
    axes.axhline(1, color=INK, linewidth=0.8, linestyle="--", label="an even share")
    axes.set(xlabel="experts, the most popular first (made-up logits)", ylabel="tokens, over an even share")
    axes.margins(x=0.005)
    axes.legend(loc="upper right")
    return figure
