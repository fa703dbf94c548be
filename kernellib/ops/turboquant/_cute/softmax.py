"""A warp's running softmax over its tiles, for one or two octets of query heads. Lane 4 g + t keeps heads 2 t and
2 t + 1 of each.

A value is code * step + minimum. The codes go to the tensor cores as they are, against weight * step in fp16, and the
rest, which is the same in every dimension, is summed beside them as an offset. Both the peak and the scale of the steps
lag behind: the sums are only rescaled when a weight or a step would otherwise come near the end of fp16's range.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, range_constexpr

from kernellib.ops._hopper import merge, ptx
from kernellib.ops._hopper.ptx import FP32_BIAS, FP32_MANTISSA
from kernellib.ops._hopper.vectors import QUAD
from kernellib.ops.turboquant._cute import fields
from kernellib.ops.turboquant._cute.fields import Field
from kernellib.ops.turboquant._cute.tiles import Scored
from kernellib.ops.turboquant._cute.tiling import QUERIES

# A weight stays below 2**6 and a scaled step below 2**8, so their product fits fp16.
MAX_EXCESS, MAX_STEP = 6.0, 256.0
# Rescaling brings the largest step to between 2**4 and 2**5. At first, the scale suits the smallest fp16 number.
STEP_EXPONENT, FIRST_STEP_SCALE = 4, 2.0**28
CODES = 16.0


class Running(NamedTuple):
    """Tensors in registers, indexed last by the lane's heads, of which each octet has two."""

    sums: cute.Tensor  # For each of the lane's dimensions, times its `fields.value_unit` and the step scale.
    peak: cute.Tensor
    total: cute.Tensor  # Over the lane's own tokens.
    offset: cute.Tensor  # Likewise, and times the step scale.
    step_scale: cute.Tensor  # One power of two for the whole warp.


