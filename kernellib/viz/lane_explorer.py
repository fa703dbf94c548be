"""A slider over a series of lane traces."""

from collections.abc import Mapping

from kernellib.audit.findings import LaneTrace
from kernellib.viz._lane_layout import MARKS, conclusion, gravity, lay_out
from kernellib.viz.explorer import Fragment, render

__all__ = ["explore_lanes"]


def explore_lanes(series: Mapping[str, LaneTrace | Mapping[str, LaneTrace]], slider: str = "size") -> Fragment:
    """`series` has a label for each stop of the slider, with one trace, or with several by name to show together.

    It opens at the first stop where the worst happens, which is all that shows where scripts are off.
    """
    stops = {str(label): {"": stop} if isinstance(stop, LaneTrace) else stop for label, stop in series.items()}
    if not stops or not all(stops.values()):
        raise ValueError("series needs at least one label, and a trace for each")
    opening = max(stops, key=lambda label: max(map(gravity, stops[label].values())))
    frames = {
        label: [(name, conclusion(trace), lay_out(trace)) for name, trace in traces.items()]
        for label, traces in stops.items()
    }
    summary = f"{slider} {opening}: " + "; ".join(text for _, text, _ in frames[opening])
    return render("lanes.html", summary, data=list(stops), frames=frames, opening=opening, slider=slider, marks=MARKS)
