"""Pipelines in CUDA C++. Each word in capitals is a part that a test may change."""

import re

import torch

from kernellib import audit

HELPERS = r"""
#define SHARED(p) ((unsigned)__cvta_generic_to_shared(p))
typedef unsigned long long Barrier;
__device__ void init(Barrier* b, int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(SHARED(b)), "r"(count) : "memory");
}
__device__ void arrive(Barrier* b) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(SHARED(b)) : "memory");
}
__device__ void expect(Barrier* b, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(SHARED(b)), "r"(bytes) : "memory");
}
__device__ bool peek(Barrier* b, int parity) {
    unsigned done;
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(SHARED(b)), "r"(parity) : "memory");
    return done;
}
__device__ void wait(Barrier* b, int parity) { while (!peek(b, parity)) {} }
__device__ void fetch(void* to, const void* from, int bytes, Barrier* b) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(SHARED(to)), "l"(from), "r"(bytes), "r"(SHARED(b)) : "memory");
}
__device__ unsigned in_block(void* p, int rank) {
    unsigned there;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(SHARED(p)), "r"(rank));
    return there;
}
#define PTX(text) asm volatile(text ::: "memory")
"""
RESULT = "if (t < 128) out[blockIdx.x * 128 + t] = total;"
SET_UP = """__shared__ __align__(128) float ring[3][128];
__shared__ Barrier full[3], empty[3];
if (STARTERS) for (int s = 0; s < 3; ++s) { init(full + s, FILLERS); init(empty + s, READERS); }
READY;
float total = 0;
"""
_RING = {"STARTERS": "t == 0", "FILLERS": 1, "READERS": 128, "READY": "__syncthreads()", "BYTES": 512, "TILES": "n"}

