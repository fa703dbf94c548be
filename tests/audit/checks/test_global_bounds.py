import dataclasses

import pytest
import triton
import triton.language as tl

from tests.audit.analysis.launching import (
    SITE,
    analysed,
    assert_clean,
    first_fault,
    first_gap,
    known,
    launch,
    line_with,
    ranged,
    tensor,
)


@triton.jit
def tile(x, height, width, MASK_COLUMNS: tl.constexpr):
    row = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    column = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]
    mask = (row < height) & (column < width) if MASK_COLUMNS else row < height
    tl.store(x + row * width + column, 1.0, mask)


def fill(height, width, masked, x=None):
    grid = (triton.cdiv(height, 16), triton.cdiv(width, 32))
    return launch(tile, grid, x or tensor(height * width), height, width, MASK_COLUMNS=masked, num_warps=4)


def test_one_mask_missing():
    assert not assert_clean(fill(992, 64, masked=False)).findings
    fault = first_fault(fill(1000, 63, masked=False), "out-of-bounds")
    assert (fault.line, fault.witness.program) == (line_with(tile, "tl.store"), (62, 1, 0))
    assert fault.landing.description == "4 bytes past the end of x"


def test_masked_lanes_are_a_note():
    record = fill(1000, 63, masked=True)
    assert [(f.kind, f.severity) for f in assert_clean(record).findings] == [("masked-lanes", "note")]
    assert analysed(record, quick=True).findings == ()


def test_leaving_the_view_is_a_warning():
    view = dataclasses.replace(tensor(10**6), shape=(16, 63), strides=(63, 1))
    assert "outside-view" in [finding.kind for finding in assert_clean(fill(16, 63, False, view)).findings]
    assert not assert_clean(fill(16, 63, True, view)).findings


@pytest.mark.parametrize(
    ("grid", "kind"), [((1, 65_535), None), ((1, 65_536), "grid-limit"), ((2**31, 1), "grid-limit")]
)
def test_grid_limits(grid, kind):
    result = analysed(launch(tile, grid, tensor(1), 1, 1, MASK_COLUMNS=True, num_warps=4))
    faults = [(finding.kind, finding.line) for finding in result.findings if finding.severity == "fault"]
    assert faults == ([(kind, SITE.line)] if kind else [])


def test_empty_grid_and_empty_tensor():
    assert_clean(fill(0, 63, masked=False))
    first_fault(fill(1, 1, masked=True, x=tensor(0)), "out-of-bounds")


@triton.jit
def one_bad_program(x, bad, SCRAMBLE: tl.constexpr):
    program = tl.program_id(0)
    name = (program * program) % 1_999_993 ^ program if SCRAMBLE else program
    tl.store(x + tl.where(name == bad, -1, program), 1.0)


def test_one_program_among_millions():
    assert_clean(launch(one_bad_program, 2_000_000, tensor(2_000_000), 2_000_000, SCRAMBLE=False))
    record = launch(one_bad_program, 2_000_000, tensor(2_000_000), 1_234_567, SCRAMBLE=False)
    assert first_fault(record, "out-of-bounds").witness.program == (1_234_567, 0, 0)


def test_one_program_picked_by_nonlinear_arithmetic():
    bad = (31_234**2) % 1_999_993 ^ 31_234
    fault = first_fault(launch(one_bad_program, 40_000, tensor(40_000), bad, SCRAMBLE=True), "out-of-bounds")
    program = fault.witness.program[0]
    assert (program**2) % 1_999_993 ^ program == bad


@triton.jit
def gather(out, table, index, GUARD: tl.constexpr):
    slot = tl.load(index + tl.program_id(0))
    column = tl.arange(0, 64)
    if GUARD == "return" and slot < 0:
        return
    if GUARD == "clamp":
        slot = tl.minimum(tl.maximum(slot, 0), 99)
    row = tl.load(table + slot * 64 + column, slot >= 0 if GUARD == "mask" else None)
    tl.store(out + tl.program_id(0) * 64 + column, row)


def gather_from(index, guard=""):
    return launch(gather, 8, tensor(8 * 64), tensor(100 * 64), index, GUARD=guard)


@pytest.mark.parametrize(
    "index", [ranged(8, -1, 99), known([3, 99, 0, 7, 7, -1, 2, 5], "int64")], ids=["range", "contents"]
)
def test_padding_index(index):
    for guard in ("return", "clamp", "mask"):
        assert_clean(gather_from(index, guard))
    fault = first_fault(gather_from(index), "out-of-bounds")
    assert [(loaded.tensor, loaded.value) for loaded in fault.witness.loaded] == [("index", -1)]
    assert fault.witness.loaded[0].element == fault.witness.program[0]
    assert "negative" in fault.advice


