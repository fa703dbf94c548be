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
INFINITY, LARGEST_FLOAT = float("inf"), (2 - 2.0**-23) * 2.0**127
# Probabilities up to this cannot overflow an fp32 sum, and the exact factor brings every finite float below it.
HUGE, SHRINKING_FACTOR = 2.0**100, 2.0**-32
# These bits are a NaN in fp32, and two of them in fp16 or bf16.
NAN_BITS = -1


class Row(NamedTuple):
    """What a thread knows about its row."""

    seat: Seat
    maxima: tuple[Float32, ...]  # The largest value of each of the thread's quads.
    top: Float32  # The largest value of the row.
    scale: Float32  # log2(e) / temperature.
    stream: Stream


def quad_at(quad: Any, thread: Int32) -> Int32:
    return ptx.shared_memory() + (quad * THREADS + thread) * QUAD_BYTES


def first_token(tiling: Tiling, quad: Any, thread_in_cluster: Int32) -> Int32:
    return (quad * tiling.threads + thread_in_cluster) * QUAD


def load_row(tiling: Tiling, seat: Seat, gRow: cute.Tensor, is_aligned: bool) -> tuple[Float32, ...]:
    """Put the thread's quads in shared memory as fp32, and return their maxima. Tokens past the end become NaN."""
    kind, starts = (
        gRow.element_type,
        [first_token(tiling, quad, number_in_cluster(seat)) for quad in range(tiling.quads)],
    )
    # Only a thread's last quad can lie past the end.
    exists = [True] * (tiling.quads - 1) + [starts[-1] < gRow.shape[0]]
    first_at, itemsize = gRow.iterator.toint() + Int64(starts[0]) * (kind.width // 8), kind.width // 8
    addresses = [first_at + quad * tiling.threads * QUAD * itemsize for quad in range(tiling.quads)]
    # Shared memory leaves little of L1 for loads that are under way, and `cp.async` does without it. That is a fifth
    # faster on a large batch, but it cannot convert, and it would put zeros past the end.
    copied = tiling.quads - 1 if is_aligned and kind is Float32 else 0
    for quad in range(copied):
        ptx.copy_vector(quad_at(quad, seat.thread), addresses[quad])
        ptx.commit_copies()
    if is_aligned:
        loaded = [ptx.load_global(addresses[n], itemsize, exists[n], NAN_BITS) for n in range(copied, tiling.quads)]
        others = (_widen(words, kind) for words in loaded)
    else:
        others = ([_load_token(gRow, start + place) for place in range(QUAD)] for start in starts)
    maxima = []
    for quad in range(tiling.quads):
        if quad < copied:
            ptx.wait_for_groups(copied - 1 - quad)
            values = ptx.load_numbers(quad_at(quad, seat.thread), QUAD)
        else:
            values = next(others)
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


@cute.jit
def tame(tiling: cutlass.Constexpr, seat: Seat, maxima: tuple[Float32, ...], top: Float32) -> tuple[Any, Float32]:
    """Rewrite the rare row that has a +inf, or probabilities whose sum could overflow. Returns its maxima and top."""
    if top > (LARGEST_FLOAT if const_expr(tiling.is_logits) else HUGE):
        for quad in cutlass.range(tiling.quads, unroll=1):
            values = ptx.load_numbers(quad_at(quad, seat.thread), QUAD)
            ptx.store_vector(quad_at(quad, seat.thread), [_tamed(tiling, value, top) for value in values])
        maxima, top = tuple([_tamed(tiling, each, top) for each in maxima]), _tamed(tiling, top, top)
        cute.arch.sync_warp()
    return maxima, top


def _tamed(tiling: Tiling, value: Float32, top: Float32) -> Float32:
    """Values of +inf share all the mass."""
    if_infinite = ptx.select(value == INFINITY, Float32(1.0), Float32(tiling.nothing))
    return if_infinite if tiling.is_logits else ptx.select(top == INFINITY, if_infinite, value * SHRINKING_FACTOR)


def weigh(tiling: Tiling, row: Row, value: Float32) -> Float32:
    return ptx.exp2((value - row.top) * row.scale) if tiling.is_logits else value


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
    return from_key(top), guess, first


def _add_levels(tiling: Tiling, maxima: tuple[Float32, ...], groups: Int32) -> tuple[Float32, Int32]:
    """The sum over the warp's lanes of their group's maximum, as a logit, and the number of lanes that have one.

    A group smaller than a thread's share has its last quads. Models number their common tokens first, so the guess
    errs on the low side, which costs less.
    """
    nothing, size = Float32(tiling.nothing), Int32(1) << cutlass.max(groups, 0)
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
