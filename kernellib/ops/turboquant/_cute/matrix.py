"""The store's product of a warp's keys and the rotation, to 22 bits.

The rotation is divided by its largest element and split into two fp16 terms. A block keeps them in shared memory, as
operands of `mma`. All elements of a Hadamard matrix have one magnitude, so there the second term is 0 and is skipped.
With heads of 256 only the first term fits, and any other matrix has its second worked out anew for each tile.

The matrix is cut into squares of 32 x 32. Product n of a square takes column n of each quad, so that a lane ends up
with eight neighbouring coordinates of the rotated key.

vLLM's matrix is Sylvester's, in which square (i, j) is the first square, negated if i & j has an odd number of bits. A
block that finds this multiplies each strip of a key by that one square, and combines the products by sums and
differences.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, const_expr, range_constexpr

from kernellib.ops._hopper import ptx
from kernellib.ops._hopper.ptx import WARP
from kernellib.ops._hopper.vectors import QUAD, load_vector
from kernellib.ops.turboquant._cute.quantise import OCTET, STRIP

# The largest element becomes this, which keeps the second term out of fp16's subnormal range.
LARGEST = 256.0
# A second term below this is the rounding of that division.
NEGLIGIBLE = LARGEST * 2.0**-22
SMALLEST_MATRIX = 1e-30
# Those of both halves of a pair, as an Int32.
SIGN_BITS = 0x8000_8000 - 2**32
OPERAND_BYTES = 16 * WARP
# The kinds of matrix, from the quickest to the slowest.
SYLVESTER, ONE_TERM, ANY = range(3)
# Two words for each of up to 16 warps, before the operands.
HEADER_BYTES = 4 * WARP


class Matrix(NamedTuple):
    mRotation: cute.Tensor
    lane_at: Int32  # The lane's part of the first operand.
    scale: Float32
    unscale: Float32
    has_rest: Boolean
    is_sylvester: Boolean


def shared_bytes(head_size: int) -> int:
    return HEADER_BYTES + _term_bytes(head_size) * (2 if _keeps_rest(head_size) else 1)


def _term_bytes(head_size: int) -> int:
    return 2 * head_size**2


def _keeps_rest(head_size: int) -> bool:
    return head_size <= 128


@cute.jit
def load(mRotation: cute.Tensor, shared_at: Int32, warps: cutlass.Constexpr) -> Matrix:
    """For the whole block, which this also synchronises."""
    warp, lane = ptx.divide(cute.arch.thread_idx()[0], WARP)
    head_size = mRotation.shape[0]
    strips, lane_at = head_size // STRIP, shared_at + HEADER_BYTES + 16 * lane
    largest = Float32(SMALLEST_MATRIX)
    for square in cutlass.range(warp, strips**2, warps, unroll=2):
        columns = _read_square(mRotation, *ptx.divide(square, strips))
        largest = ptx.largest(largest, *[ptx.magnitude(number) for column in columns for number in column])
    # The bits of floats that are not negative are ordered as the floats are.
    largest = ptx.as_number(_largest_in_block(ptx.as_word(largest), shared_at, warps))
    scale, largest_rest, unlike_first = LARGEST * ptx.reciprocal(largest), Float32(0.0), Int32(0)
    first_square = [_split(column, scale)[0] for column in _read_square(mRotation, 0, 0)]
    for square in cutlass.range(warp, strips**2, warps, unroll=2):
        column_strip, row_strip = ptx.divide(square, strips)
        columns = _read_square(mRotation, column_strip, row_strip)
        signs = (ptx.count_bits(column_strip & row_strip) & 1) * SIGN_BITS
        for product in range_constexpr(QUAD):
            leading, rests = _split(columns[product], scale)
            largest_rest = ptx.largest(largest_rest, *[ptx.magnitude(rest) for rest in rests])
            unlike_first |= _differences(leading, first_square[product], signs)
            operand_at = lane_at + (square * QUAD + product) * OPERAND_BYTES
            ptx.store_vector(operand_at, leading)
            if const_expr(_keeps_rest(head_size)):
                ptx.store_vector(operand_at + _term_bytes(head_size), ptx.pack_all(rests))
    kind = ptx.select(largest_rest > NEGLIGIBLE, Int32(ANY), Int32(unlike_first != 0) * ONE_TERM)
    kind = _largest_in_block(kind, shared_at + 4 * warps, warps)
    return Matrix(mRotation, lane_at, scale, largest * (1 / LARGEST), kind == ANY, kind == SYLVESTER)


@cute.jit
def multiply(matrix: Matrix, pairs: Any, column_strip: Int32) -> list[list[Float32]]:
    """An octet of each of the lane's two keys, rotated and times `matrix.scale`."""
    products = _add_term(matrix, pairs, column_strip, 0, [[Float32(0.0)] * 4 for _ in range(QUAD)])
    # As an `if`, this would be predicated, and its instructions issued even where it is skipped.
    for term in cutlass.range(1, ptx.pinned(1 + Int32(matrix.has_rest)), unroll=1):
        if const_expr(_keeps_rest(matrix.mRotation.shape[0])):
            products = _add_term(matrix, pairs, column_strip, term, products)
        else:
            products = _add_rest(matrix, pairs, column_strip, products)
    return _as_octets(products)


