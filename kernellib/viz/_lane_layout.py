"""Where the parts of a lane picture go, so that the figure and the explorer draw the same thing.

The lanes lie side by side in a strip. Below it is memory, with the tensor as a bar. Positions run from 0 to 1.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from kernellib.audit.findings import Lane, LaneState, LaneTrace
from kernellib.viz.style import BLUE, GREY, ORANGE, PURPLE, RED

# Beyond these, cell borders blur into grey, and so do the bands that join lanes to memory.
_MOST_CELLS, _MOST_BANDS = 128, 12
# Lanes that cover a sliver of a large tensor stay visible.
_NARROWEST = 0.006


@dataclass(frozen=True)
class Mark:
    label: str
    colour: str
    hatch: str


MARKS: dict[LaneState, Mark] = {
    "live": Mark("live", BLUE, ""),
    "masked": Mark("masked, in range", GREY, "..."),
    "masked-out-of-range": Mark("masked, out of range", ORANGE, "///"),
    "out-of-range": Mark("live, out of range", RED, "xxx"),
    "wrapped": Mark("wrapped", PURPLE, "\\\\\\"),
}


@dataclass(frozen=True)
class Stretch:
    """Neighbouring lanes in one state: their place in the strip, and in memory."""

    state: LaneState
    strip: tuple[float, float]
    memory: tuple[float, float]
    description: str


@dataclass(frozen=True)
class Layout:
    heading: str
    stretches: list[Stretch]
    draws_bands: bool
    cell_borders: list[float]
    tensor: tuple[float, float]
    tensor_label: str
    # One line for each state that occurs.
    states: dict[LaneState, str]


def lay_out(trace: LaneTrace) -> Layout:
    lanes, access = trace.lanes, trace.access
    low = min([trace.first_offset, *(lane.offset for lane in lanes)])
    high = max([trace.end_offset, low + 1, *(lane.offset + 1 for lane in lanes)])

    def in_memory(first: int, end: int) -> tuple[float, float]:
        left = min((first - low) / (high - low), 1 - _NARROWEST)
        return left, max((end - low) / (high - low), left + _NARROWEST)

    stretches, start = [], 0
    for state, group in itertools.groupby(lanes, lambda lane: lane.state):
        members = list(group)
        offsets = [lane.offset for lane in members]
        strip = (start / len(lanes), (start + len(members)) / len(lanes))
        stretches.append(Stretch(state, strip, in_memory(min(offsets), max(offsets) + 1), _describe(members)))
        start += len(members)
    program = f"{trace.program[0]:,}" if trace.program[1:] == (0, 0) else str(trace.program)
    passes = "".join(f", iteration {index:,}" for index in trace.iterations)
    by_state = {
        state: [lane for lane in lanes if lane.state == state] for state in dict.fromkeys(lane.state for lane in lanes)
    }
    return Layout(
        heading=f"{access.operation} on line {access.source.line}, program {program}{passes}",
        # Where slivers overlap in memory, the live ones lie on top.
        stretches=sorted(stretches, key=lambda stretch: not stretch.state.startswith("masked")),
        draws_bands=len(stretches) <= _MOST_BANDS,
        cell_borders=[place / len(lanes) for place in range(1, len(lanes))] if len(lanes) <= _MOST_CELLS else [],
        tensor=in_memory(trace.first_offset, trace.end_offset),
        tensor_label=f"{access.tensor}: {_extent(trace)}",
        states={state: _describe(members) for state, members in by_state.items()},
    )


def conclusion(trace: LaneTrace) -> str:
    """The worst that happens, in a sentence."""
    tensor, total = trace.access.tensor, len(trace.lanes)
    outcomes: dict[LaneState, str] = {
        "wrapped": f"wrap, and miss their place in {tensor}",
        "out-of-range": f"are live outside {tensor}",
        "masked-out-of-range": f"point outside {tensor}, but are masked",
    }
    for state, outcome in outcomes.items():
        if count := sum(lane.state == state for lane in trace.lanes):
            return f"{count:,} of {total:,} lanes {outcome}"
    return f"all {total:,} lanes stay inside {tensor}" if total else "no lane reaches this access"


def gravity(trace: LaneTrace) -> int:
    return max((list(MARKS).index(state) for state in {lane.state for lane in trace.lanes}), default=0)


def _extent(trace: LaneTrace) -> str:
    gigabytes = (trace.end_offset - trace.first_offset) * trace.itemsize / 1e9
    if trace.end_offset == trace.first_offset:
        return "empty"
    return f"elements {_span([trace.first_offset, trace.end_offset - 1])}" + (
        f" ({gigabytes:,.2f} GB)" if gigabytes >= 0.1 else ""
    )


def _span(offsets: Sequence[int]) -> str:
    low, high = min(offsets), max(offsets)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _describe(lanes: Sequence[Lane]) -> str:
    text = f"{len(lanes):,} {MARKS[lanes[0].state].label}: {_span([lane.offset for lane in lanes])}"
    if lanes[0].state == "wrapped":
        text += f", meant for {_span([lane.intended_offset for lane in lanes])}"
    return text
