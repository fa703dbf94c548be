"""Wraps, lanes that leave their tensor, and what the stepper refuses."""

import pytest
import torch
import triton
import triton.language as tl

from kernellib import stepping, workbench
from tests.stepping import textbook


@triton.jit
def strided(x_ptr, row, stride, n, HOW: tl.constexpr):
    lanes = tl.arange(0, 4)
    if HOW == "argument":
        tl.load(x_ptr + row * stride + lanes)
    if HOW == "widened":
        tl.load(x_ptr + row.to(tl.int64) * stride + lanes)
    if HOW == "widened too late":
        tl.load(x_ptr + (row * stride).to(tl.int64) + lanes)
    if HOW == "narrowed":
        tl.load(x_ptr + (row.to(tl.int64) * stride).to(tl.int32) + lanes)
    if HOW == "counter":
        for index in range(row, row + 1):
            tl.load(x_ptr + index * stride + lanes)
    if HOW == "constant counter":
        for index in range(2, 3):
            tl.load(x_ptr + index * 2**30 + lanes)
    if HOW == "mask":
        tl.load(x_ptr + lanes, row * stride + lanes < n)
    if HOW == "recast":
        tl.load((x_ptr + row * stride).to(tl.pointer_type(tl.int32)) + lanes)
    if HOW == "hash":
        mixed = (lanes + 12345) * 1_000_003 * stride
        tl.load(x_ptr + ((mixed ^ (mixed >> 7)) & 1023))
    if HOW == "value":
        mixed = row * stride + lanes
        tl.store(x_ptr + lanes, mixed)


def rows(how, row=2):
    strided[(1,)](torch.empty(3, 2**30, dtype=torch.uint8, device="cuda"), row, 2**30, 100, how)


@pytest.mark.parametrize("how", ["argument", "widened too late", "narrowed", "counter", "constant counter", "recast"])
def test_an_offset_wraps_as_on_a_gpu(how):
    (access,) = stepping.record(rows, how=how).faults
    assert (access.tensor.name, access.counts) == ("x_ptr", {"wrapped": 4})
    assert (access.offsets[0], access.intended_offsets[0]) == (-(2**31), 2**31)
    assert access.wraps[0].arithmetic.endswith("2,147,483,648, which int32 holds as -2,147,483,648")


def test_a_wrap_that_turns_a_mask_on_is_a_fault():
    assert stepping.record(rows, how="mask", row=1).accesses[0].counts == {"masked": 4}
    assert stepping.record(rows, how="mask", row=2).accesses[0].counts == {"wrapped": 4}


@pytest.mark.parametrize(("how", "row"), [("argument", 1), ("widened", 2), ("hash", 2), ("value", 2)])
def test_only_a_wrap_that_reaches_an_address_or_a_mask_is_marked(how, row):
    recording = stepping.record(rows, how=how, row=row)
    assert recording.accesses[0].counts == {"live": 4}
    assert all(value.intended is None for value in recording.steps[-1].variables.values())


@triton.jit
def touch(x_ptr, first, HOW: tl.constexpr):
    pointers = x_ptr + first + tl.arange(0, 4)
    if HOW == "load":
        tl.store(x_ptr + tl.arange(0, 4), tl.load(pointers) + 1)
    if HOW == "store":
        tl.store(pointers, 1)
    if HOW == "add":
        tl.atomic_add(pointers, 1)
    if HOW == "swap":
        tl.atomic_cas(pointers, tl.zeros([4], tl.int32), tl.full([4], 1, tl.int32))


@pytest.mark.parametrize("how", ["load", "store", "add", "swap"])
def test_a_lane_outside_its_tensor_is_never_executed(how):
    memory = bytearray(b"\xff" * 16 + bytes(16) + b"\xff" * 16)
    x = torch.frombuffer(memory, dtype=torch.int32, count=4, offset=16)
    with stepping.interpreted() as run:
        for first in (-2, 2, 2**40):
            touch[(1,)](x, first, how)
    assert memory[:16] == memory[32:] == b"\xff" * 16
    assert x.min() == 1
    assert [fault.counts for fault in run.faults] == [{"live": 2, "out-of-range": 2}] * 2 + [{"out-of-range": 4}]


