"""NVFP4's global scale: the caller's or the default of 1, and the inputs that it cannot serve.

A block's scale is an e4m3 number, so the default serves only a range of magnitudes. Outside it, the result is NaN.
"""

import math

import torch
from torch import Tensor

from kernellib.ops._checks import check_is_tensor

NVFP4_BLOCK = 16
# The largest code is 6 and the largest scale 448. Up to 7 times that, clipping costs no more than rounding 5 to 4 does.
LARGEST_UNSCALED = 7 * 448.0
# The smallest scale is 2**-9, so a block whose largest magnitude is at most this gets the scale 0.
LARGEST_FLUSHED = 6 * 2.0**-10
# Losing this share of the sum of squares is a relative error of 25%. FP4's usual error is about 10%.
MOST_FLUSHED_SHARE = 1 / 16
RECIPE = "448 * 6 / input.abs().max().float()"


def as_one_number(name: str, scale: Tensor, device: torch.device) -> Tensor:
    check_is_tensor(name, scale)
    if scale.numel() != 1 or scale.dtype != torch.float32:
        # In fp16, 448 * 6 / largest is infinite for any largest below 0.041.
        raise ValueError(
            f"{name} is {scale.dtype} {list(scale.shape)}; expected one fp32 number. "
            "Compute it in fp32, from input.abs().max().float()"
        )
    return scale.to(device).view(1)


def default_for(values: Tensor) -> Tensor:
    """1, or NaN if that would round much of the matrix to zero. A few tiny blocks among larger ones are harmless."""
    largest = _block_maxima(values).double()
    flushed = largest.where(largest <= LARGEST_FLUSHED, 0).square().sum()
    return torch.where(flushed > MOST_FLUSHED_SHARE * largest.square().sum(), math.nan, 1.0).float().view(1)


def check_serves(values: Tensor, scale: Tensor, inverted: bool, is_default: bool) -> None:
    """Raise where the quantiser would give finite values a NaN scale. This waits for the device."""
    if not values.numel():
        return
    largest = float(_block_maxima(values).nan_to_num(0, 0).max())
    factor = float(1 / scale if inverted else scale)
    if is_default and (largest > LARGEST_UNSCALED or math.isnan(factor)):
        problem = "too small" if math.isnan(factor) else "too large"
        raise ValueError(
            f"input's largest magnitude is {largest:.4g}, and its values are {problem} for NVFP4 without a global "
            f"scale; pass global_scale={RECIPE}"
        )
    if largest > 0 and not 0 < abs(factor) < math.inf:
        expected = f"the reciprocal of {RECIPE}" if inverted else RECIPE
        raise ValueError(f"global_scale is {float(scale)}; expected a finite number other than 0, such as {expected}")


def _block_maxima(values: Tensor) -> Tensor:
    blocks = values.detach().unflatten(1, (values.shape[1] // NVFP4_BLOCK, NVFP4_BLOCK))
    return torch.linalg.vector_norm(blocks, math.inf, dim=2)
