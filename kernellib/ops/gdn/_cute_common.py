"""Device code that both CuTe DSL kernels use: the gates, the slots, and the order of launches."""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from kernellib.ops.gdn._arguments import NORM_EPSILON, SOFTPLUS_LINEAR_FROM

HEAD_SIZE = 128
WARP = 32
NAN = float("nan")


def wait_for_previous_kernel() -> None:
    """With programmatic dependent launch, a block is placed early, and must call this before it touches memory."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


def find_slots(
    mPool: cute.Tensor, mReadSlots: cute.Tensor | None, mWriteSlots: cute.Tensor | None, request: Int32, Index: Any
) -> tuple[Any, Any, Boolean]:
    """A request's read slot and write slot, and whether it may touch the pool at all."""
    # With 540,672 elements in a slot, an int32 offset wraps in slot 3,971. The multiplication happens inside the
    # pool's layout, so both the layout's strides and the slots are 64-bit.
    read_slot = Index(request if mReadSlots is None else mReadSlots[request])
    write_slot = read_slot if mWriteSlots is None else Index(mWriteSlots[request])
    n_slots = mPool.shape[0]
    return read_slot, write_slot, (read_slot >= 0) & (read_slot < n_slots) & (write_slot < n_slots)


@cute.jit
def skipped_output(read_slot: Any) -> Float32:
    return Float32(0.0) if read_slot < 0 else Float32(NAN)


def inverse_norm(sum_of_squares: Float32) -> Float32:
    return Float32(cute.math.rsqrt(sum_of_squares + NORM_EPSILON, fastmath=True))


def gates(a: Float32, b: Float32, a_log: Float32, dt_bias: Float32) -> tuple[Float32, Float32]:
    """The decay alpha and the write gate beta."""
    return _exp(-_exp(a_log) * _softplus(a + dt_bias)), cute.arch.rcp_approx(1.0 + _exp(-b))


def _exp(x: Float32) -> Float32:
    return Float32(cute.math.exp(Float32(x), fastmath=True))


@cute.jit
def _softplus(x: Float32) -> Float32:
    # Adding 1 to a small e would lose its digits. Below 0.01, three terms of the series have a relative error of 3e-7.
    e = _exp(x)
    curved = e * (1.0 - e * (0.5 - e * (1 / 3))) if e < 0.01 else cute.math.log(1.0 + e, fastmath=True)
    return x if x > SOFTPLUS_LINEAR_FROM else curved
