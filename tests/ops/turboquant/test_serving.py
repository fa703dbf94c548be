"""Production sizes, vLLM's own kernels, graphs and torch.compile."""

import pytest
import torch

import kernellib
from kernellib.incidents.gdn.overflow import allocate
from kernellib.ops.turboquant import TurboQuant, _decode_kernel
from tests.ops.turboquant.calls import (
    assert_decodes_as_reference,
    assert_rows_close,
    every_backend,
    every_kernel,
    every_preset,
    make_requests,
    using,
)

gpu_kernels = pytest.mark.parametrize(
    "backend", [pytest.param(each, marks=pytest.mark.gpu) for each in ("triton", "default")]
)


@every_kernel
@every_preset
def test_a_cache_above_4_gib(backend, device, name):
    """The same tokens in the first blocks, and in those that straddle 2**31 and 2**32 bytes."""
    preset = TurboQuant(name, device=device)
    block_bytes = 16 * 8 * preset.slot_size
    pages = torch.tensor([2**31 // block_bytes, 2**32 // block_bytes, 2**32 // block_bytes + 9], device=device)
    large = allocate((int(pages[-1]) + 1) * block_bytes, torch.uint8, device).view(-1, 16, 8, preset.slot_size)
    if device == "cuda":
        large.zero_()
    key, value = torch.randn(2, 48, 8, 128, device=device).bfloat16()
    query, tokens = torch.randn(1, 16, 128, device=device), torch.arange(48, device=device)
    outputs, small = [], preset.new_cache(3, 16, 8)
    with using(backend):
        for cache, table in [(small, tokens[:3]), (large, pages)]:
            preset.store(key, value, cache, table[tokens // 16] * 16 + tokens % 16)
            outputs.append(preset.decode(query, cache, table[None].int(), tokens[-1:].int() + 1))
    assert small.any(-1).all()
    assert torch.equal(large[pages], small)
    assert torch.equal(*outputs)
    if device == "cuda":
        large[pages] = 0
        assert not large.any()


@gpu_kernels
@every_preset
def test_eight_requests_of_32k_tokens(backend, name):
    preset, arguments = make_requests(name, [32_768] * 7 + [32_001], kv_heads=8, group=2, device="cuda")
    assert_decodes_as_reference(preset, arguments, backend)


@pytest.mark.gpu
@every_preset
def test_vllm_reads_our_cache_and_we_read_its(name):
    their_store = pytest.importorskip("vllm.v1.attention.ops.triton_turboquant_store").triton_turboquant_store
    their_decode = pytest.importorskip("vllm.v1.attention.ops.triton_turboquant_decode")
    torch.manual_seed(0)
    preset = TurboQuant(name, device="cuda")
    key, value = torch.randn(2, 1024, 8, 128, device="cuda").half()
    slots = torch.randperm(1024, device="cuda")
    ours, theirs = preset.new_cache(64, 16, 8), preset.new_cache(64, 16, 8)
    preset.store(key, value, ours, slots)
    their_store(key, value, theirs, slots, preset.rotation, preset.midpoints, *preset._format_arguments())
    assert (ours != theirs).float().mean() < 1e-4
    query = torch.randn(2, 32, 128, device="cuda")
    paged = (torch.randperm(64, device="cuda").int().view(2, 32), torch.tensor([512, 77], device="cuda").int())
    tail = (preset.rotation, preset.centroids, 128**-0.5, *preset._format_arguments(), name.endswith("_nc"))
    for cache in (ours, theirs):
        expected = their_decode.triton_turboquant_decode_attention(query, cache, *paged, *tail)
        assert_rows_close(preset.decode(query, cache, *paged), expected)


def step(preset, token, slots, arguments):
    preset.store(*token, arguments[1], slots)
    return preset.decode(*arguments)


def expected_step(preset, token, slots, arguments):
    with kernellib.backend("reference"):
        return step(preset, token, slots, [each.clone() for each in arguments])


@every_backend
def test_torch_compile_traces_store_and_decode(backend, device):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for lengths in ([5, 20], [1, 2, 40]):
        preset, arguments = make_requests("4bit_nc", lengths, device=device)
        token = torch.randn(2, len(lengths), 2, 128, device=device).half().unbind()
        call = (preset, token, arguments[2][:, 0] * 16, arguments)
        expected = expected_step(*call)
        with using(backend):
            assert_rows_close(compiled(*call), expected)


@gpu_kernels
def test_graph_replay_sees_new_lengths(backend):
    preset, arguments = make_requests("4bit_nc", [900, 900], device="cuda")
    call = (preset, torch.randn(2, 2, 2, 128, device="cuda").half(), arguments[2][:, 0] * 16, arguments)
    graph = torch.cuda.CUDAGraph()
    with using(backend):
        step(*call)
        with torch.cuda.graph(graph):
            output = step(*call)
    for lengths in ([3, 700], [0, 129]):
        arguments[3].copy_(torch.tensor(lengths))
        call[1].normal_()
        expected = expected_step(*call)
        graph.replay()
        assert_rows_close(output, expected)


@pytest.mark.gpu
def test_longer_sequences_need_no_more_scratch_and_no_new_kernel():
    costs = set()
    for length in (100, 1001, 20_000):
        preset, arguments = make_requests("4bit_nc", [length] * 2, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with kernellib.backend("triton"):
            preset.decode(*arguments)
        kernels = len(_decode_kernel.turboquant_decode_kernel.device_caches[0][0])
        costs.add((torch.cuda.max_memory_allocated() - before, kernels))
    assert len(costs) == 1
