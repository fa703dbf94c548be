"""The sampling kernels are proved clean on a batch past 2**31 logits, whatever the tensors hold."""

import re

import pytest
import torch

import kernellib
from kernellib.audit.analysis.lockstep.instructions import Cluster
from kernellib.audit.analysis.lockstep.walking import obstacle
from kernellib.ops import sampling

ROWS = 16_384
# Each kind of barrier left out, a wait with one parity, and sums whose last step leaves half the lanes apart.
MISTAKES = [
    (r"bar(rier)?\.sync\s[^;]*;", ""),
    (r"bar\.warp\.sync\s[^;]*;", ""),
    (r"barrier\.cluster\.\w+[^;]*;", ""),
    (r"(try_wait\.parity[^\]]*\]), [^;]*;", r"\1, 0;"),
    (r"(shfl\.sync\.bfly[^;]*), 16, ", r"\1, 8, "),
]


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
    assert len(run_case(lambda: in_triton(case)).launches) == launches


@pytest.mark.parametrize("case", [fused, many_draws_from_odd_rows, proposed])
def test_the_cluster_kernel_is_the_default_and_is_clean(run_case, case):
    (audited,) = run_case(case).launches
    assert audited.launch.cluster[0] > 1
    assert "st.async" in audited.launch.ptx


def test_the_cluster_kernel_is_not_proved_with_a_mistake(run_case):
    def small():
        sampling.sample(empty(4, 4000), top_k=50, top_p=0.9)

    launch = run_case(small).launches[0].launch
    loads = frozenset(number for number, line in enumerate(launch.ptx.split("\n"), 1) if "ld.global" in line)
    cluster = Cluster(launch.block, launch.cluster, launch.shared_bytes, loads, launch.parameters)
    assert obstacle(launch.ptx, launch.entry, cluster) is None
    for right, wrong in MISTAKES:
        assert re.search(right, launch.ptx), right
        assert obstacle(re.sub(right, wrong, launch.ptx), launch.entry, cluster), right
