"""A sweep reads the blocks of a row that have a token above a pivot, and skips the others."""

from typing import NamedTuple

import triton
import triton.language as tl

from kernellib.ops.sampling._huge import sum_again_if_huge
from kernellib.ops.sampling._rows import INFINITY, Row, load_tokens, weigh


class Listing(NamedTuple):
    """A sweep reads the first `end` blocks in the row's list. If `is_listed` is false, it reads the whole row."""

    is_listed: tl.tensor
    end: tl.tensor


@triton.jit
def clear_list(list_ptr: tl.tensor, n_blocks: tl.tensor, SHAPE: tl.constexpr) -> None:
    """Once in a program. With this and `scatter`, no count of floats has to be right for the list to be safe."""
    blocks = tl.arange(0, SHAPE.blocks)
    tl.store(list_ptr + blocks, 0, blocks < n_blocks)
    tl.store(list_ptr + n_blocks + tl.arange(0, SHAPE.shortlist), 0)


@triton.jit
def scatter(places_ptr: tl.tensor, entries: tl.tensor, mask: tl.tensor) -> None:
    tl.atomic_xchg(places_ptr, entries, mask, sem="relaxed", scope="cta")


@triton.jit
def list_blocks(row: Row, pivot: tl.tensor, SHAPE: tl.constexpr) -> Listing:
    """Write the numbers of the blocks that have a token above `pivot` into the row's list, without gaps."""
    n_blocks = tl.cdiv(row.vocabulary, SHAPE.block)
    is_needed = row.maxima > pivot
    # Counts are kept as floats, which are exact up to 2^24 and cannot wrap around as an integer sum can.
    ranks = tl.cumsum(is_needed.to(tl.float32))
    places, n_needed = (ranks - 1).to(tl.int32), tl.max(ranks).to(tl.int32)
    # When most blocks are needed, reading all of them is quicker than waiting for the list.
    is_listed = n_needed < n_blocks - n_blocks // 4
    # The first barrier waits for the readers of the old list, and the second for the writers of the new one.
    # The mask repeats the range of `places`, so that the auditor can prove the store safe.
    tl.debug_barrier()
    is_placed = is_needed & (places >= 0) & (places < n_blocks)
    scatter(row.list_ptr + places, tl.arange(0, SHAPE.blocks), is_placed)
    tl.debug_barrier()
    return Listing(is_listed, tl.where(is_listed, tl.minimum(n_needed, n_blocks), n_blocks))


@triton.jit
def listed_tokens(row: Row, listing: Listing, at: tl.tensor, columns: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Return the tokens in these columns of the blocks at these places of the list, and which of them exist."""
    is_block = (at >= 0) & (at < listing.end)
    blocks = tl.load(row.list_ptr + at, listing.is_listed & is_block, other=at) & (SHAPE.blocks - 1)
    return blocks * SHAPE.block + columns, is_block


@triton.jit
def load_tile(row: Row, listing: Listing, first: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Load the `depth * across` blocks that start at place `first` of the list."""
    at = first + tl.arange(0, SHAPE.depth * SHAPE.across)[:, None]
    tokens, is_token = listed_tokens(row, listing, at, tl.arange(0, SHAPE.block)[None, :], SHAPE)
    # The load is 2-D because Triton 3.6 spreads a 3-D load's `depth` over threads, at six shuffles for each token.
    return tl.reshape(load_tokens(row, tokens, is_token, SHAPE), [SHAPE.depth, SHAPE.across, SHAPE.block])


@triton.jit
def sweep(row: Row, pivot: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Read the blocks that have a token above `pivot`.

    Returns the mass above the pivot in each column, the number of tokens above it, the smallest value above it, and
    the largest value that is not above it.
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
    # A block that was not read has nothing above the pivot, so its maximum is a candidate too.
    below = tl.maximum(tl.max(next_below), tl.max(tl.where(row.maxima > pivot, -INFINITY, row.maxima)))
    columns = sum_again_if_huge(row, tl.sum(mass, 0), pivot, 1, SHAPE.block, SHAPE)
    return columns, tl.sum(count), tl.min(next_above), below
