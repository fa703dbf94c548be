"""Tiles on their tensors, and which program touches what."""

from collections.abc import Iterable, Mapping, Sequence

from matplotlib.figure import Figure

from kernellib.viz.drawing.indices import AxisNames
from kernellib.viz.drawing.lane_words import sentence
from kernellib.viz.drawing.plots import Scene
from kernellib.viz.drawing.program_map import Programs, map_programs
from kernellib.viz.drawing.scene_figure import draw_scenes
from kernellib.viz.drawing.scenes import scene_of_tiles
from kernellib.viz.drawing.tile import Lanes, Tile, as_tiles, by_tensor
from kernellib.viz.style import picture

__all__ = ["draw_programs", "draw_tiles"]

Labelled = Lanes | Iterable[Lanes] | Mapping[str, Lanes | Iterable[Lanes]]


@picture
def draw_tiles(accesses: Labelled, title: str | None = None, axes: AxisNames = None) -> Figure:
    """The lanes of the stepper's accesses, or of the auditor's traces, on their tensors.

    There is a panel for each label, tensor and operation, so the passes of a loop share one. `axes` names the
    dimensions of the tensor, or of each tensor by name. The default title says what happens in the worst panel.
    """
    scenes = labelled_scenes(accesses, axes)
    label, worst = max(scenes, key=lambda each: each[1].gravity)
    if len(scenes) == 1 or not isinstance(accesses, Mapping):
        found = sentence(worst.conclusion)
    else:
        found = f"{label}: {worst.conclusion}"
    if len(scenes) > 1 and not worst.gravity:
        found = "No lane is masked, and every lane stays inside its tensor"
    return draw_scenes(title or found, scenes)


@picture
def draw_programs(
    accesses: Iterable[Lanes], title: str | None = None, tensors: Sequence[str] | None = None, axes: AxisNames = None
) -> Figure:
    """Which program touches each element, from `stepping.accesses` or from the traces of several programs."""
    tiles = as_tiles(accesses)
    groups = by_tensor(tiles, tensors)
    if not groups:
        raise ValueError("there is nothing to draw; give at least one access")
    programs = programs_of(accesses, tiles)
    scenes = [(_label(group), map_programs(group, programs, axes).scene) for group in groups]
    worst = max((scene for _, scene in scenes), key=lambda scene: scene.gravity)
    is_tall = all(scene.plots[0].placement.rows.length >= 32 for _, scene in scenes)
    return draw_scenes(title or sentence(worst.conclusion), scenes, two_across=is_tall or len(scenes) > 2)


def labelled_scenes(accesses: Labelled, axes: AxisNames) -> list[tuple[str, Scene]]:
    scenes = []
    for label, lanes in (accesses if isinstance(accesses, Mapping) else {"": accesses}).items():
        groups = by_tensor(as_tiles(lanes))
        if not groups:
            raise ValueError(f"there is nothing to draw{f' for {label}' if label else ''}; give at least one access")
        for group in groups:
            parts = [str(label), _label(group) if len(groups) > 1 else ""]
            scenes.append((", ".join(filter(None, parts)), scene_of_tiles(group, axes)))
    if not scenes:
        raise ValueError("there is nothing to draw; give at least one label with its lanes")
    return scenes


def programs_of(accesses: object, tiles: Sequence[Tile]) -> Programs:
    """The result of `stepping.accesses` knows its grid, and the programs that touched nothing. A list does not."""
    recorded = getattr(accesses, "programs", None) or dict.fromkeys(tile.program for tile in tiles)
    return Programs(list(recorded), getattr(accesses, "grid", None))


def _label(tiles: Sequence[Tile]) -> str:
    return f"{tiles[0].operation} {tiles[0].tensor.name}"
