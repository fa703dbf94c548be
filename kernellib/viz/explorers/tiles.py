"""A picker for the program, with its tiles on their tensors and a map of which program touches what."""

import json
from collections.abc import Sequence
from typing import Any

from kernellib.stepping.access import LaunchAccesses
from kernellib.viz.drawing import lane_words as words
from kernellib.viz.drawing.indices import AxisNames
from kernellib.viz.drawing.program_map import Programs, map_programs
from kernellib.viz.drawing.scenes import scene_of_tiles
from kernellib.viz.drawing.tile import Tile, as_tiles, by_tensor, is_masked
from kernellib.viz.fragments import Fragment, render
from kernellib.viz.style import COLOURS

__all__ = ["explore_tiles"]

# The map and the tile stand side by side, so each has half of an explorer's width.
_PLOT_WIDTH = 350
# Up to this many pairs of a tensor and an operation are shown together at first.
_FEW_PANELS = 4
_MOST_PROGRAMS, _MOST_BYTES = 1024, 3_000_000


def explore_tiles(accesses: LaunchAccesses, tensors: Sequence[str] | None = None, axes: AxisNames = None) -> Fragment:
    """It opens at the first program in which the worst happens. Without scripts only that one shows."""
    if len(accesses.programs) > _MOST_PROGRAMS:
        raise ValueError(
            f"a picker lists {_MOST_PROGRAMS:,} programs, and got {len(accesses.programs):,}; choose fewer"
        )
    groups = by_tensor(as_tiles(accesses), tensors)
    if not groups:
        raise ValueError(f"these programs of {accesses.kernel} make no load or store, so there is nothing to draw")
    programs = Programs(accesses.programs, accesses.grid)
    panels = [_panel(group, programs, axes) for group in groups]
    names = programs.names()
    gravities = [panel.pop("gravities") for panel in panels]
    opening = max(range(len(names)), key=lambda number: max(each[number] for each in gravities))
    lanes = [sum(tile.codes.size for tile in group) for group in groups]
    telling = max(range(len(panels)), key=lambda number: (gravities[number][opening], lanes[number]))

    first_frame = [panel | {"own": panel["programs"][opening]} for panel in panels]
    data = {"names": names, **_without_repeats(panels)}
    if (size := len(json.dumps(data))) > _MOST_BYTES:
        raise ValueError(f"this explorer would take {size / 1e6:.1f} MB; choose fewer programs or tensors")
    grid = " x ".join(f"{size:,}" for size in accesses.grid).removesuffix(" x 1").removesuffix(" x 1")
    about = f"{accesses.kernel}, on a grid of {grid}"
    summary = f"{about}. Program {names[opening]}: {first_frame[telling]['own']['conclusion']}."
    return render(
        "tiles.html",
        summary,
        data=data,
        about=about,
        listed=None if programs.is_whole_grid else programs.description,
        panels=first_frame,
        opening=opening,
        shown=None if len(panels) <= _FEW_PANELS or tensors else telling,
        colours=COLOURS,
    )


def _panel(tiles: Sequence[Tile], programs: Programs, axes: AxisNames) -> dict[str, Any]:
    whole = map_programs(tiles, programs, axes)
    name, operation = tiles[0].tensor.name, tiles[0].operation
    by_program: dict[tuple[int, int, int], list[Tile]] = {program: [] for program in programs.recorded}
    for tile in tiles:
        by_program[tile.program].append(tile)
    frames, gravities = [], []
    for number, own in enumerate(by_program.values()):
        frame: dict[str, Any] = {"conclusion": f"it has no {operation} of {name}", "plots": [], "legend": []}
        gravities.append(-1)
        if own:
            scene = scene_of_tiles(own, axes)
            frame, gravities[-1] = scene.as_data(_PLOT_WIDTH), scene.gravity
            del frame["heading"]
            # A program whose lanes are all masked does nothing, which makes a poor first frame.
            gravities[-1] = -1 if all(is_masked(tile.codes).all() for tile in own) else gravities[-1]
        frames.append(frame | {"chosen": whole.scene.plots[0].in_percent(whole.boxes_of(number))})
    overview = whole.scene.as_data(_PLOT_WIDTH)
    overview["conclusion"] = words.sentence(overview["conclusion"])
    overview["legend"] = [("chosen", "this program"), *overview["legend"]]
    title = f"{operation} {name}"
    return {"title": title, "lines": words.lines(tiles), "map": overview, "programs": frames, "gravities": gravities}


def _without_repeats(panels: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Most programs differ in little, so each part of their pictures is stored once, and named by its number."""
    numbers: dict[str, int] = {}

    def parts(whole: dict[str, Any]) -> dict[str, int]:
        return {key: numbers.setdefault(json.dumps(part), len(numbers)) for key, part in whole.items()}

    def pack(frame: dict[str, Any]) -> int:
        packed = parts(frame | {"plots": [parts(plot) for plot in frame["plots"]]})
        return numbers.setdefault(json.dumps(packed), len(numbers))

    frames = [[pack(frame) for frame in panel["programs"]] for panel in panels]
    return {"frames": frames, "parts": [json.loads(part) for part in numbers]}
