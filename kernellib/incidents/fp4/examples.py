"""Scales and weights that are small enough to follow by hand, and the cases that take them through the kernels."""

import math

import torch
from torch import Tensor

import kernellib
from kernellib.incidents.fp4.padding import EPILOGUE_TILE
from kernellib.ops import fp4

# Under a scale of 1/4, the fourth, fifth and seventh of these lie exactly between two codes.
WEIGHTS = (1.3, -0.3, 0.05, 0.625, -0.875, 0.4, 1.25, -0.7)
GLOBAL_SCALE = 1024.0


def labelled_scales() -> Tensor:
    """96 x 10 bytes that say where they come from. In hexadecimal, row 37 reads 37 C1 37 C3 ... 37 C9."""
    row, column = torch.arange(96)[:, None], torch.arange(10)
    return torch.where(column % 2 == 0, row // 10 * 16 + row % 10, 0xC0 + column).byte()


def shuffle_and_back() -> tuple[Tensor, Tensor]:
    scales = labelled_scales().cuda()
    tiled = fp4.shuffle_matrix_sf_a(scales, EPILOGUE_TILE)
    return tiled, fp4.block_scale_deinterleave(tiled, scales.shape, epilogue_tile_m=EPILOGUE_TILE)


def four_rows() -> Tensor:
    """Rows of 32 that start with: the example, a quarter more than it, zeros, and the example with a NaN."""
    weights = torch.zeros(4, 32)
    weights[[0, 1, 3], : len(WEIGHTS)] = torch.tensor(WEIGHTS) * torch.tensor([[1], [1.25], [1]])
    weights[3, 2] = math.nan
    return weights


def mxfp4_and_back() -> Tensor:
    return fp4.mxfp4_dequantize(*fp4.mxfp4_quantize(four_rows().cuda()))


def nvfp4() -> tuple[Tensor, Tensor]:
    return fp4.fp4_quantize(four_rows().cuda(), torch.tensor(GLOBAL_SCALE, device="cuda"))


def nvfp4_outcome(weights: Tensor, global_scale: Tensor | None) -> dict[str, str]:
    """A row for a table: what becomes of the weights in NVFP4, and whether `kernellib.checked()` refuses them."""
    inverse = None if global_scale is None else 1 / global_scale
    decoded = fp4.e2m1_and_ufp8sf_scale_to_float(*fp4.fp4_quantize(weights, global_scale), inverse)
    lost, error = decoded.isnan().float().mean(), (decoded - weights).norm() / weights.norm()
    result = f"{lost:.0%} of the values are NaN" if lost else f"a relative error of {error:.1%}"
    try:
        with kernellib.checked():
            fp4.fp4_quantize(weights, global_scale)
    except ValueError:
        return {"result": result, "kernellib.checked()": "raises"}
    return {"result": result, "kernellib.checked()": "passes"}
