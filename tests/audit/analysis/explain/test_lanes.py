from collections import Counter

import pytest
import triton
import triton.language as tl

from kernellib.audit.analysis.explain.lanes import accesses, trace
from tests.audit.analysis.launching import known, launch, line_with, ranged, tensor


@triton.jit
def copy_slot(out, pool, slots, lengths, stride, MASKED: tl.constexpr):
    slot, length = tl.load(slots + tl.program_id(0)), tl.load(lengths + tl.program_id(0))
    for start in range(0, length, 64):
        offsets = start + tl.arange(0, 64)
        row = tl.load(pool + (slot * stride + offsets), offsets < length if MASKED else None)
        tl.store(out + offsets, row, offsets < length)


def record(slots, n_slots, stride=140, masked=True):
    tensors = tensor(1000), tensor(n_slots * stride), slots, known([5, 130])
    return launch(copy_slot, 2, *tensors, stride, MASKED=masked)


def pool_lanes(launch_, *arguments):
    return trace(launch_, next(access for access in accesses(launch_) if access.tensor == "pool"), *arguments)


def test_accesses_are_listed_by_line_and_tensor():
    found = {access.tensor: access for access in accesses(record(known([0, 2]), 3))}
    assert {name: access.operation for name, access in found.items()} == {
        "slots": "load",
        "lengths": "load",
        "pool": "load",
        "out": "store",
    }
    assert found["pool"].source.line == line_with(copy_slot, "row = ")
    assert [loop.line for loop in found["pool"].loops] == [line_with(copy_slot, "for start")]


def test_last_pass():
    lanes = pool_lanes(record(known([0, 2]), 3), (1, 0, 0), [-1])
    assert (lanes.iterations, lanes.first_offset, lanes.end_offset) == ((2,), 0, 420)
    assert [lane.offset for lane in lanes.lanes] == list(range(408, 472))
    assert [lane.state for lane in lanes.lanes] == ["live"] * 2 + ["masked"] * 10 + ["masked-out-of-range"] * 52
    unmasked = pool_lanes(record(known([0, 2]), 3, masked=False), (1, 0, 0), [2])
    assert Counter(lane.state for lane in unmasked.lanes) == {"live": 12, "out-of-range": 52}


def test_chosen_loaded_value_wraps_within_the_tile():
    stride = 2**31 - 10
    launch_ = record(ranged(2, 0, 2), 3, stride)
    lanes = pool_lanes(launch_, (1, 0, 0), [0], {"slots": 1}).lanes
    assert [lane.state for lane in lanes] == ["live"] * 10 + ["wrapped"] * 54
    assert (lanes[10].intended_offset, lanes[10].offset) == (2**31, -(2**31))
    assert pool_lanes(launch_, (1, 0, 0)).lanes[0].intended_offset == 2 * stride


@pytest.mark.parametrize(
    ("slots", "arguments", "message"),
    [
        (known([0, 2]), [(2, 0, 0)], "outside the grid"),
        (known([0, 2]), [(0, 0, 0), [1]], "makes 1 iterations"),
        (known([0, 2]), [(0, 0, 0), [0, 0]], "inside 1 loops"),
        (known([0, 2]), [(0, 0, 0), [0], {"slot": 1}], "no tensor slot"),
        (tensor(2, "int32"), [(0, 0, 0)], "unknown range"),
    ],
)
def test_what_cannot_be_traced(slots, arguments, message):
    with pytest.raises(ValueError, match=message):
        pool_lanes(record(slots, 3), *arguments)
