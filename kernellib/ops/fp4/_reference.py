"""The layouts as reshapes and the formats as arithmetic, in plain torch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernellib.ops.fp4._global_scale import LARGEST_UNSCALED
from kernellib.ops.fp4._layout import TILE_COLUMNS, TILE_ROWS, padded

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX, E4M3_MAX = 6.0, 448.0
UE8M0_NAN, E4M3_NAN = 0xFF, 0x7F


def deal_rows(matrices: Tensor, piles: int, pile_rows: int) -> Tensor:
    """Cut each block of rows into piles, and take one row from each pile in turn. Swapping the counts undoes it."""
    blocks = matrices.unflatten(-2, (matrices.shape[-2] // (piles * pile_rows), piles, pile_rows))
    return blocks.transpose(-3, -2).clone(memory_format=torch.contiguous_format).view(matrices.shape)


def interleave(scales: Tensor, tile_rows: int = TILE_ROWS) -> Tensor:
    """[E, M, K] as flat tiles. In a tile of 128 rows, rows r, r + 32, r + 64 and r + 96 share 16 places."""
    if tile_rows == 1:
        return scales.flatten()
    experts, rows, columns = scales.shape
    all_rows, all_columns = padded(rows, columns, tile_rows)
    whole = pad(scales, (0, all_columns - columns, 0, all_rows - rows))
    # The axes are: row of tiles, quarter of the tile, row in the quarter, tile in the row, column in the tile.
    tiles = whole.reshape(experts * all_rows // tile_rows, *_quarters(tile_rows), all_columns // 4, TILE_COLUMNS)
    return tiles.transpose(1, 3).flatten()


def deinterleave(tiled: Tensor, experts: int, rows: int, columns: int, tile_rows: int = TILE_ROWS) -> Tensor:
    if tile_rows == 1:
        return tiled.reshape(experts, rows, columns)
    all_rows, all_columns = padded(rows, columns, tile_rows)
    tiles = tiled.reshape(experts * all_rows // tile_rows, all_columns // 4, *_quarters(tile_rows)[::-1], TILE_COLUMNS)
    return tiles.transpose(1, 3).reshape(experts, all_rows, all_columns)[:, :rows, :columns]


def quantize(
    values: Tensor, block: int, global_scale: Tensor | float, default_scale: bool = False
) -> tuple[Tensor, Tensor]:
    """Packed codes [M, N / 2] and scale bytes [M, N / block]: MXFP4 for blocks of 32, and NVFP4 for 16."""
    blocks = values.float().unflatten(1, (values.shape[1] // block, block))
    largest = blocks.abs().amax(2, keepdim=True)
    if block == 32:
        # Rounded up to a power of two. fp64 keeps a quotient just above one from rounding down to it.
        fraction, exponent = (largest.double() / E2M1_MAX).clamp(min=2.0**-127).frexp()
        scale_bytes = (exponent - (fraction == 0.5).int() + 127).where(largest.isfinite(), UE8M0_NAN).byte()
    else:
        blocks = blocks * global_scale
        # A tensor as the divisor, since torch on a GPU multiplies by the rounded reciprocal of a number.
        wanted = (largest * global_scale).abs().where(largest > 0, 0) / largest.new_full((), E2M1_MAX)
        scale_bytes = wanted.clamp(max=E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
        fits = largest <= LARGEST_UNSCALED if default_scale else largest.isfinite()
        usable = (global_scale != 0) & (global_scale > -torch.inf) & (global_scale < torch.inf)
        scale_bytes = scale_bytes.where(fits & ((largest == 0) | usable), E4M3_NAN)
    scales = decode_scales(scale_bytes, block)
    codes = encode(blocks / scales).where((scales > 0) & (largest > 0), 0).flatten(1)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scale_bytes[:, :, 0]


def encode(values: Tensor) -> Tensor:
    """The nearest e2m1 code, with ties to the even one."""
    codes = values.signbit().byte() * 8
    for code in range(1, len(E2M1)):
        midpoint = (E2M1[code - 1] + E2M1[code]) / 2
        codes += values.abs() > midpoint if code % 2 else values.abs() >= midpoint
    return codes


def decode_scales(scale_bytes: Tensor, block: int) -> Tensor:
    return scale_bytes.view(torch.float8_e8m0fnu if block == 32 else torch.float8_e4m3fn).float()


def dequantize(packed: Tensor, scale_bytes: Tensor, block: int, factor: Tensor | float) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
    magnitudes = torch.tensor(E2M1, dtype=torch.float32, device=packed.device)
    values = torch.cat([magnitudes, -magnitudes])[codes.int()]
    return values * (decode_scales(scale_bytes, block) * factor).repeat_interleave(block, 1)


def _quarters(tile_rows: int) -> tuple[int, int]:
    return (4, 32) if tile_rows == TILE_ROWS else (1, tile_rows)
