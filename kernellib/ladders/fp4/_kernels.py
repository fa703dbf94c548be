"""The teaching rungs of the FP4 ladder. They take a contiguous stack of scales, with at most 128 in a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernellib.ops.fp4._layout import padded

LANES = tl.constexpr(1024)


@triton.jit
def source_row(row: tl.tensor) -> tl.tensor:
    """The row that the shuffle moves to this one."""
    return row // 32 * 32 + row % 8 * 4 + row % 32 // 8


@triton.jit
def shuffle_kernel(scales_ptr: tl.tensor, shuffled_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> None:
    place, start = tl.program_id(0) * LANES + tl.arange(0, LANES), tl.program_id(1).to(tl.int64) * rows * columns
    row, column = place // columns, place % columns
    scales = tl.load(scales_ptr + start + source_row(row) * columns + column, row < rows)
    tl.store(shuffled_ptr + start + place, scales, row < rows)


@triton.jit
def scatter_kernel(
    scales_ptr: tl.tensor, tiled_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor, SHUFFLE: tl.constexpr
) -> None:
    all_rows, all_columns = tl.cdiv(rows, 128) * 128, tl.cdiv(columns, 4) * 4
    place, expert = tl.program_id(0) * LANES + tl.arange(0, LANES), tl.program_id(1).to(tl.int64)
    row, column = place // all_columns, place % all_columns
    source = source_row(row) if SHUFFLE else row
    scales = tl.load(scales_ptr + (expert * rows + source) * columns + column, (row < rows) & (column < columns), 0)
    offset = row // 128 * 128 * all_columns + column // 4 * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    tl.store(tiled_ptr + expert * all_rows * all_columns + offset, scales, row < all_rows)


@triton.jit
def band_kernel(scales_ptr: tl.tensor, tiled_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> None:
    all_rows, all_columns = tl.cdiv(rows, 128) * 128, tl.cdiv(columns, 4) * 4
    first_row, expert = tl.program_id(0) * 128, tl.program_id(1).to(tl.int64)
    row, column = first_row + tl.arange(0, 128)[:, None], tl.arange(0, 128)[None, :]
    source = source_row(row)
    band_ptr = scales_ptr + (expert * rows + source) * columns + column
    scales = tl.load(band_ptr, (row < rows) & (column < columns), 0)
    # The axes are: quarter of the band, row in the quarter, tile, column in the tile.
    tiles = scales.reshape(4, 32, 32, 4).permute(2, 1, 0, 3).reshape(128 * 128)
    place = tl.arange(0, 128 * 128)
    tl.store(tiled_ptr + (expert * all_rows + first_row) * all_columns + place, tiles, place < 128 * all_columns)


def tiles_for(scales: Tensor) -> Tensor:
    return scales.new_empty(len(scales), *padded(scales.shape[1], scales.shape[2]))


def launch_two_passes(scales: Tensor) -> list[Tensor]:
    (experts, rows, columns), tiled = scales.shape, tiles_for(scales)
    shuffled = torch.empty_like(scales)
    shuffle_kernel[triton.cdiv(rows * columns, LANES.value), experts](scales, shuffled, rows, columns)
    scatter_kernel[triton.cdiv(tiled[0].numel(), LANES.value), experts](shuffled, tiled, rows, columns, SHUFFLE=False)
    return [tiled.flatten()]


def launch_one_pass(scales: Tensor) -> list[Tensor]:
    (experts, rows, columns), tiled = scales.shape, tiles_for(scales)
    scatter_kernel[triton.cdiv(tiled[0].numel(), LANES.value), experts](scales, tiled, rows, columns, SHUFFLE=True)
    return [tiled.flatten()]


def launch_bands(scales: Tensor) -> list[Tensor]:
    (experts, rows, columns), tiled = scales.shape, tiles_for(scales)
    band_kernel[triton.cdiv(rows, 128), experts](scales, tiled, rows, columns, num_warps=8)
    return [tiled.flatten()]
