"""Run one launch in Triton's interpreter, and leave the process able to compile the same kernel afterwards."""

import threading
from contextlib import ExitStack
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
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}

# The interpreter keeps its program id, and the language it patches, in globals.
_one_at_a_time = threading.Lock()
_triton_binary_op = interpreter.InterpreterBuilder.binary_op
_triton_dot = interpreter.InterpreterBuilder.create_dot
_triton_patch_tensor = interpreter._patch_lang_tensor
_interpreted = cache(interpreter.InterpretedFunction)


def interpret(kernel: Any, grid: tuple[int, ...], *arguments: object, **keywords: object) -> None:
    # Like a GPU, masked lanes and unselected branches compute infinities and NaN without complaint.
    with _one_at_a_time, ExitStack() as patches, np.errstate(all="ignore"):
        patches.enter_context(patch.object(JITFunction, "__call__", _call_nested))
        patches.enter_context(patch.object(interpreter, "_patch_lang_tensor", _patch_tensor))
        patches.enter_context(patch.object(interpreter, "_convert_float", _convert_float))
        patches.enter_context(patch.object(interpreter.InterpreterBuilder, "binary_op", _binary_op))
        patches.enter_context(patch.object(interpreter.InterpreterBuilder, "create_dot", _dot))
        patches.enter_context(patch.object(interpreter.InterpreterBuilder, "create_inline_asm", _inline_ptx))
        for name, member in list(vars(tl.tensor).items()):
            if isinstance(member, JITFunction):
                patches.enter_context(patch.object(tl.tensor, name, partialmethod(_as_method, member)))
        # Triton's standard library sees the language as `triton.language.core`, and kernels as `triton.language`.
        patches.callback(interpreter._patch_lang(tl.sum.fn).restore)
        detached = [value.detach() if isinstance(value, torch.Tensor) else value for value in arguments]
        _interpreted(kernel.fn).run(*detached, grid=grid, warmup=False, **keywords)


def _call_nested(function: Any, *arguments: object, **keywords: object) -> object:
    return _interpreted(function.fn).rewrite()(*arguments, **keywords)


def _as_method(tensor: object, function: Any, *arguments: object, **keywords: object) -> object:
    return function(tensor, *arguments, **keywords)


def _patch_tensor(tensor: type, scope: Any) -> None:
    """For a loop's bound, Triton 3.6 calls `int` on an array of one element, which numpy refuses from 2.4 on."""
    _triton_patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))


def _binary_op(builder: object, *operands: object) -> object:
    """The interpreter gives a comparison its operands' type, so a scalar one stops being a mask when broadcast."""
    result = _triton_binary_op(builder, *operands)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


def _dot(builder: Any, left: Any, right: Any, *rest: object) -> object:
    """The interpreter would multiply the bits of bf16 operands as integers."""
    operands = (builder.cast_impl(each, tl.float32) if each.dtype.is_bf16() else each for each in (left, right))
    return _triton_dot(builder, *operands, *rest)


def _inline_ptx(builder: object, text: str, constraints: str, operands: list[Any], *options: object) -> object:
    result = INSTRUCTIONS[text](*(np.ascontiguousarray(operand.data) for operand in operands))
    return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(result, operands[0].dtype))


def _convert_float(values: np.ndarray, source: Any, target: Any, rounding: object) -> np.ndarray:
    """Round to nearest even, as a GPU does. The interpreter truncates to bf16, and rounds 1.97 to 1.0 in FP8."""
    floats = torch.frombuffer(bytearray(values.tobytes()), dtype=TORCH_TYPES[source.name]).float()
    dtype = TORCH_TYPES[target.name]
    if target.is_fp8():
        floats = floats.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)  # cvt.satfinite
    return floats.to(dtype).view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(values.shape)
