"""Run one launch in Triton's interpreter, and leave the process able to compile the same kernel afterwards."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partialmethod
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from kernellib.ops._launch.packed_emulation import INSTRUCTIONS

TORCH_TYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}

# The interpreter keeps its program id, and the language it patches, in globals.
one_at_a_time = threading.RLock()
_Builder = interpreter.InterpreterBuilder
_triton_binary_op, _triton_unary_op, _triton_cast = _Builder.binary_op, _Builder.unary_op, _Builder.cast_impl
_triton_dot, _triton_fma, _triton_sum = _Builder.create_dot, _Builder.create_fma, interpreter.ReduceOps.sum
_triton_convert_float, _triton_patch_tensor = interpreter._convert_float, interpreter._patch_lang_tensor
_interpreted = cache(interpreter.InterpretedFunction)


def interpret(kernel: Any, grid: tuple[int, ...], *arguments: object, **keywords: object) -> None:
    with corrected_interpreter():
        detached = [value.detach() if isinstance(value, torch.Tensor) else value for value in arguments]
        _interpreted(kernel.fn).run(*detached, grid=grid, warmup=False, **keywords)


@contextmanager
def corrected_interpreter() -> Iterator[ExitStack]:
    """Make the interpreter compute as a GPU does. Further patches may be put on the stack that this yields."""
    corrections: dict[str, Any] = {
        "binary_op": _binary_op,
        "unary_op": _unary_op,
        "cast_impl": _cast,
        "create_dot": _dot,
        "create_fma": _fma,
        "create_histogram": _histogram,
        "create_inline_asm": _inline_ptx,
        "get_all_ones_value": _all_ones,
        "get_bf16": lambda builder, value: _cast(builder, builder.get_fp32(value), tl.bfloat16),
    }
    # Like a GPU, masked lanes and unselected branches compute infinities and NaN without complaint.
    with one_at_a_time, ExitStack() as patches, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        patches.enter_context(patch.object(JITFunction, "__call__", _call_nested))
        patches.enter_context(patch.object(interpreter, "_patch_lang_tensor", _patch_tensor))
        patches.enter_context(patch.object(interpreter, "_convert_float", _convert_float))
        patches.enter_context(patch.object(interpreter.ReduceOps, "sum", _sum))
        patches.enter_context(patch.multiple(_Builder, create=True, **corrections))
        for name, member in list(vars(tl.tensor).items()):
            if isinstance(member, JITFunction):
                patches.enter_context(patch.object(tl.tensor, name, partialmethod(_as_method, member)))
        # Triton's standard library sees the language as `triton.language.core`, and kernels as `triton.language`.
        patches.callback(interpreter._patch_lang(tl.sum.fn).restore)
        yield patches


def widened(handle: Any) -> Any:
    """bf16 and FP8 as float32. The interpreter holds them as their bits, and would compute on those as integers."""
    if not _held_as_bits(handle.dtype):
        return handle
    return interpreter.TensorHandle(_convert_float(handle.data, handle.dtype.scalar, tl.float32).view("f4"), tl.float32)


def _held_as_bits(dtype: Any) -> bool:
    return dtype.scalar.name.startswith(("bf16", "fp8"))


def _call_nested(function: Any, *arguments: object, **keywords: object) -> object:
    return _interpreted(function.fn).rewrite()(*arguments, **keywords)


def _as_method(tensor: object, function: Any, *arguments: object, **keywords: object) -> object:
    return function(tensor, *arguments, **keywords)


def _patch_tensor(tensor: type, scope: Any) -> None:
    """For a loop's bound, Triton 3.6 calls `int` on an array of one element, which numpy refuses from 2.4 on."""
    _triton_patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))


def _cast(builder: object, handle: Any, dtype: Any) -> Any:
    handle, target = widened(handle), dtype.scalar
    if _held_as_bits(target):
        return interpreter.TensorHandle(_convert_float(handle.data.astype("f4"), tl.float32, target), target)
    if handle.dtype.scalar.is_floating() and target.is_int() and target.primitive_bitwidth == 32:
        # A GPU saturates, and turns NaN into 0.
        limits = np.iinfo(target.name)
        floats = np.nan_to_num(handle.data.astype("f8")).clip(limits.min, limits.max)
        handle = interpreter.TensorHandle(floats, tl.float64)
    return _triton_cast(builder, handle, dtype)


def _like(builder: object, result: Any, operand: Any) -> Any:
    return _cast(builder, result, operand.dtype) if _held_as_bits(operand.dtype) else result


def _binary_op(builder: object, left: Any, right: Any, operation: object) -> object:
    """The interpreter gives a comparison its operands' type, so a scalar one stops being a mask when broadcast."""
    result = _triton_binary_op(builder, widened(left), widened(right), operation)
    if result.data.dtype == np.bool_:
        return interpreter.TensorHandle(result.data, tl.int1)
    return _like(builder, result, left)


def _unary_op(builder: object, operand: Any, operation: object) -> object:
    return _like(builder, _triton_unary_op(builder, widened(operand), operation), operand)


def _fma(builder: object, *operands: Any) -> object:
    return _like(builder, _triton_fma(builder, *map(widened, operands)), operands[-1])


def _dot(builder: object, left: Any, right: Any, *rest: object) -> object:
    return _triton_dot(builder, widened(left), widened(right), *rest)


def _sum(reduction: object, tile: Any) -> object:
    if _held_as_bits(tile.dtype):
        return _triton_sum(reduction, tile.to(tl.float32)).to(tile.dtype)
    return _triton_sum(reduction, tile)


def _all_ones(builder: object, dtype: Any) -> object:
    """For `~`, the interpreter puts -1 into an unsigned array, which numpy refuses."""
    return interpreter.TensorHandle(~np.zeros(1, interpreter._get_np_dtype(dtype)), dtype.scalar)


def _histogram(builder: object, values: Any, bins: int, mask: Any) -> object:
    """The interpreter would count a value equal to `bins` in the last bin."""
    counted = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
    return interpreter.TensorHandle(np.bincount(values.data[counted], minlength=bins).astype(np.int32), tl.int32)


def _inline_ptx(builder: object, text: str, constraints: str, operands: list[Any], *options: object) -> object:
    result = INSTRUCTIONS[text](*(np.ascontiguousarray(operand.data) for operand in operands))
    return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(result, operands[0].dtype))


def _convert_float(values: np.ndarray, source: Any, target: Any, rounding: Any = None) -> np.ndarray:
    """Round to nearest even, as a GPU does. The interpreter truncates to bf16, and rounds 1.97 to 1.0 in FP8."""
    if getattr(rounding, "name", None) == "RTZ":
        return _triton_convert_float(values, source, target, rounding)
    floats = torch.frombuffer(bytearray(values.tobytes()), dtype=TORCH_TYPES[source.name]).float()
    dtype = TORCH_TYPES[target.name]
    if target.is_fp8():
        floats = floats.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)  # cvt.satfinite
    return floats.to(dtype).view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(values.shape)
