"""The picture of a fault in an audit's report."""

from collections.abc import Sequence
from dataclasses import replace

from matplotlib.figure import Figure

from kernellib.audit import Finding, Report
from kernellib.audit.report import tracing
from kernellib.viz.drawing import witnesses
from kernellib.viz.drawing.alignment import alignment_scene
from kernellib.viz.drawing.barriers import barrier_scene
from kernellib.viz.drawing.indices import AxisNames
from kernellib.viz.drawing.lane_words import sentence
from kernellib.viz.drawing.plots import Scene
from kernellib.viz.drawing.races import race_scene
from kernellib.viz.drawing.scene_figure import draw_scenes
from kernellib.viz.drawing.scenes import scene_of
from kernellib.viz.drawing.unwritten import unwritten_scene
from kernellib.viz.style import picture

__all__ = ["draw_fault"]


@picture
def draw_fault(
    report: Report,
    finding: Finding | None = None,
    *,
    title: str | None = None,
    axes: AxisNames = None,
    shape: Sequence[int] | None = None,
) -> Figure:
    """One of the report's faults at its witness; by default, the first.

    `shape` gives dimensions to a shared array, or to a tensor that was passed flat, and `axes` names them. Raises
    `audit.UsageError`, with the reason, if there is no such fault or if its witness cannot be followed.
    """
    scene = fault_scene(report, finding, axes, shape)
    return draw_scenes(title or sentence(scene.conclusion), [("", scene)])


def fault_scene(
    report: Report, finding: Finding | None = None, axes: AxisNames = None, shape: Sequence[int] | None = None
) -> Scene:
    if not isinstance(report, Report):
        raise TypeError(f"got a {type(report).__name__}; expected the report that audit.check returns")
    launch, finding = tracing.fault_in(report, finding)
    if finding.kind == "barrier":
        return barrier_scene(tracing.trace_barrier(launch, finding))
    if finding.kind == "race":
        race = tracing.trace_race(launch, finding)
        return race_scene(replace(race, first=witnesses.with_shape(race.first, shape)), axes)
    if finding.kind not in ("misaligned", "shared-bounds", "uninitialised"):
        return scene_of(witnesses.reshaped(tracing.trace_witness(launch, finding), shape), axes)
    trace = witnesses.with_shape(tracing.follow_witness(launch, finding), shape)
    if finding.unwritten is not None:
        return unwritten_scene(trace, finding.unwritten, axes)
    if finding.kind == "misaligned":
        return alignment_scene(trace, axes)
    scene = scene_of(trace.lanes, axes)
    return replace(scene, heading=scene.heading + witnesses.left_out(trace))
