"""Each way of calling a CuTe DSL kernel gives the same launch."""

import cuda.bindings.driver as cuda
import cutlass
import pytest
import torch
import tvm_ffi
from cutlass import cute
from cutlass.cute.runtime import from_dlpack, make_fake_compact_tensor, make_ptr

from tests.audit import cute_kernels as kernels


def tensors(slots, drawn_from):
    out, table = torch.empty(4, 64, device="cuda"), torch.empty(slots, 64, device="cuda")
    return out, table, torch.randint(drawn_from, (4,), dtype=torch.int32, device="cuda")


def static(out, table, index):
    kernels.gather(*(from_dlpack(tensor, assumed_align=16) for tensor in (out, table, index)))


def dynamic(out, table, index):
    def convert(tensor):
        return from_dlpack(tensor).mark_layout_dynamic()

    arguments = convert(out), convert(table), convert(index)
    cute.compile(kernels.gather, *arguments)(*arguments)


def implicit(out, table, index):
    kernels.gather(out, table, index)


def converted_for_tvm_ffi(out, table, index):
    arguments = [from_dlpack(tensor, enable_tvm_ffi=True) for tensor in (out, table, index)]
    cute.compile(kernels.gather, *arguments, options="--enable-tvm-ffi")(*arguments)


def from_fakes():
    rows = [make_fake_compact_tensor(cutlass.Float32, (cute.sym_int(), 64), stride_order=(1, 0)) for _ in range(2)]
    index = make_fake_compact_tensor(cutlass.Int32, (cute.sym_int(),))
    return cute.compile(kernels.gather, *rows, index, options="--enable-tvm-ffi")


def fake(out, table, index):
    from_fakes()(out, table, index)


@pytest.mark.parametrize("call", [static, dynamic, implicit, converted_for_tvm_ffi, fake])
def test_every_way_of_calling(run_case, call):
    (audited,) = run_case(lambda: call(*tensors(10, 10))).launches
    launch = audited.launch
    assert (launch.kernel, launch.grid, launch.block, launch.site.file) == (
        "gather_kernel",
        (4, 1, 1),
        (64, 1, 1),
        __file__,
    )
    # TVM-FFI's wrapper, where there is one, has the host function's own names.
    shapes = {it.name.removeprefix("m").lower(): it.shape for it in launch.tensors}
    assert shapes == {"out": (4, 64), "table": (10, 64), "index": (4,)}

    fault = run_case(lambda: call(*tensors(10, 11)), "fault").findings[0]
    assert (fault.kind, fault.file, fault.line) == ("out-of-bounds", kernels.__file__, 12)


def test_a_multiply_hidden_in_a_layout_wraps(run_case):
    run_case(lambda: fake(*tensors(2**25, 2**25)))
    run = run_case(lambda: fake(*tensors(2**26 + 1, 2**26 + 1)), "fault")
    assert (run.findings[0].kind, run.findings[0].line) == ("overflow", 12)


def test_two_kernels_in_one_host_function_and_the_first_makes_contents_stale(run_case):
    def case(value):
        out, table, _ = tensors(10, 10)
        index = torch.zeros(4, dtype=torch.int32, device="cuda")
        kernels.fill_then_gather(out, table, index, value, cuda.CUstream(torch.cuda.current_stream().cuda_stream))

    fill, gather = run_case(lambda: case(9)).launches
    assert (fill.launch.kernel, fill.launch.cluster, gather.launch.kernel) == (
        "fill_kernel",
        (2, 1, 1),
        "gather_kernel",
    )
    assert run_case(lambda: case(10), None).outcome in ("undecided", "fault")


@pytest.mark.parametrize(("rows", "outcome"), [(4, "clean"), (5, "fault")])
def test_a_bare_pointer(run_case, rows, outcome):
    def case():
        index = torch.empty(4, dtype=torch.int32, device="cuda")
        kernels.fill_pointer(make_ptr(cutlass.Int32, index.data_ptr(), from_dlpack(index).memspace), rows)

    assert run_case(case, outcome).launches[0].launch.tensors[0].name == "index"


def test_a_tvm_ffi_function_that_is_no_cute_kernel_is_undecided(run_case):
    def case():
        out, table, index = tensors(10, 10)
        tvm_ffi.convert(lambda tensor: None)(out)
        fake(out, table, index)

    assert "another GPU library" in run_case(case, "undecided").gaps[0].reason


def test_a_function_exported_during_an_audit_is_the_real_one_and_cannot_be_followed(run_case, tmp_path):
    def case():
        from_fakes().export_to_c(str(tmp_path / "gather.o"), function_name="gather")
        cute.runtime.load_module(str(tmp_path / "gather.o"), enable_tvm_ffi=True)

    assert "without its PTX" in run_case(case, "undecided").gaps[0].reason
    assert b"_cudaLaunchKernelEx" in (tmp_path / "gather.o").read_bytes()
