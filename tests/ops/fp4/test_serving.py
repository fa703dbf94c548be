"""Production sizes, graphs and torch.compile."""

import pytest
import torch

import kernellib
from kernellib.bench.timing import extra_bytes
from kernellib.incidents.gdn.overflow import allocate
from kernellib.ops import fp4
from tests.ops.fp4.calls import (
    assert_same_bits,
    every_backend,
    every_kernel,
    random_scales,
    source_rows,
    tiled_by_formula,
)


@every_kernel
def test_experts_and_rows_past_32_bit_offsets(backend, device):
    """Each stride fits int32, and its product with the index does not."""
    memory = allocate(2**32 + 4096, torch.uint8, device)
    scales = memory.as_strided((5, 32, 7), (2**30, 7, 1)).copy_(random_scales((5, 32, 7)))
    with kernellib.backend(backend):
        assert_same_bits(fp4.block_scale_interleave(scales), tiled_by_formula(scales))
        assert_same_bits(fp4.block_scale_interleave(scales[:, 0]), tiled_by_formula(scales[:, 0]))
        codes, linear = scales.as_strided((5, 16), (2**30, 1)), scales[:, 0, 0]
        decoded = fp4.mxfp4_dequantize(codes, linear, fp4.SfLayout.layout_linear)
    expected = fp4.mxfp4_dequantize(codes.cpu(), linear.cpu(), fp4.SfLayout.layout_linear)
    torch.testing.assert_close(decoded.cpu(), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.gpu(gigabytes=12)
def test_a_stack_of_more_than_2_31_scales():
    stack = torch.randint(1, 256, (4200, 5760, 90), dtype=torch.uint8, device="cuda")
    assert stack.numel() > 2**31
    tiled = fp4.shuffle_matrix_sf_a(stack, 128).view(len(stack), -1)
    # The first, the two that hold offset 2**31 of the output and of the input, and the last.
    for expert in (0, 2**31 // tiled.shape[1], 2**31 // stack.stride(0), -1):
        assert_same_bits(tiled[expert], tiled_by_formula(stack[expert, source_rows(5760, 128)]))
    assert torch.equal(fp4.block_scale_deinterleave(tiled, stack.shape, epilogue_tile_m=128), stack)


@pytest.mark.gpu(gigabytes=20)
def test_quantising_more_than_2_31_weights():
    weights = torch.randn(130, 5760, 2880, dtype=torch.bfloat16, device="cuda")
    assert weights.numel() > 2**31
    codes, scales = fp4.mxfp4_quantize(weights)
    expected = fp4.mxfp4_quantize(weights[-1, -128:].cpu())
    assert_same_bits(codes[-1, -128:], expected[0])
    assert_same_bits(scales[-128:], expected[1])
    assert_same_bits(fp4.mxfp4_dequantize(codes, scales)[-1, -128:], fp4.mxfp4_dequantize(*expected))


def load(weights, global_scale):
    codes, scales = fp4.fp4_quantize(weights, global_scale, is_sf_swizzled_layout=False)
    shuffled = fp4.shuffle_matrix_sf_a(scales, 128)
    recovered = fp4.block_scale_deinterleave(shuffled, scales.shape, epilogue_tile_m=128)
    tiled = fp4.block_scale_interleave(recovered, out=torch.empty_like(shuffled))
    rows = fp4.shuffle_matrix_a(fp4.reorder_rows_for_gated_act_gemm(codes), 128)
    return rows, shuffled, fp4.e2m1_and_ufp8sf_scale_to_float(codes, tiled, global_scale)


def assert_loaded(results, *inputs):
    for result, expected in zip(results, load(*(each.cpu() for each in inputs)), strict=True):
        assert_same_bits(result, expected)


@every_backend
def test_torch_compile_traces_a_load(backend, device):
    torch.compiler.reset()
    torch.manual_seed(0)
    compiled = torch.compile(load, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for rows in (32, 160):
        inputs = torch.randn(rows, 96, device=device), torch.tensor([300.0], device=device)
        with kernellib.backend(backend):
            results = compiled(*inputs)
        assert_loaded(results, *inputs)


def test_torch_compile_tells_the_paddings_apart_as_stacks_change():
    def decode(codes, tall, by_expert):
        linear = fp4.block_scale_deinterleave(tall, (*codes.shape[:2], 3))
        return linear, fp4.mxfp4_dequantize(codes, tall), fp4.mxfp4_dequantize(codes, by_expert)

    torch.compiler.reset()
    compiled = torch.compile(decode, fullgraph=True, backend="aot_eager")
    for experts, rows in [(2, 96), (3, 160), (2, 224), (2, 128)]:
        codes, linear = random_scales((experts, rows, 48)), random_scales((experts, rows, 3)) // 2
        tall, by_expert = tiled_by_formula(linear.view(-1, 3)), tiled_by_formula(linear)
        plain = fp4.mxfp4_dequantize(codes, linear, fp4.SfLayout.layout_linear)
        results = compiled(codes, tall.view(-1, 4), by_expert.view(experts, -1, 4))
        for result, expected in zip(results, (linear, plain, plain), strict=True):
            assert_same_bits(result, expected)


@pytest.mark.gpu
def test_graph_replay_sees_new_weights_and_a_new_global_scale():
    torch.manual_seed(0)
    inputs = torch.randn(160, 96, device="cuda"), torch.tensor([300.0], device="cuda")
    load(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = load(*inputs)
    inputs[0].normal_()
    inputs[1].fill_(77)
    graph.replay()
    assert_loaded(results, *inputs)


@pytest.mark.gpu
def test_a_shuffle_takes_no_memory_beyond_its_output():
    stack = random_scales((3, 2880, 90), device="cuda")
    assert extra_bytes(lambda: fp4.shuffle_matrix_sf_a(stack, 128)) == 3 * 2944 * 92
