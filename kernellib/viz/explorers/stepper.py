"""The stepper: a recording as an explorer, with the source, the variables and the lanes of each step."""

import base64
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Number, Operator, String

from kernellib.stepping import Access, Recording, Step, Value
from kernellib.stepping.recording import Function
from kernellib.viz.drawing.indices import AxisNames
from kernellib.viz.drawing.scenes import scene_of
from kernellib.viz.explorers import _step_words as words
from kernellib.viz.explorers._tile_packing import TilePacker
from kernellib.viz.fragments import Fragment, render

# These count compressed bytes. In base64 and with the script, a page comes to about 400 kB.
_PAGE_BYTES, _SCENE_BYTES, _FEWEST_TILE_BYTES = 250_000, 60_000, 60_000
_MOST_SCENES, _SCENE_WIDTH = 400, 420
# What a tile is worth when some have to be cut: at the opening step, when its line first runs, and later.
_OPENING_WEIGHT, _FIRST_WEIGHT, _LATER_WEIGHT = 64, 8, 1
_TOKENS = {Comment: "comment", String: "string", Keyword: "keyword", Operator.Word: "keyword", Number: "number"}


def explore_steps(recording: Recording, at: str | None = None, iteration: int = 0, axes: AxisNames = None) -> Fragment:
    steps = recording.steps
    opening = _opening(recording) if at is None else recording.find(at, iteration)
    scenes = _scenes(steps, opening, axes)
    functions = list(dict.fromkeys(step.function for step in steps))
    values, described = _Values(), []
    seen: set[tuple[Function, int]] = set()
    for place, step in enumerate(steps):
        is_first = (step.function, step.line) not in seen or words.is_fault(step)
        seen.add((step.function, step.line))
        weight = _OPENING_WEIGHT if place == opening else _FIRST_WEIGHT if is_first else _LATER_WEIGHT
        described.append(
            {
                "kind": step.kind,
                "calls": [[functions.index(function), line] for function, line in step.callers],
                "at": [functions.index(step.function), step.line, step.last_line],
                "iterations": step.iterations,
                "set": [[name, values.add(step.variables[name], weight)] for name in step.changed],
                "stored": [[name, values.add(value, weight)] for name, value in _stored(step)],
                "headline": words.headline(step),
                "remarks": words.remarks(step),
                "isFault": words.is_fault(step),
                "accesses": [_describe(access, scenes.get(access)) for access in step.accesses],
            }
        )
    listings = [{"name": each.name, "firstLine": each.first_line, "lines": _highlighted(each)} for each in functions]
    contents = {"functions": listings, "steps": described, "values": values.described}
    layouts, tiles = values.tiles.pack(max(_FEWEST_TILE_BYTES, _PAGE_BYTES - len(zlib.compress(_json(contents)))))
    header = _json(contents | {"tiles": layouts})
    step, heading = steps[opening], words.heading(recording)
    return render(
        "stepper.html",
        f"{recording.kernel}, {heading}, step {opening + 1:,} of {len(steps):,}: {words.headline(step)}",
        data={"headerBytes": len(header), "packed": base64.b64encode(zlib.compress(header + tiles)).decode()},
        kernel=recording.kernel,
        heading=heading,
        warning=words.earlier_faults(recording),
        n_steps=len(steps),
        has_faults=any(each["isFault"] for each in described),
        opening=opening,
        first=described[opening],
        excerpt=_excerpt(step),
        variables=[(name, words.type_of(value), words.summary(value)) for name, value in _telling_variables(step)],
    )


def _json(contents: object) -> bytes:
    return json.dumps(contents, separators=(",", ":")).encode()


def _opening(recording: Recording) -> int:
    """The first fault, or else the first access of a tile, or else the start."""
    accesses = [(place, access) for place, step in enumerate(recording.steps) for access in step.accesses]
    faults = [place for place, access in accesses if access.is_fault]
    return [*faults, *(place for place, access in accesses if access.codes.size > 1), 0][0]


class _Values:
    def __init__(self) -> None:
        self.tiles = TilePacker()
        self.described: list[dict[str, Any]] = []

    def add(self, value: Value, weight: float) -> int:
        described: dict[str, Any] = {"type": words.type_of(value), "text": words.summary(value)}
        if words.is_tile(value):
            described["tile"] = self.tiles.add(value.data, weight)
        if value.tensor:
            described["tensor"] = value.tensor.name
        if value.intended is not None:
            described["meant"] = words.summary(Value(value.intended, value.dtype, value.tensor))
            if words.is_tile(value):
                described["meantTile"] = self.tiles.add(value.intended, weight)
        self.described.append(described)
        return len(self.described) - 1


def _stored(step: Step) -> Iterator[tuple[str, Value]]:
    """What a store writes is often in no variable."""
    writes = [(access, access.values) for access in step.accesses if access.operation != "load"]
    for number, (access, values) in enumerate(writes, start=1):
        if values is not None:
            name = "(stored)" if access.operation == "store" else "(operand)"
            dtype = access.tensor.dtype if access.width == 1 else values.dtype.name
            yield name if len(writes) == 1 else f"{name[:-1]} {number})", Value(values, dtype)


def _scenes(steps: tuple[Step, ...], opening: int, axes: AxisNames) -> dict[Access, dict[str, Any]]:
    """The pictures that fit. Those of the opening step come first, then faults, then the earliest iterations."""
    ranked = [
        ((place != opening, not access.is_fault, access.iteration), access)
        for place, step in enumerate(steps)
        for access in step.accesses
    ]
    scenes, meter, used = {}, zlib.compressobj(), 0
    for (is_elsewhere, *_), access in sorted(ranked, key=lambda pair: pair[0])[:_MOST_SCENES]:
        if is_elsewhere and used > _SCENE_BYTES:
            break
        scenes[access] = scene_of([access], axes).as_data(_SCENE_WIDTH)
        used += len(meter.compress(_json(scenes[access])) + meter.flush(zlib.Z_SYNC_FLUSH))
    return scenes


def _describe(access: Access, scene: dict[str, Any] | None) -> dict[str, Any]:
    return {"title": words.title(access), "lanes": words.lanes(access), "scene": scene}


def _highlighted(function: Function) -> list[list[list[str]]]:
    """Each line as pairs of a class and a text."""
    lines: list[list[list[str]]] = [[]]
    for token, text in PythonLexer(stripnl=False, ensurenl=False).get_tokens("\n".join(function.lines)):
        kind = next((name for parent, name in _TOKENS.items() if token in parent), "")
        for place, piece in enumerate(text.split("\n")):
            lines += [[]] * bool(place)
            if lines[-1] and lines[-1][-1][0] == kind:
                lines[-1][-1][1] += piece
            elif piece:
                lines[-1].append([kind, piece])
    return lines


def _excerpt(step: Step) -> list[tuple[int, str, bool]]:
    """The lines around the step, each with its number and whether it is the step's own."""
    numbered = enumerate(step.function.lines, step.function.first_line)
    return [
        (line, text, step.line <= line <= step.last_line)
        for line, text in numbered
        if step.line - 5 <= line <= step.last_line + 2
    ]


def _telling_variables(step: Step) -> list[tuple[str, Value]]:
    """For the frame that is shown without scripts: what the step assigned, and what its line names."""
    named = {*step.changed, *re.findall(r"(?<![.\w])\w+", step.text)}
    return [(name, value) for name, value in step.variables.items() if name in named and value.dtype != "tuple"]
