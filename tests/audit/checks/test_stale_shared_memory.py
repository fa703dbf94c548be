"""Loads of shared memory that no thread of the block has stored to."""

import pytest
import torch

from kernellib import audit

SOURCE = """
__global__ void warp_totals(float* out, const float* x, int n) {
    __shared__ float totals[32];
    if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = x[threadIdx.x];
    __syncthreads();
    if (threadIdx.x < 32) out[blockIdx.x * 32 + threadIdx.x] = FIXED && threadIdx.x >= 4 ? 0 : totals[threadIdx.x];
}
__global__ void last_block(float* out, const float* x, int n) {
    __shared__ float tile[128];
    int i = blockIdx.x * 128 + threadIdx.x;
    if (i < n) tile[threadIdx.x] = x[i];
    else if (FIXED) tile[threadIdx.x] = 0;
    __syncthreads();
    if (i < n) out[i] = tile[threadIdx.x] + tile[threadIdx.x ^ 1];
}
__global__ void histogram(float* out, const float* x, int n) {
    __shared__ int counts[256];
    for (int i = threadIdx.x; i < (FIXED ? 256 : 128); i += blockDim.x) counts[i] = 0;
    __syncthreads();
    atomicAdd(&counts[2 * threadIdx.x], x[threadIdx.x] > 0);
    __syncthreads();
    out[blockIdx.x * 128 + threadIdx.x] = counts[threadIdx.x];
}
__global__ void two_buffers(float* out, const float* x, int n) {
    __shared__ float stages[2][128];
    float total = 0;
    stages[FIXED ? 0 : 1][threadIdx.x] = x[threadIdx.x];
    #pragma unroll 1
    for (int i = 0; i < n / 128 - 1; ++i) {
        __syncthreads();
        stages[(i + 1) % 2][threadIdx.x] = x[(i + 1) * 128 + threadIdx.x];
        total += stages[i % 2][127 - threadIdx.x];
    }
    out[blockIdx.x * 128 + threadIdx.x] = total;
}
__global__ void padded_transpose(float* out, const float* x, int n) {
    __shared__ float tile[32][33];
    int column = threadIdx.x % 32;
    for (int row = threadIdx.x / 32; row < 32; row += 4) tile[row][column] = x[row * 16 + column];
    __syncthreads();
    out[blockIdx.x * 128 + threadIdx.x] = tile[column][threadIdx.x / 32 + (FIXED ? 28 : 29)];
}
__global__ void stored_too_late(float* out, const float* x, int n) {
    __shared__ float carry[128];
    if (FIXED) carry[threadIdx.x] = 0;
    #pragma unroll 1
    for (int i = 0; i < n / 128; ++i) {
        __syncthreads();
        float before = carry[127 - threadIdx.x];
        __syncthreads();
        carry[threadIdx.x] = before + x[i * 128 + threadIdx.x];
        out[blockIdx.x * 128 + threadIdx.x] = before;
    }
}
"""
FIRST_BYTES = {
    "warp_totals": 16,
    "last_block": 4 * 105,
    "histogram": 512,
    "two_buffers": 0,
    "padded_transpose": 128,
    "stored_too_late": 0,
}


def launch(name, fixed, n=1001):
    kernel = audit.cuda_kernel(SOURCE, name, options=[f"-DFIXED={int(fixed)}"])
    kernel(8, 128, torch.empty(1024, device="cuda"), torch.ones(n, device="cuda"), n)


@pytest.mark.parametrize("name", FIRST_BYTES)
def test_the_fixed_kernel_is_proved(run_case, name):
    run_case(lambda: launch(name, fixed=True))


@pytest.mark.parametrize("name", FIRST_BYTES)
def test_the_first_stale_byte_is_named(run_case, name):
    (fault,) = (it for it in run_case(lambda: launch(name, fixed=False), "fault").findings if it.severity == "fault")
    assert (fault.kind, fault.unwritten.is_shared) == ("uninitialised", True)
    assert fault.unwritten.offset_bytes == FIRST_BYTES[name]
