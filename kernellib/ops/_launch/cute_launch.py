"""Compile a CuTe DSL kernel from the layouts of its tensors, once for all the calls that share them."""

from collections.abc import Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
import tvm_ffi
from cutlass._mlir.dialects import llvm
from torch import Tensor

from kernellib.ops._launch.operation import VECTOR_BYTES, Plan, rows_aligned

CUTE_TYPES = {
    torch.float32: cutlass.Float32,
    torch.float16: cutlass.Float16,
    torch.bfloat16: cutlass.BFloat16,
    torch.float64: cutlass.Float64,
    torch.uint8: cutlass.Uint8,
    torch.int8: cutlass.Int8,
    torch.int16: cutlass.Int16,
    torch.int32: cutlass.Int32,
    torch.int64: cutlass.Int64,
    torch.uint64: cutlass.Uint64,
}


class Layout(NamedTuple):
    """What the compiled kernel assumes of one tensor. Any strides work, but with `rows_packed` the last must be 1."""

    dtype: torch.dtype
    shape: tuple[int | None, ...]
    rows_packed: bool
    rows_aligned: bool


def layout(tensor: Tensor | None, free_sizes: int, *, vectors: bool = False) -> Layout | None:
    """The first `free_sizes` dimensions may change without a new compilation. `vectors` asks for 16-byte access."""
    if tensor is None:
        return None
    shape = (None,) * free_sizes + tuple(tensor.shape[free_sizes:])
    return Layout(tensor.dtype, shape, tensor.stride(-1) == 1, vectors and rows_aligned(tensor))


def architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise ValueError(f"{device} is an sm_{major}{minor} GPU; expected sm_80 or newer")
    return major * 10 + minor


@cache
def compile_kernel(
    kernel: Hashable, layouts: tuple[Layout | None, ...], scalars: tuple[type, ...], stride_bits: int = 64
) -> Plan:
    """`kernel` holds compile-time choices; its `__call__` takes the tensors, the scalars and torch's stream."""
    compiled = cute.compile(
        kernel,
        *(each and _fake_tensor(each, stride_bits) for each in layouts),
        *(scalar(0) for scalar in scalars),
        cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True),
        # No --gpu-arch: with any but the one that it detects, CuTe DSL 4.5.3 returns a function that segfaults.
        options="--enable-tvm-ffi",
    )
    # Call the native function, since its Python wrapper slowly inspects every argument. It selects the device itself.
    # CuTe DSL 4.5.3 returns a subclass of it, and 4.9 an object that holds it.
    native = compiled if isinstance(compiled, tvm_ffi.Function) else compiled.__tvm_ffi_object__()
    return partial(tvm_ffi.Function.__call__, native)


def _fake_tensor(described: Layout, stride_bits: int) -> Any:
    itemsize = described.dtype.itemsize
    alignment = VECTOR_BYTES if described.rows_aligned else itemsize
    strides = [cute.sym_int(stride_bits, divisibility=alignment // itemsize) for _ in described.shape]
    if described.rows_packed:
        strides[-1] = 1
    shape = [cute.sym_int32() if size is None else size for size in described.shape]
    return cute.runtime.make_fake_tensor(
        CUTE_TYPES[described.dtype], tuple(shape), tuple(strides), assumed_align=alignment
    )


def inline_ptx(text: str, results: Sequence[Any], *operands: Any) -> list[Any]:
    """PTX on Int32, Int64 and Float32 registers. `$0`, `$1`, ... name the results and then the operands."""
    letters = {cutlass.Int32: "r", cutlass.Int64: "l", cutlass.Float32: "f"}
    constraints = [f"={letters[kind]}" for kind in results] + [letters[type(operand)] for operand in operands]
    types = [kind.mlir_type for kind in results]
    packed = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None),
        [operand.ir_value() for operand in operands],
        text,
        ",".join(constraints),
        has_side_effects=True,  # Keeps the statements in order, and a warp-wide one out of divergent branches.
    )
    if len(types) == 1:
        return [results[0](packed)]
    return [kind(llvm.extractvalue(kind.mlir_type, packed, [position])) for position, kind in enumerate(results)]
