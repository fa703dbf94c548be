"""Attention over the compressed cache. A program unpacks one KV head's tokens once, for all its query heads."""

import triton
import triton.language as tl

from kernellib.ops._merge_splits import PADDING
from kernellib.ops.turboquant._order import coordinate_of_column, token_of_row
from kernellib.ops.turboquant._unpack import load_keys, load_table, load_values

LOG2_E = tl.constexpr(1.4426950408889634)
# The two things that can be wrong with a page number. The larger code is the graver, so a maximum finds the worst.
NEGATIVE, TOO_LARGE = tl.constexpr(1), tl.constexpr(2)


@triton.jit(do_not_specialize=["n_rows"])
def rotate_queries_kernel(
    query_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    rotated_ptr: tl.tensor,
    query_strides: tl.tuple,
    rotation_strides: tl.tuple,
    n_rows: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program computes one BLOCK x BLOCK square of the product of the queries and the rotation."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    dims = tl.arange(0, D).to(tl.int64)
    query_at = rows // HEADS * query_strides[0] + rows % HEADS * query_strides[1] + dims[None, :] * query_strides[2]
    query = tl.load(query_ptr + query_at, rows < n_rows, 0.0).to(tl.float32)
    rotation = tl.load(rotation_ptr + dims[:, None] * rotation_strides[0] + columns * rotation_strides[1])
    tl.store(rotated_ptr + rows * D + columns, tl.dot(query, rotation, input_precision="tf32x3"), rows < n_rows)


@triton.jit
def _load_pages(
    table_ptr: tl.tensor, stride: tl.tensor, tokens: tl.tensor, end: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    return tl.load(table_ptr + (tokens // BLOCK_SIZE).to(tl.int64) * stride, tokens < end, 0)


@triton.jit(do_not_specialize=["n_blocks", "capacity", "n_splits", "table_stride"])
def turboquant_decode_kernel(
    query_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    centroids_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    query_strides: tl.tuple,
    cache_strides: tl.tuple,
    partial_strides: tl.tuple,
    table_stride: tl.tensor,
    page_stride: tl.tensor,
    length_stride: tl.tensor,
    centroid_stride: tl.tensor,
    n_blocks: tl.tensor,
    capacity: tl.tensor,
    n_splits: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    D: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    VALUES_AT: tl.constexpr,
    NORM_CORRECTION: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    TILE: tl.constexpr,
    MIN_SPLIT: tl.constexpr,
) -> None:
    # A token's KV heads lie side by side. Their programs are numbered in a row, so that they run at the same time
    # and find each other's bytes in the L2 cache.
    PARTS: tl.constexpr = (GROUP + QUERIES - 1) // QUERIES
    program = tl.program_id(0)
    part, kv_head = program % PARTS, (program // PARTS % KV_HEADS).to(tl.int64)
    split = program // (PARTS * KV_HEADS) % n_splits
    request = (program // (PARTS * KV_HEADS) // n_splits).to(tl.int64)
    in_group = part * QUERIES + tl.arange(0, QUERIES) < GROUP
    heads = kv_head * GROUP + part * QUERIES + tl.arange(0, QUERIES)
    partial_ptr += request * partial_strides[0] + heads * partial_strides[1] + split.to(tl.int64) * partial_strides[2]
    lse_ptr = partial_ptr + tl.cast(D, tl.int64) * partial_strides[3]

    length = tl.load(seq_lens_ptr + request * length_stride)
    too_long = length > capacity
    length = tl.where(too_long | (length < 0), 0, length).to(tl.int32)
    split_size = tl.cdiv(tl.maximum(tl.cdiv(length, n_splits), MIN_SPLIT), TILE) * TILE
    first = tl.minimum(split.to(tl.int64) * split_size, length).to(tl.int32)
    end = first + tl.minimum(split_size, length - first)

    keys_at = kv_head * cache_strides[2]
    values_at = keys_at + VALUES_AT
    key_dims = coordinate_of_column(keys_at, D, KEY_BITS, True, WIDTH).to(tl.int64)
    query_ptr += request * query_strides[0] + heads[:, None] * query_strides[1]
    query = tl.load(query_ptr + key_dims[None, :] * query_strides[2], in_group[:, None], 0.0).to(tl.float32)
    # Dividing by its largest element brings any query into fp16's range.
    largest = tl.maximum(tl.max(tl.abs(query), 1), 1e-30)
    query = (query / largest[:, None]).to(tl.float16)
    to_log2 = scale * LOG2_E * largest
    tables = (0, 0)
    if KEY_BITS != 8:
        lower = load_table(centroids_ptr, centroid_stride, 0)
        tables = (lower, load_table(centroids_ptr, centroid_stride, 8) if KEY_BITS == 4 else lower)

    # Tokens are rows and query heads are columns, because the tensor cores need 16 rows but only 8 columns.
    peak = tl.full([QUERIES], -1e38, tl.float32)
    totals = tl.zeros([TILE, QUERIES], tl.float32)
    output = tl.zeros([D, QUERIES], tl.float32)
    worst_page = tl.zeros([TILE, 1], tl.int32)
    table_ptr += request * table_stride
    rows = token_of_row(TILE)[:, None]
    next_page = _load_pages(table_ptr, page_stride, first + rows, end, BLOCK_SIZE)
    for start in range(first, end, TILE):
        tokens = start + rows
        page, next_page = next_page, _load_pages(table_ptr, page_stride, tokens + TILE, end, BLOCK_SIZE)
        live = (tokens < end) & (page >= 0) & (page < n_blocks)
        mistake = tl.where(live | (tokens >= end), 0, tl.where(page < 0, NEGATIVE, TOO_LARGE))
        worst_page = tl.maximum(worst_page, mistake)
        token_at = page.to(tl.int64) * cache_strides[0] + (tokens % BLOCK_SIZE).to(tl.int64) * cache_strides[1]
        token_ptr = cache_ptr + token_at * WIDTH
        keys, norms = load_keys(token_ptr, keys_at, live, tables, D, KEY_BITS, WIDTH, NORM_CORRECTION)
        values = load_values(token_ptr, values_at, live, D, VALUE_BITS, WIDTH)

        in_split = start + tl.arange(0, TILE)[:, None] < end
        scores = tl.where(in_split, tl.dot(keys, query.T) * norms * to_log2[None, :], float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        weights, fade = tl.exp2(scores - new_peak[None, :]), tl.exp2(peak - new_peak)[None, :]
        output = tl.dot(values.T, weights.to(tl.float16), output * fade)
        totals, peak = totals * fade + weights, new_peak

    total = tl.sum(totals, 0)
    value_dims = coordinate_of_column(values_at, D, VALUE_BITS, False, WIDTH).to(tl.int64)
    output_ptr = partial_ptr[None, :] + value_dims[:, None] * partial_strides[3]
    tl.store(output_ptr, output / total[None, :], in_group[None, :])
    worst = tl.where(too_long, TOO_LARGE, tl.max(worst_page))
    # A split without tokens has a total of 0, and so reports EMPTY.
    lse = tl.where(worst == 0, (peak + tl.log2(total)) / LOG2_E, tl.where(worst == NEGATIVE, PADDING, float("nan")))
    tl.store(lse_ptr, lse, in_group)
