"""FP4 conversions without Blackwell's instructions. A program takes a few blocks of some rows.

To round, they add a large power of two, chosen so that the last bit of the sum is worth one step of the narrow format.
The fp32 addition then does the rounding, with ties to even.
"""

import triton
import triton.language as tl
from torch import Tensor

from kernellib.ops._checks import check_grid
from kernellib.ops._launch.card import planned_card
from kernellib.ops._launch.operation import Plan
from kernellib.ops._launch.triton_launch import bind
from kernellib.ops.fp4 import _global_scale
from kernellib.ops.fp4._layout import padded

ROWS, COLUMNS = 16, 256
# An operation takes about as long in the interpreter whatever its size, so large tiles are quicker there.
INTERPRETED_ROWS = 128
# From here up, consecutive fp32 numbers are 1 apart, so adding this rounds to a whole number.
WHOLE = tl.constexpr(2.0**23)
INFINITY_BITS = tl.constexpr(0x7F800000)
LARGEST_UNSCALED = tl.constexpr(_global_scale.LARGEST_UNSCALED)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _encode_e2m1(values: tl.tensor) -> tl.tensor:
    """The levels are 0.5 apart up to 2, 1 apart up to 4, and then 2 apart, so the code is the least of 3 lines."""
    size = tl.minimum(tl.abs(values), 6.0)
    code = tl.minimum(tl.minimum(2 * size + WHOLE, size + (WHOLE + 2)), 0.5 * size + (WHOLE + 4))
    return (_bits(code) & 7) | ((_bits(values) >> 28) & 8)


@triton.jit
def _encode_e4m3(values: tl.tensor) -> tl.tensor:
    """Round values from 0 to 448 to e4m3 bytes. The instruction that does this would need sm_89."""
    carrier = _float(tl.maximum(_bits(values) & INFINITY_BITS, (127 - 6) << 23) + (20 << 23))
    rounded = values + carrier - carrier
    # The factor 2**-120 changes the exponent's bias from fp32's 127 to e4m3's 7.
    return _bits(rounded * _float(tl.cast((127 - 120) << 23, tl.int32))) >> 20