def test_the_stepper_opens_at_the_first_fault_and_tells_of_an_earlier_one():
    def case():
        x = torch.zeros(4, dtype=torch.int32, device="cuda")
        touch[(1,)](x, 2**40, "store")
        touch[(1,)](x, 1, "add")

    explorer = workbench.step(case, 1)
    assert explorer.summary.endswith("1 of the atomic's 4 lanes is live outside x_ptr.")
    assert "An earlier launch went wrong" in explorer.html
    assert workbench.step(case, 1, at="pointers =").summary.endswith("x_ptr + (1 to 4).")


@triton.jit
def unsteppable(x_ptr, n, HOW: tl.constexpr):
    if HOW == "ptx":
        tl.inline_asm_elementwise("brev.b32 $0, $1;", "=r,r", [n], tl.int32, True, 1)
    if HOW == "long":
        for _ in range(n):
            pass
    if HOW == "endless":
        while n:
            pass
    if HOW == "tile" and tl.arange(0, 4) < n:
        pass
    if HOW == "large":
        for _ in range(300):
            x = tl.zeros([2**20], tl.float32)  # noqa: F841
    if HOW == "shape":
        tl.arange(0, 3)


def refused(how, programs=1):
    for _ in range(2):
        unsteppable[(programs,)](torch.empty(1, device="cuda"), 10**9, how)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"how": "ptx"}, r"test_faults.py:\d+: the interpreter cannot run the inline PTX 'brev"),
        ({"how": "long"}, "1,000,000,000 iterations, and the limit is 5,000"),
        ({"how": "long", "kernel": 1}, "1,000,000,000 iterations, and the limit is 100,000"),
        ({"how": "endless"}, "too long to record. It passed 10,000 steps, in iteration 4,99"),
        ({"how": "endless", "kernel": 1}, "has not ended after 5,000 iterations"),
        ({"how": "large"}, "256 MiB of values"),
        ({"how": "tile"}, "a condition must be a scalar"),
        ({"how": "shape"}, r"power of 2\n    tl.arange\(0, 3\)"),
        ({"how": "", "program": 1}, r"no program 1. Its grid is \(1, 1, 1\)"),
        ({"how": "", "program": (0, 1)}, r"no program \(0, 1\)"),
        ({"how": "", "program": -1}, "no program -1"),
        ({"how": "", "kernel": "other"}, "no launch 'other'.* launches: unsteppable, unsteppable"),
        ({"how": "", "kernel": 1, "programs": 10**8}, "has to run 100,000,000 programs"),
        ({"how": "", "at": "nowhere"}, "No line .* contains 'nowhere'"),
        ({"how": "", "at": "if HOW", "iteration": 1}, "ran once, so there is no iteration 1"),
        ({"hwo": ""}, "It takes: how, programs"),
    ],
)
def test_what_cannot_be_stepped_gets_a_message(arguments, message):
    with pytest.raises(stepping.SteppingError, match=message):
        workbench.step(refused, **arguments)


def launch_cute():
    from cutlass.cute.runtime import from_dlpack

    from_dlpack(torch.empty(4, device="cuda"))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (lambda: None, "launched no Triton kernel"),
        (textbook.softmax_kernel, "this is a kernel"),
        (lambda: touch[(1,)](torch.empty(4)), "missing a required argument: 'first'"),
        (lambda: touch[1](torch.empty(4), 0, ""), "expected a tuple"),
        (lambda: torch.randn(2**20, 2**20, device="cuda"), "calls randn on 4,398.0 GB"),
        (lambda: torch.empty(2**31, device="cuda").fill_(1), "calls fill on 8.6 GB"),
        (lambda: torch.zeros(2**31).cuda().half(), "on 8.6 GB"),
        (launch_cute, "only Triton has an interpreter"),
    ],
)
def test_a_case_that_cannot_be_run_gets_a_message(case, message):
    with pytest.raises(stepping.SteppingError, match=message):
        stepping.record(case)
