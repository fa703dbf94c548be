"""Rung 2 of TurboQuant's decode: a tile is unpacked once, for all the query heads that share it."""

import triton
import triton.language as tl

from kernellib.ladders.turboquant._per_query_head import load_codes, load_fp16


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
    dims = tl.arange(0, D)[:, None]
    query = tl.load(rotated_ptr + rows * D + dims, members < GROUP, 0.0).to(tl.float16)
    length = tl.load(seq_lens_ptr + request)
    split_size = tl.cdiv(length, n_splits * TILE) * TILE
    first, end = split * split_size, tl.minimum((split + 1) * split_size, length)

    peak, total, output = tl.full([1, 8], -1e38, tl.float32), tl.zeros([1, 8], tl.float32), tl.zeros([D, 8], tl.float32)
    for start in range(first, end, TILE):
        tokens = start + tl.arange(0, TILE)[:, None]
        live = tokens < end
        page = tl.load(table_ptr + request * table_stride + tokens // BLOCK_SIZE, live, 0).to(tl.int64)
        slot_ptr = cache_ptr + page * STRIDES[0] + tokens % BLOCK_SIZE * STRIDES[1] + kv_head * STRIDES[2]
        keys = tl.load(centroids_ptr + load_codes(slot_ptr, live, D))
        norms = load_fp16(slot_ptr + D // 2, live) * tl.rsqrt(tl.sum(keys * keys, 1))[:, None]
        step, minimum = load_fp16(slot_ptr + D + 2, live), load_fp16(slot_ptr + D + 4, live)
        values = load_codes(slot_ptr + D // 2 + 2, live, D) * step + minimum

        scores = tl.dot(keys.to(tl.float16), query)
        scores = tl.where(live, scores * norms * D**-0.5, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0)[None, :])
        weights, fade = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        output = tl.dot(values.to(tl.float16).T, weights.to(tl.float16), output * fade)
        total, peak = total * fade + tl.sum(weights, 0)[None, :], new_peak

    partial_ptr += (rows * n_splits + split) * (D + 1)
    tl.store(partial_ptr + dims, output / total, members < GROUP)
    tl.store(partial_ptr + D, peak + tl.log(total), members < GROUP)
