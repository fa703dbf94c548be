import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernellib
from kernellib.ops import fp4
from tests.ops.fp4.calls import assert_same_bits, every_backend, every_kernel, golden, tiled_by_formula

MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
VALUES = torch.tensor([*MAGNITUDES, *(-float(size) for size in MAGNITUDES)])
LINEAR = {"is_sf_swizzled_layout": False}
LAYOUTS = {128: {}, 8: {"is_sf_8x4_layout": True}, 1: LINEAR}
both_formats = pytest.mark.parametrize("block", [16, 32], ids=["nvfp4", "mxfp4"])


def quantize(values, block, global_scale=None, **layout):
    return fp4.fp4_quantize(values, global_scale, block, block == 32, **layout)


def dequantize(codes, scales, block, factor=None, **layout):
    return fp4.e2m1_and_ufp8sf_scale_to_float(codes, scales, factor, block, int(block == 16), **layout)


def unpacked(codes):
    return VALUES[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long().cpu()]


@every_backend
def test_golden_mxfp4(backend, device):
    data = golden("fp4_quantize")
    with kernellib.backend(backend):
        codes, scales = fp4.mxfp4_quantize(data["x"].to(device, torch.bfloat16), sfLayout=fp4.SfLayout.layout_linear)
        decoded = fp4.mxfp4_dequantize(codes, scales, fp4.SfLayout.layout_linear)
    assert torch.equal(unpacked(codes), data["mx_values"])
    assert_same_bits(scales, (data["mx_scales"].log2() + 127).clamp(min=0).byte())
    assert torch.equal(decoded.cpu(), data["mx_values"] * data["mx_scales"].repeat_interleave(32, 1))


@every_backend
def test_golden_nvfp4(backend, device):
    data = golden("fp4_quantize")
    with kernellib.backend(backend):
        codes, scales = fp4.fp4_quantize(data["x"].to(device, torch.bfloat16), data["nv_global_scale"], **LINEAR)
    assert torch.equal(scales.cpu().view(torch.float8_e4m3fn).float(), data["nv_scales"])
    scaled = data["x"] * data["nv_global_scale"] / data["nv_scales"].repeat_interleave(16, 1)
    differing = scaled[unpacked(codes) != data["nv_values"]]
    assert len(differing) <= 1
    assert ((differing.abs() - 1.75).abs() < 1e-6).all()


@every_backend
@pytest.mark.parametrize(("block", "scale"), [(32, 2.0**-9), (16, 1.0), (16, 7.0), (16, 3 * 2.0**-9)])
def test_ties_go_to_the_even_code(backend, device, block, scale):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    values = torch.cat([ties, -ties]).repeat(1, 2) * scale
    with kernellib.backend(backend):
        codes, _ = quantize(values.to(device), block)
    assert codes[0, :8].tolist() == [0x20, 0x42, 0x64, 0x76, 0xA8, 0xCA, 0xEC, 0xFE]


@every_backend
def test_mxfp4_rounds_its_scale_up_and_never_clips(backend, device):
    six = torch.tensor(6.0)
    largest = torch.tensor([6, six.nextafter(six + 1), 3, 0, 1e-45, 6 * 2.0**-127, 7 * 2.0**-127, 3.4e38])
    with kernellib.backend(backend):
        _, scales = quantize(largest[:, None].expand(-1, 32).to(device), 32, **LINEAR)
    assert scales.flatten().tolist() == [127, 128, 126, 0, 0, 0, 1, 253]


@every_kernel
@both_formats
def test_every_bf16_number_as_the_reference_has_it(backend, device, block):
    """In order, so each block's largest differs, and scales go from subnormal to saturated and NaN."""
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(256, 256)
    values = torch.cat([values, values * 3, values.T])
    with kernellib.backend(backend):
        results = quantize(values.to(device), block)
    for result, expected in zip(results, quantize(values, block), strict=True):
        assert_same_bits(result, expected)


