"""Production sizes, graphs, torch.compile, and FlashInfer's own kernel."""

import math

import pytest
import torch

import kernellib
from kernellib.incidents.gdn.overflow import allocate
from kernellib.ops._launch.cute_launch import compile_kernel
from kernellib.ops.paged_decode import _kernel, _plan
from tests.ops.paged_decode.calls import (
    Requests,
    assert_attends,
    assert_rows_close,
    every_backend,
    every_kernel,
    int32,
    new_wrapper,
)


@every_kernel
@pytest.mark.parametrize("order", ["pages first", "heads first"])
def test_a_cache_past_2_to_the_31_elements(backend, device, order):
    """The same tokens in a small cache, and in the pages around elements 2**31 and 2**32 of an 8.6 GB one."""
    requests = Requests([48], kv_heads=3, group=1, device=device)
    page_elements = requests.cache[0].numel()
    pages = int32([2**31 // page_elements, 2**32 // page_elements, 2**32 // page_elements + 9])
    large = allocate((int(pages[-1]) + 1) * page_elements, torch.float16, device)
    large = large.view(-1, 2, 16, 3, 128) if order == "pages first" else large.view(3, -1, 2, 16, 128).movedim(0, 3)
    large[pages.long()] = requests.cache[requests.indices.long()]
    with kernellib.backend(backend):
        output = requests.plan(indices=pages).run(requests.q, large)
    assert_rows_close(output, requests.expected()[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "lengths", [[4096] * 64, [32_768] * 7 + [32_001], [131_072] + [77] * 300], ids=["64x4k", "8x32k", "ragged"]
)
def test_production_batches(lengths):
    requests = Requests(lengths, kv_heads=8, dtype=torch.bfloat16, device="cuda")
    wrapper = requests.plan()
    results = wrapper.run_return_lse(requests.q, requests.cache)
    assert_attends(results, requests.expected())
    assert all(torch.equal(wrapper.run(requests.q, requests.cache), results[0]) for _ in range(20))


@every_backend
def test_plan_keeps_its_own_copy_of_the_table(backend, device):
    requests = Requests([20, 3], device=device)
    indices = requests.indices.to(device, copy=True)
    wrapper = requests.plan(indices=indices)
    indices.zero_()
    with kernellib.backend(backend):
        assert_attends(wrapper.run_return_lse(requests.q, requests.cache), requests.expected())


def test_a_plan_under_inference_mode_can_be_replaced_outside_it():
    requests = Requests([20, 3])
    with torch.inference_mode():
        wrapper = requests.plan(window_left=1)
    assert_rows_close(requests.plan(wrapper).run(requests.q, requests.cache), requests.expected()[0])


@every_backend
@pytest.mark.parametrize("length", [40, 600], ids=["whole", "cut"])
def test_a_bad_page_written_into_the_graphs_buffer_touches_no_memory(backend, device, length):
    requests = Requests([length, length, 5], kv_heads=1, device=device)
    wrapper = requests.plan(new_wrapper(device, graph_batch=3))
    wrapper._buffers.indices[1] = -(2**31)
    wrapper._buffers.indices[requests.indptr[2] - 1] = len(requests.cache)
    with kernellib.backend(backend):
        output, lse = wrapper.run_return_lse(requests.q, requests.cache)
        with kernellib.checked(), pytest.raises(ValueError, match=rf"indices\[{requests.indptr[2] - 1}\] is "):
            wrapper.run(requests.q, requests.cache)
    assert (output[0] == 0).all()
    assert (lse[0] == -math.inf).all()
    assert output[1].isnan().all()
    assert lse[1].isnan().all()
    assert_rows_close(output[2], requests.expected()[0][2])


def capture(wrapper, q, cache, monkeypatch):
    """The results, and a function that replays. On a CPU, it repeats the call with the very same tensors."""
    wrapper.run_return_lse(q, cache)
    if q.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return wrapper.run_return_lse(q, cache), graph.replay
    calls, decode = [], _plan.decode
    monkeypatch.setattr(_plan, "decode", lambda *call: calls.append(call))
    return wrapper.run_return_lse(q, cache), lambda: decode(*calls[0])


@every_kernel
def test_a_replay_follows_the_latest_plan(backend, device, monkeypatch):
    first = Requests([1, 1, 1], kv_heads=1, device=device)
    wrapper, cache = first.plan(new_wrapper(device, graph_batch=3)), first.cache.new_zeros(100, 2, 16, 1, 128)
    with kernellib.backend(backend):
        results, replay = capture(wrapper, first.q, cache, monkeypatch)
        for lengths, window_left in [([900, 0, 31], -1), ([3, 700, 600], 500), ([5, 5, 0], -1)]:
            requests = Requests(lengths, kv_heads=1, device=device)
            requests.plan(wrapper, window_left=window_left)
            cache[: len(requests.cache)], first.q[:] = requests.cache, requests.q
            replay()
            assert_attends(results, requests.expected(window_left))
        requests.plan(wrapper, indices=int32([100, 0]))
        replay()
    assert results[0][0].isnan().all()


@pytest.mark.gpu
def test_plan_refuses_to_be_captured():
    requests = Requests([20], device="cuda")
    wrapper = requests.plan()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        requests.q.neg()
        with pytest.raises(ValueError, match="while a CUDA graph is captured"):
            requests.plan(wrapper)


@every_backend
def test_torch_compile_traces_run_once_for_many_plans(backend, device):
    torch.compiler.reset()
    wrapper = new_wrapper(device)
    step = torch.compile(
        lambda q, cache: wrapper.run(q, cache, v_scale=1.0, return_lse=True),
        fullgraph=True,
        backend="inductor" if device == "cuda" else "aot_eager",
    )
    cache = torch.zeros(70, 2, 16, 1, 128, dtype=torch.float16, device=device)
    for number, lengths in enumerate([[600, 20], [1, 900], [300, 301]]):
        requests = Requests(lengths, kv_heads=1, device=device)
        requests.plan(wrapper)
        cache[: len(requests.cache)] = requests.cache
        with kernellib.backend(backend), torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_attends(step(requests.q, cache), requests.expected())


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cute", "triton"])
def test_new_batches_need_no_new_kernel_no_memory_and_no_wait(backend):
    def run():
        with kernellib.backend(backend):
            wrapper.run(requests.q, requests.cache, out=out)

    kernels = set()
    for lengths in ([1], [100] * 3, [1001] * 16, [20_000, 5]):
        requests = Requests(lengths, device="cuda")
        wrapper, out = requests.plan(), torch.empty_like(requests.q)
        run()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.cuda.max_memory_allocated() == before
        kernels.add((len(_kernel.paged_decode_kernel.device_caches[0][0]), compile_kernel.cache_info().misses))
    assert len(kernels) == 1


@pytest.mark.gpu
def test_agrees_with_flashinfer():
    flashinfer = pytest.importorskip("flashinfer")
    requests = Requests([1, 17, 5000], kv_heads=8, dtype=torch.bfloat16, device="cuda")
    cache = requests.cache.nan_to_num()
    theirs = flashinfer.BatchDecodeWithPagedKVCacheWrapper(torch.zeros(2**27, dtype=torch.uint8, device="cuda"))
    table = {name: getattr(requests, name).cuda() for name in ("indptr", "indices", "last_page_len")}
    output, lse = requests.plan(theirs, **table).run(requests.q, cache, return_lse=True)
    assert_attends(requests.plan().run_return_lse(requests.q, cache), (output.double(), lse.double()))
