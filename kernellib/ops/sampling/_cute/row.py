"""A row in the cluster's shared memory: how it gets there, its largest value, and the weights of its tokens."""

import operator
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, const_expr, range_constexpr

from kernellib.ops._hopper import ptx
from kernellib.ops.sampling._cute import exchange
from kernellib.ops.sampling._cute.exchange import Seat, number_in_cluster
from kernellib.ops.sampling._cute.numbers import Stream, from_key, to_key
from kernellib.ops.sampling._cute.tiling import MAX_QUADS, MAX_TOKENS, QUAD, QUAD_BYTES, THREADS, Tiling

LANE_DISTANCES = (1, 2, 4, 8, 16)
INFINITY = float("inf")
# Probabilities up to this cannot overflow an fp32 sum, and the exact factor brings every finite float below it.
HUGE, SHRINKING_FACTOR = 2.0**100, 2.0**-32
# These bits are a NaN in fp32, and two of them in fp16 or bf16.
NAN_BITS = -1
ASYNC = False


class Row(NamedTuple):
    """What a thread knows about its row."""

    seat: Seat
    maxima: tuple[Float32, ...]  # The largest value of each of the thread's quads.
    top: Float32  # The largest value of the row.
    scale: Float32  # For logits, log2(e) / temperature. For probabilities, a factor that keeps their sum finite.
    stream: Stream


def quad_at(quad: Any, thread: Int32) -> Int32:
    return ptx.shared_memory() + (quad * THREADS + thread) * QUAD_BYTES


def first_token(tiling: Tiling, quad: Any, thread_in_cluster: Int32) -> Int32:
    return (quad * tiling.threads + thread_in_cluster) * QUAD


