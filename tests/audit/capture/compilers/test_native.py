"""CUDA C++ and plain PTX kernels, launched from a case."""

import collections
import ctypes
import struct

import numpy as np
import pytest
import torch

from kernellib import audit

SOURCE = """\
#include <cstdint>
#include <cuda_runtime.h>
#include <cuda_bf16.h>

struct Pool { bool padded; float* data; int width; int64_t slots; };

template <typename Index>
__device__ Index place(Index slot, int width, int column) {
    return slot * width + column;  // helper
}

template <typename Index, int UNUSED = 0>
__global__ void gather(float* __restrict__ out, Pool pool, const int* slots) {
    out[threadIdx.x] = pool.data[place<Index>(slots[0], pool.width, threadIdx.x)];
}

extern "C" __global__ void __launch_bounds__(256) scale(float4* x, long n, float factor) {
    for (long i = blockIdx.x * 256L + threadIdx.x; i < n; i += gridDim.x * 256L) {
        float4 v = x[i];  // vector
        x[i] = make_float4(v.x * factor, v.y * factor, v.z * factor, v.w * factor);
    }
}

namespace stats {
__global__ void count(int* bins, const int* values) {
    atomicAdd(&bins[values[threadIdx.x]], 1);  // atomic
}
}

__global__ void clear_rows(__nv_bfloat16* x, int width) {
    x[blockIdx.x * width + threadIdx.x] = __float2bfloat16(0.f);  // unsigned
}
"""
PTX = """\
.version 8.0
.target sm_80
.address_size 64
.visible .entry poke(.param .u64 target, .param .u32 at)
{
    .reg .b32 %r<2>;
    .reg .b64 %rd<4>;
    ld.param.u64 %rd1, [target];
    ld.param.u32 %r1, [at];
    mul.wide.s32 %rd2, %r1, 4;
    add.s64 %rd3, %rd1, %rd2;
    st.global.u32 [%rd3], %r1;
    ret;
}
"""
Pool = collections.namedtuple("Pool", "padded data width slots")


class CPool(ctypes.Structure):
    _fields_ = (
        ("padded", ctypes.c_bool),
        ("data", ctypes.c_void_p),
        ("width", ctypes.c_int),
        ("slots", ctypes.c_int64),
    )


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def kernel(name):
    return audit.cuda_kernel(SOURCE, name)


def blamed(run):
    """The kind of the first fault, its tensor, and the comment on the line that it quotes."""
    fault = next(finding for finding in run.findings if finding.severity == "fault")
    (lines,) = [lines for place, lines in run.excerpts.items() if (place.file, place.line) == (fault.file, fault.line)]
    return fault.kind, fault.tensor, lines[fault.line].rpartition("// ")[2].strip()


def gather(index_type, slots, build=lambda pool: Pool(False, pool, 64, np.int64(len(pool)))):
    pool, index = empty(slots, 64), torch.randint(slots, (1,), dtype=torch.int32, device="cuda")
    kernel(f"gather<{index_type}>")(1, 64, empty(64), build(pool), index)


def test_a_template_with_a_struct_and_a_helper(run_case):
    run_case(lambda: gather("int", 2**25))
    run_case(lambda: gather("int64_t", 2**26 + 1))
    assert blamed(run_case(lambda: gather("int", 2**26 + 1), "fault")) == ("overflow", "pool", "helper")


def test_a_tuple_is_laid_out_like_the_c_struct(run_case):
    by_tuple = run_case(lambda: gather("int", 7)).launches[0].launch
    by_ctypes = run_case(lambda: gather("int", 7, lambda pool: CPool(False, pool.data_ptr(), 64, 7))).launches[0].launch
    for launch in (by_tuple, by_ctypes):
        (pool,) = [tensor for tensor in launch.tensors if tensor.name == "pool"]
        assert launch.parameters[1] == bytes(CPool(False, pool.address, 64, 7))


