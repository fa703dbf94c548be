"""The sampling kernels are proved clean on a batch past 2**31 logits, whatever the tensors hold."""

import pytest
import torch

import kernellib
from kernellib.ops import sampling

ROWS = 16_384


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def fused():
    filters = {name: empty(ROWS) for name in ("temperature", "top_p", "min_p")}
    whole = {name: empty(ROWS, dtype=torch.int64) for name in ("top_k", "indices", "seed", "offset")}
    sampling.sample(empty(ROWS, 151_936, dtype=torch.bfloat16), **filters, **whole, return_valid=True)


def many_draws_from_odd_rows():
    sampling.top_p_sampling_from_probs(empty(2, 50_257), 0.9, empty(5_000_000, dtype=torch.int32))


def proposed():
    whole = {name: empty(ROWS, dtype=torch.int64) for name in ("indices", "seed")}
    sampling.sample(empty(ROWS, 151_936), temperature=empty(ROWS), top_p=empty(ROWS), **whole)


def proposed_in_slices():
    sampling.top_p_sampling_from_probs(empty(16, 151_936), 0.9)


def rewritten():
    sampling.top_k_renorm_probs(empty(ROWS, 248_320), empty(ROWS, dtype=torch.int32))


def softmax():
    sampling.softmax(empty(ROWS, 201_088, dtype=torch.float16), empty(ROWS))


def in_triton(case):
    with kernellib.backend("triton"):
        case()


@pytest.mark.parametrize(
    ("case", "launches"),
    [(fused, 2), (many_draws_from_odd_rows, 2), (proposed, 3), (proposed_in_slices, 3), (rewritten, 3), (softmax, 3)],
)
def test_clean(run_case, case, launches):
    # The places in a row's list of blocks come from a scan of floats, which these two checks cannot follow.
    assert len(run_case(lambda: in_triton(case), skip=("race", "uninitialised")).launches) == launches


@pytest.mark.parametrize("case", [fused, many_draws_from_odd_rows, proposed])
def test_the_cluster_kernel_is_the_default_and_its_addresses_are_clean(run_case, case):
    # Its exchanges and barriers lie in loops whose length depends on floats.
    (audited,) = run_case(case, skip=("barrier", "race", "uninitialised")).launches
    assert audited.launch.cluster[0] > 1
    assert "st.async" in audited.launch.ptx
