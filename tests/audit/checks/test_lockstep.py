"""Kernels whose barriers are steered by data on which all their threads agree."""

import random

import pytest
import torch

from kernellib import audit
from kernellib.audit.analysis.lockstep.instructions import Cluster
from kernellib.audit.analysis.lockstep.walking import obstacle
from tests.audit.checks import threaded_programs
from tests.audit.checks.test_shared_memory import OWN, case

# The block halves its numbers until their sum is small.
SHRINKING = f"""__shared__ float part[4], number[128];
float own = x[t], total, sum_of_warp;
do {{
    own *= 0.5f;
    float sum = fabsf(own);
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (t % 32 == 0) part[t / 32] = sum;
    number[t] = own;
    {{stored}};
    total = {{total}};
    own += number[{{neighbour}}] * 0.1f;
    {{loaded}};
}} while ({{goes_on}});
{OWN} = own;"""
SHRINKING_PARTS = {
    "stored": "__syncthreads()",
    "total": "part[0] + part[1] + part[2] + part[3]",
    "neighbour": "127 - t",
    "loaded": "__syncthreads()",
    "goes_on": "total > 1.0f",
}
# Tiles come by bulk copies, two at a time, until the block finds what it looks for.
SEARCH = f"""__shared__ __align__(128) float ring[2][128];
__shared__ __align__(8) unsigned long long full[2];
unsigned bar = __cvta_generic_to_shared(full), at = __cvta_generic_to_shared(ring);
if (t < 2) asm volatile("mbarrier.init.shared.b64 [%0], 1;" :: "r"(bar + 8 * t) : "memory");
{{ready}};
auto fetch = [&](unsigned i) {{
    if (t == 0) asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], {{expected}};"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], 512, [%0];"
        :: "r"(bar + i % 2 * 8), "r"(at + i % 2 * 512), "l"(x + i % 64 * 128) : "memory");
}};
auto wait = [&](unsigned i) {{
    asm volatile("{{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra W; }}"
        :: "r"(bar + i % 2 * 8), "r"({{parity}}) : "memory");
}};
unsigned i = 0;
float own;
fetch(0);
do {{
    fetch(i + 1);
    wait(i);
    own = ring[{{stage}}][127 - t];
    ++i;
}} while ({{goes_on}});
wait(i);
{OWN} = own;"""
SEARCH_PARTS = {
    "ready": "__syncthreads()",
    "expected": "512",
    "parity": "i / 2 % 2",
    "stage": "i % 2",
    "goes_on": "!__syncthreads_or(own > 3.0f) && i < n",
}
# One barrier a pass is enough if the next pass stores to another buffer.
STAGED = f"""__shared__ float part[8][4];
float own = x[t], total;
int c = 0;
do {{
    own *= 0.5f;
    if (t % 32 == 0) part[{{stage}}][t / 32] = own;
    __syncthreads();
    total = part[{{stage}}][0] + part[{{stage}}][3];
    {{step}};
}} while (total > 1.0f);
{OWN} = own;"""
KERNELS = {
    "shrinking": (SHRINKING, SHRINKING_PARTS),
    "search": (SEARCH, SEARCH_PARTS),
    "staged": (STAGED, {"stage": "c", "step": "++c"}),
}
# The blocks of a cluster must all read the same limit.
CLUSTERED = """__global__ void __cluster_dims__(SIZE, 1, 1) k(float* out, const float* x) {
    float limit = x[ROW];
    do {
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
        limit *= 0.5f;
    } while (limit > 1.0f);
    out[blockIdx.x * 32 + threadIdx.x] = limit;
}"""


def variant(name, changes):
    body, parts = KERNELS[name]
    for part, text in (parts | changes).items():
        body = body.replace(f"{{{part}}}", text)
    return case(body, n=100_000)


