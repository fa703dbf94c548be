"""Floats as ordered integers, and the race by which one of many weights is chosen."""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Float32, Int32, Int64, Uint32

from kernellib.ops._hopper import ptx

SIGN = -(2**31)
LN_2 = 0.6931471805599453
# The constants of Philox 4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
PHILOX_ROUNDS, PHILOX_FACTORS, PHILOX_STEPS = 10, (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


class Stream(NamedTuple):
    """What an output's random numbers depend on."""

    seed: Int64
    offset: Int64
    output: Int32


def to_key(value: Float32) -> Int32:
    """Map floats to integers in the same order, so that neighbouring floats are one apart. Both zeros give 0."""
    bits = ptx.as_word(Float32(value))
    return ptx.select(bits < 0, SIGN - bits, bits)


def from_key(key: Int32) -> Float32:
    return ptx.as_number(ptx.select(key < 0, SIGN - key, key))


def random_words(stream: Stream, counter: Int32) -> list[Int32]:
    keys = [Int32(stream.seed), Int32(stream.seed >> 32)]
    words = [Int32(stream.offset), Int32(stream.offset >> 32), stream.output, counter]
    for _ in range(PHILOX_ROUNDS):
        low, high = ptx.wide_product(words[0], PHILOX_FACTORS[0])
        other_low, other_high = ptx.wide_product(words[2], PHILOX_FACTORS[1])
        words = [other_high ^ words[1] ^ keys[0], other_low, high ^ words[3] ^ keys[1], low]
        keys = [key + (step - 2**32) for key, step in zip(keys, PHILOX_STEPS, strict=True)]
    return words


def race_score(weight: Float32, random: Int32) -> Int32:
    """Each weight has the highest score with a chance in proportion to its size, and a weight of 0 the lowest score.

    The score is weight / E, for an exponential number E. So a winner's score can race on against other winners'.
    """
    uniform = ptx.smallest((Float32(Uint32(random)) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # A small weight wins by a small E, whose digits 1 - uniform would lose. The series is good to 1e-6 there.
    series = uniform * (1.0 + uniform * (0.5 + uniform * (1 / 3)))
    exponential = ptx.select(uniform < 2.0**-6, series, -LN_2 * ptx.log2(1.0 - uniform))
    return to_key(ptx.log2(weight, subnormal=True) - ptx.log2(exponential))


def winner(lane: Int32, entries: Sequence[Sequence[Int32]]) -> tuple[Int32, list[Int32]]:
    """Each lane has some entries, which start with a score. Returns the lane with the highest, and this lane's best."""
    best = list(entries[0])
    for entry in entries[1:]:
        is_better = entry[0] > best[0]
        best = [ptx.select(is_better, new, old) for new, old in zip(entry, best, strict=True)]
    is_highest = best[0] == ptx.across_warp("max", best[0])
    return ptx.across_warp("min", ptx.select(is_highest, lane, Int32(ptx.WARP - 1))) & (ptx.WARP - 1), best
