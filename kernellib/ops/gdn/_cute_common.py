"""Device code that the CuTe DSL kernels share: the gates, the slots, and the order of launches."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from kernellib.ops._hopper.ptx import select
from kernellib.ops.gdn._arguments import NORM_EPSILON, SOFTPLUS_LINEAR_FROM

HEAD_SIZE = 128
WARP = 32
NAN = float("nan")


class Inputs(NamedTuple):
    mQ: cute.Tensor
    mK: cute.Tensor
    mV: cute.Tensor
    mA: cute.Tensor
    mB: cute.Tensor
    mALog: cute.Tensor
    mDtBias: cute.Tensor


class Indices(NamedTuple):
    """Each is None if the call has no such tensor."""

    mReadSlots: Any
    mWriteSlots: Any = None
    mTokenSlots: Any = None
    mStepRows: Any = None
    mStarts: Any = None
    mAccepted: Any = None


def wait_for_previous_kernel() -> None:
    """With programmatic dependent launch, a block is placed early, and must call this before it touches memory."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


def find_slots(
    mPool: cute.Tensor, indices: Indices, request: Int32, first_slot: int, Index: Any
) -> tuple[Any, Any, Boolean]:
    """A request's read slot and write slot, and whether it may touch the pool at all."""
    # With 540,672 elements in a slot, an int32 offset wraps in slot 3,971. The multiplication happens inside the
    # pool's layout, so both the layout's strides and the slots are 64-bit.
    if indices.mAccepted is not None:
        read_slot = slot_in_column(indices.mTokenSlots, request, Int64(indices.mAccepted[request]) - 1)
    else:
        read_slot = Index(request if indices.mReadSlots is None else indices.mReadSlots[request])
    write_slot = read_slot if indices.mWriteSlots is None else Index(indices.mWriteSlots[request])
    n_slots = mPool.shape[0]
    return read_slot, write_slot, (read_slot >= first_slot) & (read_slot < n_slots) & (write_slot < n_slots)


def slot_in_column(mSlots: cute.Tensor, request: Int32, column: Int64) -> Int64:
    """A column before the table gives padding, and one after it gives a slot that no pool has."""
    slot = Int64(mSlots[request, clamp(column, mSlots.shape[1] - 1)])
    return select(column < 0, Int64(-1), select(column < mSlots.shape[1], slot, Int64(2**62)))


def clamp(number: Any, most: Any) -> Int32:
    return Int32(cutlass.max(cutlass.min(number, most), 0))


def skipped_output(read_slot: Any, first_slot: int) -> Float32:
    return select(read_slot < first_slot, Float32(0.0), Float32(NAN))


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
