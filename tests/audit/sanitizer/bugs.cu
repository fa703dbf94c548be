// Each kernel is right for a small n, and has one mistake from some n on. `bugs.py` gives the sizes and the launches.
#define KERNEL(name) extern "C" __global__ void name(float* out, const float* x, int n)
#define SHARED_ADDRESS(pointer) static_cast<unsigned>(__cvta_generic_to_shared(pointer))

KERNEL(missing_syncthreads) {
    __shared__ float row[128];
    int t = threadIdx.x;
    row[t] = x[t];
    __syncwarp();
    if (t < n) out[t] = row[n - 1 - t];
}

KERNEL(missing_syncwarp) {
    __shared__ volatile float part[64];
    int t = threadIdx.x;
    part[t] = x[t];
    part[t + 32] = 0;
    __syncwarp();
    float total = part[t];
    for (int step = 1; step <= n; ++step) {
        total += part[t + step];
        __syncwarp();
        part[t] = total;
    }
    out[t] = total;
}

KERNEL(reused_buffer) {
    __shared__ float tile[128];
    int t = threadIdx.x;
    float total = 0;
    for (int pass = 0; pass < n; ++pass) {
        tile[t] = x[pass * 128 + t];
        __syncthreads();
        total += tile[127 - t];
    }
    out[t] = total;
}

KERNEL(copy_before_wait) {
    __shared__ float stages[4][128];
    int t = threadIdx.x;
    for (int stage = 0; stage < 4; ++stage) {
        unsigned target = SHARED_ADDRESS(&stages[stage][t]);
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(x + stage * 128 + t) : "memory");
        asm volatile("cp.async.commit_group;" ::: "memory");
    }
    asm volatile("cp.async.wait_group 2;" ::: "memory");
    __syncthreads();
    out[t] = stages[n - 1][127 - t];
    asm volatile("cp.async.wait_all;" ::: "memory");
}

__device__ void wait_for(unsigned barrier, int parity) {
    asm volatile(
        "{.reg .pred done; WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra WAIT;}" ::"r"(barrier),
        "r"(parity)
        : "memory");
}

KERNEL(refill_before_release) {
    __shared__ __align__(128) float ring[2][128];
    __shared__ unsigned long long full[2];
    int t = threadIdx.x;
    if (t < 2) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(SHARED_ADDRESS(&full[t])) : "memory");
    asm volatile("fence.proxy.async;" ::: "memory");
    __syncthreads();
    float total = 0;
    for (int turn = 0; turn < n; ++turn) {
        unsigned barrier = SHARED_ADDRESS(&full[turn % 2]), target = SHARED_ADDRESS(ring[turn % 2]);
        if (t == 0) {
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 512;" ::"r"(barrier) : "memory");
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 512, [%2];" ::"r"(target),
                         "l"(x + turn * 128), "r"(barrier)
                         : "memory");
        }
        wait_for(barrier, turn / 2 % 2);
        total += ring[turn % 2][t];
    }
    out[t] = total;
}

KERNEL(global_within_block) {
    volatile float* row = out;
    int t = threadIdx.x;
    row[t] = x[t];
    __syncwarp();
    if (t < n) row[128 + t] = row[n - 1 - t];
}

KERNEL(overlapping_tiles) {
    int t = threadIdx.x;
    if (t < n) out[blockIdx.x * 64 + t] = x[blockIdx.x * 128 + t];
}

KERNEL(shift_in_place) {
    volatile float* rows = out;
    int t = threadIdx.x, own = blockIdx.x * 128 + t;
    rows[own] = x[own];
    __syncthreads();
    if (t < n && blockIdx.x == 0) rows[512 + t] = rows[64 + t];
}

KERNEL(barrier_in_branch) {
    int t = threadIdx.x;
    if (t / 32 >= n - 1) {
        out[128 + t] = x[t];
        __syncthreads();
    }
    out[t] = x[t];
    __syncthreads();
    out[256 + t] = x[t];
}

KERNEL(into_next_array) {
    __shared__ volatile float counts[64], sums[64];
    int t = threadIdx.x;
    if (t < 64) sums[t] = x[t];
    __syncthreads();
    if (t < n) counts[t] = x[t];
    __syncthreads();
    if (t < 64) out[t] = sums[t] + counts[0];
}

KERNEL(past_dynamic_shared) {
    extern __shared__ float cells[];
    int t = threadIdx.x;
    if (t < n) cells[t] = x[t];
    __syncthreads();
    if (t < n) out[t] = cells[n - 1 - t];
}

KERNEL(misaligned_global) {
    int t = threadIdx.x;
    reinterpret_cast<float4*>(out)[t] = *reinterpret_cast<const float4*>(x + t * n);
}

KERNEL(misaligned_shared) {
    __shared__ __align__(16) float rows[1024];
    int t = threadIdx.x;
    *reinterpret_cast<float4*>(rows + t * n) = reinterpret_cast<const float4*>(x)[t];
    __syncthreads();
    out[t] = rows[(127 - t) * n];
}

KERNEL(whole_tiles_only) {
    int t = threadIdx.x;
    if (t < n / 64 * 64) out[t] = x[t];
}

KERNEL(double_all) {
    int t = threadIdx.x;
    if (t < n) out[t] *= 2;
}

KERNEL(stale_cells) {
    __shared__ volatile float cells[128];
    int t = threadIdx.x;
    if (t < 32) cells[t] = x[t];
    __syncthreads();
    if (t < n) out[t] = cells[t];
}