@every_backend
@both_formats
def test_every_code_with_every_scale(backend, device, block):
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]).byte().repeat(256, block // 16)
    scales = torch.arange(256).byte().view(torch.float8_e4m3fn if block == 16 else torch.float8_e8m0fnu)[:, None]
    with kernellib.backend(backend):
        decoded = dequantize(codes.to(device).view(torch.float4_e2m1fn_x2), scales.to(device), block, **LINEAR)
    torch.testing.assert_close(decoded.cpu(), unpacked(codes) * scales.float(), atol=0, rtol=0, equal_nan=True)


@every_backend
@both_formats
@settings(max_examples=8)
@given(
    st.integers(1, 140),
    st.integers(1, 19),
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
def test_round_trips(backend, device, block, rows, blocks, tile_rows, dtype):
    values = torch.randn(rows, blocks * block, generator=torch.Generator().manual_seed(rows)).to(dtype)
    global_scale, layout = 448 * 6 / values.float().abs().max(), LAYOUTS[tile_rows]
    expected_codes, linear = quantize(values, block, global_scale, **LINEAR)
    with kernellib.backend(backend):
        codes, scales = quantize(values.to(device), block, global_scale, **layout)
        decoded = dequantize(codes, scales, block, 1 / global_scale, **layout)
        again = dequantize(*quantize(decoded, block, global_scale), block, 1 / global_scale)
    assert_same_bits(codes, expected_codes)
    assert_same_bits(
        scales, linear if tile_rows == 1 else tiled_by_formula(linear, tile_rows).view(-1, (blocks + 3) // 4 * 4)
    )
    # The widest step is from 4 to 6, so no error passes a fifth of its block's largest.
    errors, blocks_of = (decoded.cpu() - values).view(rows, blocks, block), values.float().view(rows, blocks, block)
    assert (errors.abs().amax(2) <= blocks_of.abs().amax(2) * 0.2001).all()
    assert torch.equal(again, decoded)


@every_backend
@both_formats
def test_zeros_and_numbers_that_are_not_finite(backend, device, block):
    values = torch.ones(4, block)
    values[0], values[1, 3], values[2, 5], values[3] = -0.0, torch.nan, -torch.inf, 3
    with kernellib.backend(backend):
        codes, scales = quantize(values.to(device), block, **LINEAR)
        decoded = dequantize(codes, scales, block, **LINEAR)
    assert not codes[:3].any()
    assert scales[0] == 0
    assert decoded[1:3].isnan().all()
    assert decoded[::3].tolist() == [[0] * block, [3] * block]


@every_backend
@pytest.mark.parametrize("weight", [0.0, 2.0**-7], ids=["an infinite global scale", "one beyond fp16"])
def test_the_recipe_for_the_global_scale(backend, device, weight):
    values = torch.full((2, 16), weight, dtype=torch.float16, device=device)
    global_scale = 448 * 6 / values.abs().max().float()
    with kernellib.backend(backend):
        codes, scales = quantize(values, 16, global_scale, **LINEAR)
        decoded = dequantize(codes, scales, 16, 1 / global_scale, **LINEAR)
    assert (codes.unique().item(), scales.unique().item()) == ((0x77, 0x7E) if weight else (0, 0))
    torch.testing.assert_close(decoded, values.float(), atol=0, rtol=1e-6)


@every_backend
def test_the_global_scale(backend, device):
    values, global_scale = torch.randn(3, 32, generator=torch.Generator().manual_seed(0)), torch.tensor([64.0])
    expected = quantize(values * 64, 16)
    with kernellib.backend(backend):
        inverted = quantize(values.to(device), 16, 1 / global_scale, is_global_scale_inversed=True)
        saturated = quantize(torch.full((1, 16), 99.0, device=device), 16, global_scale)
        assert dequantize(*saturated, 16, 1 / global_scale).unique().item() == 448 * 6 / 64
    for result, wanted in zip(inverted, expected, strict=True):
        assert_same_bits(result, wanted)


@every_backend
@pytest.mark.parametrize(
    "view", [lambda x: x[0, :, 1:65], lambda x: x[0, :64].T, lambda x: x[:, :5, :64], lambda x: x[:, :0, :64]]
)
def test_views_stacks_and_no_rows(backend, device, view):
    values = view(torch.randn(2, 70, 66, generator=torch.Generator().manual_seed(0)).to(device))
    expected = fp4.mxfp4_quantize(values.cpu().contiguous().flatten(0, -2))
    with kernellib.backend(backend):
        codes, scales = fp4.mxfp4_quantize(values)
        decoded = fp4.mxfp4_dequantize(*(each.repeat_interleave(2, -1)[..., ::2] for each in (codes, scales)))
    assert_same_bits(codes, expected[0].view(*values.shape[:-1], 32))
    assert_same_bits(scales, expected[1])
    assert_same_bits(decoded, fp4.mxfp4_dequantize(*expected).view(values.shape))


def stack_and_decoded(shape, block, device):
    """Scales that differ from row to row, and what each matrix decodes to by itself."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(*shape, 96, generator=generator) * 2.0 ** torch.randint(
        -4, 5, (*shape, 1), generator=generator
    )
    decoded = [dequantize(*quantize(matrix, block), block) for matrix in values.flatten(0, -3)]
    return values.to(device), torch.stack(decoded).view(values.shape)


# Padded once or by expert, these have as many tiles; different numbers; and the very same ones.
@every_backend
@both_formats
@pytest.mark.parametrize("shape", [(2, 96), (3, 160), (2, 128)], ids=str)
def test_a_stack_padded_once_or_by_expert(backend, device, block, shape):
    values, expected = stack_and_decoded(shape, block, device)
    with kernellib.backend(backend):
        codes, tall = quantize(values, block)
        linear = quantize(values, block, **LINEAR)[1].view(*shape, -1)
        flat = fp4.shuffle_matrix_sf_a(linear, 128)
        by_expert = flat.view(shape[0], -1, tall.shape[1])
        assert_same_bits(dequantize(codes, tall, block), expected)
        assert_same_bits(fp4.block_scale_deinterleave(tall, linear.shape), linear)
        assert_same_bits(fp4.block_scale_deinterleave(by_expert, linear.shape, epilogue_tile_m=128), linear)
        for tiles in [by_expert] if shape == (2, 96) else [by_expert, flat]:
            decoded = dequantize(fp4.shuffle_matrix_a(codes, 128), tiles, block)
            assert_same_bits(decoded, fp4.shuffle_matrix_a(expected, 128))


@pytest.mark.parametrize("tile_rows", [128, 8])
def test_experts_that_were_quantised_one_by_one(tile_rows):
    values, expected = stack_and_decoded((2, 2, 7), 16, "cpu")
    results = [quantize(matrix, 16, **LAYOUTS[tile_rows]) for matrix in values.flatten(0, 1)]
    codes, scales = (torch.stack(each).unflatten(0, (2, 2)) for each in zip(*results, strict=True))
    assert_same_bits(dequantize(codes, scales, 16, **LAYOUTS[tile_rows]), expected)


@pytest.mark.parametrize("shape", [(2, 96, 3), (192, 3)], ids=str)
def test_flat_tiles_that_could_be_padded_either_way_are_refused(shape):
    codes, linear = quantize(torch.ones(2, 96, 96), 32, **LINEAR)
    with pytest.raises(ValueError, match=r"could be either.* \[2, 128, 4\] if each expert.* \[256, 4\] if all rows"):
        fp4.mxfp4_dequantize(codes, fp4.block_scale_interleave(linear.view(shape)))
