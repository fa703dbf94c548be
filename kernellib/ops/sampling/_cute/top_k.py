"""Close in on the cut of top-k with histograms. Each has 128 bins, so it settles 7 bits of the cut's key."""

import operator
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32, const_expr, range_constexpr

from kernellib.ops._hopper import ptx
from kernellib.ops.sampling._cute import exchange
from kernellib.ops.sampling._cute.numbers import from_key, to_key
from kernellib.ops.sampling._cute.row import INFINITY, LANE_DISTANCES, Row, load_lowest, quads_above, weigh
from kernellib.ops.sampling._cute.tiling import BINS, MAX_QUADS, MAX_TOKENS, QUAD, QUAD_BYTES, WARP, Tiling

BIN_BITS = BINS.bit_length() - 1


class Bracket(NamedTuple):
    """Top-k keeps the tokens above `high`, and drops those up to `low`. If the two are equal, that is the cut."""

    low: Float32
    high: Float32
    n_above: Int32  # The tokens above `high`.


class Outline(NamedTuple):
    """A histogram that reaches the row's top. A lane has the counts of four bins, and the key at which each ends."""

    rCounts: cute.Tensor
    rEnds: cute.Tensor
    rLow: cute.Tensor  # One register: the value above which the bins start.


def empty_outline() -> Outline:
    outline = Outline(
        cute.make_rmem_tensor(QUAD, Int32), cute.make_rmem_tensor(QUAD, Int32), cute.make_rmem_tensor(1, Float32)
    )
    outline.rCounts.fill(0)
    outline.rEnds.fill(0)
    outline.rLow.fill(INFINITY)
    return outline


def most_mass_above(tiling: Tiling, row: Row, outline: Outline, value: Float32) -> Float32:
    """A bound that costs no exchange. It counts each token at the end of its bin."""
    mass = Float32(0.0)
    for place in range(QUAD):
        end = from_key(outline.rEnds[place])
        mass = ptx.add_if_above(mass, Float32(outline.rCounts[place]) * weigh(tiling, row, end), end, value)
    return ptx.select(value > outline.rLow[0], ptx.across_lanes(operator.add, mass, LANE_DISTANCES), Float32(INFINITY))


def group_size_for(k: Int32, vocabulary: Int32) -> Int32:
    """The `groups` for which `overview` guesses a pivot with 2 to 3 times k tokens above it, or -1 if there is none."""
    largest = (MAX_QUADS * WARP).bit_length() - 1
    quads_in_group = ptx.divide(vocabulary, QUAD * (3 * k + 32))[0]
    return ptx.select(k > 0, cutlass.min(ptx.bit_length(quads_in_group) - 1, largest), Int32(-1))


@cute.jit
def narrow(tiling: cutlass.Constexpr, row: Row, k: Int32, start: Bracket, spare: Int32, outline: Outline) -> Bracket:
    """Return a bracket with at most `k + spare` tokens above `low`, or the cut itself. `start.low` may be too high."""
    nothing = to_key(Float32(tiling.nothing))
    low, high, n_above = to_key(start.low), to_key(start.high), start.n_above
    n_kept = Int32(2 * MAX_TOKENS)
    # The keys wrap on purpose. The test is made on floats, so that the auditor allows for any number of passes.
    while (from_key(low) < from_key(high)) & (Float32(n_kept) > Float32(k + spare)):
        # The difference of two keys needs all 32 bits.
        width = Uint32(high - low)
        shift = cutlass.max(ptx.bit_length(Int32(width - 1)) - BIN_BITS, 0)
        _count_bins(tiling, row, low, high, shift)
        counts = exchange.add_histograms(tiling, row.seat)
        if n_above == 0:
            _keep(outline, counts, row.seat.lane, low, width, shift)
        n_bins, n_kept, n_above = _find_crossing(counts, row.seat.lane, n_above, k)
        if n_bins == 0:
            # Fewer than k tokens are above `low`. Either the guess was too high, or the row has no more to draw.
            low, high = nothing, low
        else:
            skipped = (n_bins - 1) << shift
            width = cutlass.min(width - Uint32(skipped), Uint32(Int32(1) << shift))
            low += skipped
            # The last value in the bracket is kept with all its ties.
            high = ptx.select((n_kept == k) | (width == 1), low, low + Int32(width))
    return Bracket(from_key(low), from_key(high), n_above)


def _keep(outline: Outline, counts: list[Int32], lane: Int32, low: Int32, width: Uint32, shift: Int32) -> None:
    outline.rLow[0] = from_key(low)
    for place, count in enumerate(counts):
        last = Uint32(((QUAD * lane + place + 1) << shift) - 1)
        outline.rCounts[place], outline.rEnds[place] = count, low + 1 + Int32(cutlass.min(last, width - 1))


@cute.jit
def _count_bins(tiling: cutlass.Constexpr, row: Row, low: Int32, high: Int32, shift: Int32) -> None:
    """Fill the block's histogram with its tokens in the bracket."""
    histogram, width = ptx.shared_memory() + tiling.histogram_at, Uint32(high - low)
    if row.seat.thread < WARP:
        ptx.store_vector(histogram + row.seat.lane * QUAD_BYTES, [Int32(0)] * 4)
    quads = quads_above(row, from_key(low))
    cute.arch.sync_threads()
    while quads != 0:
        values = load_lowest(tiling, row.seat, quads)
        for place in range_constexpr(QUAD):
            # A positive float's bits are its key. Any value outside the bracket, NaN too, gets a distance past `width`.
            key = to_key(values[place]) if const_expr(tiling.is_logits) else ptx.as_word(values[place])
            distance = Uint32(key - (low + 1))
            ptx.count_at(histogram + 4 * (Int32(distance >> Uint32(shift)) & (BINS - 1)), distance < width)
        quads &= quads - 1
    cute.arch.sync_warp()


def _find_crossing(counts: list[Int32], lane: Int32, n_above: Int32, k: Int32) -> tuple[Int32, Int32, Int32]:
    """Returns how many bins have k tokens in or above them, and the tokens from and above the last of those bins."""
    total = sum(counts)
    for distance in LANE_DISTANCES:
        total += ptx.select(lane + distance < WARP, cute.arch.shuffle_sync_down(total, distance), Int32(0))
    total += n_above
    n_bins, n_kept = Int32(0), Int32(2 * MAX_TOKENS)
    for count in counts:
        n_bins += Int32(total >= k)
        n_kept = ptx.select(total >= k, total, n_kept)
        n_above = ptx.select(total < k, cutlass.max(total, n_above), n_above)
        total -= count
    return ptx.across_warp("add", n_bins), ptx.across_warp("min", n_kept), ptx.across_warp("max", n_above)
