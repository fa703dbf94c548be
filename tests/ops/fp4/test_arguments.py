from functools import partial

import numpy as np
import pytest
import torch

import kernellib
from kernellib.ops import fp4
from tests.ops.fp4.calls import assert_same_bits, every_backend, random_scales

SCALES, VALUES = torch.ones(32, 6, dtype=torch.uint8), torch.ones(4, 64)
CODES, TILED = torch.ones(4, 32, dtype=torch.uint8), torch.ones(128, 4, dtype=torch.uint8)
quantize, decode = partial(fp4.fp4_quantize, VALUES), partial(fp4.e2m1_and_ufp8sf_scale_to_float, CODES)

BAD_CALLS = {
    "unswizzled_sf is None": lambda: fp4.block_scale_interleave(None),
    r"unswizzled_sf has shape \[6\]": lambda: fp4.block_scale_interleave(SCALES[0]),
    r"as \.view\(torch.uint8\)": lambda: fp4.block_scale_interleave(SCALES.view(torch.float8_e4m3fn)),
    "expected a CUDA device or the CPU": lambda: fp4.block_scale_interleave(SCALES.to("meta")),
    "has 16 rows; expected a multiple of 32": lambda: fp4.shuffle_matrix_sf_a(SCALES[:16], 128),
    "has 8 rows; expected a multiple of 16": lambda: fp4.shuffle_matrix_a(SCALES[:8], 64),
    "epilogue_tile_m is 0": lambda: fp4.get_shuffle_matrix_a_row_indices(SCALES, 0),
    "epilogue_tile_m is 128.0": lambda: fp4.shuffle_matrix_sf_a(SCALES, 128.0),
    "num_elts_per_sf is 8": lambda: fp4.shuffle_matrix_sf_a(SCALES, 128, 8),
    "input_tensor has dtype torch.float32": lambda: fp4.get_shuffle_matrix_sf_a_row_indices(SCALES.float(), 128),
    "x has 3 rows": lambda: fp4.get_reorder_rows_for_gated_act_gemm_row_indices(SCALES[:3]),
    r"expected 1,024, since scales of shape \[32, 6\] take \[128, 8\]": lambda: fp4.block_scale_deinterleave(
        SCALES, (32, 6)
    ),
    r"has 512 elements; expected 1,024, .* take \[128, 8\] in": lambda: fp4.block_scale_deinterleave(TILED, (128, 8)),
    r"is neither .* \[3, 128, 4\] if each expert was padded.* \[256, 4\]": lambda: fp4.block_scale_deinterleave(
        TILED, (3, 64, 4)
    ),
    "shape is 512": lambda: fp4.block_scale_deinterleave(TILED, 512),
    r"shape is \(-1, 4\)": lambda: fp4.block_scale_deinterleave(TILED, (-1, 4)),
    "shape has 100 rows": lambda: fp4.block_scale_deinterleave(TILED, (100, 4), epilogue_tile_m=128),
    "input has dtype torch.float64": lambda: fp4.fp4_quantize(VALUES.double()),
    r"input has shape \[64\]": lambda: fp4.fp4_quantize(VALUES[0]),
    r"a has shape \[4, 48\]; expected \[\.\.\., M, a multiple of 32\]": lambda: fp4.mxfp4_quantize(VALUES[:, :48]),
    "sfLayout is 'linear'": lambda: fp4.mxfp4_quantize(VALUES, sfLayout="linear"),
    "global_scale is a float": lambda: quantize(2.0),
    r"global_scale is torch.float32 \[4\]": lambda: quantize(torch.ones(4)),
    r"global_scale is torch.float16 .*\.float\(\)": lambda: quantize(448 * 6 / VALUES.half().max()),
    "global_scale_tensor is torch.bfloat16": lambda: decode(TILED, torch.ones(1).bfloat16()),
    "sf_vec_size is 64": lambda: quantize(sf_vec_size=64),
    "sf_vec_size=32 with sf_use_ue8m0=False": lambda: quantize(sf_vec_size=32),
    "the 8 x 4 layout needs both": lambda: quantize(is_sf_swizzled_layout=False, is_sf_8x4_layout=True),
    "^backend is 'cute-dsl'; expected 'auto' or 'cuda'": lambda: quantize(backend="cute-dsl"),
    "^nvfp4_4over6 is .* not supported": lambda: quantize(nvfp4_4over6=object()),
    "epilogue_tile_m is True": lambda: fp4.shuffle_matrix_a(SCALES, True),
    "ufp8_type is 2": lambda: decode(TILED, ufp8_type=2),
    "sf_vec_size=16 with ufp8_type=0": lambda: decode(TILED, ufp8_type=0),
    "ufp8_scale_tensor has 16 elements; expected 512": lambda: decode(TILED[:4]),
    "ufp8_scale_tensor is on meta": lambda: decode(TILED.to("meta")),
    "a_sf has dtype torch.float8_e4m3fn": lambda: fp4.mxfp4_dequantize(CODES, TILED.view(torch.float8_e4m3fn)),
}


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments(backend, message):
    with kernellib.backend(backend), pytest.raises(ValueError, match=message):
        BAD_CALLS[message]()


@pytest.mark.parametrize(
    "view", [lambda x: x[:192], lambda x: x[:1024].view(128, 8), lambda x: x[::2], lambda x: x.view(torch.bfloat16)]
)
def test_an_out_that_does_not_fit_is_left_alone(view):
    buffer = torch.zeros(2048, dtype=torch.uint8)
    with pytest.raises(ValueError, match=r"expected a contiguous torch.uint8 \[1024\]"):
        fp4.block_scale_interleave(SCALES, out=view(buffer))
    assert not buffer.any()


def test_out_may_touch_the_input_but_not_overlap_it():
    buffer = torch.zeros(1536, dtype=torch.uint8)
    scales = buffer[512:1024].view(128, 4)
    for start in (0, 1024):
        fp4.block_scale_interleave(scales, out=buffer[start : start + 512])
    for start in (1, 512, 1023):
        with pytest.raises(ValueError, match="out overlaps unswizzled_sf"):
            fp4.block_scale_interleave(scales, out=buffer[start : start + 512])


def test_there_is_no_cute_kernel():
    with kernellib.backend("cute"), pytest.raises(ValueError, match="'cute' back end"):
        fp4.block_scale_interleave(SCALES)


@pytest.mark.parametrize("function", [fp4.fp4_quantize, fp4.mxfp4_quantize])
@pytest.mark.parametrize("option", [{"backend": "cuda"}, {"batch_invariant": True}, {"enable_pdl": True}], ids=str)
def test_options_that_change_nothing(function, option):
    for result, expected in zip(function(VALUES, **option), function(VALUES), strict=True):
        assert_same_bits(result, expected)


@every_backend
def test_numpy_integers(backend, device):
    scales, values = random_scales((32, 6), device=device), torch.full((4, 64), 3.0, device=device)
    tile, block = np.int64(128), np.int32(16)
    with kernellib.backend(backend):
        tiled = fp4.shuffle_matrix_sf_a(scales, tile, block)
        assert_same_bits(tiled, fp4.shuffle_matrix_sf_a(scales, 128))
        assert_same_bits(fp4.block_scale_deinterleave(tiled, (np.int8(32), np.int8(6)), epilogue_tile_m=tile), scales)
        assert_same_bits(
            fp4.e2m1_and_ufp8sf_scale_to_float(*fp4.fp4_quantize(values, None, block), None, block), values
        )