def obstacle_of(run_case, function):
    launch = run_case(function, None, skip=("barrier", "race", "uninitialised")).launches[0].launch
    loads = frozenset(number for number, line in enumerate(launch.ptx.split("\n"), 1) if "ld.global" in line)
    cluster = Cluster(launch.block, launch.cluster, 0, loads, launch.parameters)
    return obstacle(launch.ptx, launch.entry or launch.kernel, cluster)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("shrinking", {}),
        ("shrinking", {"goes_on": "total > x[blockIdx.x]"}),
        ("shrinking", {"neighbour": "__float_as_int(own) & 127"}),
        ("shrinking", {"loaded": "", "goes_on": "__syncthreads_or(own > total)"}),
        ("shrinking", {"loaded": "", "goes_on": "__syncthreads_count(own > total) > 3"}),
        ("search", {}),
        ("staged", {"step": "c ^= 1"}),
        ("staged", {"step": "c = 1 - c"}),
        ("staged", {"step": "if (++c == 3) c = 0"}),
        ("staged", {"step": "c = (c + 1) % 7"}),
        ("staged", {"stage": "c % 2"}),
        ("staged", {"stage": "c & 7"}),
    ],
)
def test_a_loop_that_the_whole_block_leaves_at_once_is_clean(run_case, name, changes):
    assert obstacle_of(run_case, variant(name, changes)) is None
    run_case(variant(name, changes))


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("shrinking", {"stored": "__syncwarp()"}, "race"),
        # Only the second pass can show this.
        ("shrinking", {"loaded": ""}, "race"),
        ("shrinking", {"goes_on": "own > 1.0f"}, "disagree"),
        ("shrinking", {"goes_on": "sum_of_warp > 1.0f", "total": "0; sum_of_warp = sum"}, "disagree"),
        ("shrinking", {"goes_on": "total > x[t / 32]"}, "disagree"),
        # Sums of floats in different orders are rounded differently.
        (
            "shrinking",
            {"total": "part[t % 4] + part[(t + 1) % 4] + part[(t + 2) % 4] + part[(t + 3) % 4]"},
            "disagree",
        ),
        ("search", {"ready": "__syncwarp()"}, "race"),
        ("search", {"expected": "256"}, "phase"),
        ("search", {"parity": "0"}, "phase"),
        ("search", {"parity": "i % 2"}, "phase"),
        ("search", {"stage": "(i + 1) % 2"}, "race"),
        ("search", {"stage": "0"}, "race"),
        ("search", {"goes_on": "i < n"}, "race"),
        ("search", {"goes_on": "!__any_sync(~0u, own > 3.0f) && i < n"}, "disagree"),
        ("staged", {"step": "c |= 1"}, "race"),
        ("staged", {"step": "c ^= total > 9.0f"}, "race"),
        ("staged", {"stage": "c >> 1 & 1"}, "race"),
        # Only the ninth pass can show this.
        ("staged", {"step": "c = min(c + 1, 7)"}, "race"),
    ],
)
def test_a_mistake_ends_the_proof(run_case, name, changes, reason):
    assert reason in str(obstacle_of(run_case, variant(name, changes)))


@pytest.mark.parametrize("changes", [{"goes_on": "total > out[0]"}, {"goes_on": "total > ((volatile float*)out)[0]"}])
def test_a_mistake_is_not_clean(run_case, changes):
    # Another block may write the limit between two threads' loads of it.
    assert run_case(variant("shrinking", changes), None, skip=("uninitialised",)).outcome in ("fault", "undecided")


def test_an_undecided_report_starts_with_the_line_at_which_the_proof_failed(run_case):
    run = run_case(variant("shrinking", {"loaded": ""}), "undecided", skip=("uninitialised",))
    assert "may race with an earlier one" in run.gaps[0].reason
    # The case puts two lines before the body.
    assert "part[t / 32] = sum" in SHRINKING.split("\n")[run.gaps[0].line - 3]


@pytest.mark.parametrize("passes", [8, 9, 17, 1000])
def test_a_buffer_that_is_used_twice_in_a_late_pass_ends_the_proof(run_case, passes):
    assert obstacle_of(run_case, variant("staged", {"stage": f"(c + (c > {passes})) & 1"})) is not None


def clustered(size, row):
    source = CLUSTERED.replace("SIZE", str(size)).replace("ROW", row)

    def launch():
        out, x = torch.zeros(1 << 20, device="cuda"), torch.randn(1 << 20, device="cuda")
        audit.cuda_kernel(source, "k")(48, 32, out, x)

    return launch


@pytest.mark.parametrize(
    ("size", "row"),
    [
        (2, "blockIdx.x / 2"),
        (2, "(int)blockIdx.x / 2"),
        (4, "(long)blockIdx.x / 8"),
        (4, "blockIdx.x - blockIdx.x % 4"),
    ],
)
def test_a_cluster_may_take_its_row_from_the_index_of_a_block(run_case, size, row):
    run_case(clustered(size, row))


def test_blocks_agree_on_a_random_row_only_if_they_compute_the_same(run_case):
    random_, outcomes = random.Random(0), []
    for _ in range(40):
        size, row = random_.choice([2, 3, 4, 8]), "index"
        for _ in range(random_.randint(1, 3)):
            row = f"({row} {random_.choice(['/', '/', '/', '*', '+', '&'])} {random_.choice([2, 3, 4, 8, 12])})"
        rows = [eval(row.replace("/", "//"), {"index": index}) for index in range(48)]
        agree = all(rows[index] == rows[index - index % size] for index in range(48))
        index = random_.choice(["blockIdx.x", "(int)blockIdx.x"])
        outcomes.append((agree, obstacle_of(run_case, clustered(size, row.replace("index", index))) is None))
    assert (False, True) not in outcomes
    assert outcomes.count((True, True)) >= 8
    assert outcomes.count((False, False)) >= 8


def compare(seed):
    """The faults that brute force finds in shared memory or at barriers, and whether the proof succeeds."""
    program = threaded_programs.generate(seed)
    launch = threaded_programs.launch_of(program)
    cluster = Cluster(launch.block, launch.cluster, 0, frozenset(), launch.parameters)
    faults = threaded_programs.expected_faults(program, spaces=("shared",)) - {"shared-bounds"}
    return faults, obstacle(launch.ptx, launch.kernel, cluster) is None


def test_no_random_kernel_with_a_fault_is_proved():
    outcomes = [compare(seed) for seed in range(120)]
    assert not any(faults and is_proved for faults, is_proved in outcomes)
    assert sum(is_proved for _, is_proved in outcomes) >= 20
    assert sum(bool(faults) for faults, _ in outcomes) >= 20
