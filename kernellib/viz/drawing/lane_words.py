"""What the pictures say about lanes: conclusions, headings and legends, all computed."""

from collections.abc import Iterable, Sequence

import numpy as np

from kernellib.stepping.access import STATES, Tensor
from kernellib.viz.drawing.indices import View
from kernellib.viz.drawing.tile import LIVE, MASKED, MASKED_OUTSIDE, OUTSIDE, WRAPPED, Tile
from kernellib.viz.style import MARKS

VERBS = {"load": ("reads", "read"), "store": ("writes", "written"), "atomic": ("updates", "updated")}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def program_name(program: Sequence[int], n_axes: int = 1) -> str:
    """A program's number, or its place on as many axes of the grid as it takes."""
    n_axes = max([n_axes, *(axis + 1 for axis, index in enumerate(program) if index)])
    return f"{program[0]:,}" if n_axes == 1 else str(tuple(program[:n_axes]))


def lines(tiles: Sequence[Tile]) -> str:
    numbers = sorted({tile.line for tile in tiles})
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def heading(tiles: Sequence[Tile]) -> str:
    first = tiles[0]
    programs = {tile.program for tile in tiles}
    what = first.operation if len(tiles) == 1 else count(len(tiles), first.operation)
    who = f"program {program_name(first.program)}" if len(programs) == 1 else count(len(programs), "program")
    passes = "".join(f", iteration {index:,}" for index in first.iterations) if len(tiles) == 1 else ""
    return f"{what} on {lines(tiles)}, {who}{passes}"


def caption(tensor: Tensor, view: View, fixed: dict[int, int]) -> str:
    gigabytes = (tensor.end_offset - tensor.first_offset) * tensor.itemsize / 1e9
    parts = [f"{tensor.name}: {' x '.join(f'{size:,}' for size in tensor.shape) or 'a scalar'}"]
    parts[0] += f" element{'s' * (tensor.shape != (1,))}" if len(tensor.shape) == 1 else ""
    parts[0] += f" ({gigabytes:,.2f} GB)" if gigabytes >= 0.1 else ""
    parts += [view.remark] if view.remark else []
    if fixed:
        parts.append("at " + ", ".join(f"{view.names[axis]} = {index:,}" for axis, index in fixed.items()))
    return ", ".join(parts)


def conclusion(tiles: Sequence[Tile], n_outside_view: int) -> str:
    """The worst that happens. `n_outside_view` counts live lanes that are in the storage, but not in the view."""
    name = tiles[0].tensor.name
    counts = np.bincount(_joined(tile.codes for tile in tiles), minlength=len(STATES)).tolist()
    total, masked = sum(counts), counts[MASKED] + counts[MASKED_OUTSIDE]
    beside = f"live outside {name}, in the memory around it"
    faults = [
        (counts[WRAPPED], f"wraps, and misses its place in {name}", f"wrap, and miss their place in {name}"),
        (counts[OUTSIDE], f"is live outside {name}", f"are live outside {name}"),
        (n_outside_view, f"is {beside}", f"are {beside}"),
    ]
    outside = counts[MASKED_OUTSIDE]
    if outside == masked:
        tail = [f"points outside {name}, but is masked", f"point outside {name}, but are masked"]
    elif outside:
        tail = [f"are masked, and {outside:,} of those point{'s' * (outside == 1)} outside {name}"] * 2
    else:
        tail = [f"{verb} masked, and no live lane leaves {name}" for verb in ("is", "are")]
    for number, one, several in [*faults, (masked, tail[0], tail[1])]:
        if number:
            who = f"{number:,} of {total:,} lanes" if number < total else f"all {total:,} lanes"
            return f"{who if total > 1 else 'the one lane'} {one if number == 1 else several}"
    if total < 2:
        return f"the one lane stays inside {name}" if total else "no lane reaches this access"
    return f"all {total:,} lanes are live, and stay inside {name}"


def legend(tiles: Sequence[Tile], n_beyond_a_row: int) -> list[tuple[str, str]]:
    """A line for each state that occurs, as (paint, text)."""
    tensor, width = tiles[0].tensor, tiles[0].width
    codes, offsets = _joined(tile.codes for tile in tiles), _joined(tile.offsets for tile in tiles)
    keys: list[tuple[str, str]] = []
    for code in np.unique(codes):
        own = offsets[codes == code]
        text = f"{MARKS[STATES[code]].label}: {count(len(own), 'lane')}"
        if code == LIVE and width > 1:
            text += f" of {width} elements"
        elif code == LIVE and (distinct := len(np.unique(own))) < len(own):
            text += f" on {count(distinct, 'element')}"
        elif code == MASKED and n_beyond_a_row:
            who = "" if n_beyond_a_row == len(own) else f"{n_beyond_a_row:,} of them "
            text += f", {who}off the edge but still in the tensor's memory"
        elif code > MASKED:
            text += _whereabouts(tensor, int(own.min()), int(own.max()) + width - 1)
        keys.append((STATES[code], text))
    return keys


def _whereabouts(tensor: Tensor, lowest: int, highest: int) -> str:
    def distance(elements: int) -> str:
        gigabytes = elements * tensor.itemsize / 1e9
        return f"{gigabytes:,.2f} GB" if gigabytes >= 0.1 else count(elements, "element")

    sides = [f"{distance(tensor.first_offset - lowest)} before the start"] if lowest < tensor.first_offset else []
    sides += [f"{distance(highest + 1 - tensor.end_offset)} past the end"] if highest >= tensor.end_offset else []
    return ", up to " + " and ".join(sides) if sides else ", inside the tensor"


def _joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])