# Each kernel has its threads, its body, and the right value of each part.
KERNELS = {
    "a copying warp": (
        160,
        SET_UP
        + """if (t == 128) {
    for (int i = 0; i < TILES; ++i) {
        UNTIL_EMPTY;
        expect(full + i % 3, BYTES);
        fetch(ring[i % 3], x + i * 128, 512, full + i % 3);
    }
} else if (t < 128) {
    for (int i = 0; i < TILES; ++i) {
        UNTIL_FULL;
        total += ring[STAGE][127 - t];
        RELEASE;
    }
}"""
        + RESULT,
        _RING
        | {
            "UNTIL_EMPTY": "wait(empty + i % 3, (i / 3 & 1) ^ 1)",
            "UNTIL_FULL": "wait(full + i % 3, i / 3 & 1)",
            "STAGE": "i % 3",
            "RELEASE": "arrive(empty + i % 3)",
        },
    ),
    "stages that are counted": (
        160,
        SET_UP
        + """int stage = 0, parity = 0;
if (t < 128) {
    for (int tile = blockIdx.x; tile < 5; tile += gridDim.x) {
        RESTART;
        for (int i = 0; i < TILES; ++i) {
            wait(full + stage, parity);
            total += ring[stage][127 - t];
            LANES_DONE;
            if (t % 32 == 0) arrive(empty + stage);
            if (++stage == 3) { stage = 0; FLIP; }
        }
    }
} else if (t == 128) {
    for (int tile = blockIdx.x; tile < 5; tile += gridDim.x) for (int i = 0; i < TILES; ++i) {
        wait(empty + stage, parity ^ 1);
        expect(full + stage, BYTES);
        fetch(ring[stage], x + i * 128, 256, full + stage);
        fetch(ring[stage] + 64, x + i * 128 + 64, 256, full + stage);
        if (++stage == 3) { stage = 0; parity ^= 1; }
    }
}"""
        + RESULT,
        _RING | {"READERS": 4, "LANES_DONE": "__syncwarp()", "FLIP": "parity ^= 1", "RESTART": ""},
    ),
    "a share of the batch": (
        160,
        SET_UP
        + """int own = lengths[t % 32], through = own;
for (int step = 1; step < 32; step *= 2) {
    int earlier = __shfl_up_sync(-1, through, step);
    if (t % 32 >= step) through += earlier;
}
int quota = __reduce_max_sync(-1, through) / gridDim.x + 1, begin = blockIdx.x * quota;
int first = __reduce_max_sync(-1, through - own <= begin ? t % 32 : 0);
int position = __reduce_max_sync(-1, through - own <= begin ? through - own : 0), turn = 0;
_Pragma("unroll 1") for (int request = first; request < 32; ++request) {
    int count = max(min(begin + quota, position + lengths[request]) - max(begin, position), 0);
    _Pragma("unroll 1") for (int i = turn; i < turn + count; ++i) {
        if (t == 128) {
            wait(empty + i % 3, (i / 3 & 1) ^ 1);
            expect(full + i % 3, 512);
            fetch(ring[i % 3], x + i * 128, 512, full + i % 3);
        } else if (t < 128) {
            UNTIL_FULL;
            total += ring[i % 3][127 - t];
            arrive(empty + i % 3);
        }
    }
    position += lengths[request];
    turn += count;
}"""
        + RESULT,
        _RING | {"UNTIL_FULL": "wait(full + i % 3, i / 3 & 1)"},
    ),
    "one thread that fetches ahead": (
        128,
        SET_UP
        + """auto start = [&](int i) {
    expect(full + i % 3, BYTES);
    fetch(ring[i % 3], x + i * 128, 512, full + i % 3);
};
if (t == 0) for (int i = 0; i < 3 && i < TILES; ++i) start(i);
unsigned parities = 0;
for (int i = 0; i < TILES; ++i) {
    wait(full + i % 3, parities >> i % 3 & 1);
    parities ^= 1 << i % 3;
    total += ring[i % 3][127 - t];
    ALL_DONE;
    if (t == 0 && i + 3 < TILES) start(i + 3);
}"""
        + RESULT,
        _RING | {"ALL_DONE": "__syncthreads()"},
    ),
    "small copies": (
        160,
        SET_UP
        + """for (int i = 0; i < TILES; ++i) {
    if (t >= 128) {
        if (i >= 3) wait(empty + i % 3, (i / 3 - 1) & 1);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                     :: "r"(SHARED(&ring[i % 3][4 * (t - 128)])), "l"(x + i * 128 + 4 * (t - 128)) : "memory");
        SIGNAL;
    } else {
        wait(full + i % 3, i / 3 & 1);
        total += ring[i % 3][t];
        arrive(empty + i % 3);
    }
}"""
        + RESULT,
        _RING
        | {
            "FILLERS": 32,
            "SIGNAL": 'asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(SHARED(full + i % 3)))',
        },
    ),
    "named barriers": (
        256,
        """__shared__ float ring[2][128];
float total = 0;
for (int i = 0; i < n; ++i) {
    int filled = 1 + i % 2, freed = 3 + i % 2;
    if (t >= 128) {
        if (i >= LEAD) asm volatile("bar.sync %0, 256;" :: "r"(freed) : "memory");
        ring[i % 2][t - 128] = x[i * 128 + t];
        asm volatile("bar.arrive %0, 256;" :: "r"(filled) : "memory");
    } else {
        asm volatile("bar.TAKE %0, 256;" :: "r"(filled) : "memory");
        TOTAL += ring[i % 2][127 - t];
        if (i + 2 < n) asm volatile("bar.arrive %0, 256;" :: "r"(freed) : "memory");
    }
}"""
        + RESULT,
        {"LEAD": 2, "TAKE": "sync", "TOTAL": "total"},
    ),
    "a barrier for each half": (
        128,
        """__shared__ float s[128];
s[t] = x[t];
asm volatile("bar.sync %0, THREADS;" :: "r"(NUMBER) : "memory");
float total = s[t ^ PARTNER];"""
        + RESULT,
        {"PARTNER": 32, "NUMBER": "1 + t / 64", "THREADS": 64},
    ),
    "a bulk store": (
        128,
        """__shared__ __align__(128) float tile[2][128];
for (int i = 0; i < n; ++i) {
    if (STORERS) PTX("cp.async.bulk.wait_group.read PENDING;");
    __syncthreads();
    if (t < WRITERS) tile[i % 2][t] = x[i * 128 + t];
    PTX("fence.proxy.async;");
    FILLED;
    if (STORERS) {
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 512;"
                     :: "l"(out + (blockIdx.x * n + i) * 128), "r"(SHARED(tile[i % 2])) : "memory");
        PTX("cp.async.bulk.commit_group;");
    }
}
if (STORERS) PTX("cp.async.bulk.wait_group 0;");""",
        {"PENDING": 1, "FILLED": "__syncthreads()", "WRITERS": 128, "STORERS": "t == 0"},
    ),
    "libcu++": (
        128,
        """__shared__ __align__(16) float tile[128];
__shared__ cuda::barrier<cuda::thread_scope_block> gate;
if (t == 0) init(&gate, 128);
__syncthreads();
float total = 0;
for (int i = 0; i < n; ++i) {
    tile[t] = x[i * 128 + t];
    gate.arrive_and_wait();
    total += tile[127 - t];
    AGAIN;
}"""
        + RESULT,
        {"AGAIN": "gate.arrive_and_wait()"},
    ),
    "an exchange in a cluster": (
        128,
        """__shared__ float mail[2][2][4];
__shared__ Barrier full[2];
int rank = blockIdx.x % 2;
if (t < 2) init(full + t, 1);
PTX("fence.mbarrier_init.release.cluster;");
READY;
float total = x[blockIdx.x * 128 + t];
for (int i = 0; i < n; ++i) {
    if (t % 32 < 2) asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
        :: "r"(in_block(&mail[BOX][SENDER][t / 32], t % 32)), "f"(total),
           "r"(in_block(full + i % 2, t % 32)) : "memory");
    if (t == 0) expect(full + i % 2, BYTES);
    wait(full + i % 2, i / 2 & 1);
    total += mail[BOX][t % 2][t / 2 % 4];
    __syncwarp();
}
PTX("barrier.cluster.arrive; barrier.cluster.wait;");"""
        + RESULT,
        {
            "READY": 'PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")',
            "BOX": "i % 2",
            "SENDER": "rank",
            "BYTES": 32,
        },
    ),
    "a pointer into a neighbour": (
        128,
        """__shared__ float s[2][128];
float* there = cooperative_groups::this_cluster().map_shared_rank(s[SENDER], RECEIVER);
PTX("barrier.cluster.arrive; barrier.cluster.wait;");
s[blockIdx.x % 2][t] = x[t];
there[t] = x[128 + blockIdx.x * 128 + t];
READY;
float total = s[0][t] + s[1][127 - t];"""
        + RESULT,
        {
            "SENDER": "blockIdx.x % 2",
            "RECEIVER": "blockIdx.x % 2 ^ 1",
            "READY": 'PTX("barrier.cluster.arrive; barrier.cluster.wait;")',
        },
    ),
    "a neighbour's memory": (
        128,
        """__shared__ float s[128];
s[t] = x[t];
READY;
float total;
asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(total) : "r"(in_block(s + t, blockIdx.x % 2 ^ 1)) : "memory");
PTX("barrier.cluster.arrive; barrier.cluster.wait;");"""
        + RESULT,
        {"READY": 'PTX("barrier.cluster.arrive; barrier.cluster.wait;")'},
    ),
}


def case(name, n=8, blocks=2, longest=None, **changes):
    """With `longest`, each block has a random element of `lengths`. A batch of requests has known ones."""
    threads, body, parts = KERNELS[name]
    parts = parts | changes
    body = re.sub(r"\b[A-Z_]{3,}\b", lambda word: str(parts.get(word[0], word[0])), body)
    cluster = "__cluster_dims__(2)" * ("barrier.cluster" in body)
    header = "#include <cuda/barrier>" * ("cuda::" in body) + "#include <cooperative_groups.h>" * ("groups::" in body)
    source = f"""{header}{HELPERS}
__global__ void {cluster} k(float* out, const float* x, const int* lengths, int n) {{
int t = threadIdx.x;
{body}
}}"""

    def launch():
        out, x = torch.zeros(max(1 << 28, 128 * blocks), device="cuda"), torch.randn(1 << 28, device="cuda")
        lengths = torch.randint((longest or 0) + 1, (blocks,), device="cuda", dtype=torch.int32)
        if "request" in body:
            lengths = torch.tensor([request * 7 % 13 for request in range(32)], device="cuda", dtype=torch.int32)
        audit.cuda_kernel(source, "k")(blocks, threads, out, x, lengths, n)

    return launch