def start(head_size: int, octets: int) -> Running:
    def filled(shape: Any, number: float) -> cute.Tensor:
        tensor = cute.make_rmem_tensor(shape, Float32)
        tensor.fill(number)
        return tensor

    heads = 2 * octets
    sums, peak = filled((head_size // 8, heads), 0.0), filled(heads, merge.NO_PEAK)
    return Running(sums, peak, filled(heads, 0.0), filled(heads, 0.0), filled(1, FIRST_STEP_SCALE))


@cute.jit
def keep_in_range(running: Running, scored: Sequence[Scored], values: Field, settles: Boolean) -> None:
    """Make room for the tiles' scores and steps. One vote finds that there mostly is room already."""
    octets = zip(*[each.scores for each in scored], strict=True)
    peaks = [ptx.largest(*[it for four in fours for it in four[head::2]]) for fours in octets for head in range(2)]
    step = ptx.largest(*[ptx.magnitude(it) for each in scored for it in each.steps])
    excess = ptx.largest(*[peak - running.peak[head] for head, peak in enumerate(peaks)])
    if cute.arch.vote_any_sync((excess > MAX_EXCESS) | (step * running.step_scale[0] > MAX_STEP) | settles):
        _rescale(running, peaks, step)
        _settle(running, values.bits)


def _rescale(running: Running, peaks: Sequence[Float32], step: Float32) -> None:
    # The bits of positive floats are ordered as the floats are. An infinite or NaN step spoils the sums at any scale.
    exponent = ptx.across_warp("max", ptx.as_word(step)) >> FP32_MANTISSA
    old_exponent = ptx.as_word(running.step_scale[0]) >> FP32_MANTISSA
    new_exponent = cutlass.min(old_exponent, 2 * FP32_BIAS + STEP_EXPONENT - exponent)
    step_scale = ptx.as_number(new_exponent << FP32_MANTISSA)
    shrink = step_scale * ptx.reciprocal(running.step_scale[0])
    running.step_scale[0] = step_scale
    for head in range(len(peaks)):
        peak = ptx.largest(running.peak[head], _across_tokens(ptx.largest, peaks[head]))
        fade = ptx.exp2(running.peak[head] - peak)
        running.peak[head] = peak
        running.total[head] *= fade
        running.offset[head] *= fade * shrink
        for index in range(running.sums.shape[0]):
            running.sums[index, head] *= fade * shrink


def _settle(running: Running, bits: int) -> None:
    """Move the offset into the sums.

    Codes are positive, so on their own the sums grow with the length, while the output that remains after the offset
    shrinks. Tensor cores round toward zero, and that error would grow with the sums.
    """
    for head in range(running.sums.shape[1]):
        offset = _across_tokens(Float32.__add__, running.offset[head])
        running.offset[head] = Float32(0.0)
        for index in range(running.sums.shape[0]):
            running.sums[index, head] += offset * fields.value_unit(bits, index)


def add_tile(running: Running, tile: Scored, values: Field) -> None:
    by_token = [[four[2 * token + head] for four in tile.scores for head in range(2)] for token in range(2)]
    pairs = [_weigh(running, by_token[token], tile.steps[token], tile.minima[token]) for token in range(2)]
    # The scores came with tokens on the rows, and the right operand has them on the columns.
    rights = [[ptx.transpose(pair) for pair in octet] for octet in zip(*pairs, strict=True)]
    for index in range(0, running.sums.shape[0], 2):
        upper, lower = (fields.value_pairs(values, tile.value_words, index + row) for row in range(2))
        for octet, right in enumerate(rights):
            places = [(index + row, 2 * octet + head) for row in range(2) for head in range(2)]
            sums = ptx.mma([upper[0], lower[0], upper[1], lower[1]], right, [running.sums[place] for place in places])
            for place, number in zip(places, sums, strict=True):
                running.sums[place] = number


def _weigh(running: Running, scores: Sequence[Float32], step: Float32, minimum: Float32) -> list[Int32]:
    """Add one token to the totals and the offsets, and return its weights times its step, as a pair for each octet."""
    weights = [ptx.exp2(score - running.peak[head]) for head, score in enumerate(scores)]
    step, minimum = step * running.step_scale[0], minimum * running.step_scale[0]
    pairs = ptx.pack_all([weight * step for weight in weights])
    # A value is (code - zero) * step + rest, where the rest is 0 unless the whole value has one sign. With the same
    # rounded weight for the codes and for `zero`, the error follows the value and not its minimum. That costs 0.6 us at
    # 64 x 4k (H200), and takes the error from 0.5% to 0.07% when each value has an outlier of -50.
    zero = CODES * ptx.saturated_product(minimum * (-1 / CODES), ptx.reciprocal(step))
    rest = ptx.multiply_add(zero, step, minimum)
    for head, rounded in enumerate(number for pair in pairs for number in ptx.unpack(pair, "f16")):
        running.total[head] += weights[head]
        running.offset[head] = running.offset[head] - rounded * zero + weights[head] * rest
    return pairs


@cute.jit
def write_parts(running: Running, values: Field, rows_at: Int32, heads: cutlass.Constexpr) -> None:
    """Leave a row in shared memory for each head, in the form that `merge` reads."""
    lane = cute.arch.lane_idx()
    _settle(running, values.bits)
    for head in range_constexpr(running.sums.shape[1]):
        total = _across_tokens(Float32.__add__, running.total[head])
        row = head // 2 * QUERIES + 2 * (lane & 3) + head % 2
        row_at = rows_at + row * merge.part_bytes(values.head_size)
        if row < heads:
            _write_sums(running, head, values, row_at)
            if lane < 4:
                ptx.store_vector(row_at + 4 * values.head_size, [running.peak[head], total])


def _write_sums(running: Running, head: int, values: Field, row_at: Int32) -> None:
    unscale = ptx.reciprocal(running.step_scale[0])
    for quad in range(running.sums.shape[0] // QUAD):
        units = {index: fields.value_unit(values.bits, index) for index in range(QUAD * quad, QUAD * (quad + 1))}
        sums = [running.sums[index, head] * (unscale * (1 / unit)) for index, unit in units.items()]
        ptx.store_vector(row_at + 4 * QUAD * fields.quad_index(values, quad), sums)


def _across_tokens(operation: Callable[[Any, Any], Any], number: Float32) -> Float32:
    return ptx.across_lanes(operation, number, (4, 8, 16))
