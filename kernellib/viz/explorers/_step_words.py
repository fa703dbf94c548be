"""What the stepper says about a value and about a step. The script only shows these, and computes none."""

from collections.abc import Sequence

import numpy as np

from kernellib.stepping import Access, Recording, Step, Value, Wrap
from kernellib.stepping.recording import RETURNED
from kernellib.viz.drawing.lane_words import count, program_name
from kernellib.viz.style import MARKS

_PREPOSITIONS = {"load": "from", "store": "to", "atomic": "on"}
_VERBS = {"load": "loads {} from {}", "store": "stores {} to {}", "atomic": "updates {} of {} atomically"}


def number(scalar: object) -> str:
    if isinstance(scalar, bool | np.bool_):
        return str(bool(scalar))
    if isinstance(scalar, int | np.integer):
        return f"{int(scalar):,}"
    if isinstance(scalar, float | np.floating):
        text = f"{float(scalar):.6g}"
        return f"{text}.0" if text.lstrip("-").isdigit() else text
    return str(scalar)


def is_tile(value: Value) -> bool:
    return isinstance(value.data, np.ndarray) and value.data.ndim > 0


def type_of(value: Value) -> str:
    return f"{value.dtype}[{', '.join(map(str, value.data.shape))}]" if is_tile(value) else value.dtype


def summary(value: Value) -> str:
    """A scalar in full, or the range of a tile."""
    data = value.data
    if not isinstance(data, np.ndarray):
        return repr(data) if isinstance(data, tuple) else number(data)
    if not is_tile(value):
        if value.tensor is None:
            return number(data[()])
        return value.tensor.name + (f" {'-' if data < 0 else '+'} {abs(int(data)):,}" if data else "")
    if data.dtype == np.bool_:
        return "all True" if data.all() else f"{int(data.sum()):,} of {data.size:,} True" if data.any() else "all False"
    is_nan = data != data
    if is_nan.all():
        return "all nan"
    low, high = number(data[~is_nan].min()), number(data[~is_nan].max())
    span = f"all {low}" if low == high else f"{low} to {high}"
    span += f", and {int(is_nan.sum()):,} nan" if is_nan.any() else ""
    return f"{value.tensor.name} + ({span})" if value.tensor else span


def heading(recording: Recording) -> str:
    n_axes = max([1, *(axis + 1 for axis, size in enumerate(recording.grid) if size > 1)])
    grid = " x ".join(f"{size:,}" for size in recording.grid[:n_axes])
    return f"program {program_name(recording.program, n_axes)} of a grid of {grid}"


def title(access: Access) -> str:
    return f"{access.operation} {_PREPOSITIONS[access.operation]} {access.tensor.name}"


def lanes(access: Access) -> str:
    return "; ".join(f"{total:,} {MARKS[state].label}" for state, total in access.counts.items())


def headline(step: Step) -> str:
    if fault := next((access for access in step.accesses if access.is_fault), None):
        return _fault(fault)
    if wrapped := next((name for name in step.changed if _wraps_here(step, name)), None):
        value = step.variables[wrapped]
        n_wrapped = int((value.data != value.intended).sum())
        extent = f" in {n_wrapped:,} of {count(value.data.size, 'lane')}" if is_tile(value) else ""
        return f"{_name(wrapped)} wraps{extent}, and is {summary(value)}."
    assigned = _assigned(step)
    match step.kind:
        case "call" if step.callers:
            return f"Line {step.callers[-1][1]} calls {step.function.name}."
        case "call":
            return f"{step.function.name} starts with these arguments."
        case "branch":
            return f"The condition is {bool(step.outcome)}."
        case "iteration":
            return f"Iteration {step.iterations[-1]:,} begins{', where ' if assigned else ''}{assigned}."
        case "loop-end":
            return f"The loop has ended after {count(step.outcome or 0, 'iteration')}."
        case "return" if not step.accesses:
            return f"{step.function.name} returns{'. The' + assigned.removeprefix('The') if assigned else ''}."
    if step.accesses:
        return f"Line {step.line} {_listed([_access(access) for access in step.accesses])}."
    return f"{assigned}." if assigned else f"Line {step.line} has run."


def remarks(step: Step) -> list[str]:
    """Why a step went wrong, and what the stepper did about it."""
    wraps = [wrap for access in step.accesses for wrap in access.wraps]
    wraps += [wrap for name in step.changed for wrap in step.variables[name].wraps]
    lines = [_wrap(wrap) for wrap in dict.fromkeys(wraps)]
    for access in step.accesses:
        tensor = access.tensor
        outside = (access.offsets < tensor.first_offset) | (access.offsets >= tensor.end_offset)
        if (outside & np.isin(access.states, ("out-of-range", "wrapped"))).any():
            result = ", so they read as masked lanes do" if access.operation == "load" else ""
            lines.append(f"The lanes outside {tensor.name} were not executed{result}.")
    return lines


def is_fault(step: Step) -> bool:
    return any(access.is_fault for access in step.accesses) or any(_wraps_here(step, name) for name in step.changed)


def earlier_faults(recording: Recording) -> str:
    if not recording.earlier_faults:
        return ""
    first = recording.earlier_faults[0]
    place = f"line {first.source.line} of {first.kernel}, in program {program_name(first.program)}"
    return f"An earlier launch went wrong on {place}, which may affect these values. {_fault(first)}"


def _wraps_here(step: Step, name: str) -> bool:
    sources = [wrap.source for wrap in step.variables[name].wraps]
    return any((source.file, source.line) == (step.function.file, step.line) for source in sources)


def _wrap(wrap: Wrap) -> str:
    return f"On line {wrap.source.line}: {wrap.arithmetic}."


def _fault(access: Access) -> str:
    counts, name = access.counts, access.tensor.name
    total = counts.get("wrapped") or counts["out-of-range"]
    one, several = (
        (f"wraps, and misses its place in {name}", f"wrap, and miss their place in {name}")
        if "wrapped" in counts
        else (f"is live outside {name}", f"are live outside {name}")
    )
    if access.codes.size == 1:
        return f"The {access.operation} {one}."
    return f"{total:,} of the {access.operation}'s {access.codes.size:,} lanes {one if total == 1 else several}."


def _access(access: Access) -> str:
    live, total = access.counts.get("live", 0), access.codes.size
    amount = (
        "one value"
        if live == total == 1
        else count(total, "lane")
        if live == total
        else f"{live:,} of {count(total, 'lane')}"
    )
    return _VERBS[access.operation].format(amount, access.tensor.name)


def _name(name: str) -> str:
    return name.replace(RETURNED, "The result", 1) if name.partition("[")[0] == RETURNED else name


def _assigned(step: Step) -> str:
    parts = []
    for name in step.changed:
        value = step.variables[name]
        if is_tile(value):
            shape = " x ".join(f"{size:,}" for size in value.data.shape)
            parts.append(f"{_name(name)} is a tile of {shape} lanes" + f": {summary(value)}" * (len(step.changed) == 1))
        else:
            parts.append(f"{_name(name)} is {summary(value)}")
    return _listed(parts).replace(" The result", " the result")


def _listed(parts: Sequence[str]) -> str:
    shown = [*parts[:3], f"{len(parts) - 3} more"] if len(parts) > 3 else list(parts)
    return ", and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
