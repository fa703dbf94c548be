"""What a server needs: graphs, torch.compile, streams, no waiting, no scratch memory and no fresh compilation."""

import pytest
import torch

import kernellib
from kernellib.ops.gdn import _triton_kernel
from tests.ops.backends import every_backend, gpu_kernels
from tests.ops.gdn.calls import assert_close, assert_matches_reference, decode, duplicate, indices, make_call


def assert_same_call(call, output, expected):
    with kernellib.backend("reference"):
        expected_output, expected_pool = decode(**expected)
    assert_close(output, expected_output)
    assert_close(call["initial_state"], expected_pool)


@every_backend
def test_torch_compile_traces_the_whole_call(backend, device):
    torch.compiler.reset()
    compiler = "inductor" if device == "cuda" else "aot_eager"
    step = torch.compile(lambda call: decode(**call)[0], fullgraph=True, backend=compiler)
    for slots in [(2, 0), (1, -1, 3), (0, 1, 2, 3)]:
        call = make_call(slots, padding=128, device=device)
        expected = duplicate(call)
        with kernellib.backend(backend):
            assert_same_call(call, step(call), expected)


@pytest.mark.gpu
def test_torch_compile_does_not_copy_the_pool():
    torch.compiler.reset()
    step = torch.compile(lambda call: decode(**call)[0], fullgraph=True)
    call = make_call(pool_slots=64, padding=128, device="cuda")
    step(call)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = step(call)
    assert torch.cuda.max_memory_allocated() - before == output.nbytes


@pytest.mark.gpu
@gpu_kernels
def test_graph_replay_sees_new_inputs(backend):
    """Capture runs on another stream and forbids waiting, so this covers both of those too."""
    call = make_call(device="cuda")
    graph = torch.cuda.CUDAGraph()
    with kernellib.backend(backend):
        decode(**call)
        with torch.cuda.graph(graph):
            output, _ = decode(**call)
    for slots in ([4, 1], [-1, 4]):
        call["initial_state_indices"].copy_(indices(slots))
        call["v"].normal_()
        expected = duplicate(call)
        graph.replay()
        assert_same_call(call, output, expected)


@pytest.mark.gpu
def test_back_to_back_launches_see_each_others_writes():
    """An early launch overlaps the kernel before it, and must still read that kernel's state."""
    call = make_call(key_heads=16, heads=32, device="cuda")
    call["A_log"].fill_(-5.0)
    call["b"].fill_(-3.0)
    stepwise = duplicate(call)
    for _ in range(50):
        decode(**stepwise)
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(50):
            decode(**call)
    graph.replay()
    assert torch.equal(call["initial_state"], stepwise["initial_state"])


@pytest.mark.gpu
@gpu_kernels
def test_new_sizes_compile_nothing(backend):
    from kernellib.ops._launch.cute_launch import compile_kernel

    def compilations():
        return compile_kernel.cache_info().misses, len(_triton_kernel.gdn_decode_kernel.device_caches[0][0])

    def run(sizes):
        for batch, tokens, pool_slots in sizes:
            shape = {"key_heads": 16, "heads": 32, "state": torch.bfloat16, "device": "cuda"}
            assert_matches_reference(backend, make_call(range(batch), tokens=tokens, pool_slots=pool_slots, **shape))

    run([(1, 1, 1), (2, 1, 2), (32, 1, 32), (2, 2, 2), (2, 5, 2), (2, 9, 2)])
    before = compilations()
    run([(1, 1, 7), (3, 1, 16), (17, 1, 19), (37, 1, 40), (1, 3, 1), (5, 4, 9), (9, 7, 9), (3, 16, 3)])
    assert compilations() == before
