"""A tile's scores: 16 keys on the rows of `mma`, times each octet of query heads on its columns."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

from kernellib.ops._hopper import ptx
from kernellib.ops._hopper.vectors import load_vector
from kernellib.ops.turboquant._cute import fields
from kernellib.ops.turboquant._cute.fields import Field
from kernellib.ops.turboquant._cute.tiles import Reader, Scored, Tile
from kernellib.ops.turboquant._format import CORRECTION_EPSILON

ONES = 0x3C00_3C00
SMALLEST_QUERY = 1e-30


class Queries(NamedTuple):
    pairs: list[list[Int32]]  # For each quad of the keys, the same dimensions of head g.
    to_log2: list[Float32]  # What turns a product into a score in log2 units, for heads 2 t and 2 t + 1.


def load_queries(gQuery: cute.Tensor, keys: Field, scale: Float32) -> Queries:
    """`gQuery` is the rotated query of head g. Dividing by its largest element brings it into fp16's range."""
    quads = [load_vector(gQuery, fields.quad_index(keys, quad)) for quad in range(keys.head_size // 16)]
    largest = ptx.largest(SMALLEST_QUERY, *(ptx.magnitude(number) for quad in quads for number in quad))
    largest = ptx.across_lanes(ptx.largest, largest, (1, 2))
    inverse = ptx.reciprocal(largest)
    pairs = [ptx.pack_all([number * inverse for number in quad]) for quad in quads]
    factor, member = scale * math.log2(math.e) * largest, cute.arch.lane_idx() & 3
    return Queries(pairs, [cute.arch.shuffle_sync(factor, 4 * (2 * member + head)) for head in range(2)])


def score_tile(octets: Sequence[Queries], reader: Reader, tile: Tile, norm_correction: bool) -> Scored:
    products, squares = [[Float32(0.0)] * 4 for _ in octets], [Int32(0)] * 4
    for quad in range(len(octets[0].pairs)):
        upper, lower = (fields.key_pairs(reader.keys, words, quad, reader.table_at) for words in tile.key_words)
        left = [upper[0], lower[0], upper[1], lower[1]]
        products = [ptx.mma(left, octet.pairs[quad], four) for octet, four in zip(octets, products, strict=True)]
        if norm_correction:
            squares = [ptx.add_squares(pair, sums) for pair, sums in zip(left, squares, strict=True)]
    if tile.norms:
        # An infinite norm becomes NaN. A score of -inf would drop the token in silence.
        norms = [norm * 0.0 + norm for norm in tile.norms]
        if norm_correction:
            # A product with ones adds up the four lanes that share a token.
            lengths = ptx.mma(squares, [Int32(ONES)] * 2, ptx.ZEROS)
            norms = [
                norm * ptx.inverse_root(lengths[2 * token] + CORRECTION_EPSILON) for token, norm in enumerate(norms)
            ]
        products = [[product * norms[at // 2] for at, product in enumerate(four)] for four in products]
    # The largest score minus the peak must be exactly 0, however large it is.
    scores = [
        [ptx.rounded_product(product, octet.to_log2[at % 2]) for at, product in enumerate(four)]
        for octet, four in zip(octets, products, strict=True)
    ]
    return Scored(scores, tile.value_words, tile.steps, tile.minima)
