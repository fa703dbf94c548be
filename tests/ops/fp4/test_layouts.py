import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernellib
from kernellib.ops import fp4
from tests.ops.fp4.calls import assert_same_bits, every_backend, golden, random_scales, source_rows, tiled_by_formula

DTYPES = st.sampled_from([torch.uint8, torch.bfloat16])


@every_backend
@pytest.mark.parametrize("shape", ["256x90", "128x1", "128x4", "130x7"])
def test_golden_layouts(backend, device, shape):
    data = golden("scale_shuffle", device)
    scales = data[f"sf_{shape}"]
    with kernellib.backend(backend):
        assert_same_bits(fp4.block_scale_interleave(scales), data[f"interleave_{shape}"])
        assert_same_bits(fp4.block_scale_deinterleave(data[f"interleave_{shape}"], scales.shape), scales)
        for tile in () if shape == "130x7" else (128, 64):
            assert_same_bits(fp4.shuffle_matrix_sf_a(scales, tile), data[f"shuffle_sf_{shape}_tile{tile}"])


@pytest.mark.parametrize("tile", [128, 64])
@pytest.mark.parametrize("indices", [fp4.get_shuffle_matrix_a_row_indices, fp4.get_shuffle_matrix_sf_a_row_indices])
def test_golden_row_indices_are_on_the_cpu(indices, tile):
    with torch.device("meta"):
        result = indices(torch.empty(128, 90, dtype=torch.uint8), tile)
    assert_same_bits(result, golden("scale_shuffle")[f"rows_m128_tile{tile}"])


# Above 128 columns, several programs share a row.
@every_backend
@settings(max_examples=20)
@given(st.integers(0, 3), st.integers(0, 300), st.integers(0, 140), DTYPES)
def test_any_interleave_and_back(backend, device, experts, rows, columns, dtype):
    scales = random_scales((experts, rows, columns), dtype, device)
    expected = tiled_by_formula(scales)
    out = torch.ones_like(expected, device=device)
    with kernellib.backend(backend):
        assert fp4.nvfp4_block_scale_interleave(scales, out=out) is out
        assert_same_bits(out, expected)
        assert_same_bits(fp4.block_scale_deinterleave(out, scales.shape), scales)


@every_backend
@settings(max_examples=20)
@given(st.integers(1, 3), st.integers(0, 11), st.integers(1, 140), st.sampled_from([16, 64, 128, 256]), DTYPES)
def test_any_shuffle_and_back(backend, device, experts, blocks, columns, tile, dtype):
    rows = blocks * (16 if tile % 128 else 32)
    scales = random_scales((experts, rows, columns), dtype, device)
    with kernellib.backend(backend):
        tiled = fp4.shuffle_matrix_sf_a(scales, tile)
        assert_same_bits(tiled, tiled_by_formula(scales[:, source_rows(rows, tile)]))
        assert_same_bits(fp4.block_scale_deinterleave(tiled, scales.shape, epilogue_tile_m=tile), scales)


@every_backend
@pytest.mark.parametrize(("rows", "size"), [(5760, 529_920), (2880, 270_848)])
def test_both_gpt_oss_matrices_load(backend, device, rows, size):
    scales = random_scales((rows, 90), device=device)
    with kernellib.backend(backend):
        tiled = fp4.shuffle_matrix_sf_a(scales, 128, num_elts_per_sf=32)
    assert tiled.shape == (size,)
    assert_same_bits(tiled, tiled_by_formula(scales[fp4.get_shuffle_matrix_sf_a_row_indices(scales, 128)]))


VIEWS = {
    "rows of 25 words": lambda wide: wide[:, :32, :96],
    "odd start": lambda wide: wide[:, :32, 1:9],
    "even start": lambda wide: wide[:, 1:33, 2:10],
    "every other column": lambda wide: wide[:, :32, ::2],
    "transposed": lambda wide: wide[:, :, :32].mT,
    "one expert repeated": lambda wide: wide[:1, :32].expand(3, 32, 100),
}


@every_backend
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16], ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_views_of_scales(backend, device, dtype, view):
    scales = VIEWS[view](random_scales((2, 40, 100), dtype, device))
    with kernellib.backend(backend):
        assert_same_bits(fp4.shuffle_matrix_sf_a(scales, 128), tiled_by_formula(scales[:, source_rows(32, 128)]))


@every_backend
def test_views_of_tiles(backend, device):
    scales, buffer = random_scales((5, 3), device=device), torch.full((514,), 7, dtype=torch.uint8, device=device)
    with kernellib.backend(backend):
        out = fp4.block_scale_interleave(scales, out=buffer[1:-1])
        assert_same_bits(out, tiled_by_formula(scales))
        assert buffer[0] == buffer[-1] == 7
        for tiled in (out, out.view(128, 4), out.repeat_interleave(2)[::2]):
            assert_same_bits(fp4.block_scale_deinterleave(tiled, (5, 3)), scales)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.bfloat16, torch.int64], ids=str)
def test_row_orders_of_weights(device, dtype):
    bits = random_scales((2, 96, 16), device=device)
    halves = [r // 2 + r % 2 * 48 for r in range(96)]
    assert fp4.get_reorder_rows_for_gated_act_gemm_row_indices(bits[0]).tolist() == halves
    assert torch.equal(fp4.reorder_rows_for_gated_act_gemm(bits.view(dtype)).view(torch.uint8), bits[:, halves])
    for tile in (64, 128):
        shuffled = fp4.shuffle_matrix_a(bits[1].view(dtype), tile)
        assert shuffled.dtype == dtype
        assert torch.equal(shuffled.view(torch.uint8), bits[1, source_rows(96, tile)])


def test_row_orders_of_strided_and_empty_weights():
    weights = torch.randn(5, 32).T
    assert torch.equal(fp4.shuffle_matrix_a(weights, 128), weights[source_rows(32, 128)])
    for empty in (torch.empty(0, 4), torch.empty(32, 0)):
        assert fp4.shuffle_matrix_a(empty, 128).shape == fp4.reorder_rows_for_gated_act_gemm(empty).shape == empty.shape