@triton.jit
def _decode_scales(scale_bytes: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    if BLOCK == 32:
        # Byte 0 is 2**-127, a subnormal.
        scales, is_nan = _float(tl.maximum(scale_bytes << 23, 1 << 22)), scale_bytes == 0xFF
    else:
        # Read as fp32, the bits give the value times 2**-120, because the exponents' biases are 127 and 7.
        scales = _float(((scale_bytes & 0x7F) << 20) | (scale_bytes >> 7 << 31)) * 2.0**120
        is_nan = (scale_bytes & 0x7F) == 0x7F
    return tl.where(is_nan, float("nan"), scales)


@triton.jit
def _rows_and_blocks(ROW_BLOCKS: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    ROW_PROGRAMS: tl.constexpr = triton.cdiv(ROW_BLOCKS, BLOCKS)
    rows = (tl.program_id(0) // ROW_PROGRAMS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    return rows, (tl.program_id(0) % ROW_PROGRAMS).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[None, :, None]


@triton.jit
def _scale_offset(row: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr, TILE_ROWS: tl.constexpr) -> tl.tensor:
    if TILE_ROWS == 1:
        offset = row * COLUMNS + column
    else:
        in_tile = row % 32 * 16 + row % 128 // 32 * 4 if TILE_ROWS == 128 else row % TILE_ROWS * 4
        offset = (row // TILE_ROWS * triton.cdiv(COLUMNS, 4) + column // 4) * (TILE_ROWS * 4) + in_tile + column % 4
    return offset


@triton.jit(do_not_specialize=["n_rows", "n_padded_rows"])
def fp4_quantize_kernel(
    values_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_padded_rows: tl.tensor,
    strides: tl.tuple,
    ROW_BLOCKS: tl.constexpr,
    PADDED_ROW_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    INVERTED: tl.constexpr,
    DEFAULT_SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row, block = _rows_and_blocks(PADDED_ROW_BLOCKS, ROWS, BLOCKS)
    live = (row < n_rows) & (block < ROW_BLOCKS)
    column = block * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    values = tl.load(values_ptr + row * strides[0] + column * strides[1], live, 0.0).to(tl.float32)
    # A maximum of floats would skip NaN. As an integer, NaN is larger than every number.
    largest = tl.max(_bits(values) & 0x7FFFFFFF, 2, keep_dims=True)
    finite = largest < INFINITY_BITS

    if BLOCK == 32:
        # Round largest / 6 up to a power of two. A mantissa above 1.5 carries into the exponent, and 6 is 1.5 * 2**2.
        exponent = (tl.minimum(largest, INFINITY_BITS) + 0x3FFFFF) >> 23
        scale_bytes = tl.where(finite, tl.maximum(exponent - 2, 0), 0xFF)
        scaled = values * _float((254 - scale_bytes) << 23)
        has_codes = finite & (largest > 0)
    else:
        factor = tl.div_rn(1.0, tl.load(global_scale_ptr)) if INVERTED else tl.load(global_scale_ptr)
        wanted = tl.where(largest > 0, tl.div_rn(tl.abs(_float(largest) * factor), 6.0), 0.0)  # 0 * inf is NaN.
        # Only a caller who chose the global scale has agreed to clipping. A scale of 0 or infinity loses every value.
        fits = _float(largest) <= LARGEST_UNSCALED if DEFAULT_SCALE else finite
        usable = (tl.abs(factor) > 0) & (tl.abs(factor) < float("inf"))
        scale_bytes = tl.where(fits & (usable | (largest == 0)), _encode_e4m3(tl.minimum(wanted, 448.0)), 0x7F)
        scales = _decode_scales(scale_bytes, BLOCK)
        scaled = tl.div_rn(values * factor, scales)  # A reciprocal would round some ties the wrong way.
        has_codes = scales > 0

    even, odd = _encode_e2m1(scaled).reshape(ROWS, BLOCKS, BLOCK // 2, 2).split()
    byte = (row * ROW_BLOCKS + block) * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, None, :]
    tl.store(codes_ptr + byte, tl.where(has_codes, even | (odd << 4), 0), live)
    in_padded = (row < n_padded_rows) & (block < PADDED_ROW_BLOCKS)
    tl.store(scales_ptr + _scale_offset(row, block, ROW_BLOCKS, TILE_ROWS), tl.where(live, scale_bytes, 0), in_padded)


@triton.jit(do_not_specialize=["n_rows"])
def fp4_dequantize_kernel(
    values_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    n_rows: tl.tensor,
    strides: tl.tuple,
    scale_stride: tl.tensor,
    ROW_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row, block = _rows_and_blocks(ROW_BLOCKS, ROWS, BLOCKS)
    live = (row < n_rows) & (block < ROW_BLOCKS)
    byte = block * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, None, :]
    pairs = tl.load(codes_ptr + row * strides[0] + byte * strides[1], live, 0).to(tl.int32)
    scale_bytes = tl.load(scales_ptr + _scale_offset(row, block, ROW_BLOCKS, TILE_ROWS) * scale_stride, live, 0)
    scales = _decode_scales(scale_bytes.to(tl.int32), BLOCK)
    if global_scale_ptr is not None:
        scales *= tl.load(global_scale_ptr)
    codes = tl.join(pairs, pairs >> 4).reshape(ROWS, BLOCKS, BLOCK)
    values = _float(((codes & 7) << 22) | ((codes & 8) << 28)) * 2.0**126 * scales
    tl.store(values_ptr + (row * ROW_BLOCKS + block) * BLOCK + tl.arange(0, BLOCK)[None, None, :], values, live)


def plan_quantize(values: Tensor, block: int, tile_rows: int, inverted: bool, default_scale: bool) -> Plan:
    padded_rows, padded_blocks = padded(values.shape[0], values.shape[1] // block, tile_rows)
    return _bind(
        fp4_quantize_kernel,
        values,
        (padded_rows, padded_blocks),
        block,
        n_padded_rows=padded_rows,
        strides=values.stride(),
        PADDED_ROW_BLOCKS=padded_blocks,
        TILE_ROWS=tile_rows,
        INVERTED=inverted,
        DEFAULT_SCALE=default_scale,
    )


def plan_dequantize(values: Tensor, codes: Tensor, scales: Tensor, block: int, tile_rows: int) -> Plan:
    covered = (values.shape[0], values.shape[1] // block)
    strides = {"strides": codes.stride(), "scale_stride": scales.stride(0)}
    return _bind(fp4_dequantize_kernel, values, covered, block, **strides, TILE_ROWS=tile_rows)


def _bind(kernel: object, values: Tensor, covered: tuple[int, int], block: int, **fixed: object) -> Plan:
    rows, blocks = ROWS if planned_card(values.device) else INTERPRETED_ROWS, COLUMNS // block
    programs = triton.cdiv(covered[0], rows) * triton.cdiv(covered[1], blocks)
    check_grid("the matrix", programs)
    sizes = {"ROW_BLOCKS": values.shape[1] // block, "BLOCK": block, "ROWS": rows, "BLOCKS": blocks}
    return bind(kernel, values.device, (programs,), n_rows=values.shape[0], **sizes, **fixed, num_stages=1)