def test_a_grid_stride_loop_of_vector_loads(run_case):
    launch = run_case(lambda: kernel("scale")(132, 256, empty(2**34), 2**32, 2)).launches[0].launch
    assert launch.parameters[1:] == (struct.pack("<q", 2**32), struct.pack("<f", 2))
    run = run_case(lambda: kernel("scale")((132,), (256, 1, 1), empty(2**34 - 1), 2**32, 2.0), "fault")
    assert blamed(run) == ("out-of-bounds", "x", "vector")


def test_an_atomic_at_index_minus_one(run_case):
    def case(low):
        values = torch.randint(low, 8, (32,), dtype=torch.int32, device="cuda")
        kernel("stats::count")(1, 32, empty(8, dtype=torch.int32), values)

    run_case(lambda: case(0))
    assert blamed(run_case(lambda: case(-1), "fault")) == ("out-of-bounds", "bins", "atomic")


def test_a_signed_times_unsigned_product_wraps_back_into_the_buffer(run_case):
    def case(rows):
        kernel("clear_rows")(rows, 1024, empty(rows, 1024, dtype=torch.bfloat16), 1024)

    run_case(lambda: case(2**22))
    run = run_case(lambda: case(2**22 + 1), "fault")
    assert blamed(run) == ("overflow", "x", "unsigned")
    assert run.findings[0].landing.inside_storage


def test_a_file_with_its_own_header_and_options(run_case, tmp_path):
    (tmp_path / "offset.h").write_text("#define OFFSET (threadIdx.x + SHIFT)\n")
    source = tmp_path / "fill.cu"
    source.write_text('#include "offset.h"\n__global__ void fill(int* x) {\n    x[OFFSET] = 0;\n}\n')
    fill = audit.cuda_kernel(source, "fill", options=["-DSHIFT=1"])
    fault = run_case(lambda: fill(1, 32, empty(32)), "fault").findings[0]
    assert (fault.file, fault.line) == (str(source), 3)


def test_plain_ptx_names_its_own_line(run_case):
    poke = audit.ptx_kernel(PTX, "poke")
    run_case(lambda: poke(1, 1, empty(4), 3))
    assert blamed(run_case(lambda: poke(1, 1, empty(4), 4), "fault")) == (
        "out-of-bounds",
        "target",
        "st.global.u32 [%rd3], %r1;",
    )


MISTAKES = {
    'identifier "oops" is undefined': lambda: audit.cuda_kernel("__global__ void f() { oops; }", "f")(1, 1),
    "missing does not compile": lambda: kernel("missing")(1, 1),
    "takes 3 arguments": lambda: kernel("scale")(1, 1, empty(4)),
    "does not fit in its 32 bits": lambda: kernel("clear_rows")(1, 1, empty(4), 2**32),
    "has 32 bytes, but the argument has 24": lambda: gather("int", 7, lambda pool: (False, pool, 64, 7)),
    "x is a CPU tensor": lambda: kernel("clear_rows")(1, 1, torch.empty(4), 1),
    "one to three sizes": lambda: kernel("clear_rows")((), 1, empty(4), 1),
    "no kernel named peek": lambda: audit.ptx_kernel(PTX, "peek")(1, 1, empty(4), 0),
    "PtxError": lambda: audit.ptx_kernel(PTX[:-30], "poke")(1, 1, empty(4), 0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_the_cases_own_errors(run_case, message):
    assert message in run_case(MISTAKES[message], "raised").ending.error


def test_a_kernel_may_write_a_device_variable(run_case):
    def case(place):
        source = f"__device__ int calls; __global__ void count(float* x) {{ x[{place}] = 0; calls += 1; }}"
        for _ in range(2):
            audit.cuda_kernel(source, "count")(1, 1, empty(1))

    run_case(lambda: case("0"))
    run_case(lambda: case("calls"), "undecided")


def test_a_kernel_cannot_be_launched_outside_an_audit():
    with pytest.raises(audit.UsageError, match="only inside a case"):
        kernel("scale")(1, 1)
