"""Split-KV attention from a block table, in Triton. Every request gets as many splits, which share its tokens equally.

A program takes one split of one KV head, for up to ROWS rows. A row is one query token of one query head.
"""

import triton
import triton.language as tl

from kernellib.ops._merge_splits import EMPTY, PADDING, log_sum_exp, merge_splits
from kernellib.ops.paged_decode._kernel import LOG2_E, NEGATIVE, TOO_LARGE, _load_tile, _tanh, _worst_page

# A smaller split would spend its time on starting and on the merge.
MIN_SPLIT_TILES = tl.constexpr(4)


@triton.jit(do_not_specialize=["total_queries", "n_splits", "n_pages", "capacity", "table_stride", "window"])
def block_table_kernel(
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    table_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    descale_ptrs: tl.tuple,
    sinks_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    query_strides: tl.tuple,
    head_strides: tl.tuple,
    vector_strides: tl.tuple,
    descale_strides: tl.tuple,
    table_stride: tl.tensor,
    total_queries: tl.tensor,
    n_splits: tl.tensor,
    n_pages: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    KEY_STRIDES: tl.constexpr,
    VALUE_STRIDES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    CAUSAL: tl.constexpr,
    D: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    ROW_SETS: tl.constexpr = (TOKENS * GROUP + ROWS - 1) // ROWS
    flat_head, flat_split = tl.program_id(0) // ROW_SETS, tl.program_id(0) // (ROW_SETS * KV_HEADS)
    kv_head, split, request = flat_head % KV_HEADS, flat_split % n_splits, flat_split // n_splits
    kv_head, request = kv_head.to(tl.int64), request.to(tl.int64)
    rows = tl.program_id(0) % ROW_SETS * ROWS + tl.arange(0, ROWS)
    query_tokens, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    dims = tl.arange(0, D).to(tl.int64)[None, :]
    row_ptr = table_ptr + request * table_stride

    length = tl.load(lengths_ptr + request * vector_strides[0])
    query_at, queries, is_sound = _find_queries(offsets_ptr, vector_strides[1], request, total_queries, TOKENS)
    is_sound &= length <= capacity
    length = tl.where(is_sound & (queries > 0), tl.maximum(length, 0), 0)
    own_tokens = length - queries + query_tokens
    oldest = length - tl.minimum(length, queries + window)
    share = tl.maximum(tl.cdiv(tl.cdiv(length - oldest, TILE), n_splits), MIN_SPLIT_TILES) * TILE
    first = tl.minimum(oldest + split.to(tl.int64) * share, length).to(tl.int32)
    end = first + tl.minimum(share, length - first)

    exists = query_tokens < queries
    rows_at = (query_at + query_tokens) * query_strides[0] + heads * query_strides[1]
    query = _widen(tl.load(query_ptr + rows_at[:, None] + dims * query_strides[2], exists[:, None], 0.0), tl.float16)
    scale *= _descale(descale_ptrs[0], descale_strides[0], request, kv_head)
    scale *= _descale(descale_ptrs[1], descale_strides[1], request, kv_head)
    head_keys_ptr, head_values_ptr = keys_ptr + kv_head * head_strides[0], values_ptr + kv_head * head_strides[1]

    peak = tl.full([ROWS], -1e38, tl.float32)
    totals = tl.zeros([ROWS, TILE], tl.float32)
    sums = tl.zeros([ROWS, D], tl.float32)
    for start in range(first, end, TILE):
        tokens = start + tl.arange(0, TILE)
        pages = tl.load(row_ptr + tokens // PAGE_SIZE, tokens < end, -1)
        key_tile = _load_tile(head_keys_ptr, KEY_STRIDES, pages, tokens % PAGE_SIZE, n_pages, D)
        value_tile = _load_tile(head_values_ptr, VALUE_STRIDES, pages, tokens % PAGE_SIZE, n_pages, D)

        scores = tl.dot(query, _widen(key_tile, query.dtype).T) * scale
        if soft_cap is not None:
            scores = soft_cap * _tanh(scores / soft_cap)
        is_seen = (tokens < end)[None, :] & (tokens[None, :] >= (own_tokens - window)[:, None])
        if CAUSAL:
            is_seen &= tokens[None, :] <= own_tokens[:, None]
        scores = tl.where(is_seen, scores * LOG2_E, EMPTY)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)[:, None]
        sums = tl.dot(weights.to(query.dtype), _widen(value_tile, query.dtype), sums * fade)
        totals, peak = totals * fade + weights, new_peak

    total = tl.sum(totals, 1)
    factor = _descale(descale_ptrs[2], descale_strides[2], request, kv_head)
    if sinks_ptr is not None:
        # A sink is a score that has no value. The first split counts it.
        sinks = tl.load(sinks_ptr + heads * vector_strides[2], split == 0, EMPTY).to(tl.float32) * LOG2_E
        with_sink = tl.maximum(peak, sinks)
        total = total * tl.exp2(peak - with_sink) + tl.exp2(sinks - with_sink)
        factor, peak = factor * tl.exp2(peak - with_sink), with_sink
    fault = _worst_page(row_ptr, first // PAGE_SIZE, tl.where(first < end, tl.cdiv(end, PAGE_SIZE), 0), n_pages)
    lse = tl.where(fault == NEGATIVE, PADDING, (peak + tl.log2(total)) / LOG2_E)
    lse = tl.where((fault == TOO_LARGE) | ~is_sound, float("nan"), lse)
    flat_rows = (request * TOKENS + query_tokens) * (KV_HEADS * GROUP) + heads
    parts_ptr = partial_ptr + (flat_rows * n_splits + split) * (D + 1)
    tl.store(parts_ptr[:, None] + dims, sums * (factor / total)[:, None], exists[:, None])
    tl.store(parts_ptr + D, lse, exists)


@triton.jit
def _find_queries(
    offsets_ptr: tl.tensor, stride: tl.tensor, request: tl.tensor, total_queries: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A request's first row of q and its number of rows, kept within q, and whether they were so already."""
    if offsets_ptr is None:
        start, end = request * TOKENS, (request + 1) * TOKENS
    else:
        start, end = tl.load(offsets_ptr + request * stride), tl.load(offsets_ptr + (request + 1) * stride)
    query_at = tl.minimum(tl.maximum(start, 0), total_queries).to(tl.int64)
    queries = tl.minimum(tl.maximum(tl.minimum(end, total_queries) - query_at, 0), TOKENS).to(tl.int32)
    return query_at, queries, (query_at == start) & (query_at + queries == end)


@triton.jit
def _descale(scales_ptr: tl.tensor, strides: tl.tuple, request: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    factor = 1.0
    if scales_ptr is not None:
        factor = tl.load(scales_ptr + request * strides[0] + kv_head * strides[1])
    return factor


@triton.jit
def _widen(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """FP8 arrives as bytes, since Triton has no E4M3 before sm_89. Its bits are those of an fp16 256 times smaller."""
    if tile.dtype == tl.uint8:
        bits = tile.to(tl.uint16)
        small = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
        tile = tl.where(bits & 0x7F == 0x7F, float("nan"), small * 256).to(dtype)
    return tile


@triton.jit(do_not_specialize=["total_queries", "n_splits"])
def merge_table_splits_kernel(
    offsets_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    output_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    offsets_stride: tl.tensor,
    output_strides: tl.tuple,
    total_queries: tl.tensor,
    n_splits: tl.tensor,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program merges one head of one query token. The log-sum-exp is laid out as [heads, queries]."""
    program = tl.program_id(0).to(tl.int64)
    head, token, request = program % HEADS, program // HEADS % TOKENS, program // (HEADS * TOKENS)
    query_at, queries, _ = _find_queries(offsets_ptr, offsets_stride, request, total_queries, TOKENS)
    if token < queries:
        merged, sums = merge_splits(partial_ptr + program * n_splits * (D + 1), D + 1, 1, n_splits, D, BLOCK)
        row_ptr = output_ptr + (query_at + token) * output_strides[0] + head * output_strides[1]
        tl.store(row_ptr + tl.arange(0, D).to(tl.int64) * output_strides[2], merged)
        if lse_ptr is not None:
            tl.store(lse_ptr + head * total_queries + query_at + token, log_sum_exp(sums))
