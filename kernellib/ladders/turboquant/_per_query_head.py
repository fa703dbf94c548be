"""Rung 1 of TurboQuant's decode: one program for each query head and split, which unpacks one code at a time."""

import triton
import triton.language as tl


@triton.jit
def load_codes(field_ptr: tl.tensor, live: tl.tensor, D: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, D)[None, :]
    return (tl.load(field_ptr + dims // 2, live, 0).to(tl.int32) >> 4 * (dims % 2)) & 15


@triton.jit
def load_fp16(field_ptr: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(field_ptr.to(tl.pointer_type(tl.float16)), live, 0.0).to(tl.float32)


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
    kv_head = tl.program_id(0) // GROUP
    row = request * HEADS + tl.program_id(0)
    dims = tl.arange(0, D)
    query = tl.load(rotated_ptr + row * D + dims)
    length = tl.load(seq_lens_ptr + request)
    split_size = tl.cdiv(length, n_splits * TILE) * TILE
    first, end = split * split_size, tl.minimum((split + 1) * split_size, length)

    peak, total, output = -1e38, 0.0, tl.zeros([D], tl.float32)
    for start in range(first, end, TILE):
        tokens = start + tl.arange(0, TILE)[:, None]
        live = tokens < end
        page = tl.load(table_ptr + request * table_stride + tokens // BLOCK_SIZE, live, 0).to(tl.int64)
        slot_ptr = cache_ptr + page * STRIDES[0] + tokens % BLOCK_SIZE * STRIDES[1] + kv_head * STRIDES[2]
        keys = tl.load(centroids_ptr + load_codes(slot_ptr, live, D))
        norms = load_fp16(slot_ptr + D // 2, live) * tl.rsqrt(tl.sum(keys * keys, 1))[:, None]
        step, minimum = load_fp16(slot_ptr + D + 2, live), load_fp16(slot_ptr + D + 4, live)
        values = load_codes(slot_ptr + D // 2 + 2, live, D) * step + minimum

        scores = tl.sum(keys * query[None, :], 1)[:, None]
        scores = tl.where(live, scores * norms * D**-0.5, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        weights, fade = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        output = output * fade + tl.sum(weights * values, 0)
        total, peak = total * fade + tl.sum(weights), new_peak

    partial_ptr += (row * n_splits + split) * (D + 1)
    tl.store(partial_ptr + dims, output / total)
    tl.store(partial_ptr + D, peak + tl.log(total))
