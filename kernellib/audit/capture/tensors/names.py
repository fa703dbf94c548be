"""Names for tensors that reach a kernel as bare addresses: those of the caller's variables."""

import dataclasses
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch

from kernellib.audit.capture.frames import is_machinery

# Every `data_ptr()` starts a search, so it looks at no more of the values that the variables hold.
_MOST_MEMBERS = 1000
_MOST_IN_A_CONTAINER = 128
_DEEPEST = 3
Variable = tuple[str, object]


def variable_names(tensor: torch.Tensor) -> tuple[str, ...]:
    """The variables that hold this tensor, innermost first, then those that hold its base, then fields and items."""
    variables: list[Variable] = []
    frame: FrameType | None = sys._getframe()
    most = _MOST_MEMBERS
    while frame is not None:
        if not variables and _is_tritons(frame):
            # Triton asks for each address at each launch, and its tensors are named after its parameters.
            most = 0
        if not is_machinery(frame.f_code.co_filename):
            variables += (it for it in list(frame.f_locals.items()) if it[0].isidentifier() and it[0][:2] != "__")
        frame = frame.f_back
    wanted = [tensor] if tensor._base is None else [tensor, tensor._base]
    groups = variables, list(itertools.islice(_members(variables), most))
    return tuple(name for group in groups for it in wanted for name, value in group if value is it)


def _is_tritons(frame: FrameType) -> bool:
    """The function that Triton generates to bind a kernel's arguments has no module, and belongs to its caller."""
    owner = frame.f_back if frame.f_code.co_filename == "<string>" and frame.f_back else frame
    return owner.f_globals.get("__name__", "").startswith("triton.")


def _members(variables: list[Variable]) -> Iterator[Variable]:
    """Such as `cache.keys`, `layers[2]` and `state['conv']`, with the shortest paths first."""
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        holders, variables = variables, []
        for name, holder in holders:
            if id(holder) not in seen:
                seen.add(id(holder))
                found = [(name + step, it) for step, it in itertools.islice(_inside(holder), _MOST_IN_A_CONTAINER)]
                variables += found
                yield from found


def _inside(holder: Any) -> Iterator[Variable]:
    """It runs none of the holder's own code, which might launch a kernel or fix an unknown value."""
    kind = type(holder)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        yield from ((f".{name}", it) for name, it in zip(kind._fields, tuple.__iter__(holder), strict=False))
    elif kind in (tuple, list):
        yield from ((f"[{place}]", it) for place, it in enumerate(holder))
    elif issubclass(kind, dict):
        items = list(itertools.islice(dict.items(holder), _MOST_IN_A_CONTAINER))
        yield from ((f"[{key!r}]", it) for key, it in items if type(key) in (str, int))
    elif kind.__dictoffset__ and not issubclass(kind, type | ModuleType | FunctionType | torch.Tensor):
        try:
            fields = dict(object.__getattribute__(holder, "__dict__"))
        except (AttributeError, TypeError):
            return
        if issubclass(kind, torch.nn.Module):
            public = {name: it for name, it in fields.items() if name[0] != "_"}
            fields = public | fields.get("_parameters", {}) | fields.get("_buffers", {}) | fields.get("_modules", {})
        yield from ((f".{name}", it) for name, it in fields.items())
    elif dataclasses.is_dataclass(kind):
        slots = (it.name for it in dataclasses.fields(kind))
        yield from ((f".{name}", getattr(holder, name, None)) for name in slots)


def choose_names(candidates: Sequence[tuple[str, ...]], taken: Sequence[str]) -> list[str]:
    """Skips a name that several tensors have had, since it is probably a helper's parameter."""
    uses = Counter([*taken, *(name for names in candidates for name in set(names))])
    return [
        next((name for name in names if uses[name] == 1), f"tensor {place}")
        for place, names in enumerate(candidates, len(taken) + 1)
    ]


def prefer_variables(tensors: Sequence[tuple[str, torch.Tensor]]) -> dict[str, str]:
    """For each parameter's name, that of the caller's variable, if the tensor has one that tells it from the others."""
    # A place in a sequence, as in `args[3]`, says less than the parameter's name.
    candidates = [[it for it in variable_names(tensor) if not re.search(r"\[\d+\]$", it)] for _, tensor in tensors]
    uses = Counter(name for names in candidates for name in set(names))
    variables = [next((name for name in names if uses[name] == 1), None) for names in candidates]
    return {
        parameter: variable or (f"parameter {parameter}" if parameter in variables else parameter)
        for (parameter, _), variable in zip(tensors, variables, strict=True)
    }
