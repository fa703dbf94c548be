"""Worker warps learn through shared memory which function to run, and with which arguments."""

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.tensor_descriptor import TensorDescriptor

from kernellib import audit
from tests.audit.analysis.launching import assert_clean, first_fault, first_gap, known, ptx_launch, ranged, tensor


@gluon.jit
def fill(out, n, step, n_warps: gl.constexpr):
    index = gl.program_id(0) * step + gl.arange(0, 128, layout=gl.BlockedLayout([1], [32], [n_warps], [0]))
    gl.store(out + index, 1.0, mask=index < n)


@gluon.jit
def one_region(first, second, extra, n, step):
    limit = n + gl.load(extra + gl.program_id(0))
    gl.warp_specialize([(fill, (first, n, step, 4)), (fill, (second, limit, step, 2))], [2], [24])


@gluon.jit
def two_regions(a, b, c, d, n, step):
    gl.warp_specialize([(fill, (a, n, step, 4)), (fill, (b, n, step, 2))], [2], [24])
    gl.warp_specialize([(fill, (c, n, step, 4)), (fill, (d, n, step, 1))], [1], [24])


def floats(*sizes):
    return [torch.empty(size, device="cuda") for size in sizes]


def launch_one(size, step=128):
    one_region[(8,)](*floats(1000, size), torch.randint(3, (8,), device="cuda").int(), 1000, step)


def test_a_loaded_argument_reaches_the_worker(run_case):
    run_case(lambda: launch_one(1002))
    fault = run_case(lambda: launch_one(1001), "fault").findings[0]
    assert (fault.kind, fault.tensor) == ("out-of-bounds", "second")
    assert fault.witness.thread[0] >= 128


def test_a_wrap_is_found_in_every_partition(run_case):
    faults = run_case(lambda: launch_one(1002, step=2**30), "fault").findings
    assert {fault.tensor for fault in faults if fault.kind == "overflow"} == {"first", "second"}


def test_each_region_has_its_own_workers_and_arguments(run_case):
    run_case(lambda: two_regions[(8,)](*floats(1000, 1000, 1000, 1000), 1000, 128))
    fault = run_case(lambda: two_regions[(8,)](*floats(1000, 1000, 1000, 999), 1000, 128), "fault").findings[0]
    assert (fault.kind, fault.tensor) == ("out-of-bounds", "d")


@triton.jit
def product(a, b, out, depth):
    rows = tl.program_id(0) * 128
    total = tl.zeros((128, 128), tl.float32)
    for k in tl.range(0, depth, 64, warp_specialize=True):
        total = tl.dot(a.load([rows, k]), b.load([0, k]).T, total)
    tl.store(out + (rows + tl.arange(0, 128))[:, None] * 128 + tl.arange(0, 128)[None, :], total)


def multiply(missing_rows):
    a, b = (torch.empty(rows, 512, device="cuda", dtype=torch.float16) for rows in (1024, 128))
    a, b = (TensorDescriptor.from_tensor(it, [128, 64]) for it in (a, b))
    product[(8,)](a, b, torch.empty(1024 - missing_rows, 128, device="cuda"), 512, num_stages=3)


def test_a_loop_that_triton_specialises_for_blackwell():
    report = audit.check(multiply, missing_rows=range(2), arch="sm_100")
    assert (report.first_failing, report.search.proved) == ({"missing_rows": 1}, True), report


SWITCH = """.version 8.0
.target sm_90
.address_size 64
.entry switch(.param .u64 out, .param .u64 choice) {
    .reg .b64 %out, %choice;
    .reg .b32 %index;
    ld.param.u64 %out, [out];
    ld.param.u64 %choice, [choice];
    ld.global.u32 %index, [%choice];
    table: .branchtargets near, far, near;
    brx.idx %index, table;
far:
    st.global.u32 [%out+40], 1;
    ret;
near:
    st.global.u32 [%out], 1;
    ret;
}"""


@pytest.mark.parametrize("index", [0, 2])
def test_a_branch_through_a_table_goes_to_its_entry(index):
    assert_clean(ptx_launch(SWITCH, 1, 1, out=tensor(10), choice=known([index])))
    first_fault(ptx_launch(SWITCH, 1, 1, out=tensor(10), choice=ranged(1, 0, 2)), "out-of-bounds")


def test_an_index_beyond_the_table_is_not_clean():
    assert "beyond its table" in first_gap(ptx_launch(SWITCH, 1, 1, out=tensor(11), choice=ranged(1, 0, 3))).reason
