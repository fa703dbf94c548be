"""Scales into the 128 x 4 layout and out of it, with or without the row shuffle."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernellib.ops._checks import check_is_tensor, is_whole
from kernellib.ops._launch.operation import Operation, Plan, do_nothing
from kernellib.ops.fp4 import _reference
from kernellib.ops.fp4._layout import (
    BITS_OF_SIZE,
    check_matrices,
    check_scale_block,
    check_scale_type,
    is_padded_by_expert,
    padded,
    shuffle_block,
    uses_reference,
)

NO_SHUFFLE = 8  # Eight piles of one row each leave the order as it is.


class Tensors(NamedTuple):
    linear: Tensor
    tiled: Tensor


class Options(NamedTuple):
    shuffle_block: int


def block_scale_interleave(unswizzled_sf: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Scales as tiles of 128 rows by 4 columns: flat [E * Mp * Kp], with M and K rounded up to whole tiles.

    Args:
        unswizzled_sf: linear scales [M, K] or [E, M, K], uint8 or bf16, any strides. Each expert is padded with zeros.
        out: flat, contiguous, of exactly that size, and apart from the input.
    """
    check_matrices("unswizzled_sf", unswizzled_sf)
    check_scale_type("unswizzled_sf", unswizzled_sf)
    size = _tiled_size(unswizzled_sf.shape)
    if out is None:
        out = unswizzled_sf.new_empty(size)
    else:
        _check_out(out, unswizzled_sf, size)
    _interleave((unswizzled_sf, out), (NO_SHUFFLE,))
    return out


nvfp4_block_scale_interleave = block_scale_interleave


def shuffle_matrix_sf_a(input_tensor: Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16) -> Tensor:
    """`block_scale_interleave(shuffle_matrix_a(input_tensor, epilogue_tile_m))`, in one pass.

    It takes linear scales. A quantiser's default ones are tiled already, and would be tiled twice. View a stack's as
    [E, M, K] first, or they count as one matrix and are padded once.

    M is a multiple of 32 if `epilogue_tile_m` is one of 128, and else of 16. K is free. The result does not depend on
    `num_elts_per_sf`, which is 16 or 32.
    """
    check_matrices("input_tensor", input_tensor)
    check_scale_type("input_tensor", input_tensor)
    check_scale_block("num_elts_per_sf", num_elts_per_sf)
    block = shuffle_block("input_tensor", input_tensor.shape[-2], epilogue_tile_m)
    tiled = input_tensor.new_empty(_tiled_size(input_tensor.shape))
    _interleave((input_tensor, tiled), (block,))
    return tiled


def block_scale_deinterleave(
    swizzled_sf: Tensor, shape: Sequence[int], *, epilogue_tile_m: int | None = None
) -> Tensor:
    """The inverse of `block_scale_interleave`, or with `epilogue_tile_m` of `shuffle_matrix_sf_a`.

    Args:
        swizzled_sf: what those returned, flat or as [E, Mp, Kp]; or a quantiser's 128 x 4 tiles, in the 2-D shape that
            it gave them. Keep that shape: it tells that a stack was padded as one tall matrix.
        shape: [M, K] or [E, M, K], as before the padding.
    """
    check_is_tensor("swizzled_sf", swizzled_sf)
    check_scale_type("swizzled_sf", swizzled_sf)
    sizes_are_whole = isinstance(shape, Sequence) and all(is_whole(size) and size >= 0 for size in shape)
    if not sizes_are_whole or len(shape) not in (2, 3):
        raise ValueError(f"shape is {shape!r}; expected whole numbers (M, K) or (E, M, K)")
    shape = [int(size) for size in shape]
    block = NO_SHUFFLE if epilogue_tile_m is None else shuffle_block("shape", shape[-2], epilogue_tile_m)
    by_expert = swizzled_sf.shape == (_tiled_size(shape),) or is_padded_by_expert("swizzled_sf", swizzled_sf, shape)
    linear = swizzled_sf.new_empty(shape if by_expert else (math.prod(shape[:-1]), shape[-1]))
    _deinterleave((linear, swizzled_sf.flatten()), (block,))
    return linear.view(shape)


def _tiled_size(shape: Sequence[int]) -> int:
    all_rows, all_columns = padded(shape[-2], shape[-1])
    return math.prod(shape[:-2]) * all_rows * all_columns


def _check_out(out: Tensor, scales: Tensor, size: int) -> None:
    check_is_tensor("out", out)
    if (out.dtype, out.device, out.shape) != (scales.dtype, scales.device, (size,)) or not out.is_contiguous():
        raise ValueError(
            f"out is {out.dtype} {list(out.shape)} with strides {list(out.stride())} on {out.device}; "
            f"expected a contiguous {scales.dtype} [{size}] on {scales.device}"
        )
    if size and not torch.compiler.is_compiling():
        span = 1 + sum((length - 1) * stride for length, stride in zip(scales.shape, scales.stride(), strict=True))
        if -out.nbytes < out.data_ptr() - scales.data_ptr() < span * scales.itemsize:
            raise ValueError("out overlaps unswizzled_sf; expected memory of its own, as this cannot work in place")


def _as_stack_of_bits(call: Tensors) -> tuple[Tensor, Tensor]:
    linear, tiled = (tensor.view(BITS_OF_SIZE[tensor.itemsize]) for tensor in call)
    return linear if linear.ndim == 3 else linear[None], tiled


def _by_reference(call: Tensors, block: int, inverse: bool) -> None:
    linear, tiled = _as_stack_of_bits(call)
    piles = (1, 1) if block == NO_SHUFFLE else (8, block // 8)
    if inverse:
        linear.copy_(_reference.deal_rows(_reference.deinterleave(tiled, *linear.shape), *piles[::-1]))
    else:
        tiled.copy_(_reference.interleave(_reference.deal_rows(linear, *piles)))


def _plan(call: Tensors, options: Options, inverse: bool = False) -> Plan:
    if uses_reference(call.linear.device):
        return lambda *tensors: _by_reference(Tensors(*tensors), options.shuffle_block, inverse)
    from kernellib.ops.fp4 import _interleave_kernel

    return _interleave_kernel.plan(*call, options.shuffle_block, inverse) if call.linear.numel() else do_nothing


# No argument holds indices, so `kernellib.checked()` has nothing to add.
_interleave = Operation("fp4_interleave", Tensors, Options, ("tiled",), _plan, do_nothing)
_deinterleave = Operation(
    "fp4_deinterleave", Tensors, Options, ("linear",), lambda call, options: _plan(call, options, True), do_nothing
)
