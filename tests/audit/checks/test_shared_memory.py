"""Bounds, alignment, barriers and races within a block, in CUDA C++ and in random PTX."""

import pytest
import torch

from kernellib import audit
from tests.audit.checks.threaded_programs import compare


def case(body, *, threads=128, blocks=2, n=4, shared_bytes=0):
    source = f"__global__ void k(float* out, const float* x, int n) {{\nint t = threadIdx.x;\n{body}\n}}"

    def launch():
        out, x = torch.zeros(1 << 20, device="cuda"), torch.randn(1 << 20, device="cuda")
        audit.cuda_kernel(source, "k")(blocks, threads, out, x, n, shared_bytes=shared_bytes)

    return launch


def kinds(run):
    return {finding.kind for finding in run.findings if finding.severity == "fault"}


OWN = "out[blockIdx.x * blockDim.x + t]"
TREE = f"""__shared__ float part[128];
part[t] = x[t];
__syncthreads();
for (int step = blockDim.x / 2; step > 0; step /= 2) {{
    if (t < step) part[t] += part[t + step];
    WAIT;
}}
{OWN} = part[0];"""
PIPELINE = f"""__shared__ __align__(16) float ring[2][128];
auto fetch = [&](int i) {{
    unsigned target = __cvta_generic_to_shared(&ring[i % 2][t]);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(target), "l"(x + i * 128 + t) : "memory");
    asm volatile("cp.async.commit_group;" ::: "memory");
}};
float total = 0;
fetch(0);
for (int i = 0; i < n; ++i) {{
    fetch(i + 1);
    asm volatile("cp.async.wait_group PENDING;" ::: "memory");
    ARRIVED;
    total += ring[i % 2][127 - t];
    FREED;
}}
{OWN} = total;"""
EXCHANGE = f"__shared__ float s[128]; s[t] = x[t]; WAIT; {OWN} = s[t ^ PARTNER];"
REUSE = f"""__shared__ float s[2][128];
float total = 0;
for (int i = 0; i < n; ++i) {{ s[STAGE][t] = x[i * 128 + t]; __syncthreads(); total += s[STAGE][127 - t]; }}
{OWN} = total;"""


def filled(text, **parts):
    for name, part in parts.items():
        text = text.replace(name, str(part))
    return text


