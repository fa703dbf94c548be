"""The hardware clips a TMA box to its map, so the faults are in the map and in the coordinates."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.audit.analysis.launching import blamed_text


@triton.jit
def passed_map(tiles, step):
    row = tl.program_id(0) * step
    tiles.store([row, 0], tiles.load([row, 0]))


@triton.jit
def built_map(x, n_rows, step, batch_stride):
    base = x + tl.program_id(1) * batch_stride
    tiles = tl.make_tensor_descriptor(base, [n_rows, 64], [64, 1], [16, 64])
    row = tl.program_id(0) * step
    tiles.store([row, 0], tiles.load([row, 0]))


def launch(built, n_rows, declared_rows, n_programs, step=16, batch=1):
    x = torch.empty(batch, n_rows, 64, dtype=torch.bfloat16, device="cuda")
    if built:
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
        built_map[n_programs, batch](x, declared_rows, step, n_rows * 64)
    else:
        passed_map[(n_programs,)](TensorDescriptor(x, [declared_rows, 64], [64, 1], [16, 64]), step)


@pytest.fixture(params=[False, True], ids=["from the host", "built in the kernel"])
def built(request):
    return request.param


def test_boxes_past_the_end_are_clipped(run_case, built):
    run_case(lambda: launch(built, 40, 40, n_programs=9))


def test_a_map_one_row_too_long_is_a_fault_only_if_that_row_is_reached(run_case, built):
    run_case(lambda: launch(built, 40, 41, n_programs=2))
    fault = run_case(lambda: launch(built, 40, 41, n_programs=3), "fault").findings[0]
    assert (fault.kind, fault.witness.program[0]) == ("out-of-bounds", 2)
    assert fault.landing.offset_bytes == (41 * 64 - 1) * 2


def test_a_coordinate_that_wraps_back_into_the_map_is_a_fault(run_case, built):
    run_case(lambda: launch(built, 40, 40, n_programs=2, step=2**30))
    fault = run_case(lambda: launch(built, 40, 40, n_programs=5, step=2**30), "fault").findings[0]
    assert (fault.kind, blamed_text(fault)) == ("overflow", "row = tl.program_id(0) * step")


def test_a_store_at_a_negative_coordinate_is_not_clean(run_case, built):
    assert "negative" in run_case(lambda: launch(built, 40, 40, n_programs=2, step=-8), "undecided").gaps[0].reason


def test_a_base_that_wraps_is_a_fault(run_case):
    run_case(lambda: launch(True, 2**20, 2**20, n_programs=2, batch=32))
    fault = run_case(lambda: launch(True, 2**20, 2**20, n_programs=2, batch=33), "fault").findings[0]
    assert (fault.kind, blamed_text(fault)) == ("overflow", "base = x + tl.program_id(1) * batch_stride")


@triton.jit
def paged(pool, table, out):
    page = tl.load(table + tl.program_id(0))
    tl.store(out + tl.program_id(0), tl.sum(pool.load([page * 8, 0])))


@pytest.mark.parametrize(("low", "high", "warns"), [(0, 50, False), (0, 51, True), (-1, 50, True)])
def test_a_box_wholly_outside_the_map_gets_a_warning(run_case, low, high, warns):
    def case():
        # The last page is partly outside, and so is the second box of every tile.
        pool = TensorDescriptor.from_tensor(torch.empty(50 * 8 - 3, 24, device="cuda"), [8, 64])
        paged[(4,)](pool, torch.randint(low, high, (4,), device="cuda").int(), torch.empty(4, device="cuda"))

    findings = run_case(case).findings
    assert [finding.kind for finding in findings] == ["clipped-box"] * warns
    assert not warns or findings[0].witness.loaded[0].value == (low or 50)
