"""Production sizes, graphs and torch.compile."""

import pytest
import torch

import kernellib
from kernellib.bench.timing import extra_bytes
from kernellib.incidents.gdn.overflow import allocate
from kernellib.incidents.moe.models import MODELS
from kernellib.ops import moe
from kernellib.ops.moe._kernel import moe_topk_kernel
from tests.ops.moe.calls import assert_routes_rightly, assert_same, every_backend, every_kernel, running

DEEPSEEK = MODELS["DeepSeek-V3"]


@every_kernel
def test_rows_past_32_bit_offsets(way, device):
    """The stride fits int32, and its product with the row does not."""
    logits, bias = DEEPSEEK.random_inputs(5, torch.bfloat16, device)
    far_apart = allocate(2**32 + 256, torch.bfloat16, device).as_strided((5, 256), (2**30, 1))
    with running(way):
        assert_routes_rightly(DEEPSEEK, far_apart.copy_(logits), bias)


@pytest.mark.gpu(gigabytes=8)
@pytest.mark.parametrize("model", ["Qwen3.5-35B-A3B", "DeepSeek-V3"])
def test_more_than_2_31_logits(model):
    """A prime number of rows, repeated, so that a row read from 2**23 rows away would differ."""
    period, repeats = 2053, 4090
    logits, bias = MODELS[model].random_inputs(period, torch.bfloat16, "cuda")
    assert logits.numel() * (repeats - 1) > 2**31
    assert_routes_rightly(MODELS[model], logits[:64], bias)
    results = MODELS[model].route(logits.repeat(repeats, 1), bias)
    assert_same([result[-period:][:64] for result in results], MODELS[model].route(logits[:64], bias))
    assert all((result.view(repeats, period, -1) == result[:period]).all() for result in results)


def step(logits, bias):
    return *DEEPSEEK.route(logits, bias), *moe.fused_topk(logits, logits, 4, False)


def assert_step(results, logits, bias):
    expected = step(logits.cpu(), bias.cpu())
    assert_same(results[:2], expected[:2])
    assert_same(results[2:], expected[2:])
    assert torch.equal(results[4].cpu(), expected[4])


@every_backend
def test_torch_compile_traces_routing(backend, device):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for tokens in (3, 7):
        inputs = DEEPSEEK.random_inputs(tokens, device=device)
        with kernellib.backend(backend):
            results = compiled(*inputs)
        assert_step(results, *inputs)


@pytest.mark.gpu
def test_graph_replay_waits_for_the_kernel_that_writes_the_logits():
    source, bias = DEEPSEEK.random_inputs(64, device="cuda")
    logits = torch.empty_like(source)
    step(source, bias)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(torch.neg(source, out=logits), bias)
    for _ in range(3):
        source.copy_(source.roll(1, 0))
        graph.replay()
        assert_step(results, -source, bias)


@pytest.mark.gpu
def test_any_batch_needs_no_scratch_and_one_of_two_kernels():
    logits, _ = MODELS["Qwen1.5-MoE-A2.7B"].random_inputs(8192, device="cuda")
    assert extra_bytes(lambda: moe.moe_fused_topk(logits, 4, True)) == 2 * 8192 * 4 * 4
    moe.moe_fused_topk(logits[:2], 4, True)
    kernels = len(moe_topk_kernel.device_caches[0][0])
    for tokens in (1, 16, 17, 2048, 5001):
        moe.moe_fused_topk(logits[:tokens], 4, True)
    assert len(moe_topk_kernel.device_caches[0][0]) == kernels
