"""The second step of split-KV attention: merge the outputs of a request's splits by their log-sum-exp."""

import triton
import triton.language as tl
from torch import Tensor

from kernellib.ops._launch.operation import Plan
from kernellib.ops._launch.triton_launch import bind

# In place of its log-sum-exp, a split reports EMPTY if it had no tokens, PADDING if it met a negative index, and NaN if
# it met an index past the end.
EMPTY = tl.constexpr(float("-inf"))
PADDING = tl.constexpr(float("inf"))
SPLITS_AT_ONCE = 32


@triton.jit
def merge_splits(
    partial_ptr: tl.tensor,
    split_stride: tl.tensor,
    dim_stride: tl.tensor,
    n_splits: tl.tensor,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """Returns one head's output, and the sums that `log_sum_exp` needs.

    Each split has a row of D + 1 numbers: its output, and then the natural log-sum-exp of its scores.
    """
    dims = tl.arange(0, D).to(tl.int64)
    peak, total, output = -1e38, 0.0, tl.zeros([D], tl.float32)
    is_padding = False
    for first in range(0, n_splits, BLOCK):
        splits = (first + tl.arange(0, BLOCK)).to(tl.int64)
        rows = partial_ptr + splits * split_stride
        lse = tl.load(rows + tl.cast(D, tl.int64) * dim_stride, splits < n_splits, other=EMPTY)
        outputs = tl.load(rows[:, None] + dims[None, :] * dim_stride, (splits < n_splits)[:, None], other=0.0)
        is_padding |= tl.max((lse == PADDING).to(tl.int32)) > 0
        lse = tl.where(lse == PADDING, EMPTY, lse)
        # An empty split's output may be NaN. If this test masked the load instead, the second
        # load would wait for the first, which costs a request of 32k tokens 2 us on an H200.
        outputs = tl.where((lse != EMPTY)[:, None], outputs, 0.0)
        new_peak = tl.maximum(peak, tl.max(lse))
        weights, fade = tl.exp(lse - new_peak), tl.exp(peak - new_peak)
        output = output * fade + tl.sum(weights[:, None] * outputs, 0)
        total, peak = total * fade + tl.sum(weights), new_peak

    # A request gives zeros if it has no tokens, or if it is padding and no split reported NaN (which is not == itself).
    is_zero = (is_padding & (total == total)) | (total == 0)
    return tl.where(is_zero, 0.0, output / total), (peak, total, is_zero)


@triton.jit
def log_sum_exp(sums: tl.tuple) -> tl.tensor:
    peak, total, is_zero = sums
    return tl.where(is_zero, EMPTY, peak + tl.log(total))


@triton.jit(do_not_specialize=["n_splits"])
def merge_splits_kernel(
    partial_ptr: tl.tensor,
    output_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    partial_strides: tl.tuple,
    output_strides: tl.tuple,
    lse_strides: tl.tuple,
    n_splits: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = (tl.program_id(0) // HEADS).to(tl.int64)
    head = (tl.program_id(0) % HEADS).to(tl.int64)
    dims = tl.arange(0, D).to(tl.int64)
    partial_ptr += request * partial_strides[0] + head * partial_strides[1]
    output, sums = merge_splits(partial_ptr, partial_strides[2], partial_strides[3], n_splits, D, BLOCK)
    output_ptr += request * output_strides[0] + head * output_strides[1]
    tl.store(output_ptr + dims * output_strides[2], output)
    if lse_ptr is not None:
        lse_ptr += request * lse_strides[0] + head * lse_strides[1]
        tl.store(lse_ptr, log_sum_exp(sums))


def plan_merge(partial: Tensor, output: Tensor, lse: Tensor | None, n_splits: int) -> Plan:
    """`partial` is [B, heads, >= n_splits, D + 1]: each split's output, then its natural log-sum-exp."""
    batch, heads, head_size = output.shape
    return bind(
        merge_splits_kernel,
        output.device,
        (batch * heads,),
        partial_strides=partial.stride(),
        output_strides=output.stride(),
        lse_strides=(0, 0) if lse is None else lse.stride(),
        n_splits=n_splits,
        HEADS=heads,
        D=head_size,
        BLOCK=SPLITS_AT_ONCE,
        num_warps=2,
    )
