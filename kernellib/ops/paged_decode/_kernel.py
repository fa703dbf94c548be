"""Split-KV attention over pages. A program reads one KV head of its share's tokens once, for all its query heads."""

import triton
import triton.language as tl

from kernellib.ops._merge_splits import EMPTY, PADDING, log_sum_exp, merge_splits

LOG2_E = tl.constexpr(1.4426950408889634)
# The two things that can be wrong with a page number. The larger code is the graver, so a maximum finds the worst.
NEGATIVE, TOO_LARGE = tl.constexpr(1), tl.constexpr(2)
PAGES_AT_ONCE = tl.constexpr(1024)


@triton.jit(do_not_specialize=["n_indices", "n_pages"])
def paged_decode_kernel(
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    segments_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    output_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    query_strides: tl.tuple,
    head_strides: tl.tuple,
    output_strides: tl.tuple,
    lse_strides: tl.tuple,
    n_indices: tl.tensor,
    n_pages: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    value_scale: tl.tensor,
    KEY_STRIDES: tl.constexpr,
    VALUE_STRIDES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # In the NHD layout a token's KV heads lie side by side. Their programs are numbered in a row, so that together
    # they read whole rows of the memory chips.
    PARTS: tl.constexpr = (GROUP + QUERIES - 1) // QUERIES
    program = tl.program_id(0)
    part, kv_head = program % PARTS, (program // PARTS % KV_HEADS).to(tl.int64)
    share_ptr = shares_ptr + 2 * (program // (PARTS * KV_HEADS))
    in_group = part * QUERIES + tl.arange(0, QUERIES) < GROUP
    heads = kv_head * GROUP + part * QUERIES + tl.arange(0, QUERIES)
    dims = tl.arange(0, D).to(tl.int64)[None, :]
    keys_ptr += kv_head * head_strides[0]
    values_ptr += kv_head * head_strides[1]

    for segment in range(tl.load(share_ptr), tl.load(share_ptr + 1)):
        row_ptr = segments_ptr + 5 * tl.cast(segment, tl.int64)
        request, pages_at = tl.load(row_ptr).to(tl.int64), tl.load(row_ptr + 1)
        first, end, slot = tl.load(row_ptr + 2), tl.load(row_ptr + 3), tl.load(row_ptr + 4).to(tl.int64)
        pages_end = tl.minimum(pages_at + tl.cdiv(end, PAGE_SIZE), n_indices)
        query_at = request * query_strides[0] + heads[:, None] * query_strides[1] + dims * query_strides[2]
        query = tl.load(query_ptr + query_at, in_group[:, None], 0.0)

        peak = tl.full([QUERIES], -1e38, tl.float32)
        totals = tl.zeros([QUERIES, TILE], tl.float32)
        output = tl.zeros([QUERIES, D], tl.float32)
        for tile in range(first // TILE, tl.cdiv(end, TILE)):
            tokens = tile * TILE + tl.arange(0, TILE)
            wanted = (tokens >= first) & (tokens < end)
            page_at = pages_at + tokens // PAGE_SIZE
            page = tl.load(indices_ptr + page_at, wanted & (page_at < pages_end), -1)
            # If a tile is a whole number of pages, a lane has the same position in its page in every iteration.
            position = (tile * TILE % PAGE_SIZE if TILE % PAGE_SIZE else 0) + tl.arange(0, TILE)
            keys = _load_tile(keys_ptr, KEY_STRIDES, page, position % PAGE_SIZE, n_pages, D)
            values = _load_tile(values_ptr, VALUE_STRIDES, page, position % PAGE_SIZE, n_pages, D)

            scores = tl.dot(query, keys.T) * scale
            if soft_cap is not None:
                scores = soft_cap * _tanh(scores / soft_cap)
            scores = tl.where(wanted[None, :], scores * LOG2_E, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)[:, None]
            output = tl.dot(weights.to(values.dtype), values, output * fade)
            totals, peak = totals * fade + weights, new_peak

        worst = _worst_page(indices_ptr, pages_at + first // PAGE_SIZE, pages_end, n_pages)
        is_zero = (worst == NEGATIVE) | (first == end)
        total = tl.where(worst == TOO_LARGE, float("nan"), tl.sum(totals, 1))
        output = tl.where(is_zero, 0.0, output * (value_scale / total)[:, None])
        lse = peak + tl.log2(total)
        if slot < 0:
            output_at = request * output_strides[0] + heads[:, None] * output_strides[1] + dims * output_strides[2]
            tl.store(output_ptr + output_at, output, in_group[:, None])
            if lse_ptr is not None:
                lse_at = request * lse_strides[0] + heads * lse_strides[1]
                tl.store(lse_ptr + lse_at, tl.where(is_zero, EMPTY, lse), in_group)
        else:
            rows_ptr = partial_ptr + (slot * (KV_HEADS * GROUP) + heads) * (D + 1)
            tl.store(rows_ptr[:, None] + dims, output, in_group[:, None])
            tl.store(rows_ptr + D, tl.where(is_zero, PADDING, lse / LOG2_E), in_group)


@triton.jit
def _load_tile(
    cache_ptr: tl.tensor,
    STRIDES: tl.constexpr,
    page: tl.tensor,
    position: tl.tensor,
    n_pages: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    """The keys or the values of a tile of tokens. A token whose page is not in the cache gets zeros."""
    # With 8 KV heads of 128 in pages of 16, an int32 offset wraps from page 65,536. Each index gets its own stride,
    # because Triton 3.6 wrongly takes `page * 16 + position` to be a multiple of 16, and then misaligns its loads.
    in_page_ptr = cache_ptr + position.to(tl.int64)[:, None] * STRIDES[1] + tl.arange(0, D)[None, :]
    live = (page >= 0) & (page < n_pages)
    return tl.load(in_page_ptr + page.to(tl.int64)[:, None] * STRIDES[0], live[:, None], 0.0)


@triton.jit
def _worst_page(indices_ptr: tl.tensor, first: tl.tensor, end: tl.tensor, n_pages: tl.tensor) -> tl.tensor:
    """0 if all these pages are in the cache, and otherwise NEGATIVE or TOO_LARGE."""
    # The pages are read a second time, because a test in the main loop would need a load that is not pipelined.
    worst = tl.zeros([PAGES_AT_ONCE], tl.int32)
    for start in range(first, end, PAGES_AT_ONCE):
        at = start + tl.arange(0, PAGES_AT_ONCE)
        page = tl.load(indices_ptr + at, at < end, 0)
        worst = tl.maximum(worst, tl.where(page < 0, NEGATIVE, tl.where((at < end) & (page >= n_pages), TOO_LARGE, 0)))
    return tl.max(worst)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the usual formula loses digits, and a large cap magnifies the loss, so a Taylor series is used there."""
    series = x * (1 - x * x * (1 / 3 - x * x * (2 / 15)))
    return tl.where(tl.abs(x) < 0.125, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def merge_segments_kernel(
    merges_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    output_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    output_strides: tl.tuple,
    lse_strides: tl.tuple,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program merges one head of one request that was cut into several segments."""
    row_ptr, head = merges_ptr + 3 * (tl.program_id(0) // HEADS), (tl.program_id(0) % HEADS).to(tl.int64)
    request, slot, n_slots = tl.load(row_ptr).to(tl.int64), tl.load(row_ptr + 1).to(tl.int64), tl.load(row_ptr + 2)
    if n_slots > 0:
        first_ptr = partial_ptr + (slot * HEADS + head) * (D + 1)
        output, sums = merge_splits(first_ptr, HEADS * (D + 1), 1, n_slots, D, BLOCK)
        dims = tl.arange(0, D).to(tl.int64)
        tl.store(output_ptr + request * output_strides[0] + head * output_strides[1] + dims * output_strides[2], output)
        if lse_ptr is not None:
            tl.store(lse_ptr + request * lse_strides[0] + head * lse_strides[1], log_sum_exp(sums) * LOG2_E)
