"""Keys, values and queries as operands of `mma`, whose left one has 16 rows and whose right one has 8 columns.

The scores are K Q^T, with tokens on the rows, and the sums are V^T P, with dimensions on the rows. So the queries are
on the columns of both, and a group of 4 wastes half of an instruction rather than three quarters. Below, a lane's
number is 4 g + t. FP8 becomes fp16, which holds it exactly.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from kernellib.ops._hopper import ptx
from kernellib.ops._hopper.vectors import load_vectors
from kernellib.ops.paged_decode._cute.tiling import CHUNK_BYTES, LINE_BYTES, TILE, Tiling

# The dimensions that one `mma` takes or gives.
STEP = 16
FP32_EXPONENT_BITS = 0x7F80_0000
SMALLEST_QUERY = 1e-30
# For `prmt`: bytes 0, 2, 1 and 3.
TRANSPOSE_BYTES = 0x3120


def load_tile(tiling: Tiling, tile_at: Int32, *, transposed: bool) -> list[list[Int32]]:
    """For each chunk of a slot, a word of tokens 0 to 7 and a word of tokens 8 to 15."""
    token, odd = cute.arch.lane_idx() & (TILE - 1), cute.arch.lane_idx() >> 4
    words = []
    for at in range(0, tiling.slot_bytes, 2 * CHUNK_BYTES):
        in_line = tiling.chunk_at(token, at % LINE_BYTES // CHUNK_BYTES + odd)
        four = ptx.load_matrices(tile_at + in_line + (at - at % LINE_BYTES), 4, transposed=transposed)
        words += [four[:2], four[2:]]
    return words


def key_operand(tiling: Tiling, words: list[list[Int32]], step: int) -> list[Int32]:
    if tiling.itemsize == 2:
        return [*words[2 * step], *words[2 * step + 1]]
    upper, lower = map(ptx.widen_e4m3, words[step])
    return [upper[0], lower[0], upper[1], lower[1]]


def value_operand(tiling: Tiling, words: list[list[Int32]], step: int) -> list[Int32]:
    if tiling.itemsize == 2:
        (first, third), (second, fourth) = words[2 * step : 2 * step + 2]
        return [first, second, third, fourth]
    # `ldmatrix` transposes pairs of bytes, so a word has two dimensions of one token and then those of the next.
    return [pair for word in words[step] for pair in ptx.widen_e4m3(ptx.permute(word, word, TRANSPOSE_BYTES))]


def sum_dimension(tiling: Tiling, step: int, half: int) -> Int32:
    """The dimension on row g + 8 * half of a step's sums."""
    row = cute.arch.lane_idx() >> 2
    return STEP * step + (row + 8 * half if tiling.itemsize == 2 else 2 * row + half)


def load_query(tiling: Tiling, gQuery: cute.Tensor) -> tuple[list[Int32], Any]:
    """Column g as two words for each step, and the number that it has been divided by, or None."""
    member, steps = cute.arch.lane_idx() & 3, tiling.head_size // STEP
    # The order of the dimensions is free, as long as it is that of `key_operand`.
    size = 4 // tiling.itemsize
    rQuery = load_vectors(gQuery, [4 * at + member for at in range(steps * tiling.itemsize)], size)
    rWords = cute.recast_tensor(cute.make_tensor(rQuery.iterator, cute.make_layout(4 * steps)), Int32)
    words = [rWords[at] for at in range(cute.size(rWords))]
    if gQuery.element_type.width == 8:
        return [pair for word in words for pair in ptx.widen_e4m3(word)], None
    if tiling.itemsize == 2 or gQuery.element_type is cutlass.Float16:
        return words, None
    # Dividing by a power of two brings bf16 into the range of fp16, and loses no digit.
    numbers = [number for word in words for number in ptx.unpack(word, "bf16")]
    largest = ptx.across_lanes(ptx.largest, ptx.largest(SMALLEST_QUERY, *map(ptx.magnitude, numbers)), (1, 2))
    unit = ptx.as_number(ptx.as_word(largest) & FP32_EXPONENT_BITS)
    inverse = ptx.reciprocal(unit)
    return ptx.pack_all([number * inverse for number in numbers]), Float32(unit)