def test_no_witness_rests_on_a_value_that_is_only_bounded():
    assert_clean(gather_from(ranged(8, 0, 99, attained=False)))
    assert "known only to lie in 0..100" in first_gap(gather_from(ranged(8, 0, 100, attained=False))).reason
    assert "index of unknown range, loaded from index" in first_gap(gather_from(tensor(8, "int32"))).reason
    assert_clean(gather_from(tensor(8, "int32"), "clamp"))
    first_fault(gather_from(ranged(8, 100, 200, attained=False)), "out-of-bounds")


def test_ordered_and_stepped_ranges():
    assert_clean(gather_from(ranged(1000, 0, 999, attained=False, ordered=True)))
    fault = first_fault(gather_from(ranged(8, 0, 105, step=15)), "out-of-bounds")
    assert fault.witness.loaded[0].value == 105


def test_an_index_read_out_of_bounds_blames_only_that_read():
    result = analysed(gather_from(known([0, 1, 2, 3, 4, 5, 6])))
    assert [finding.tensor for finding in result.findings] == ["index"]


@triton.jit
def same_element_twice(x, index, a, b):
    tl.store(x + tl.load(index + a * tl.program_id(0)) - tl.load(index + tl.program_id(0) % b), 1.0)


def test_one_address_holds_one_value():
    assert_clean(launch(same_element_twice, 2, tensor(1), ranged(8, 0, 1000), 1, 2))
    first_fault(launch(same_element_twice, 2, tensor(1), ranged(8, 0, 1000), 2, 2), "out-of-bounds")


@triton.jit
def either_tensor(small, large, n_small):
    program = tl.program_id(0)
    target = small if program < n_small else large
    tl.store(target + program, 1.0)


def test_an_address_belongs_to_the_tensor_it_derives_from():
    small = tensor(128)
    address = small.address + small.storage.nbytes
    neighbour = dataclasses.replace(
        tensor(1000), address=address, storage=dataclasses.replace(small.storage, address=address, nbytes=4000)
    )
    assert_clean(launch(either_tensor, 1000, small, neighbour, 128))
    assert first_fault(launch(either_tensor, 1000, small, neighbour, 129), "out-of-bounds").tensor == "small"


@triton.jit
def through_pointer_table(pointers):
    tl.store(tl.load(pointers).to(tl.pointer_type(tl.float32)), 1.0)


@triton.jit
def through_descriptor(x, n):
    for rows in range(1, n):
        descriptor = tl.make_tensor_descriptor(x, [rows, 64], [64, 1], [16, 64])
        descriptor.store([tl.program_id(0) * 16, 0], tl.zeros([16, 64], tl.float32))


@triton.jit(noinline=True)
def _store_at(x, position):
    tl.store(x + position, 1.0)


@triton.jit
def through_call(x):
    _store_at(x, tl.program_id(0))


def test_a_call_is_followed():
    assert_clean(launch(through_call, 10, tensor(10)))
    fault = first_fault(launch(through_call, 11, tensor(10)), "out-of-bounds")
    assert fault.line == line_with(_store_at, "tl.store")
    assert [caller.line for caller in fault.inlined_at] == [line_with(through_call, "_store_at")]


@triton.jit
def rotate(x, n):
    offsets = tl.program_id(0) * 64 + tl.arange(0, 64)
    angle = tl.load(x + offsets, offsets < n)
    tl.store(x + offsets, tl.sin(angle) + tl.cos(angle.to(tl.float64)), offsets < n)


def test_the_maths_library_is_no_obstacle():
    assert_clean(launch(rotate, 2, tensor(100), 100))


def test_a_masked_load_names_its_own_line():
    assert first_fault(launch(rotate, 2, tensor(100), 101), "out-of-bounds").line == line_with(rotate, "tl.load")


def test_what_is_not_modelled_is_never_clean():
    x = tensor(4096)
    assert "no tensor" in first_gap(launch(through_pointer_table, 1, known([1 << 40], "int64"))).reason
    result = analysed(launch(through_descriptor, 4, x, 64, num_warps=4))
    assert result.verdict == "undecided"
    assert any("TMA" in gap.reason for gap in result.gaps)
    assert [write.storage_address for write in result.writes] == [x.storage.address]


@triton.jit
def promises_alignment(x, start):
    first = tl.multiple_of(tl.program_id(0) * start, 4)
    tl.store(x + first + tl.arange(0, 128), 1.0)


def test_a_misaligned_vector_is_a_fault():
    assert_clean(launch(promises_alignment, 2, tensor(1000), 132))
    assert "of 16 bytes" in first_fault(launch(promises_alignment, 2, tensor(1000), 130), "misaligned").message


def test_a_deadline_in_the_past_proves_nothing():
    record = fill(16, 64, masked=True)
    result = analysed(record, deadline=0)
    assert (result.verdict, result.gaps[0].reason) == ("undecided", "the time limit ran out")
    assert len(result.writes) == len(record.tensors)
