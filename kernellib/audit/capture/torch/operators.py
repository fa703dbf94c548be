"""Runs each torch operator on meta tensors for its shapes, and on their known contents for its values."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map, tree_map_only

from kernellib.audit.capture import frames, recording
from kernellib.audit.capture.recording import RandomInput
from kernellib.audit.capture.tensors import (
    contents,
    counts,
    derivations,
    escapes,
    host_reads,
    masks,
    simulated,
    written,
)
from kernellib.audit.capture.torch.calls import CHOOSES, CPU, GPU, UNINITIALISED, Call, tensors_in
from kernellib.audit.capture.torch.known_outputs import known_output, output_bounds
from kernellib.audit.capture.torch.sample_runs import any_choice, run_on_samples
from kernellib.audit.capture.torch.written_bytes import note_written_bytes
from kernellib.audit.model.cells import short_place
from kernellib.audit.model.ranges.varying import Varying

_UNDECLARED_VIEWS = {"_unsafe_view", "lift_fresh", "set", "_reshape_alias"}


def run_operator(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = op._schema.name.partition("::")[2]
    name = name if name.endswith("__") else name.removesuffix("_")
    inputs = tensors_in((args, kwargs))
    if name == "_local_scalar_dense":
        return host_reads.truth(args[0]) if args[0].dtype == torch.bool else host_reads.number(args[0])
    if name in ("equal", "allclose"):
        return bool(host_reads.compare(op, *args, **kwargs))
    if name == "resize":
        return _resize(op, args, kwargs)
    if op.is_view or torch.Tag.inplace_view in op.tags or name in _UNDECLARED_VIEWS:
        return op(*args, **kwargs)
    if name in ("_pin_memory", "_assert_async"):
        return args[0].clone() if name == "_pin_memory" else None
    layouts = {kwargs.get("layout") or torch.strided, *(tensor.layout for tensor in inputs)}
    if layouts != {torch.strided} or "sparse" in name:
        return escapes.run_untracked(op, args, kwargs)
    narrowed = masks.narrowed(name, args)
    if name in ("index", "index_put"):
        args = _without_masks(name, args)
    call = Call(op, name, args, {key: value for key, value in kwargs.items() if key != "pin_memory"}, narrowed)
    result = derivations.follow(op, name, args, kwargs, partial(_run, call))
    if not op._schema.is_mutable:
        masks.remember(name, args, result)
    return result


def _as_meta(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor if tensor.is_meta else torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=GPU)
    )


def _count_memory(storage: torch.UntypedStorage) -> None:
    run = recording.current()
    run.allocate(storage.nbytes())
    weakref.finalize(storage, run.allocate, -storage.nbytes())


def _resize(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    nbytes = args[0].untyped_storage().nbytes()
    result = op(*args, **kwargs)
    if result.untyped_storage().nbytes() != nbytes:
        contents.state_of(result).forget()
        written.add(result, None)
    return result


def _without_masks(name: str, args: Sequence[Any]) -> Sequence[Any]:
    """Turn `x[mask]` into `x[positions]`, which needs the values of the mask alone."""
    if name == "index_put" and args[2].numel() == 1:
        return args
    indices: list[torch.Tensor | None] = []
    for index in args[1]:
        is_mask = index is not None and index.dtype == torch.bool
        indices += run_operator(torch.ops.aten.nonzero.default, [index], {}).unbind(1) if is_mask else [index]
    return (args[0], indices, *args[2:])


def _run(call: Call) -> Any:
    device = call.kwargs.get("device")
    inherited = device != CPU and any(map(contents.on_device, call.inputs))
    to_device = inherited or device == GPU or (device is not None and device.type == "meta" and not call.inputs)
    # Bounds come first: an operator that works in place changes the samples that they are measured on.
    bounds = output_bounds(call) if not (call.exact and _stays_on_cpu(call, to_device)) else []
    if _stays_on_cpu(call, to_device):
        if _shape_depends_on_values(call):
            _read_for_a_shape(call, call.has_samples)
        result = call.op(*call.args, **call.kwargs)
        samples = tensors_in(call.targets or result) if call.has_samples else []
    else:
        result, samples = _run_on_meta(call, to_device)
    outputs = call.targets or tensors_in(result)
    if call.name in ("_to_copy", "copy") and outputs[0].dtype in contents.INTEGERS - {torch.bool}:
        _note_a_wrapping_cast(call, call.args[call.name == "copy"], outputs[0].dtype)
    if call.name in CHOOSES and not call.exact and any(bound and bound.attained for bound in bounds):
        call.random_inputs |= {RandomInput(without_repeats=True, from_unknown_scores=not call.has_samples)}
    for place, output in enumerate(outputs):
        sample = samples[place] if place < len(samples) and call.name not in UNINITIALISED else None
        own_bounds = bounds[place] if place < len(bounds) else None
        contents.overwrite(output, known_output(call, output, sample, own_bounds))
    for target in call.targets:
        escapes.check_write(target)
    note_written_bytes(call, outputs)
    return result


def _note_a_wrapping_cast(call: Call, source: Any, dtype: torch.dtype) -> None:
    bounds = call.known[id(source)].range() if id(source) in call.known and source.dtype != dtype else None
    if bounds is not None and contents.fitted(bounds, dtype) is None:
        # Wrapped values are harmless as data, but an access that uses them as an index must not count as proved.
        call.exact, where = False, frames.user_line()
        recording.current().note(
            f"torch's own cast to {dtype} at {short_place(where.file, where.line)} may wrap. "
            "Its result counts as any value of that type."
        )


def _stays_on_cpu(call: Call, to_device: bool) -> bool:
    if to_device or any(tensor.is_meta for tensor in call.inputs):
        return False
    may_grow = not call.inputs or call.name == "repeat" or call.name.startswith("new_")
    if call.targets or not (may_grow or any(t.numel() > t.untyped_storage().nbytes() for t in call.inputs)):
        return True
    return all(tensor.numel() <= contents.MOST_INTEGERS for tensor in tensors_in(_shapes(call)))


def _shapes(call: Call) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, _as_meta, (call.args, call.kwargs))
    if torch.Tag.pointwise in call.op.tags:
        # No shape depends on such an operand, and torch's shape functions would turn it into a float.
        args, kwargs = tree_map(lambda it: it.example if isinstance(it, Varying) else it, (args, kwargs))
    takes_device = any(argument.name == "device" for argument in call.op._schema.arguments)
    return call.op(*args, **(kwargs | {"device": GPU} if takes_device else kwargs))


def _run_on_meta(call: Call, to_device: bool) -> tuple[Any, list[torch.Tensor]]:
    sampled = None
    if _shape_depends_on_values(call):
        result, sampled = _run_for_its_shape(call)
    else:
        try:
            result = _shapes(call)
        except NotImplementedError:
            result, sampled = _run_for_its_shape(call)
    outputs = call.targets or tensors_in(result)
    if not call.targets:
        for output in outputs:
            contents.state_of(output).on_device = to_device
            if to_device:
                _count_memory(output.untyped_storage())
    if sampled is None and call.name not in UNINITIALISED and all(map(contents.is_small, outputs)):
        sampled = run_on_samples(call)
    if not sampled and simulated.is_on():
        sampled = any_choice(call, outputs)
    samples = sampled or []
    if call.targets:
        for target, sample in zip(call.targets, samples, strict=False):
            if not target.is_meta:
                target.detach().copy_(sample)
        originals = iter(call.targets)
        return tree_map_only(torch.Tensor, lambda tensor: next(originals, tensor), result), samples
    if to_device or not all(map(contents.is_small, outputs)):
        return result, samples
    values = iter(samples)
    result = tree_map_only(torch.Tensor, lambda tensor: _on_cpu(tensor, next(values, None)), result)
    return result, tensors_in(result) if samples else []


def _shape_depends_on_values(call: Call) -> bool:
    if call.name == "index" or call.kwargs.get("output_size") is not None:
        return False
    return torch.Tag.dynamic_output_shape in call.op.tags


def _run_for_its_shape(call: Call) -> tuple[Any, list[torch.Tensor]]:
    if call.name == "bincount" and len(call.args) == 3 and call.args[1] is None:
        bounds = call.known[id(call.args[0])].range()
        if bounds is not None and bounds.high < call.args[2]:
            return torch.empty(call.args[2], dtype=torch.int64, device=GPU), run_on_samples(call)
    samples = run_on_samples(call)
    _read_for_a_shape(call, bool(samples))
    shapes = tuple(map(_as_meta, samples))
    return shapes if len(call.op._schema.returns) > 1 else shapes[0], samples


def _read_for_a_shape(call: Call, has_samples: bool) -> None:
    if not has_samples:
        recording.current().stop(f"The shape that {call.op} returns depends on values that only a real run gives.")
    if _shape_depends_on_values(call):
        host_reads.mark_read(call.random_inputs)
        if call.random_inputs:
            counts.note_a_shape()


def _on_cpu(shape: torch.Tensor, sample: torch.Tensor | None) -> torch.Tensor:
    tensor = torch.empty_strided(shape.shape, shape.stride(), dtype=shape.dtype)
    return tensor.zero_() if sample is None else tensor.copy_(sample)
