"""Quantise to MXFP4 or NVFP4, and back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kernellib.ops._checks import FLOAT_TYPES, TensorChecks, check_is_tensor
from kernellib.ops._launch.operation import Operation, Plan, do_nothing
from kernellib.ops.fp4 import _global_scale, _reference
from kernellib.ops.fp4._layout import (
    TILE_ROWS,
    SfLayout,
    check_scale_block,
    is_padded_by_expert,
    padded,
    uses_reference,
)

SCALE_BYTE_TYPES = {16: (torch.uint8, torch.float8_e4m3fn), 32: (torch.uint8, torch.float8_e8m0fnu)}


class Tensors(NamedTuple):
    values: Tensor
    codes: Tensor
    scales: Tensor  # Flat.
    global_scale: Tensor | None


class Options(NamedTuple):
    block: int  # 32 is MXFP4, and 16 is NVFP4.
    tile_rows: int  # 128, 8, or 1 for the linear layout.
    inverted: bool = False
    # The caller gave no global scale, and so did not choose to clip.
    default_scale: bool = False


def fp4_quantize(
    input: Tensor,
    global_scale: Tensor | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    nvfp4_4over6: None = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns uint8 codes [..., N / 2], the even element in the low nibble, and uint8 scales.

    The scales are [Mp, Kp] in a tiled layout, with zeros as padding, or else [M, K]. K is N / sf_vec_size, and M counts
    the rows of all leading dimensions together, so view a stack's linear scales as [E, -1, K] before a layout function.
    A block of zeros gets the scale byte 0, and one with a NaN or an infinity the NaN scale. So does a block that the
    default global scale cannot serve, or any under a global scale of 0 or infinity; `kernellib.checked()` raises then.

    Args:
        input: [..., M, N] in fp32, fp16 or bf16. Blocks run along the last dimension, whatever the strides.
        global_scale: NVFP4's one fp32 number, usually 448 * 6 / input.abs().max().float(). MXFP4 ignores it.
        sf_vec_size, sf_use_ue8m0: 16 and False for NVFP4, or 32 and True for MXFP4.
        is_global_scale_inversed: `global_scale` holds the reciprocal.
        enable_pdl, batch_invariant: without effect. Given a global scale, no row's result depends on its batch.
        backend: "auto" or "cuda", which are the same. `kernellib.backend` picks the back end.
        nvfp4_4over6: only None is supported.
    """
    if backend not in ("auto", "cuda"):
        raise ValueError(f"backend is {backend!r}; expected 'auto' or 'cuda'. kernellib.backend picks the back end")
    if nvfp4_4over6 is not None:
        raise ValueError(f"nvfp4_4over6 is {nvfp4_4over6!r}, which is not supported; expected None")
    sf_vec_size = _checked_block(sf_vec_size, "sf_use_ue8m0", sf_use_ue8m0, bool(sf_use_ue8m0))
    values = _rows_of("input", input, FLOAT_TYPES, sf_vec_size)
    tile_rows = _tile_rows(is_sf_swizzled_layout, is_sf_8x4_layout)
    rows, width = values.shape
    default_scale = global_scale is None
    if sf_vec_size == 32:
        global_scale = None
    elif global_scale is None:
        global_scale = _global_scale.default_for(values)
    else:
        global_scale = _global_scale.as_one_number("global_scale", global_scale, values.device)
    codes = values.new_empty((rows, width // 2), dtype=torch.uint8)
    shape = padded(rows, width // sf_vec_size, tile_rows)
    scales = values.new_empty(shape[0] * shape[1], dtype=torch.uint8)
    options = (sf_vec_size, tile_rows, bool(is_global_scale_inversed), default_scale and sf_vec_size == 16)
    _quantize((values, codes, scales, global_scale), options)
    return codes.view(*input.shape[:-1], width // 2), scales.view(shape)


def mxfp4_quantize(
    a: Tensor,
    backend: str = "auto",
    enable_pdl: bool | None = None,
    sfLayout: SfLayout = SfLayout.layout_128x4,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """`fp4_quantize` with blocks of 32 and power-of-two scales."""
    _rows_of("a", a, FLOAT_TYPES, 32)
    flags = _layout_flags(sfLayout)
    return fp4_quantize(a, None, 32, True, *flags, False, enable_pdl, backend, batch_invariant=batch_invariant)


def e2m1_and_ufp8sf_scale_to_float(
    e2m1_tensor: Tensor,
    ufp8_scale_tensor: Tensor,
    global_scale_tensor: Tensor | None = None,
    sf_vec_size: int = 16,
    ufp8_type: int = 1,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
) -> Tensor:
    """Decode what `fp4_quantize` returned. The result is fp32 [..., N], on the codes' device.

    Args:
        ufp8_scale_tensor: a stack's tiles may be padded once, [Mp, Kp], or for each expert, [E, Mp, Kp]. Another shape
            is refused where both have as many elements and differ.
        global_scale_tensor: fp32. It multiplies NVFP4 values, so it is the reciprocal of `global_scale`.
        sf_vec_size, ufp8_type: 16 and 1 for NVFP4, or 32 and 0 for MXFP4.
    """
    if ufp8_type not in (0, 1):
        raise ValueError(f"ufp8_type is {ufp8_type!r}; expected 0 for ue8m0 scales, or 1 for e4m3")
    sf_vec_size = _checked_block(sf_vec_size, "ufp8_type", ufp8_type, ufp8_type == 0)
    tile_rows = _tile_rows(is_sf_swizzled_layout, is_sf_8x4_layout)
    names = ("e2m1_tensor", "ufp8_scale_tensor")
    return _decoded(names, e2m1_tensor, ufp8_scale_tensor, global_scale_tensor, sf_vec_size, tile_rows)


def mxfp4_dequantize(a_fp4: Tensor, a_sf: Tensor, sfLayout: SfLayout = SfLayout.layout_128x4) -> Tensor:
    """`e2m1_and_ufp8sf_scale_to_float` for what `mxfp4_quantize` returned: fp32 [..., N], on the codes' device."""
    return _decoded(("a_fp4", "a_sf"), a_fp4, a_sf, None, 32, _tile_rows(*_layout_flags(sfLayout)))


def _decoded(
    names: tuple[str, str], packed: Tensor, scales: Tensor, factor: Tensor | None, block: int, tile_rows: int
) -> Tensor:
    codes = _rows_of(names[0], packed, (torch.uint8, torch.float4_e2m1fn_x2), block // 2).view(torch.uint8)
    rows, width = codes.shape[0], 2 * codes.shape[1]
    check_is_tensor(names[1], scales)
    checks = TensorChecks()
    checks.require(names[0], codes, "M bytes", [torch.uint8])
    checks.require(names[1], flat := scales.flatten(), "scales", SCALE_BYTE_TYPES[block])
    flat, shape = flat.view(torch.uint8), (*packed.shape[:-1], width // block)
    if is_padded_by_expert(names[1], scales, shape, tile_rows):
        flat = _reference.deinterleave(flat, math.prod(shape[:-2]), shape[-2], shape[-1], tile_rows).flatten()
        tile_rows = 1
    if factor is not None:
        factor = None if block == 32 else _global_scale.as_one_number("global_scale_tensor", factor, codes.device)
    values = codes.new_empty((rows, width), dtype=torch.float32)
    _dequantize((values, codes, flat, factor), (block, tile_rows, False, False))
    return values.view(*packed.shape[:-1], width)


def _checked_block(block: int, name: str, given: object, power_of_two_scales: bool) -> int:
    check_scale_block("sf_vec_size", block)
    if power_of_two_scales != (block == 32):
        raise ValueError(
            f"sf_vec_size={block} with {name}={given!r} is not supported; "
            "expected 16 with e4m3 scales (NVFP4), or 32 with ue8m0 scales (MXFP4)"
        )
    return int(block)


def _layout_flags(layout: SfLayout) -> tuple[bool, bool]:
    if layout not in (0, 1, 2):
        raise ValueError(f"sfLayout is {layout!r}; expected SfLayout.layout_128x4, layout_8x4 or layout_linear")
    return layout != SfLayout.layout_linear, layout == SfLayout.layout_8x4


def _tile_rows(swizzled: bool, small_tiles: bool) -> int:
    if small_tiles and not swizzled:
        raise ValueError("is_sf_8x4_layout is True, and is_sf_swizzled_layout False; the 8 x 4 layout needs both")
    return 8 if small_tiles else TILE_ROWS if swizzled else 1


def _rows_of(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], per_block: int) -> Tensor:
    check_is_tensor(name, tensor)
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
    if tensor.ndim < 2 or tensor.shape[-1] % per_block:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [..., M, a multiple of {per_block}]")
    return tensor.flatten(0, -2)


@torch.no_grad()
def _by_reference(call: Tensors, options: Options, decodes: bool) -> None:
    factor = 1.0 if call.global_scale is None else 1 / call.global_scale if options.inverted else call.global_scale
    rows, width = call.values.shape
    if decodes:
        scales = _reference.deinterleave(call.scales, 1, rows, width // options.block, options.tile_rows)[0]
        call.values.copy_(_reference.dequantize(call.codes, scales, options.block, factor))
    else:
        codes, scales = _reference.quantize(call.values, options.block, factor, options.default_scale)
        call.codes.copy_(codes)
        call.scales.copy_(_reference.interleave(scales[None], options.tile_rows))


def _plan(call: Tensors, options: Options, decodes: bool = False) -> Plan:
    if uses_reference(call.values.device):
        return lambda *tensors: _by_reference(Tensors(*tensors), options, decodes)
    from kernellib.ops.fp4 import _quantize_kernel

    if not call.values.numel():
        return do_nothing
    if decodes:
        return _quantize_kernel.plan_dequantize(*call[:3], options.block, options.tile_rows)
    return _quantize_kernel.plan_quantize(call.values, *options)


def _check_global_scale(call: Tensors, options: Options) -> None:
    if call.global_scale is not None:
        _global_scale.check_serves(call.values, call.global_scale, options.inverted, options.default_scale)


_quantize = Operation("fp4_quantize", Tensors, Options, ("codes", "scales"), _plan, _check_global_scale)
_dequantize = Operation(
    "fp4_dequantize", Tensors, Options, ("values",), lambda call, options: _plan(call, options, True), do_nothing
)
