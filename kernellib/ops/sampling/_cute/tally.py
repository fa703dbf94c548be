"""One exchange that counts and weighs the tokens above a pivot, and also draws one of them."""

import operator
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, range_constexpr

from kernellib.ops._hopper import ptx
from kernellib.ops.sampling._cute import exchange
from kernellib.ops.sampling._cute.exchange import number_in_cluster
from kernellib.ops.sampling._cute.numbers import race_score, random_words, winner
from kernellib.ops.sampling._cute.row import LANE_DISTANCES, Row, first_token, load_lowest, quad_at, quads_above, weigh
from kernellib.ops.sampling._cute.tiling import MAX_BLOCKS, MAX_TOKENS, QUAD, THREADS, Tiling

TOKEN_BITS = (MAX_TOKENS - 1).bit_length()
# Following a thread's quads one by one waits for each load, so beyond this many it is quicker to read them all.
FEW_QUADS = 4


class Tally(NamedTuple):
    mass: Float32
    count: Float32  # It is exact. As a float it cannot wrap, which the auditor must know of a loop's test.
    token: Int32  # It was drawn in proportion to its weight, and means nothing if the mass is 0.
    value: Float32


def tally_above(tiling: Tiling, row: Row, pivot: Float32) -> Tally:
    """The threads race with their masses, and the winner's tokens with their weights."""
    seat, shuffle = row.seat, cute.arch.shuffle_sync
    randoms = random_words(row.stream, seat.rTurn[0] * (MAX_BLOCKS * THREADS) + number_in_cluster(seat))
    mass, count = _sweep(tiling, row, pivot)
    lane, (score,) = winner(seat.lane, [[race_score(mass, randoms[0])]])
    token, value = _draw_from_lane(tiling, row, lane, pivot, randoms[1:3])
    mass, count = ptx.across_lanes(operator.add, mass, LANE_DISTANCES), ptx.across_warp("add", count)
    own = [shuffle(score, lane), value, ptx.add_shifted(token, count, TOKEN_BITS), ptx.as_word(mass)]

    records = exchange.share_records(tiling, seat, own)
    lane, (_, value, token) = winner(seat.lane, [record[:3] for _, record in records])
    mass = sum(ptx.select(is_new, ptx.as_number(record[3]), Float32(0.0)) for is_new, record in records)
    count = sum(ptx.select(is_new, record[2] >> TOKEN_BITS, Int32(0)) for is_new, record in records)
    # Every warp adds the same numbers in the same order, so the whole cluster takes the same branches.
    mass, count = ptx.across_lanes(operator.add, mass, LANE_DISTANCES), ptx.across_warp("add", count)
    return Tally(mass, Float32(count), shuffle(token, lane) & (MAX_TOKENS - 1), ptx.as_number(shuffle(value, lane)))


@cute.jit
def _sweep(tiling: cutlass.Constexpr, row: Row, pivot: Float32) -> tuple[Float32, Int32]:
    """The mass and the number of the thread's own tokens above the pivot."""
    quads, mass, count = quads_above(row, pivot), Float32(0.0), Int32(0)
    if ptx.across_warp("max", ptx.count_bits(quads)) > FEW_QUADS:
        for quad in range_constexpr(tiling.quads):
            mass, count = _add(tiling, row, ptx.load_numbers(quad_at(quad, row.seat.thread), QUAD), pivot, mass, count)
    else:
        while quads != 0:
            mass, count = _add(tiling, row, load_lowest(tiling, row.seat, quads), pivot, mass, count)
            quads &= quads - 1
    cute.arch.sync_warp()
    return mass, count


def _add(
    tiling: Tiling, row: Row, values: list[Float32], pivot: Float32, mass: Float32, count: Int32
) -> tuple[Float32, Int32]:
    for value in values:
        mass = ptx.add_if_above(mass, weigh(tiling, row, value), value, pivot)
        if tiling.has_top_k:
            count = ptx.add_if_above(count, Int32(1), value, pivot)
    return mass, count


def _draw_from_lane(tiling: Tiling, row: Row, lane: Int32, pivot: Float32, randoms: list[Int32]) -> tuple[Int32, Int32]:
    """The warp reads that lane's tokens, two for each of its lanes. Returns the one drawn, and its value's bits."""
    seat = row.seat
    quad, place = seat.lane >> 1, (seat.lane & 1) * 2
    values = ptx.load_numbers(
        quad_at(cutlass.min(quad, tiling.quads - 1), seat.thread - seat.lane + lane) + 4 * place, 2
    )
    start = first_token(tiling, quad, number_in_cluster(seat) - seat.lane + lane) + place
    entries = []
    for step, (value, random) in enumerate(zip(values, randoms, strict=True)):
        weight = ptx.select((value > pivot) & (quad < tiling.quads), weigh(tiling, row, value), Float32(0.0))
        entries.append([race_score(weight, random), start + step, ptx.as_word(value)])
    holder, (_, token, bits) = winner(seat.lane, entries)
    return cute.arch.shuffle_sync(token, holder), cute.arch.shuffle_sync(bits, holder)
