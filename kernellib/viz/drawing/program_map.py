"""Which program touches which elements of one tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernellib.viz.drawing import lane_words as words
from kernellib.viz.drawing.indices import AxisNames, view_of
from kernellib.viz.drawing.placement import Rectangle, place
from kernellib.viz.drawing.plots import Box, Plot, Scene, cut_legend
from kernellib.viz.drawing.tile import Tile, is_masked
from kernellib.viz.style import TINTS

Program = tuple[int, int, int]


@dataclass(frozen=True)
class Programs:
    """The programs that were recorded, out of a grid that is None if it is not known."""

    recorded: Sequence[Program]
    grid: Sequence[int] | None

    @property
    def is_whole_grid(self) -> bool:
        return self.grid is not None and len(self.recorded) == math.prod(self.grid)

    @property
    def description(self) -> str:
        if self.grid is None or self.is_whole_grid:
            return words.count(len(self.recorded), "program")
        return f"{len(self.recorded):,} of {math.prod(self.grid):,} programs"

    @cached_property
    def n_axes(self) -> int:
        last = [size - 1 for size in self.grid] if self.grid else np.max(self.recorded, axis=0).tolist()
        return max((axis + 1 for axis, index in enumerate(last) if index), default=1)

    def names(self) -> list[str]:
        return [words.program_name(program, self.n_axes) for program in self.recorded]

    def team_name(self, numbers: Sequence[int]) -> str:
        """Such as "4-7" or "(2, 0-3)" for programs that form a block of the grid."""
        team = np.array([self.recorded[number] for number in numbers])[:, : self.n_axes]
        ends = list(zip(team.min(0).tolist(), team.max(0).tolist(), strict=True))
        if math.prod(high + 1 - low for low, high in ends) == len(team):
            spans = ", ".join(f"{low}-{high}" if high > low else str(low) for low, high in ends)
            return f"({spans})" if self.n_axes > 1 else spans
        if len(team) == 2:
            return " & ".join(words.program_name(program, self.n_axes) for program in team.tolist())
        return f"{len(team):,} programs"


@dataclass(frozen=True, eq=False)
class ProgramMap:
    scene: Scene
    # The index of every element that each recorded program touches.
    indices: list[np.ndarray]

    def boxes_of(self, number: int) -> list[Box]:
        own = self.indices[number]
        found = self.scene.plots[0].placement.rectangles(own, np.zeros(len(own), dtype=int))
        return [Box("chosen", *where) for _, where in found]


def map_programs(tiles: Sequence[Tile], programs: Programs, axes: AxisNames = None) -> ProgramMap:
    """Masked lanes touch nothing, so only the others count."""
    tensor, operation, view = tiles[0].tensor, tiles[0].operation, view_of(tiles, axes)
    touched: dict[Program, list[np.ndarray]] = {program: [np.zeros(0, dtype=np.int64)] for program in programs.recorded}
    for tile in tiles:
        touched[tile.program].append(tile.elements(tile.offsets[~is_masked(tile.codes)]).ravel())
    own = [np.unique(np.concatenate(offsets)) for offsets in touched.values()]
    offsets = np.unique(np.concatenate(own))
    places = [np.searchsorted(offsets, each) for each in own]

    # Elements that the same programs touch form a team. Each program splits the teams that it has a part of.
    team = np.zeros(len(offsets), dtype=np.int64)
    members: list[tuple[int, ...]] = [()]
    for number, place_of in enumerate(places):
        old, new = np.unique(team[place_of], return_inverse=True)
        team[place_of] = len(members) + new
        members += [(*members[each], number) for each in old]

    indices, names = view.locate(offsets), programs.names()
    placement, inside = place(view, indices), view.holds(indices)
    n_programs = np.array([len(each) for each in members])[team[inside]]
    rank = {each: number for number, each in enumerate(sorted(np.unique(team).tolist(), key=members.__getitem__))}

    def box(value: int, where: Rectangle) -> Box:
        if value == len(members):
            return Box("out-of-range", *where)
        first, *others = members[value]
        if not others:
            return Box(f"tint-{first % len(TINTS)}", *where, text=names[first])
        paint = "clash" if operation == "store" else f"shared-{rank[value] % len(TINTS)}"
        return Box(paint, *where, text=programs.team_name(members[value]))

    boxes = [box(*rectangle) for rectangle in placement.rectangles(indices, np.where(inside, team, len(members)))]
    plot = Plot(words.caption(tensor, view, placement.fixed), placement, boxes)
    n_shared, n_outside = int((n_programs > 1).sum()), int((~inside).sum())
    n_untouched = math.prod(view.tensor.shape) - int(inside.sum())
    verb, done = words.VERBS[operation]
    nobody = "no program" if programs.is_whole_grid else "none of these programs"
    sharers = _span(n_programs[n_programs > 1]) if n_shared else ""
    lines = [
        ("tint-0", len(n_programs) - n_shared, f"{done} by one program"),
        ("clash" if operation == "store" else "shared-0", n_shared, f"{done} by {sharers} programs"),
        ("out-of-range", n_outside, f"{done} outside {tensor.name}"),
        ("tensor", n_untouched, f"{done} by {nobody}"),
    ]
    legend = [(paint, f"{text}: {words.count(number, 'element')}") for paint, number, text in lines if number]

    if n_outside:
        gravity, found = (
            4,
            f"{words.count(n_outside, 'element')} outside {tensor.name} {'is' if n_outside == 1 else 'are'} {done}",
        )
    elif n_shared and operation == "store":
        gravity, found = 3, f"{sharers} programs write the same {words.count(n_shared, 'element')} of {tensor.name}"
    elif not len(offsets):
        gravity, found = 0, f"{nobody} {verb} {tensor.name}"
    else:
        gravity = 1 if operation == "load" else 2
        found = f"{_span(n_programs)} programs" if n_programs.max() > 1 else "exactly one program"
        if n_untouched:
            whole = f"{len(offsets):,} of the {len(offsets) + n_untouched:,} elements of {tensor.name}"
            found = f"{whole} {'is' if len(offsets) == 1 else 'are'} {done}, each by {found}"
        else:
            found = f"every element of {tensor.name} is {done} by {found}"
    if not programs.is_whole_grid:
        found = f"in {programs.description}, {found}"
    heading = f"{words.lines(tiles)}, {programs.description}"
    scene = Scene(found, heading, [plot], legend + cut_legend(plot), gravity)
    return ProgramMap(scene, [indices[each] for each in places])


def _span(numbers: np.ndarray) -> str:
    return f"{numbers.min():,}" + (f" to {numbers.max():,}" if numbers.max() > numbers.min() else "")
