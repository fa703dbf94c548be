"""CUDA C++ as projects write it, with host headers and launchers beside the kernels."""

import pytest
import torch

from kernellib import audit
from kernellib.audit.capture.compilers import nvrtc
from kernellib.audit.ptx.symbols import demangled

HEADER = """\
#pragma once
#include <sstream>
#include <stdexcept>
#include <type_traits>
#define ON_GPU __device__ __forceinline__

namespace store {
class Failure : public std::runtime_error {
 public:
    explicit Failure(const std::string& text) : std::runtime_error(text), text_{text} {}
 private:
    std::string text_;
};

template <class T> struct Rows {
    T* data;
    int width;
    __host__ Rows(T* data, int width) : data(data), width{width} { if (width < 0) throw Failure("}"); }
    std::string describe() const { std::ostringstream out; out << width << '{'; return out.str(); }
    ON_GPU T& at(int row, int column) const { return data[row * width + column]; }
};
constexpr int twice(int n) { return 2 * n; }
}
"""
SOURCE = """\
#include <torch/extension.h>
#include <tvm/ffi/container/tensor.h>
#include <cuda.h>
#include <iostream>
#include <vector>
#include "rows.h"

static std::vector<int> history = {1, 2};
#if CUDA_VERSION >= 12000
void note(int n) {
#else
void note(long n) {
#endif
#define ROWS_EACH store::twice(1)
    history.push_back(n);
}

template <class T> __global__ void halve(store::Rows<T> rows, int n_rows) {
    static_assert(std::is_class_v<T> && CUDA_VERSION >= 12000);
    for (int row = blockIdx.x * ROWS_EACH; row < std::min<int>(n_rows, (blockIdx.x + 1) * ROWS_EACH); ++row)
        rows.at(row, threadIdx.x) *= 0.5f;
}

void launch(torch::Tensor x, cudaStream_t stream = nullptr);
void launch(torch::Tensor x, cudaStream_t stream) {
    TORCH_CHECK(x.is_cuda(), "needs a GPU");
    halve<at::Half><<<x.size(0), 32, 0, stream>>>({x.data_ptr<at::Half>(), 32}, x.size(0));
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(launch, launch)
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("launch", &launch); }
"""


def test_a_project_with_host_code_gets_its_verdicts_at_the_right_lines(run_case, tmp_path):
    (tmp_path / "rows.h").write_text(HEADER)
    (tmp_path / "halve.cu").write_text(SOURCE)
    halve = audit.cuda_kernel(tmp_path / "halve.cu", "halve<at::Half>")

    def case(n_rows):
        cache = torch.empty(9, 32, dtype=torch.float16, device="cuda")
        halve(5, 32, (cache, 32), n_rows)

    run_case(lambda: case(9))
    fault = run_case(lambda: case(10), "fault").findings[0]
    assert (fault.kind, fault.kernel, fault.tensor) == ("out-of-bounds", "halve<at::Half>", "cache")
    assert (str(tmp_path / "halve.cu"), 21) in [(it.file, it.line) for it in (fault, *fault.inlined_at)]


LAUNCHER = "\n#include <string>\nvoid launch(std::string name) { f<<<1, 1>>>(nullptr); }"
ERRORS = {
    r'k.cu\(1\): error: identifier "oops"': "__global__ void f(int* x) { x[oops] = 0; }",
    "k.cu.1.: size is a host function": "int size() { return 4; }\n__global__ void f(int* x) { x[size()] = 0; }",
    'cannot open source file "sizes.h"': '#include "sizes.h"\n__global__ void f(int* x) {}',
    # Without the faulty specialisation, the kernel would compile and take the other width.
    'identifier "typo"': "template <class T> struct Width { static const int n = 1; };\n"
    "template <> struct Width<int> { typo m; static const int n = 4; };\n"
    "__global__ void f(int* x) { x[Width<int>::n] = 0; }",
    'identifier "misspelt"': "struct Base { static const int n = 1; };\nstruct Wide : Base {\n"
    "static const int n = misspelt;\n};\n__global__ void f(int* x) { x[Wide::n] = 0; }",
}


@pytest.mark.parametrize("message", ERRORS)
def test_an_error_that_bears_on_device_code_is_reported_alone(message):
    with pytest.raises(nvrtc.CompileError, match=message) as error:
        nvrtc.compile_to_ptx(ERRORS[message] + LAUNCHER, "k.cu", "f", (), (9, 0))
    assert "launch(" not in str(error.value)


@pytest.mark.parametrize(
    ("symbol", "name"),
    [("_ZN5paged6appendIfLi128EEEvPT_", "paged::append<float, 128>"), ("_Z4pokePi", "poke"), ("plain", "plain")],
)
def test_a_symbol_is_demangled(symbol, name):
    assert demangled(symbol) == name


def test_ptx_from_a_cpp_compiler_is_reported_in_the_names_of_the_source(run_case):
    source = "namespace paged { __global__ void poke(int* x, int* y) { x[1] = y[1] = 0; } }"
    ptx, symbol, _ = nvrtc.compile_to_ptx(source, "poke.cu", "paged::poke", (), (9, 0))

    def case(name):
        table = torch.empty(1, device="cuda")
        audit.ptx_kernel(ptx, name)(1, 1, table, torch.empty(1, device="cuda"))

    for name in (symbol, "paged::poke"):
        faults = run_case(lambda name=name: case(name), "fault").findings
        assert {(it.kernel, it.tensor) for it in faults} == {("paged::poke", "table"), ("paged::poke", "argument 2")}
