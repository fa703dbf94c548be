"""A warp's running softmax for one octet of rows. Lane 4 g + t keeps rows 2 t and 2 t + 1, and tokens g and g + 8.

The peak lags behind the largest score: the sums are only rescaled when a weight would otherwise grow too large.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, range_constexpr

from kernellib.ops._hopper import merge, ptx
from kernellib.ops.paged_decode._cute import fragments
from kernellib.ops.paged_decode._cute.fragments import STEP
from kernellib.ops.paged_decode._cute.tiling import Tiling

LOG2_E = math.log2(math.e)
# A weight stays below 2**6, far inside the range of fp16.
MAX_EXCESS = 6.0
TOKEN_LANES = (4, 8, 16)


class Octet(NamedTuple):
    """The lists and tensors are indexed last by the lane's two rows, but for `query`."""

    query: list[Int32]
    factors: list[Float32]  # What turns a product into a score: in log2 units, or in units of the soft cap.
    own_tokens: list[Int32]  # Among the span's.
    sinks: list[Float32]
    sums: cute.Tensor
    peak: cute.Tensor
    total: cute.Tensor  # Over the lane's own tokens.


def start(head_size: int) -> list[cute.Tensor]:
    tensors = [cute.make_rmem_tensor(shape, Float32) for shape in ((head_size // 8, 2), 2, 2)]
    for tensor, number in zip(tensors, (0.0, merge.NO_PEAK, 0.0), strict=True):
        tensor.fill(number)
    return tensors


def score(tiling: Tiling, kind: str, octets: Sequence[Octet], key_words: list[list[Int32]]) -> list[list[Float32]]:
    """For each octet, the scores of token g for the lane's two rows, and then those of token g + 8."""
    # Even and odd steps have sums of their own, which halves the chain of instructions that wait for each other.
    products: list[list[Any]] = [[ptx.ZEROS, ptx.ZEROS] for _ in octets]
    for step in range(tiling.head_size // STEP):
        keys = fragments.key_operand(tiling, key_words, step)
        for octet, chains in zip(octets, products, strict=True):
            chains[step % 2] = ptx.mma(keys, octet.query[2 * step : 2 * step + 2], chains[step % 2], kind)
    # The largest score minus the peak must be exactly 0, however large it is.
    return [
        [ptx.rounded_product(even[at] + odd[at], octet.factors[at % 2]) for at in range(4)]
        for octet, (even, odd) in zip(octets, products, strict=True)
    ]


def cap(number: Float32, soft_cap: Float32) -> Float32:
    """Near 0 the usual formula for tanh loses digits, and a large cap magnifies the loss, so a series is used there."""
    square = number * number
    series = number * (1.0 - square * (1 / 3 - square * (2 / 15)))
    usual = 1.0 - 2.0 * ptx.reciprocal(ptx.exp2(number * (2 * LOG2_E)) + 1.0)
    return ptx.rounded_product(ptx.select(ptx.magnitude(number) < 0.125, series, usual), soft_cap * LOG2_E)


def mask(octet: Octet, scores: Sequence[Float32], token: Int32, last: Any, window: Int32) -> list[Float32]:
    """A row sees from `window` before its own token up to that token, or up to `last` if that is not None."""
    masked = []
    for at, number in enumerate(scores):
        own, key = octet.own_tokens[at % 2], token + 8 * (at // 2)
        is_seen = (key >= own - window) & (key <= (own if last is None else last))
        masked.append(ptx.select(is_seen, number, Float32(-math.inf)))
    return masked


@cute.jit
def keep_in_range(octets: Any, scores: Any) -> None:
    """Make room for a tile's scores. One vote finds that there mostly is room already."""
    excess = [scores[at][place] - octets[at].peak[place % 2] for at in range(len(octets)) for place in range(4)]
    if cute.arch.vote_any_sync(ptx.largest(*excess) > MAX_EXCESS):
        _rescale(octets, scores)


def _rescale(octets: Sequence[Octet], scores: Sequence[Sequence[Float32]]) -> None:
    for octet, four in zip(octets, scores, strict=True):
        for row in range(2):
            highest = ptx.across_lanes(ptx.largest, ptx.largest(four[row], four[2 + row]), TOKEN_LANES)
            peak = ptx.largest(octet.peak[row], highest)
            fade = ptx.exp2(octet.peak[row] - peak)
            octet.peak[row] = peak
            octet.total[row] *= fade
            for index in range(octet.sums.shape[0]):
                octet.sums[index, row] *= fade


def add_tile(
    tiling: Tiling, kind: str, octets: Sequence[Octet], scores: Sequence[Any], value_words: list[list[Int32]]
) -> None:
    operands = []
    for octet, four in zip(octets, scores, strict=True):
        weights = [ptx.exp2(number - octet.peak[at % 2]) for at, number in enumerate(four)]
        for row in range(2):
            octet.total[row] += weights[row] + weights[2 + row]
        # The scores came with tokens on the rows, and the right operand has them on the columns.
        operands.append([ptx.transpose(ptx.pack(weights[at], weights[at + 1], kind)) for at in (0, 2)])
    for step in range(tiling.head_size // STEP):
        values = fragments.value_operand(tiling, value_words, step)
        places = [(2 * step + half, row) for half in range(2) for row in range(2)]
        for octet, right in zip(octets, operands, strict=True):
            sums = ptx.mma(values, right, [octet.sums[place] for place in places], kind)
            for place, number in zip(places, sums, strict=True):
                octet.sums[place] = number


@cute.jit
def write_parts(
    tiling: cutlass.Constexpr, octet: Octet, value_scale: Float32, rows_at: Int32, rows: cutlass.Constexpr
) -> None:
    """Leave the first `rows` rows in shared memory, in the form that `merge` reads. A sink is a token without value."""
    lane = cute.arch.lane_idx()
    for own in range_constexpr(2):
        peak = ptx.largest(octet.peak[own], octet.sinks[own])
        fade = ptx.exp2(octet.peak[own] - peak)
        total = ptx.across_lanes(Float32.__add__, octet.total[own], TOKEN_LANES) * fade
        total += ptx.exp2(octet.sinks[own] - peak)
        row = 2 * (lane & 3) + own
        row_at = rows_at + row * tiling.part_bytes
        if row < rows:
            _write_sums(tiling, octet, own, fade * value_scale, row_at)
            if lane < 4:
                ptx.store_vector(row_at + 4 * tiling.head_size, [peak, total])


def _write_sums(tiling: Tiling, octet: Octet, own: int, factor: Float32, row_at: Int32) -> None:
    for index in range(octet.sums.shape[0]):
        dimension = fragments.sum_dimension(tiling, *divmod(index, 2))
        ptx.store_number(row_at + 4 * dimension, octet.sums[index, own] * factor)
