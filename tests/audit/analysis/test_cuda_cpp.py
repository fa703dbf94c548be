"""What NVRTC makes of ordinary CUDA C++: unrolled loops with remainders, calls, switches and shared arrays."""

import pytest
import torch

from kernellib import audit

SOURCE = """
__global__ void grid_stride(float* x, const int* index, int n) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) x[i] += 1;
}
__global__ void grid_stride_wide(float* x, const int* index, int n) {
    for (size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; i < n; i += gridDim.x * (size_t)blockDim.x)
        x[i] += 1;
}
__global__ void block_stride(float* x, const int* index, int n) {
    int width = n / gridDim.x;
    for (int i = threadIdx.x; i < width; i += 64) x[blockIdx.x * width + i] += 1;
}
__global__ void sparse_rows(float* x, const int* index, int n) {
    float total = 0;
    for (int i = index[blockIdx.x]; i < index[blockIdx.x + 1]; i++) total += x[i];
    x[0] = total;
}
__global__ void until_found(float* x, const int* index, int n) {
    for (int i = 0; i < 5; i++) {
        if (index[i] > n) break;
        if (index[i] == 0) continue;
        x[index[i] - 1] = 0;
    }
}
struct Place { int row; short column; float* base; };
__device__ __noinline__ float* locate(Place place, int width) { return place.base + place.row * width + place.column; }
__global__ void through_helper(float* x, const int* index, int n) {
    *locate({(int)blockIdx.x, (short)(n / 4 - 1), x}, n / 4) = 0;
}
__global__ void staged(float* x, const int* index, int n) {
    __shared__ int ends[4];
    if (threadIdx.x < 4) ends[threadIdx.x] = index[threadIdx.x + 1];
    __syncthreads();
    x[ends[threadIdx.x % 4] - 1] = 0;
}
__global__ void staged_in_a_loop(float* x, const int* index, int n) {
    __shared__ int ends[64];
    for (int i = threadIdx.x; i < gridDim.x; i += blockDim.x) ends[i] = index[i + 1];
    __syncthreads();
    x[ends[blockIdx.x] - 1] = 0;
}
__global__ void broadcast(float* x, const int* index, int n) {
    int end = threadIdx.x % 32 == 0 ? index[blockIdx.x + 1] : -5;
    x[__shfl_sync(~0u, end, 0) - 1] = 0;
}
__global__ void switched(float* x, const int* index, int n) {
    switch (threadIdx.x + blockIdx.x) {
        case 0: x[3] = 1; break;
        case 1: x[n / 2] += 2; break;
        case 2: x[7] *= 3; break;
        case 3: atomicAdd(x + n - 1, 4); break;
        case 4: x[n / 3] -= x[1]; break;
        case 5: x[9] /= 7; break;
        case 6: x[n / 5] = x[2]; break;
        case 7: x[11] = sqrtf(x[4]); break;
    }
}
__global__ void vectors(float* x, const int* index, int n) {
    for (int i = threadIdx.x; i < n / 4; i += blockDim.x) reinterpret_cast<float4*>(x)[i] = make_float4(0, 1, 2, 3);
}
template <bool first> __device__ void hand_over(float* x, int n) {
    __shared__ volatile int place;
    place = 0;
    __syncthreads();
    if (first ? threadIdx.x < 32 : threadIdx.x > 31) { asm volatile("bar.sync 1, 64;"); x[place] = 0; }
    else { place = n; asm volatile("bar.arrive 1, 64;"); }
}
__global__ void consumer_first(float* x, const int* index, int n) { hand_over<true>(x, n); }
__global__ void producer_first(float* x, const int* index, int n) { hand_over<false>(x, n); }
__global__ void __launch_bounds__(32) bounded(float* x, const int* index, int n) { x[0] = 0; }
__global__ void low_half(float* x, const long long* index) { unsigned slot = *index; x[slot] = 0; }
__device__ __noinline__ void descend(float* x, int n) { if (n) { descend(x, n / 2); x[n] += 1; descend(x, n / 3); } }
__global__ void recursive(float* x, const int* index, int n) { descend(x, n - 1); }
"""


def case(name, size):
    """Every kernel's last element is 99,999."""

    def run():
        index = torch.tensor([0, 37, 38, 60_001, 100_000], dtype=torch.int32, device="cuda")
        audit.cuda_kernel(SOURCE, name)(4, 64, torch.empty(size, device="cuda"), index, 100_000)

    return run


@pytest.mark.parametrize(
    "name",
    [
        "grid_stride",
        "grid_stride_wide",
        "block_stride",
        "sparse_rows",
        "until_found",
        "through_helper",
        "staged",
        "broadcast",
        "switched",
        "vectors",
    ],
)
def test_the_last_element_is_found(run_case, name):
    run_case(case(name, 100_000), "clean")
    assert run_case(case(name, 99_999), "fault").findings[0].kind == "out-of-bounds"


def test_shared_memory_at_a_computed_address_is_only_bounded(run_case):
    run_case(case("staged_in_a_loop", 100_000), "clean")
    run_case(case("staged_in_a_loop", 99_999), "undecided")


def test_recursion_is_undecided(run_case):
    assert "is not followed" in run_case(case("recursive", 100_000), "undecided").gaps[0].reason


def test_a_value_handed_between_branches_is_not_taken_for_the_older_one(run_case):
    for name in ("consumer_first", "producer_first"):
        assert run_case(case(name, 100_000), None).outcome != "clean"


def test_launch_bounds(run_case):
    assert run_case(case("bounded", 1), "fault").findings[0].kind == "grid-limit"


@pytest.mark.parametrize(("slot", "outcome"), [(2**32 - 1, "clean"), (2**32, "fault")])
def test_loading_half_of_an_index_is_a_narrowing(run_case, slot, outcome):
    def run():
        index = torch.tensor([slot], device="cuda")
        audit.cuda_kernel(SOURCE, "low_half")(1, 1, torch.empty(2**33, device="cuda"), index)

    run_case(run, outcome)
