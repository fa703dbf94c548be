"""Device helpers for one row: its parameters, its tokens' weights, and a sweep over the blocks that matter."""

from typing import NamedTuple

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
# Between these, a logit's distance from the top, over the temperature, is never NaN.
COLDEST, HOTTEST = tl.constexpr(1e-30), tl.constexpr(1e30)


class Shape(NamedTuple):
    """Compile-time choices. A row is cut into at most `blocks` blocks of `block` tokens.

    A sweep loads `depth` x `across` blocks at once. The threads cover `across` of them, so `depth` is within a thread.
    """

    is_logits: bool
    block: int
    blocks: int
    across: int
    depth: int
    warps: int
    shortlist: int


class Row(NamedTuple):
    """`maxima` holds each block's largest value, and `list_ptr` has room for each block's number and a shortlist."""

    ptr: tl.tensor
    stride: tl.tensor
    vocabulary: tl.tensor
    list_ptr: tl.tensor
    maxima: tl.tensor
    top: tl.tensor
    scale: tl.tensor


class Listing(NamedTuple):
    """A sweep reads the first `end` blocks of the row's list, or if they are not listed, of the row itself."""

    is_listed: tl.tensor
    end: tl.tensor


@triton.jit
def parameter(value: tl.tensor, row: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """A number for every row, or with a stride, a pointer to one for each."""
    if STRIDE is not None:
        value = tl.load(value + row * STRIDE)
    return value


@triton.jit
def row_of(indices_ptr: tl.tensor, output: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    if indices_ptr is not None:
        output = tl.load(indices_ptr + output * STRIDE).to(tl.int64)
    return output


@triton.jit
def top_k_of(top_k: tl.tensor, row: tl.tensor, vocabulary: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """The size of the vocabulary stands for no filter."""
    k = tl.cast(parameter(top_k, row, STRIDE), tl.int64)
    return tl.where((k > 0) & (k < vocabulary), k, vocabulary).to(tl.float32)


@triton.jit
def scale_of(temperature: tl.tensor) -> tl.tensor:
    temperature = tl.cast(temperature, tl.float32)
    return LOG2_E / tl.where(temperature > COLDEST, tl.minimum(temperature, HOTTEST), COLDEST)


@triton.jit
def nothing(SHAPE: tl.constexpr) -> tl.tensor:
    """The value of a token that cannot be drawn. Nor can a NaN, which fails every comparison."""
    return tl.full([], -INFINITY if SHAPE.is_logits else 0.0, tl.float32)


@triton.jit
def weigh(values: tl.tensor, top: tl.tensor, scale: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Probabilities, up to a factor. Logits of +inf share everything."""
    if SHAPE.is_logits:
        values = tl.exp2(tl.where(values == top, 0.0, (values - top) * scale))
    return values


@triton.jit
def load_tokens(row: Row, tokens: tl.tensor, wanted: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    wanted &= tokens < row.vocabulary
    other: tl.constexpr = -INFINITY if SHAPE.is_logits else 0.0
    return tl.load(row.ptr + tokens.to(tl.int64) * row.stride, wanted, other=other).to(tl.float32)


@triton.jit
def load_summary(summary_ptr: tl.tensor, vocabulary: tl.tensor, scale: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Each block's largest value, the row's, and each block's mass."""
    # Laid out as a scattered store is. Otherwise the pointers of `list_blocks` go through shared memory.
    blocks, n_blocks = tl.max_contiguous(tl.arange(0, SHAPE.blocks), 1), tl.cdiv(vocabulary, SHAPE.block)
    maxima = tl.load(summary_ptr + blocks, blocks < n_blocks, other=nothing(SHAPE))
    masses = tl.load(summary_ptr + n_blocks + blocks, blocks < n_blocks, other=0.0)
    top = tl.max(maxima)
    if SHAPE.is_logits:
        masses *= weigh(maxima, top, scale, SHAPE)
    return maxima, top, masses


@triton.jit
def list_blocks(row: Row, pivot: tl.tensor, SHAPE: tl.constexpr) -> Listing:
    """Those that have a token above `pivot`."""
    n_blocks = tl.cdiv(row.vocabulary, SHAPE.block)
    is_live = row.maxima > pivot
    # Counts are floats, which are exact up to 2^24, so no branch or address rests on a running sum that could wrap.
    ranks = tl.cumsum(is_live.to(tl.float32))
    places, n_live = (ranks - 1).to(tl.int32), tl.max(ranks).to(tl.int32)
    # When most blocks are live, reading all of them is quicker than waiting for the list.
    is_listed = n_live < n_blocks - n_blocks // 4
    # Places and blocks go through memory, where the auditor loses sight of them, so their ranges are in the masks.
    tl.debug_barrier()
    tl.store(row.list_ptr + places, tl.arange(0, SHAPE.blocks), is_live & (places >= 0) & (places < n_blocks))
    tl.debug_barrier()
    return Listing(is_listed, tl.where(is_listed, tl.minimum(n_live, n_blocks), n_blocks))


@triton.jit
def listed_tokens(row: Row, listing: Listing, at: tl.tensor, columns: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """The tokens in these columns of the listing's blocks, and which of them exist."""
    is_block = (at >= 0) & (at < listing.end)
    blocks = tl.load(row.list_ptr + at, listing.is_listed & is_block, other=at) & (SHAPE.blocks - 1)
    return blocks * SHAPE.block + columns, is_block


@triton.jit
def load_tile(row: Row, listing: Listing, first: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    at = first + tl.arange(0, SHAPE.depth * SHAPE.across)[:, None]
    tokens, is_token = listed_tokens(row, listing, at, tl.arange(0, SHAPE.block)[None, :], SHAPE)
    # Loaded in three dimensions, Triton 3.6 would spread `depth` over the lanes, at six shuffles for each token.
    return tl.reshape(load_tokens(row, tokens, is_token, SHAPE), [SHAPE.depth, SHAPE.across, SHAPE.block])


@triton.jit
def sweep(row: Row, pivot: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Read the blocks that have a token above `pivot`.

    Returns the mass of those tokens in each column of a block, their count, and the nearest values above and not above.
    """
    listing = list_blocks(row, pivot, SHAPE)
    mass = tl.full([SHAPE.across, SHAPE.block], 0, tl.float32)
    count = tl.full([SHAPE.across, SHAPE.block], 0, tl.float32)
    next_above = tl.full([SHAPE.across, SHAPE.block], INFINITY, tl.float32)
    next_below = tl.full([SHAPE.across, SHAPE.block], -INFINITY, tl.float32)
    for first in tl.range(0, listing.end, SHAPE.depth * SHAPE.across, num_stages=1):
        values = load_tile(row, listing, first, SHAPE)
        is_above = values > pivot
        mass += tl.sum(tl.where(is_above, weigh(values, row.top, row.scale, SHAPE), 0.0), 0)
        count += tl.sum(is_above.to(tl.float32), 0)
        next_above = tl.minimum(next_above, tl.min(tl.where(is_above, values, INFINITY), 0))
        next_below = tl.maximum(next_below, tl.max(tl.where(values <= pivot, values, -INFINITY), 0))
    below = tl.maximum(tl.max(next_below), tl.max(tl.where(row.maxima > pivot, -INFINITY, row.maxima)))
    return tl.sum(mass, 0), tl.sum(count), tl.min(next_above), below
