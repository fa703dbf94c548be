"""A slider over a series of lane pictures."""

from collections.abc import Mapping

from kernellib.viz.drawing.indices import AxisNames
from kernellib.viz.drawing.lane_words import sentence
from kernellib.viz.fragments import Fragment, render
from kernellib.viz.style import COLOURS
from kernellib.viz.tiles import Labelled, labelled_scenes

__all__ = ["explore_lanes"]


def explore_lanes(
    series: Mapping[str, Labelled], slider: str = "size", *, opening: str | None = None, axes: AxisNames = None
) -> Fragment:
    """`series` has a label for each stop of the slider, with one trace, or with several by name to show together.

    It opens at the label `opening`, or else at the first stop where the worst happens. Without scripts only that shows.
    """
    if not series:
        raise ValueError("series needs at least one label, and a trace for each")
    stops = {str(label): labelled_scenes(stop, axes) for label, stop in series.items()}
    if opening is None:
        opening = max(stops, key=lambda label: max(scene.gravity for _, scene in stops[label]))
    elif opening not in stops:
        raise ValueError(f"opening is {opening!r}; expected one of the labels {', '.join(map(repr, stops))}")
    frames = [
        [
            scene.as_data() | {"conclusion": f"{name}: {scene.conclusion}" if name else sentence(scene.conclusion)}
            for name, scene in scenes
        ]
        for scenes in stops.values()
    ]
    summary = f"{slider} {opening}: " + "; ".join(scene.conclusion for _, scene in stops[opening])
    data = {"labels": list(stops), "frames": frames}
    return render("lanes.html", summary, data=data, opening=list(stops).index(opening), slider=slider, colours=COLOURS)