def load_row(tiling: Tiling, seat: Seat, gRow: cute.Tensor, is_aligned: bool) -> tuple[Float32, ...]:
    """Copy the thread's quads to shared memory as fp32, and return their maxima. Tokens past the end become NaN."""
    vocabulary, kind = gRow.shape[0], gRow.element_type
    starts = [first_token(tiling, quad, number_in_cluster(seat)) for quad in range(tiling.quads)]
    if is_aligned and kind is Float32 and ASYNC:
        for quad, start in enumerate(starts):
            ptx.copy_vector(quad_at(quad, seat.thread), gRow.iterator.toint() + Int64(start) * 4, start < vocabulary)
            if quad % 4 == 3 or quad == tiling.quads - 1:
                ptx.commit_copies()
        maxima = []
        for quad, start in enumerate(starts):
            if quad % 4 == 0:
                ptx.wait_for_groups((tiling.quads - 1) // 4 - quad // 4)
            values = ptx.load_numbers(quad_at(quad, seat.thread), QUAD)
            if quad == tiling.quads - 1 and tiling.is_logits:
                values = [ptx.select(start < vocabulary, value, Float32(tiling.nothing)) for value in values]
                ptx.store_vector(quad_at(quad, seat.thread), values)
            maxima.append(ptx.largest(Float32(tiling.nothing), *values))
        return tuple(maxima)
    if is_aligned:
        # All the loads start before the first is used. Only a thread's last quad can lie past the end.
        exists = [True] * (tiling.quads - 1) + [starts[-1] < vocabulary]
        addresses = [gRow.iterator.toint() + Int64(start) * (kind.width // 8) for start in starts]
        loaded = [ptx.load_global(at, kind.width // 8, it, NAN_BITS) for at, it in zip(addresses, exists, strict=True)]
        quads = (_widen(words, kind) for words in loaded)
    else:
        quads = ([_load_token(gRow, start + place) for place in range(QUAD)] for start in starts)
    maxima = []
    for quad, values in enumerate(quads):
        ptx.store_vector(quad_at(quad, seat.thread), values)
        maxima.append(ptx.largest(Float32(tiling.nothing), *values))
    return tuple(maxima)


def _widen(words: list[Int32], kind: Any) -> list[Float32]:
    if kind is Float32:
        return [ptx.as_number(word) for word in words]
    return [value for word in words for value in ptx.unpack(word, "bf16" if kind is cutlass.BFloat16 else "f16")]


def _load_token(gRow: cute.Tensor, token: Int32) -> Float32:
    value = gRow[cutlass.min(token, gRow.shape[0] - 1)].to(Float32)
    return ptx.select(token < gRow.shape[0], value, Float32(float("nan")))


def scale_for_probabilities(top: Float32) -> Float32:
    return ptx.select(top > HUGE, ptx.select(top == INFINITY, Float32(0.0), Float32(SHRINKING_FACTOR)), Float32(1.0))


def weigh(tiling: Tiling, row: Row, value: Float32) -> Float32:
    """In a row with a +inf, that makes a NaN here, which `smallest` replaces. The finite values then weigh nothing."""
    if tiling.is_logits:
        return ptx.exp2(ptx.smallest((value - row.top) * row.scale, 0.0))
    return ptx.smallest(value * row.scale, HUGE)


def quads_above(row: Row, pivot: Float32) -> Int32:
    """A bit for each of the thread's quads, which is set if the quad has a token above the pivot."""
    return sum(ptx.select(largest > pivot, Int32(1 << quad), Int32(0)) for quad, largest in enumerate(row.maxima))


def load_lowest(tiling: Tiling, seat: Seat, quads: Int32) -> list[Float32]:
    """The values of the first quad whose bit is set."""
    quad = cutlass.min(ptx.lowest_bit(quads) & (MAX_QUADS - 1), tiling.quads - 1)
    return ptx.load_numbers(quad_at(quad, seat.thread), QUAD)


@cute.jit
def overview(
    tiling: cutlass.Constexpr, seat: Seat, maxima: tuple[Float32, ...], groups: Int32, is_greedy: Boolean
) -> tuple[Float32, Float32, Int32]:
    """The first exchange. Returns the row's largest value, a guess at a pivot, and if `is_greedy` the first largest.

    The guess is the mean maximum of groups of `2**groups` quads. About 0.56 tokens for each such group lie above it,
    whatever the distribution is, as long as its tail falls off exponentially or faster.
    """
    warp_top = ptx.across_warp("max", to_key(ptx.largest(*maxima)))
    levels, n_levels, first = Float32(0.0), Int32(0), Int32(MAX_TOKENS)
    if is_greedy:
        first = _first_token_with(tiling, seat, maxima, from_key(warp_top))
    elif groups >= 0:
        levels, n_levels = _add_levels(tiling, maxima, groups)
    records = exchange.share_records(tiling, seat, [warp_top, ptx.as_word(levels), n_levels, first])
    top, levels, n_levels = records[0][1][0], Float32(0.0), Int32(0)
    for place in range_constexpr(len(records)):
        is_new, record = records[place]
        top = cutlass.max(top, record[0])
        levels += ptx.select(is_new, ptx.as_number(record[1]), Float32(0.0))
        n_levels += ptx.select(is_new, record[2], Int32(0))
    top, guess, first = ptx.across_warp("max", top), Float32(tiling.nothing), Int32(MAX_TOKENS)
    if is_greedy:
        for place in range_constexpr(len(records)):
            first = cutlass.min(first, ptx.select(records[place][1][0] == top, records[place][1][3], first))
        first = ptx.across_warp("min", first)
    elif groups >= 0:
        guess = ptx.across_lanes(operator.add, levels, LANE_DISTANCES) / Float32(ptx.across_warp("add", n_levels))
        if const_expr(not tiling.is_logits):
            guess = ptx.exp2(guess)
    is_useful = (guess > tiling.nothing) & (guess < from_key(top))
    return from_key(top), ptx.select(is_useful, guess, Float32(tiling.nothing)), first


def _add_levels(tiling: Tiling, maxima: tuple[Float32, ...], groups: Int32) -> tuple[Float32, Int32]:
    """The sum over the warp's lanes of their group's maximum, as a logit, and the number of lanes that have one.

    A group smaller than a thread's share has its last quads. Models number their common tokens first, so the guess
    errs on the low side, which costs less.
    """
    nothing, size = Float32(tiling.nothing), Int32(1) << groups
    largest = ptx.largest(*(ptx.select(size > back, each, nothing) for back, each in enumerate(reversed(maxima))))
    for distance in LANE_DISTANCES:
        other = cute.arch.shuffle_sync_bfly(largest, distance)
        largest = ptx.select(size > MAX_QUADS * distance, ptx.largest(largest, other), largest)
    level = ptx.select(largest > nothing, largest if tiling.is_logits else ptx.log2(largest), Float32(0.0))
    return ptx.across_lanes(operator.add, level, LANE_DISTANCES), ptx.across_warp("add", Int32(largest > nothing))


def _first_token_with(tiling: Tiling, seat: Seat, maxima: tuple[Float32, ...], value: Float32) -> Int32:
    quad, token = Int32(0), Int32(MAX_TOKENS)
    for each in reversed(range(tiling.quads)):
        quad = ptx.select(maxima[each] == value, Int32(each), quad)
    values, start = (
        ptx.load_numbers(quad_at(quad, seat.thread), QUAD),
        first_token(tiling, quad, number_in_cluster(seat)),
    )
    for place in reversed(range(QUAD)):
        token = ptx.select(values[place] == value, start + place, token)
    return ptx.across_warp("min", token)
