"""Rung 3 of TurboQuant's decode: the library's unpacking in registers, fed by loads of only two bytes."""

import triton
import triton.language as tl

from kernellib.ops.turboquant._order import coordinate_of_column, token_of_row
from kernellib.ops.turboquant._unpack import load_keys, load_table, load_values


@triton.jit
def decode_kernel(
    rotated_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    centroids_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    table_stride: tl.tensor,
    STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    split, n_splits, request = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    kv_head = tl.program_id(0)
    members = tl.arange(0, 8)[None, :]  # The tensor cores multiply 8 columns at once, so the group is padded.
    rows = request * HEADS + kv_head * GROUP + members
    key_dims = coordinate_of_column(0, D, BITS=4, IS_KEY=True, WIDTH=2)[:, None]
    value_dims = coordinate_of_column(0, D, BITS=4, IS_KEY=False, WIDTH=2)[:, None]
    tables = (load_table(centroids_ptr, 1, 0), load_table(centroids_ptr, 1, 8))
    query = tl.load(rotated_ptr + rows * D + key_dims, members < GROUP, 0.0).to(tl.float16)
    length = tl.load(seq_lens_ptr + request)
    split_size = tl.cdiv(length, n_splits * TILE) * TILE
    first, end = split * split_size, tl.minimum((split + 1) * split_size, length)

    peak, total, output = tl.full([1, 8], -1e38, tl.float32), tl.zeros([1, 8], tl.float32), tl.zeros([D, 8], tl.float32)
    for start in range(first, end, TILE):
        tokens = start + token_of_row(TILE)[:, None]
        live = tokens < end
        page = tl.load(table_ptr + request * table_stride + tokens // BLOCK_SIZE, live, 0).to(tl.int64)
        slot_ptr = cache_ptr + page * STRIDES[0] + tokens % BLOCK_SIZE * STRIDES[1] + kv_head * STRIDES[2]
        keys, norms = load_keys(slot_ptr, 0, live, tables, D, BITS=4, WIDTH=2, NORM_CORRECTION=True)
        values = load_values(slot_ptr, D // 2 + 2, live, D, BITS=4, WIDTH=2)

        scores = tl.dot(keys, query)
        scores = tl.where(start + tl.arange(0, TILE)[:, None] < end, scores * norms * D**-0.5, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0)[None, :])
        weights, fade = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        output = tl.dot(values.T, weights.to(tl.float16), output * fade)
        total, peak = total * fade + tl.sum(weights, 0)[None, :], new_peak

    partial_ptr += (rows * n_splits + split) * (D + 1)
    tl.store(partial_ptr + value_dims, output / total, members < GROUP)
    tl.store(partial_ptr + D, peak + tl.log(total), members < GROUP)
