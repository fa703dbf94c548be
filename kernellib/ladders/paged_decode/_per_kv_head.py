"""Rung 2 of paged decode: one program for each KV head, which serves all the query heads that share it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernellib.ladders.paged_decode._problem import HEAD_SIZE, PAGE_SIZE, Batch


@triton.jit
def decode_kernel(
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indptr_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    last_page_len_ptr: tl.tensor,
    output_ptr: tl.tensor,
    STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    request = tl.program_id(1)
    kv_head = tl.program_id(0)
    members = tl.arange(0, 16)[:, None]  # The tensor cores multiply 16 rows at once, so the group is padded.
    dims = tl.arange(0, D)
    rows = request.to(tl.int64) * HEADS + kv_head * GROUP + members
    query = tl.load(query_ptr + rows * D + dims, members < GROUP, 0.0)
    pages_at = tl.load(indptr_ptr + request)
    end = (tl.load(indptr_ptr + request + 1) - pages_at - 1) * PAGE_SIZE + tl.load(last_page_len_ptr + request)

    peak, total, output = (
        tl.full([16, 1], -1e38, tl.float32),
        tl.zeros([16, 1], tl.float32),
        tl.zeros([16, D], tl.float32),
    )
    for start in range(0, end, TILE):
        tokens = start + tl.arange(0, TILE)
        wanted = tokens < end
        page = tl.load(indices_ptr + pages_at + tokens // PAGE_SIZE, wanted, 0).to(tl.int64)
        token_at = page * STRIDES[0] + tokens % PAGE_SIZE * STRIDES[1] + kv_head * STRIDES[2]
        keys = tl.load(keys_ptr + token_at[:, None] + dims[None, :], wanted[:, None], 0.0)
        values = tl.load(values_ptr + token_at[:, None] + dims[None, :], wanted[:, None], 0.0)

        scores = tl.where(wanted[None, :], tl.dot(query, keys.T) * D**-0.5, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None])
        weights, fade = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        output = tl.dot(weights.to(values.dtype), values, output * fade)
        total, peak = total * fade + tl.sum(weights, 1)[:, None], new_peak

    tl.store(output_ptr + rows * D + dims, output / total, members < GROUP)


def decode(batch: Batch) -> list[Tensor]:
    requests, heads, _ = batch.query.shape
    kv_heads = batch.keys.shape[2]
    inputs = (batch.query, batch.keys, batch.values, batch.indptr, batch.indices, batch.last_page_len)
    sizes = (batch.keys.stride(), heads, heads // kv_heads, HEAD_SIZE, PAGE_SIZE)
    output = torch.empty_like(batch.query)
    decode_kernel[kv_heads, requests](*inputs, output, *sizes, TILE=64)
    return [output]
