"""Large batches, graphs, torch.compile and memory."""

import pytest
import torch

import kernellib
from kernellib.bench.timing import extra_bytes
from kernellib.incidents.gdn.overflow import allocate
from kernellib.ops import sampling
from kernellib.ops._launch.cute_launch import compile_kernel
from kernellib.ops.sampling import _draw_kernel
from tests.ops.backends import TRITON_GPU
from tests.ops.sampling.rows import HOPPER, every_backend, every_kernel


@every_kernel
def test_rows_that_start_past_2_to_the_31(backend, device):
    logits = allocate(2**31 + 1000, torch.bfloat16, device).as_strided((3, 500), (2**30, 1))
    logits.copy_(torch.eye(3, 500))
    with kernellib.backend(backend):
        assert sampling.sample(logits, top_k=1, top_p=0.5).tolist() == [0, 1, 2]
        assert torch.equal(sampling.top_k_mask_logits(logits, 1).isfinite(), logits == 1)


@pytest.mark.gpu(gigabytes=16)
def test_a_batch_above_2_to_the_31_elements():
    rows = torch.arange(14_200, device="cuda")
    logits = torch.zeros(len(rows), 151_936, dtype=torch.bfloat16, device="cuda")
    logits[rows, rows * 10] = 1.0
    assert torch.equal(sampling.sample(logits, top_k=1, top_p=0.5), rows.int() * 10)
    assert torch.equal(sampling.top_k_renorm_probs(logits, 1), logits)


@every_backend
def test_torch_compile(backend, device):
    def step(logits, top_k, top_p, seed):
        probs = sampling.softmax(logits, 0.7)
        drawn = sampling.top_k_top_p_sampling_from_probs(probs, top_k, top_p, seed=seed, offset=2, return_valid=True)
        return *drawn, sampling.sample(logits, temperature=0)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for rows in (2, 3):
        call = (torch.randn(rows, 100, device=device), torch.full((rows,), 30, device=device), 1 - rows / 10, rows)
        with kernellib.backend(backend):
            assert all(map(torch.equal, compiled(*call), step(*call)))


@pytest.mark.gpu
@pytest.mark.parametrize("has_generator", [False, True])
def test_each_replay_of_a_graph_draws_afresh(has_generator):
    logits, graph = torch.zeros(8, 32_000, device="cuda"), torch.cuda.CUDAGraph()
    generator = torch.Generator("cuda") if has_generator else None
    sampling.sample(logits, top_p=0.9, generator=generator)
    if has_generator:
        graph.register_generator_state(generator)
    with torch.cuda.graph(graph):
        tokens = sampling.sample(logits, top_p=0.9, generator=generator)
    replays = set()
    for _ in range(5):
        graph.replay()
        replays.add(tuple(tokens.tolist()))
    assert len(replays) == 5


@pytest.mark.parametrize(("backend", "device"), [TRITON_GPU, HOPPER])
def test_new_batch_sizes_and_numbers_need_no_new_kernel(backend, device):
    kernels = set()
    for rows in (1, 16, 37):
        with kernellib.backend(backend):
            sampling.sample(torch.randn(rows, 32_000, device=device), top_k=rows, top_p=1 / rows, seed=rows**12)
        kernels.add((len(_draw_kernel.draw_kernel.device_caches[0][0]), compile_kernel.cache_info().misses))
    assert len(kernels) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("draws", [1, 100_000])
def test_scratch_is_smaller_than_the_input(draws):
    logits, indices = torch.randn(1, 32_000, device="cuda").half(), torch.zeros(draws, device="cuda").int()
    assert extra_bytes(lambda: sampling.sample(logits, top_p=0.9, indices=indices)) - indices.nbytes < logits.nbytes