def multiply_by_butterflies(matrix: Matrix, pairs: Sequence[Int32]) -> list[list[Float32]]:
    """The lane's octets of one key, if the matrix is Sylvester's. The key's halves take the place of two keys."""
    operands = [ptx.load_words(matrix.lane_at + product * OPERAND_BYTES, 4) for product in range(QUAD)]
    halves, strips = (pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]), range(len(pairs) // OCTET)
    products = [_as_octets(_add_square(halves, strip, operands, [ptx.ZEROS] * QUAD)) for strip in strips]
    return _butterflies([octet for half in zip(*products, strict=True) for octet in half])


def _butterflies(octets: list[list[Float32]]) -> list[list[Float32]]:
    if len(octets) == 1:
        return octets
    low, high = _butterflies(octets[: len(octets) // 2]), _butterflies(octets[len(octets) // 2 :])
    return [
        list(map(operation, first, second))
        for operation in (operator.add, operator.sub)
        for first, second in zip(low, high, strict=True)
    ]


def _as_octets(products: Any) -> list[list[Float32]]:
    return [[product[2 * half + column] for column in range(2) for product in products] for half in range(2)]


def _differences(words: Sequence[Int32], others: Sequence[Int32], signs: Int32) -> Int32:
    return reduce(operator.or_, (word ^ other ^ signs for word, other in zip(words, others, strict=True)))


def _add_term(matrix: Matrix, pairs: Any, column_strip: Int32, term: Int32 | int, products: Any) -> Any:
    head_size = matrix.mRotation.shape[0]
    strips, term_at = head_size // STRIP, matrix.lane_at + term * _term_bytes(head_size)
    for strip in range(strips):
        square_at = term_at + (column_strip * strips + strip) * QUAD * OPERAND_BYTES
        operands = [ptx.load_words(square_at + product * OPERAND_BYTES, 4) for product in range(QUAD)]
        products = _add_square(pairs, strip, operands, products)
    return products


def _add_rest(matrix: Matrix, pairs: Any, column_strip: Int32, products: Any) -> Any:
    for strip in range(matrix.mRotation.shape[0] // STRIP):
        columns = _read_square(matrix.mRotation, column_strip, strip)
        operands = [ptx.pack_all(_split(column, matrix.scale)[1]) for column in columns]
        products = _add_square(pairs, strip, operands, products)
    return products


def _add_square(pairs: Any, strip: int, operands: Sequence[Any], products: Any) -> Any:
    for first in (0, 2):
        left = [key[4 * strip + first + pair] for pair in range(2) for key in pairs]
        products = [
            ptx.mma(left, right[first : first + 2], sums) for right, sums in zip(operands, products, strict=True)
        ]
    return products


def _read_square(mRotation: cute.Tensor, column_strip: Int32 | int, row_strip: Int32 | int) -> list[Sequence[Float32]]:
    """For lane 4 g + t, the four columns of quad g, in the rows of octet t."""
    group, member = ptx.divide(cute.arch.lane_idx(), 4)
    first_row, quad = row_strip * STRIP + OCTET * member, column_strip * (STRIP // QUAD) + group
    return list(zip(*[load_vector(mRotation[first_row + row, None], quad) for row in range(OCTET)], strict=True))


def _split(column: Sequence[Float32], scale: Float32) -> tuple[list[Int32], list[Float32]]:
    """The first term as pairs, and the second."""
    numbers = [number * scale for number in column]
    pairs = ptx.pack_all(numbers)
    rounded = [number for pair in pairs for number in ptx.unpack(pair, "f16")]
    return pairs, [number - leading for number, leading in zip(numbers, rounded, strict=True)]


@cute.jit
def _largest_in_block(word: Int32, words_at: Int32, warps: cutlass.Constexpr) -> Int32:
    warp, lane = ptx.divide(cute.arch.thread_idx()[0], WARP)
    word = ptx.across_warp("max", word)
    if lane == 0:
        ptx.store_low_bits(words_at + 4 * warp, word, 32)
    cute.arch.sync_threads()
    return cutlass.max(*[it for first in range(0, warps, 4) for it in ptx.load_words(words_at + 4 * first, 4)])