SYNC = "__syncthreads()"
CLEAN = {
    "a tree reduction": filled(TREE, WAIT=SYNC),
    "a double-buffered copy": filled(PIPELINE, PENDING=1, ARRIVED=SYNC, FREED=SYNC),
    "an atomic between blocks": "atomicAdd(out + t, x[t]);",
    "an exchange within a warp": filled(EXCHANGE, WAIT="__syncwarp()", PARTNER=1),
    "two buffers and one barrier": filled(REUSE, STAGE="i % 2"),
    "threads that return before a barrier": (
        f"__shared__ float s[128]; if (t >= 64) return; s[t] = x[t]; {SYNC}; {OWN} = s[63 - t];"
    ),
    "a barrier under a float that all threads share": (
        f"__shared__ float s[128]; s[t] = x[t]; if (x[999] > 0) {{ {SYNC}; {OWN} = s[127 - t]; }}"
    ),
    "a flag that many threads set": (
        f"__shared__ int any; if (t == 0) any = 0; {SYNC}; if (x[t] > 0) any = 1; {SYNC}; {OWN} = any;"
    ),
    "an exchange through global memory": (
        f"{OWN} = x[t]; {SYNC}; out[4096 + blockIdx.x * 128 + t] = out[blockIdx.x * 128 + 127 - t];"
    ),
}
FAULTY = {
    "a tree reduction without its barrier": ("race", filled(TREE, WAIT='asm volatile("" ::: "memory")')),
    "a copy that is read before its wait": ("race", filled(PIPELINE, PENDING=2, ARRIVED=SYNC, FREED=SYNC)),
    "another thread's copy without a barrier": ("race", filled(PIPELINE, PENDING=1, ARRIVED="", FREED=SYNC)),
    "a stage that is refilled too soon": ("race", filled(PIPELINE, PENDING=1, ARRIVED=SYNC, FREED="")),
    "volatile in place of a barrier": ("race", "volatile " + filled(EXCHANGE, WAIT="", PARTNER=32)),
    "an atomic for the block, between blocks": ("race", "atomicAdd_block(out + t, x[t]);"),
    "no __syncwarp": ("race", filled(EXCHANGE, WAIT="", PARTNER=1)),
    "__syncwarp between warps": ("race", filled(EXCHANGE, WAIT="__syncwarp()", PARTNER=32)),
    "one buffer and one barrier": ("race", filled(REUSE, STAGE=0)),
    "every thread stores its own sum": (
        "race",
        "float sum = 0; for (int i = t; i < 999 * n; i += 128) sum += x[i]; out[blockIdx.x] = sum;",
    ),
    "a barrier in a branch": ("barrier", f"float v = 0; if (t < 100) {{ v = x[t]; {SYNC}; }} {OWN} = v;"),
    "a barrier in a loop of uneven length": (
        "barrier",
        f"float v = 0; for (int i = t; i < 50 * n; i += 128) {{ v += x[i]; {SYNC}; }} {OWN} = v;",
    ),
    "one past the array": ("shared-bounds", f"__shared__ float s[128]; s[t + 1] = x[t]; {SYNC}; {OWN} = s[128 - t];"),
    "into the next array": (
        "shared-bounds",
        f"__shared__ float a[64], b[128]; a[t] = x[t]; b[t] = x[t]; {SYNC}; {OWN} = a[t % 64] + b[127 - t];",
    ),
    "a vector in a padded row": (
        "misaligned",
        f"__shared__ __align__(16) float s[128][5]; *(float4*)s[t] = ((float4*)x)[t]; {SYNC}; {OWN} = s[127 - t][0];",
    ),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("n", [3, 1000])
def test_clean(run_case, name, n):
    run_case(case(CLEAN[name], n=n))


@pytest.mark.parametrize("name", FAULTY)
def test_faulty(run_case, name):
    kind, body = FAULTY[name]
    assert kind in kinds(run_case(case(body), "fault"))


DYNAMIC = f"extern __shared__ float s[]; float* second = s + 128; s[t] = second[t] = x[t]; {SYNC}; {OWN} = s[255 - t];"


def test_dynamic_shared_memory_has_the_size_of_the_launch(run_case):
    run_case(case(DYNAMIC, shared_bytes=1024))
    (fault,) = run_case(case(DYNAMIC, shared_bytes=1020), "fault").findings[:1]
    assert (fault.kind, fault.tensor, fault.witness.thread) == ("shared-bounds", "dynamic shared memory", (127, 0, 0))


@pytest.mark.parametrize("size", [-4, 1 << 20])
def test_a_size_that_the_card_refuses(run_case, size):
    assert f"shared_bytes is {size:,}" in run_case(case(DYNAMIC, shared_bytes=size), "raised").ending.error


def test_an_array_that_is_declared_with_too_little_alignment_is_an_assumption(run_case):
    body = f"__shared__ float s[512]; ((float4*)s)[t] = ((float4*)x)[t]; {SYNC}; {OWN} = s[511 - t];"
    assert "multiple of 16 bytes" in run_case(case(body)).assumptions[0].statement


def test_an_accumulator_from_torch_empty_is_an_assumption(run_case):
    def add_up(allocate):
        kernel = audit.cuda_kernel("__global__ void k(float* total) { atomicAdd(total, 1.0f); }", "k")
        kernel(2, 32, allocate(1, device="cuda"))

    assert "needs torch.zeros" in run_case(lambda: add_up(torch.empty)).assumptions[0].statement
    assert not run_case(lambda: add_up(torch.zeros)).assumptions


@pytest.mark.parametrize(("last", "bounds"), [(127, "proved"), (128, "fault")])
def test_a_store_to_another_block_of_the_cluster_has_bounds(run_case, last, bounds):
    source = f"""__global__ void __cluster_dims__(2) k() {{
        __shared__ int s[128];
        unsigned place = __cvta_generic_to_shared(s + {last} - threadIdx.x);
        asm volatile("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(place) : "r"(blockIdx.x ^ 1));
        asm volatile("st.shared::cluster.u32 [%0], %1;" :: "r"(place), "r"(threadIdx.x));
    }}"""
    checks = run_case(lambda: audit.cuda_kernel(source, "k")(2, 128), None).checks
    assert (checks["shared-bounds"], checks["race"]) == (bounds, "proved")


@pytest.mark.parametrize("first_seed", [0, 30])
def test_random_kernels_agree_with_brute_force(first_seed):
    outcomes = [outcome for seed in range(first_seed, first_seed + 30) for outcome in compare(seed).items()]
    assert all(expected == found for _, (expected, found) in outcomes)
    assert {("race", ("fault", "fault")), ("race", ("proved", "proved"))} <= set(outcomes)
