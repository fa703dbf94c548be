"""A search over a CUDA C++ kernel is proved for every size."""

import pytest
import torch

from kernellib import audit
from kernellib.audit.api import Options, find_case, make_report, open_session, run_case

CLEAR = audit.cuda_kernel(
    """template <class Count> __global__ void clear(char* x, Count n) {
    Count i = Count(blockIdx.x) * 256 + threadIdx.x;
    if (i < n) x[i] = 0;
}""",
    "clear<unsigned>",
)


def clear(n, wrong):
    # No sample is likely to hold the first size that leaves both remainders.
    is_rare = n % 1009 == 1_234_567 % 1009 and n % 1777 == 1_234_567 % 1777
    CLEAR((n + 255) // 256, 256, torch.empty(n - wrong * is_rare, dtype=torch.int8, device="cuda"), n)


@pytest.fixture(scope="module")
def search():
    with open_session(find_case(clear, {})[0], Options(timeout=3000)) as session:

        def run(sizes, wrong):
            found = run_case(session, {"n": sizes, "wrong": wrong})
            return make_report("case", "sm_90", found.reported, list(found.runs), found.search, 0.0)

        yield run


@pytest.mark.parametrize("sizes", [range(1, 3_000_000), range(2**31 - 10**6, 2**31 + 10**6)])
def test_a_right_kernel_is_proved_whole(search, sizes):
    report = search(sizes, wrong=0)
    assert (report.verdict, report.search.proved) == ("clean", True), report.search.proof


def test_the_first_failing_size_is_the_true_first(search):
    report = search(range(1, 3_000_000), wrong=1)
    assert (report.first_failing, report.search.proved) == ({"n": 1_234_567}, True), report.search.proof
