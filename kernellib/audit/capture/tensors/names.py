"""Names for tensors that reach a kernel as bare addresses: those of the caller's variables."""

import sys
from collections import Counter
from collections.abc import Sequence
from types import FrameType

import torch

from kernellib.audit.capture.frames import is_machinery


def variable_names(tensor: torch.Tensor) -> tuple[str, ...]:
    """The variables that hold this tensor, innermost first, and then those that hold its base."""
    variables: list[tuple[str, object]] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not is_machinery(frame.f_code.co_filename):
            variables += frame.f_locals.items()
        frame = frame.f_back
    wanted = [tensor] if tensor._base is None else [tensor, tensor._base]
    return tuple(name for it in wanted for name, value in variables if value is it and name.isidentifier())


def choose_names(candidates: Sequence[tuple[str, ...]], taken: Sequence[str]) -> list[str]:
    """Skips a name that several tensors have had, since it is probably a helper's parameter."""
    uses = Counter([*taken, *(name for names in candidates for name in set(names))])
    return [
        next((name for name in names if uses[name] == 1), f"tensor {place}")
        for place, names in enumerate(candidates, len(taken) + 1)
    ]


def prefer_variables(tensors: Sequence[tuple[str, torch.Tensor]]) -> dict[str, str]:
    """For each parameter's name, that of the caller's variable, if the tensor has one that tells it from the others."""
    candidates = [variable_names(tensor) for _, tensor in tensors]
    uses = Counter(name for names in candidates for name in set(names))
    variables = [next((name for name in names if uses[name] == 1), None) for names in candidates]
    return {
        parameter: variable or (f"parameter {parameter}" if parameter in variables else parameter)
        for (parameter, _), variable in zip(tensors, variables, strict=True)
    }
