"""Close in on the cut of top-k with histograms. Each has 128 bins, so it settles 7 bits of the cut's key."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32, range_constexpr

from kernellib.ops._hopper import ptx
from kernellib.ops.sampling._cute import exchange
from kernellib.ops.sampling._cute.numbers import from_key, to_key
from kernellib.ops.sampling._cute.row import LANE_DISTANCES, Row, load_lowest, quads_above
from kernellib.ops.sampling._cute.tiling import BINS, MAX_QUADS, MAX_TOKENS, QUAD, QUAD_BYTES, WARP

BIN_BITS = BINS.bit_length() - 1


class Bracket(NamedTuple):
    """Top-k keeps the tokens above `high`, and drops those up to `low`. If the two are equal, that is the cut."""

    low: Float32
    high: Float32
    n_above: Int32  # The tokens above `high`.


def group_size_for(k: Int32, vocabulary: Int32) -> Int32:
    """The `groups` for which `overview` guesses a pivot with 2 to 3 times k tokens above it, or -1 if there is none."""
    largest = (MAX_QUADS * WARP).bit_length() - 1
    quads_in_group = ptx.divide(vocabulary, QUAD * (3 * k + 32))[0]
    return ptx.select(k > 0, cutlass.min(ptx.bit_length(quads_in_group) - 1, largest), Int32(-1))


@cute.jit
def narrow(tiling: cutlass.Constexpr, row: Row, k: Int32, start: Bracket, spare: Int32) -> Bracket:
    """Return a bracket with at most `k + spare` tokens above `low`, or the cut itself. `start.low` may be too high."""
    nothing = to_key(Float32(tiling.nothing))
    low, high, n_above = to_key(start.low), to_key(start.high), start.n_above
    n_kept = Int32(2 * MAX_TOKENS)
    while (low < high) & (n_kept > k + spare):
        # The difference of two keys needs all 32 bits.
        width = Uint32(high - low)
        shift = cutlass.max(ptx.bit_length(Int32(width - 1)) - BIN_BITS, 0)
        _count_bins(tiling, row, low, high, shift)
        n_bins, n_kept, n_above = _find_crossing(exchange.add_histograms(tiling, row.seat), row.seat.lane, n_above, k)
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


@cute.jit
def _count_bins(tiling: cutlass.Constexpr, row: Row, low: Int32, high: Int32, shift: Int32) -> None:
    """Fill the block's histogram with its tokens in the bracket."""
    histogram, lowest, highest = ptx.shared_memory() + tiling.histogram_at, from_key(low), from_key(high)
    if row.seat.thread < WARP:
        ptx.store_vector(histogram + row.seat.lane * QUAD_BYTES, [Int32(0)] * 4)
    quads = quads_above(row, lowest)
    cute.arch.sync_threads()
    while quads != 0:
        values = load_lowest(tiling, row.seat, quads)
        for place in range_constexpr(QUAD):
            number = Int32(Uint32(to_key(values[place]) - low - 1) >> Uint32(shift)) & (BINS - 1)
            ptx.count_at(histogram + 4 * number, (values[place] > lowest) & (values[place] <= highest))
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
