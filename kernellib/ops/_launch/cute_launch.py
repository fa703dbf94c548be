"""Compile a CuTe DSL kernel from the layouts of its tensors, once for all the calls that share them."""

from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from torch import Tensor

from kernellib.ops._launch.operation import VECTOR_BYTES, Plan

CUTE_TYPES = {
    torch.float32: cutlass.Float32,
    torch.float16: cutlass.Float16,
    torch.bfloat16: cutlass.BFloat16,
    torch.int32: cutlass.Int32,
    torch.int64: cutlass.Int64,
}


class Layout(NamedTuple):
    """What is compiled in about one tensor. Strides are free, except for a last one of 1 if `rows_packed`."""

    dtype: torch.dtype
    shape: tuple[int | None, ...]
    rows_packed: bool
    rows_aligned: bool


def layout(tensor: Tensor | None, free_sizes: int, *, vectors: bool = False) -> Layout | None:
    """The first `free_sizes` dimensions may change without a new compilation. `vectors` asks for 16-byte access."""
    if tensor is None:
        return None
    shape = (None,) * free_sizes + tuple(tensor.shape[free_sizes:])
    row_starts = [tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:-1])]
    packed = tensor.stride(-1) == 1
    return Layout(tensor.dtype, shape, packed, vectors and packed and all(n % VECTOR_BYTES == 0 for n in row_starts))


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
    return cute.compile(
        kernel,
        *(each and _fake_tensor(each, stride_bits) for each in layouts),
        *(scalar(0) for scalar in scalars),
        cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True),
        # No --gpu-arch: with any but the one that it detects, CuTe DSL 4.5.3 returns a function that segfaults.
        options="--enable-tvm-ffi",
    )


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
