"""Rules of the hardware that are easy to leave out of a model, each with a case on either side of it."""

import pytest
import torch
import triton
import triton.language as tl

from kernellib import audit

SOURCE = r"""
#define LEAVE int i = threadIdx.x; if (i >= n) return
__global__ void largest(float* x, int n) { LEAVE; x[__reduce_max_sync(~0u, i)] = 0; }
__global__ void smallest(float* x, int n) { LEAVE; x[__reduce_min_sync(~0u, 40 - i)] = 0; }
__global__ void count(float* x, int n) { LEAVE; x[__reduce_add_sync(~0u, 1)] = 0; }
__global__ void all_low(float* x, int n) { LEAVE; x[__all_sync(~0u, i < 20) ? 7 : 0] = 0; }
__global__ void any_high(float* x, int n) { LEAVE; x[__any_sync(~0u, i > 25) ? 0 : 7] = 0; }
__global__ void from_first(float* x, int n) { LEAVE; x[__shfl_sync(~0u, i + 3, 0)] = 0; }
__global__ void from_last(float* x, int n) { LEAVE; x[__shfl_sync(~0u, i, 31)] = 0; }
__global__ void from_computed(float* x, int n) { LEAVE; x[__shfl_sync(~0u, i, (int)x[0])] = 0; }

__constant__ float table[20];
__device__ float __reserved[20];
__global__ void constant(float* x, int n) { LEAVE; x[0] = table[i]; }
__global__ void underscores(float* x, int n) { LEAVE; x[0] = __reserved[i]; }
__global__ void sine(float* x, int n) { x[0] = sinf(x[0]) + cos((double)x[0]); }

#define SHARED(at) "r"((unsigned)__cvta_generic_to_shared(at))
__global__ void copy_tail(float* x, int n) {
    __shared__ __align__(16) float tile[128];
    int i = 4 * threadIdx.x, left = min(16, 4 * (n - i));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: SHARED(tile + i), "l"(x + i), "r"(left));
}
__global__ void bulk_add(float* x, int n) {
    __shared__ __align__(16) float tile[64];
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 256;"
                 :: "l"(x + 4 * n), SHARED(tile) : "memory");
}
"""


def launch(name, size, n):
    return lambda: audit.cuda_kernel(SOURCE, name)(1, 32, torch.empty(size, device="cuda"), n)


@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("largest", 19),
        ("smallest", 21),
        ("count", 20),
        ("all_low", 7),
        ("any_high", 7),
        ("from_first", 3),
        ("bulk_add", 143),
    ],
)
def test_the_last_element_is_found_when_20_lanes_are_left(run_case, name, last):
    run_case(launch(name, last + 1, 20))
    assert run_case(launch(name, last, 20), "fault").findings[0].kind == "out-of-bounds"


@pytest.mark.parametrize("name", ["from_last", "from_computed"])
def test_a_shuffle_from_a_lane_that_has_returned_is_undefined(run_case, name):
    run_case(launch(name, 32, 32))
    run_case(launch(name, 32, 20), "undecided")


@pytest.mark.parametrize("name", ["constant", "underscores"])
def test_a_table_of_the_module_has_bounds(run_case, name):
    run_case(launch(name, 1, 20))
    assert run_case(launch(name, 1, 21), "fault").findings[0].kind == "out-of-bounds"


def test_the_tables_of_libdevice_are_trusted(run_case):
    run_case(launch("sine", 1, 1))


def test_a_copy_of_negative_size_is_undefined(run_case):
    run_case(launch("copy_tail", 125, 125))
    assert "negative" in run_case(launch("copy_tail", 20, 20), "undecided").gaps[0].reason


@pytest.mark.parametrize(
    "access", ["ld.global.v4.f32 Q, [a]", "st.global.v4.f32 [a], Q", "red.global.add.v4.f32 [a], Q"]
)
def test_a_vector_register_is_as_wide_as_its_instruction_says(run_case, access):
    body = f".reg .u64 a;\n.reg .v4 .f32 Q;\nld.param.u64 a, [p];\n{access};\nret;"
    ptx = f".version 8.6\n.target sm_90\n.address_size 64\n.visible .entry k(.param .u64 p) {{\n{body}\n}}"
    run_case(lambda: audit.ptx_kernel(ptx, "k")(1, 1, torch.empty(4, device="cuda")))
    run_case(lambda: audit.ptx_kernel(ptx, "k")(1, 1, torch.empty(3, device="cuda")), "fault")


@triton.jit
def first_of_each_row(x, stride: tl.int32):
    tl.store(x + tl.program_id(0).to(tl.int64) * stride, 1)


@pytest.mark.parametrize(("stride", "outcome"), [(2**31 - 16, "clean"), (2**31, "fault"), (2**32 + 16, "fault")])
def test_an_argument_that_does_not_fit_its_annotation_overflows(run_case, stride, outcome):
    run = run_case(
        lambda: first_of_each_row[(2,)](torch.empty(2, stride, dtype=torch.int8, device="cuda"), stride), outcome
    )
    assert [it.kind for it in run.findings] == ["overflow"] * (outcome == "fault")
