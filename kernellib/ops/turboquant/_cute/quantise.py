"""Turn keys and values into codes. Four lanes share a vector: member t holds dimensions 8 t to 8 t + 7 of every 32.

Those eight numbers are an octet, and their codes make one word.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from kernellib.ops._hopper import ptx
from kernellib.ops._hopper.ptx import FP32_BIAS, FP32_MANTISSA, WARP
from kernellib.ops.turboquant._format import MIN_STEP, NORM_EPSILON

OCTET = 8
# The dimensions of four lanes' octets.
STRIP = 4 * OCTET
# The vectors that a warp holds side by side.
LAYER = WARP // 4
# A power of two brings a key's norm near 2**14, where an fp16 or bf16 key is exact in fp16.
LIFTED_EXPONENT, SMALLEST_EXPONENT = 14, 32
# From 2**23 on, the last bit of an fp32 number counts ones.
WHOLE_NUMBERS, WHOLE_NUMBER_BITS = 2.0**23, 0x4B00_0000


class Midpoints(NamedTuple):
    """A sorted table in shared memory, and the three entries with which every search starts."""

    table_at: Int32
    quartiles: list[Float32]
    bits: int


@cute.jit
def sort_midpoints(table_at: Int32, mMidpoints: cute.Tensor, bits: cutlass.Constexpr) -> None:
    """A code is the number of midpoints at or below a coordinate, in whatever order the caller lists them."""
    thread = cute.arch.thread_idx()[0]
    if thread < WARP:
        count = 2**bits - 1
        own = ptx.select(thread < count, Float32(mMidpoints[cutlass.min(thread, count - 1)]), Float32(math.inf))
        own = _sort_lanes(ptx.smallest(own, math.inf), bits)
        if thread < count:
            ptx.store_number(table_at + 4 * thread, own)


def _sort_lanes(own: Float32, bits: int) -> Float32:
    """A bitonic sort of the first 2 ** bits lanes."""
    for level in range(bits):
        for step in reversed(range(level + 1)):
            other = cute.arch.shuffle_sync_bfly(own, (2 << level) - 1 if step == level else 1 << step)
            is_upper = cute.arch.lane_idx() & (1 << step) != 0
            own = ptx.select(is_upper, ptx.largest(own, other), ptx.smallest(own, other))
    return own


def read_midpoints(table_at: Int32, bits: int) -> Midpoints:
    places = [quarter * 2**bits // 4 - 1 for quarter in (1, 2, 3)]
    return Midpoints(table_at, [ptx.as_number(ptx.load_word(table_at + 4 * place)) for place in places], bits)


def key_word(coordinates: Sequence[Float32], midpoints: Midpoints) -> Int32:
    bits, (lower, middle, upper) = midpoints.bits, midpoints.quartiles
    word = Int32(0)
    for position, number in enumerate(coordinates):
        # A binary search, which keeps 4 times the code, since that is also the offset in the table.
        is_upper = number >= middle
        offset = ptx.select(is_upper, Int32(2 << bits), Int32(0))
        offset = ptx.add_if_at_least(offset, 1 << bits, number, ptx.select(is_upper, upper, lower))
        for level in reversed(range(bits - 2)):
            edge = ptx.as_number(ptx.load_word(midpoints.table_at + offset + 4 * (2**level - 1)))
            offset = ptx.add_if_at_least(offset, 4 << level, number, edge)
        word = ptx.add_shifted(word, offset, bits * position - 2) if position else offset >> 2
    return word


def lift_key(rKey: cute.Tensor) -> tuple[list[Int32], Float32, Float32]:
    """The lane's part of a key as fp16 pairs, the key's norm, and the factor that takes the pairs to length 1."""
    numbers = [rKey[position].to(Float32) for position in range(cute.size(rKey))]
    squares = sum((number * number for number in numbers[1:]), numbers[0] * numbers[0])
    norm = ptx.square_root(ptx.across_lanes(Float32.__add__, squares, (1, 2)))
    exponent = cutlass.max(ptx.as_word(norm) >> FP32_MANTISSA, SMALLEST_EXPONENT)
    lift = ptx.as_number(2 * FP32_BIAS + LIFTED_EXPONENT - exponent << FP32_MANTISSA)
    pairs = ptx.pack_all([number * lift for number in numbers])
    return pairs, norm, ptx.reciprocal((norm + NORM_EPSILON) * lift)


def value_words(rValue: cute.Tensor, bits: int) -> tuple[list[Int32], Float32, Float32]:
    """A word for each of the lane's octets, the step and the minimum. A NaN in the value reaches both of those."""
    minimum, maximum = _extreme("min", rValue), _extreme("max", rValue)
    step = ptx.extreme(
        "max", "f32", ptx.as_word((maximum - minimum) * (1 / (2**bits - 1))), ptx.as_word(Float32(MIN_STEP))
    )
    step = ptx.as_number(step)
    inverse = ptx.reciprocal(step)
    # Each code comes with the bits of 2**23 above it. Their sum is a constant, which is taken off in advance.
    surplus = sum(WHOLE_NUMBER_BITS << bits * position for position in range(OCTET))
    words = []
    for first in range(0, cute.size(rValue), OCTET):
        word = Int32((2**31 - surplus) % 2**32 - 2**31)
        for position in range(OCTET):
            halves_up = ptx.multiply_add(rValue[first + position].to(Float32) - minimum, inverse, Float32(0.5))
            code = ptx.as_word(ptx.add_toward_zero(halves_up, Float32(WHOLE_NUMBERS)))
            word = ptx.add_shifted(word, code, bits * position)
        words.append(ptx.select(inverse > 0.0, word, Int32(0)))
    return words, step, minimum


def _extreme(which: str, rValue: cute.Tensor) -> Float32:
    """The "min" or "max" of the whole value, two numbers to an instruction."""
    kind = "f16x2" if rValue.element_type == cutlass.Float16 else "bf16x2"

    def choose(first: Any, second: Any) -> Int32:
        return ptx.extreme(which, kind, first, second)

    rPairs = cute.recast_tensor(rValue, Int32)
    pair = rPairs[0]
    for position in range(1, cute.size(rPairs)):
        pair = choose(pair, rPairs[position])
    pair = ptx.across_lanes(choose, pair, (1, 2))
    return ptx.unpack(choose(pair, pair >> 16), kind.removesuffix("x2"))[0]
