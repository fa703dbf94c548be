"""Figures of a survey, as `kernellib survey --json` stores it. Each takes pairs of a case and one of its kernels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from kernellib.viz.style import BLUE, GREEN, GREY, INK, ORANGE, PALE, RED, new_figure, picture

Surveyed = tuple[Mapping[str, Any], Mapping[str, Any]]
OURS = "kernellib"
_MARKS = {
    "overflow": ("first overflow", RED, "X"),
    "out-of-bounds": ("first access out of bounds", INK, "v"),
    "grid-limit": ("first grid that is too large", ORANGE, "s"),
    "clean": ("clean up to here", GREEN, "^"),
    OURS: (f"{OURS}, clean up to here", BLUE, "o"),
}


@picture
def draw_limits(kernels: Sequence[Surveyed], card_gb: float) -> Figure:
    """A line for each kernel that fails, and one for the clean kernels of each library and each case of ours."""
    faulty = sorted(_with("fault", kernels), key=lambda pair: pair[1]["gigabytes"])
    clean: dict[str, list[float]] = defaultdict(list)
    for case, kernel in sorted(_with("clean", kernels), key=lambda pair: pair[0]["package"] == OURS):
        clean[f"{OURS}: {case['name']}" if case["package"] == OURS else case["package"]].append(kernel["gigabytes"])

    n_confirmed = sum(kernel["confirmation"]["status"] == "confirmed" for _, kernel in faulty)
    n_theirs = sum(case["package"] != OURS for case, _ in kernels)
    title = f"{len(faulty)} of {n_theirs} kernels have a fault within {card_gb:g} GB"
    title += f", {n_confirmed or 'none'} confirmed on a GPU" if faulty else ""
    if n_undecided := sum(kernel["verdict"] == "undecided" for _, kernel in kernels):
        title += f"; {n_undecided} undecided"
    labels = [f"{case['package'].partition('-')[0]}: {kernel['kernel']}" for case, kernel in faulty]
    labels += [f"{group}, {len(ends)} kernel{'s' * (len(ends) > 1)}" for group, ends in clean.items()]
    figure = new_figure(title, 1.3 + 0.22 * len(labels))
    axes = figure.subplots()
    for line, (case, kernel) in enumerate(faulty):
        limit = kernel["gigabytes"]
        axes.barh(line, limit, 0.7, color=GREEN)
        axes.barh(line, card_gb - limit, 0.7, left=limit, color="white", edgecolor=RED, linewidth=0.7, hatch="////")
        ((name, size),) = kernel["first_failing"].items()
        remark = f"{size:,} {name}, {case['note']}"
        axes.text(1.01, line, remark, va="center", size=8, transform=axes.get_yaxis_transform(), parse_math=False)
    for line, (group, ends) in enumerate(clean.items(), len(faulty)):
        axes.barh(line, max(ends), 0.7, color=BLUE if group.startswith(OURS) else GREEN)
        if early := [end for end in ends if end < 0.9 * max(ends)]:
            remark = f"{len(early)} {'are' if early[1:] else 'is'} not launched past {max(early):.2g} GB"
            axes.text(1.01, line, remark, va="center", size=8, transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(labels)), labels, size=8, parse_math=False)
    axes.set(xlim=(0, card_gb), ylim=(len(labels) - 0.4, -0.6), xlabel="GB that the case's tensors take")
    keys = [
        Patch(color=GREEN, label="clean at each size tried"),
        Patch(color=BLUE, label=f"the same, {OURS}"),
        Patch(facecolor="white", edgecolor=RED, hatch="////", label="past the first failing size"),
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=3)
    return figure


@picture
def draw_sizes(kernels: Sequence[Surveyed], card_gb: float) -> Figure:
    """A mark for each kernel, at its first failing size or the largest that it was tried at."""
    points: dict[str, list[tuple[int, float]]] = defaultdict(list)
    names: dict[tuple[int, float], str] = {}
    for case, kernel in [*_with("clean", kernels), *_with("fault", kernels)]:
        (size,) = (kernel["first_failing"] or kernel["largest"]).values()
        kind = kernel["faults"][0]["kind"] if kernel["faults"] else OURS if case["package"] == OURS else "clean"
        points[kind].append((size, kernel["gigabytes"]))
        if kernel["faults"]:
            names[size, kernel["gigabytes"]] = case["name"]

    title = (
        f"The first fault takes only {min(gigabytes for _, gigabytes in names):.3g} GB to reach"
        if names
        else "No kernel fails"
    )
    figure = new_figure(title, 4.8)
    axes = figure.subplots()
    axes.axhline(card_gb, color=PALE, linewidth=8, zorder=0)
    for kind, (label, colour, marker) in _MARKS.items():
        if kind in points:
            fill = "none" if kind in ("clean", OURS) else colour
            axes.plot(*zip(*points[kind], strict=True), marker, color=colour, markerfacecolor=fill, label=label)
    axes.set(xscale="log", ylim=(card_gb * -0.03, card_gb * 1.06), ylabel="GB that the case's tensors take")
    axes.set_xlabel("the size that was searched: tokens, or else images, sequences, slots or pages")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.margins(x=0.09)
    figure.legend(loc="outside lower center", ncols=4)
    figure.draw_without_rendering()
    _name_where_there_is_room(axes, names)
    return figure


def _name_where_there_is_room(axes: Axes, names: Mapping[tuple[int, float], str]) -> None:
    """A name goes above or below its mark. In a crowd it is left out, since `draw_limits` names every fault."""
    marks = [mark for line in axes.lines for mark in axes.transData.transform(line.get_xydata())]
    style: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "size": 8, "color": GREY}
    for point, name in sorted(names.items()):
        for rise in (7, -14):
            taken = [text.get_window_extent() for text in axes.texts]
            label = axes.annotate(name, point, (0, rise), parse_math=False, in_layout=False, **style)
            box = label.get_window_extent().padded(3)
            if not box.count_overlaps(taken) and not any(box.contains(*mark) for mark in marks):
                break
            label.remove()


def _with(verdict: str, kernels: Sequence[Surveyed]) -> list[Surveyed]:
    """Those with this verdict whose case searched a size."""
    return [(case, kernel) for case, kernel in kernels if kernel["verdict"] == verdict and case["search"]]
