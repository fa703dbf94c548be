"""For a small top-k: gather the few tokens above a rough pivot, and settle top-k and then top-p among them alone.

That takes one sweep, where the search in `exact_cut` takes about nine.
"""

import triton
import triton.language as tl

from kernellib.ops.sampling._cut import budget_of, just_below
from kernellib.ops.sampling._huge import weigh_safely
from kernellib.ops.sampling._random import pick
from kernellib.ops.sampling._rows import INFINITY, Row, load_tokens, nothing
from kernellib.ops.sampling._sweep import list_blocks, listed_tokens, load_tile, scatter

EXPONENT_MASK, MANTISSA_BITS, EXPONENT_BIAS = tl.constexpr(0x7F800000), tl.constexpr(23), tl.constexpr(127)


@triton.jit
def gather(row: Row, pivot: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Return the tokens above `pivot`, their values, and whether all fit the shortlist. Spare entries weigh nothing."""
    WIDTH: tl.constexpr = SHAPE.across * SHAPE.block
    listing = list_blocks(row, pivot, SHAPE)
    places_ptr = row.list_ptr + tl.cdiv(row.vocabulary, SHAPE.block)
    count = 0.0
    for first in tl.range(0, listing.end, SHAPE.depth * SHAPE.across, num_stages=1):
        is_above = tl.reshape(load_tile(row, listing, first, SHAPE), [SHAPE.depth, WIDTH]) > pivot
        # A thread holds whole columns of the tile. A token above the pivot at depth d adds 2^d to its column's `finds`.
        finds = tl.sum(tl.where(is_above, (1 << tl.arange(0, SHAPE.depth)[:, None]).to(tl.float32), 0.0), 0)
        n_finds = tl.sum(is_above.to(tl.float32), 0)
        slots = count + tl.cumsum(n_finds)
        count = tl.max(slots)
        for _ in range(tl.minimum(tl.max(n_finds).to(tl.int32), SHAPE.depth)):
            # Clearing a float's mantissa leaves its highest power of two, whose exponent is the deepest find.
            deepest = finds.to(tl.int32, bitcast=True) & EXPONENT_MASK
            depth = (deepest >> MANTISSA_BITS) - EXPONENT_BIAS
            slots -= 1
            # A shortlist that overflows is not used, so its slots may wrap around.
            slot = slots.to(tl.int32) & (SHAPE.shortlist - 1)
            scatter(places_ptr + slot, first * SHAPE.block + depth * WIDTH + tl.arange(0, WIDTH), finds > 0)
            finds -= deepest.to(tl.float32, bitcast=True)
    tl.debug_barrier()
    entries = tl.arange(0, SHAPE.shortlist)
    places = tl.load(places_ptr + entries, entries < count, other=-SHAPE.block)
    tokens, is_token = listed_tokens(row, listing, places // SHAPE.block, places & (SHAPE.block - 1), SHAPE)
    return tokens, load_tokens(row, tokens, is_token, SHAPE), count <= SHAPE.shortlist


@triton.jit
def cut_among(row: Row, values: tl.tensor, k: tl.tensor, top_p: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Sort the shortlist. Return the cut of top-k followed by top-p, and the mass that top-k keeps."""
    ranked = tl.sort(values, descending=True)
    is_kept = ranked >= tl.min(tl.where(tl.arange(0, SHAPE.shortlist) < k, ranked, INFINITY))
    weights = tl.where(is_kept, weigh_safely(ranked, row.top, row.scale, SHAPE), 0.0)
    ends = tl.cumsum(weights)
    total = tl.max(ends)
    # The cut is a value, so if the first of several tied tokens passes top-p, all of them are kept.
    is_kept &= (ranked > nothing(SHAPE)) & ((top_p >= 1) | (ends - weights < budget_of(top_p, total)))
    return just_below(tl.min(tl.where(is_kept, ranked, INFINITY))), total


@triton.jit
def draw_among(
    row: Row, tokens: tl.tensor, values: tl.tensor, pivot: tl.tensor, uniform: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Draw one of the shortlist's tokens above `pivot`."""
    entry = pick(tl.where(values > pivot, weigh_safely(values, row.top, row.scale, SHAPE), 0.0), uniform)
    return tl.max(tl.where(tl.arange(0, SHAPE.shortlist) == entry, tokens, 0))
