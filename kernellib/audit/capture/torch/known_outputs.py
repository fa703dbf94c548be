"""Works out what is known of the values that a torch operator gives."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernellib.audit.capture.recording import RandomInput
from kernellib.audit.capture.tensors import contents
from kernellib.audit.capture.tensors.bounds import RULES, Bounds, Operand, constant
from kernellib.audit.capture.tensors.contents import Known
from kernellib.audit.capture.tensors.samples import move_to_extremes
from kernellib.audit.capture.torch.calls import CHOOSES, Call


def output_bounds(call: Call) -> list[Bounds | None]:
    rule: Callable[..., Any] | None = RULES.get(call.name)
    if rule is None or _narrows_a_number(call):
        return []
    options = {key: value for key, value in call.kwargs.items() if key not in call.outs}
    args, kwargs = tree_map_only(torch.Tensor, partial(_operand, call), (call.args, options))
    if call.replaces_target:
        args = (args[2 if call.name == "index_put" else 3], *args[1:])
    bounds = rule(*args, **kwargs)
    return list(bounds) if isinstance(bounds, tuple) else [bounds]


def _narrows_a_number(call: Call) -> bool:
    """torch casts a number to the tensor's type, so that `int32_tensor < 2**31` is false."""
    narrow = {tensor.dtype for tensor in call.inputs if id(tensor) in call.known} & contents.INTEGERS - {torch.bool}
    numbers = [constant(value) for value in call.args if isinstance(value, int)]
    numbers += [
        bounds for t in call.inputs if t.dim() == 0 and (bounds := _operand(call, t).bounds) and len(narrow) > 1
    ]
    return any(contents.fitted(number, dtype) is None for number in numbers for dtype in narrow)


def _operand(call: Call, tensor: torch.Tensor) -> Operand:
    known = call.known.get(id(tensor), Known())
    return Operand(
        call.narrowed.get(id(tensor)) or known.range(),
        tuple(tensor.shape),
        tensor.is_floating_point() and not known.exact,
    )


def known_output(call: Call, output: torch.Tensor, sample: torch.Tensor | None, bounds: Bounds | None) -> Known:
    if sample is not None and output.is_floating_point() and not call.has_samples:
        sample = None
    if sample is not None and (sample.shape != output.shape or sample.dtype != output.dtype):
        sample = None
    bounds = contents.fitted(bounds, output.dtype)
    varying = [tensor for tensor in call.inputs if (known := call.known.get(id(tensor))) and _varies(known)]
    if bounds is not None and call.name not in CHOOSES and any(t.numel() != output.numel() for t in varying):
        bounds = bounds.loosened()
    random_inputs = call.random_inputs
    from_random_floats = not call.exact and not random_inputs and sample is not None
    if (call.random or from_random_floats) and output.dtype in contents.INTEGERS:
        random_inputs |= {RandomInput(without_repeats=call.name == "randperm")}
    if bounds is not None and not call.exact and output.numel():
        if sample is None:
            sample = _extreme_of_a_draw(call, output, bounds)
        else:
            move_to_extremes(call.name, sample, bounds)
    known = Known(sample, call.exact and sample is not None, bounds, random_inputs)
    return replace(known, random_inputs=frozenset()) if bounds is not None and bounds.constant else known


def _extreme_of_a_draw(call: Call, output: torch.Tensor, bounds: Bounds) -> torch.Tensor | None:
    """A draw that is too large for a sample may hold both ends of its range too."""
    drawn = call.known[id(call.args[0])].bounds if call.name in ("max", "min") and len(call.args) == 1 else None
    if drawn is None or not drawn.attained:
        return None
    return torch.tensor(bounds.high if call.name == "max" else bounds.low, dtype=output.dtype)


def _varies(known: Known) -> bool:
    return known.bounds is not None and not known.bounds.constant
