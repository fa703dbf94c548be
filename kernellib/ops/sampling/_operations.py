"""The two operations behind every public function: draw tokens, or rewrite rows."""

from typing import Any

import torch
from torch import Tensor

from kernellib.ops._checks import INDEX_TYPES, check_is_tensor
from kernellib.ops._launch.operation import Operation, Plan, choose_backend, do_nothing
from kernellib.ops.sampling import _arguments, _reference
from kernellib.ops.sampling._arguments import (
    DrawOptions,
    DrawTensors,
    Numbers,
    Parameter,
    RewriteOptions,
    RewriteTensors,
    values_name,
)
from kernellib.ops.sampling._cute import coverage

Seed = Tensor | int | None


def draw(
    values: Tensor,
    is_logits: bool,
    indices: Tensor | None,
    generator: torch.Generator | None,
    check_nan: bool,
    seed: Seed,
    offset: Seed,
    return_valid: bool = False,
    *,
    batch_invariant: bool,
    order: str = "joint",
    temperature: Parameter = 1.0,
    top_k: Parameter = 0,
    top_p: Parameter = 1.0,
    min_p: Parameter = 0.0,
) -> Any:
    check_is_tensor(values_name(is_logits), values)
    filters, numbers = _arguments.split_filters(temperature, top_k, top_p, min_p)
    has_top_k, has_top_p = filters[1] is not None or numbers[1] > 0, filters[2] is not None or numbers[2] < 1
    options = (is_logits, order, bool(has_top_k), bool(has_top_p), bool(batch_invariant))
    if seed is None:
        if batch_invariant:
            raise ValueError("batch_invariant is True, but seed is None; expected a tensor with one for each output")
        seed = _fresh_seed(values, generator, offset)
    seeds, words = _arguments.split_seed(seed, offset)
    if check_nan and values.isnan().any():
        raise ValueError(f"Input {values_name(is_logits)} contains NaN; check_nan=True asks for none")
    if indices is None:
        tokens = values.new_empty(values.shape[:1], dtype=torch.int32)
    else:
        check_is_tensor("indices", indices)
        tokens = values.new_empty(
            indices.shape[:1], dtype=indices.dtype if indices.dtype in INDEX_TYPES else torch.int32
        )
    valid = torch.empty_like(tokens, dtype=torch.bool) if return_valid else None
    _draw((values, *filters, indices, *seeds, tokens, valid), options, numbers + words)
    return (tokens, valid) if return_valid else tokens


def rewrite(
    values: Tensor,
    options: RewriteOptions,
    dtype: torch.dtype | None = None,
    *,
    temperature: Parameter = 1.0,
    top_k: Parameter = 0,
    top_p: Parameter = 1.0,
) -> Tensor:
    check_is_tensor(values_name(options.is_logits), values)
    filters, numbers = _arguments.split_filters(temperature, top_k, top_p, 0.0)
    output = values.new_empty(values.shape, dtype=dtype)
    _rewrite((values, *filters, output), options, (*numbers, 0, 0))
    return output


def _fresh_seed(values: Tensor, generator: torch.Generator | None, offset: Seed) -> Tensor:
    """Draw a seed on the device with torch, which advances its generator at each replay of a CUDA graph."""
    if offset is not None:
        raise ValueError("offset came without seed; expected both, seed alone, or neither")
    if generator is None:
        return torch.randint(2**63 - 1, (1,), device=values.device)
    if not isinstance(generator, torch.Generator) or generator.device.type != values.device.type:
        came = f"on {generator.device}" if isinstance(generator, torch.Generator) else f"a {type(generator).__name__}"
        raise ValueError(f"generator is {came}; expected a torch.Generator on {values.device}")
    return torch.randint(2**63 - 1, (1,), device=values.device, generator=generator)


def _plan_draw(call: DrawTensors, options: DrawOptions) -> Plan:
    _arguments.check_draw(call, options)
    backend = coverage.choose(call, options)
    if backend == "reference":
        size = len(call)
        return lambda *each: _reference.draw(DrawTensors(*each[:size]), options, Numbers(*each[size:]))
    if not len(call.tokens):
        return do_nothing
    if backend == "cute":
        from kernellib.ops.sampling._cute import plan

        return plan.plan_draw(call, options)
    from kernellib.ops.sampling import _plans

    return _plans.plan_draw(call, options)


def _plan_rewrite(call: RewriteTensors, options: RewriteOptions) -> Plan:
    _arguments.check_rows(call, options.is_logits)
    backend = choose_backend(call.values.device, fastest="triton")
    if backend == "cute":
        raise ValueError("the 'cute' back end only draws tokens; to rewrite rows, use 'triton' or 'reference'")
    if backend == "reference":
        size = len(call)
        return lambda *each: _reference.rewrite(RewriteTensors(*each[:size]), options, Numbers(*each[size:]))
    from kernellib.ops.sampling import _plans

    return _plans.plan_rewrite(call, options) if len(call.values) else do_nothing


_draw = Operation(
    "sampling_draw", DrawTensors, DrawOptions, ("tokens", "valid"), _plan_draw, _arguments.check_contents, Numbers
)
_rewrite = Operation(
    "sampling_rewrite", RewriteTensors, RewriteOptions, ("output",), _plan_rewrite, _arguments.check_contents, Numbers
)
