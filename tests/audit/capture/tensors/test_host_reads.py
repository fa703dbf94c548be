"""Python may look at a tensor, but a value that no kernel computed must not steer it unnoticed."""

import contextlib
import copy
import json
import math
import sys

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tests.audit.kernels import cloned, gathered, look


def output(dtype=torch.int64):
    return cloned(torch.empty(4, dtype=dtype, device="cuda"))


def test_exact_values_reach_python(run_case):
    def case():
        lengths = torch.tensor([37, 1, 16], device="cuda")
        assert lengths.tolist() == lengths.cpu().numpy().tolist() == [37, 1, 16]
        assert f"{lengths[0]:03d}" == "037"
        assert not torch.equal(lengths, lengths + 1)
        look[(lengths.max().item(), int(lengths[2]), len(range(lengths[1])))](lengths)

    assert run_case(case).launches[0].grid == (37, 16, 1)


def test_an_answer_that_the_range_settles_leaves_the_range_intact(run_case):
    def case():
        target = torch.randint(0, 100, (10**7,), device="cuda")
        assert target.max() < 100
        look[((target != -100).sum().item(),)](target)

    launch = run_case(case).launches[0].launch
    assert launch.grid == (10**7, 1, 1)
    assert launch.tensors[0].storage.values.attained


def test_a_buffer_sized_by_a_random_maximum_holds_the_whole_range(run_case):
    def case(rows, spare):
        index = torch.randint(0, 1000, (rows,), device="cuda")
        gathered(index, index.max().item() + spare)

    run_case(lambda: case(8, spare=1), "clean")
    run_case(lambda: case(8, spare=0), "fault")
    run_case(lambda: case(10**7, spare=1), "clean")


def test_values_that_python_has_ruled_out_give_no_fault(run_case):
    def case():
        index = torch.randint(0, 1000, (8,), device="cuda")
        gathered(index[:1], index[0].item() + 1)

    run_case(case, "undecided")


def test_a_random_size_is_only_a_sample(run_case):
    run = run_case(lambda: cloned(torch.empty(torch.randint(1, 257, ()).item(), device="cuda"), False), "undecided")
    assert "only a sample" in run.gaps[0].reason


def asserts():
    out, floats = output(), output(torch.float32)
    assert torch.allclose(floats, torch.randn(4, device="cuda"))
    assert (out == 3).all()
    assert not floats.isnan().any()
    assert (floats - 1).abs().max().item() < 1e-3
    torch.testing.assert_close(out.cpu(), torch.arange(4))
    if not (out > 0).all():
        raise ValueError("not positive")
    if floats.isinf().any():
        sys.exit(1)


def prints():
    out, losses = output(), []
    print(out, out.tolist(), f"{out[0]:d} {out.float().mean():.3f}", out.cpu().numpy())
    total = out.sum().item()
    print("ok" if total == 3 else "wrong")
    losses.append(output(torch.float32).sum().item())


def checks_in_a_long_loop():
    for _ in range(100):
        loss = output(torch.float32).sum()
        assert not loss.isnan(), f"the loss is {float(loss)}"
        if not math.isfinite(loss.item()):
            raise FloatingPointError(loss.item())
        torch.testing.assert_close(loss, loss)


def checks_with_numpy():
    out = output(torch.float32).cpu().numpy()
    np.testing.assert_allclose(out, np.ones(4))
    assert np.allclose(out, 1)
    assert np.abs(out - np.ones(4)).max() < 1e-3
    assert output().tolist() == [1, 2, 3, 4]


def averages_losses():
    losses = [output(torch.float32).mean().item() for _ in range(3)]
    print(f"{sum(losses) / len(losses):.3f}", round(losses[0], 2), np.mean(losses), torch.tensor(losses).mean())
    print(copy.deepcopy(losses), torch.cuda.max_memory_allocated() / 2**30)


def scales_by_a_maximum():
    x = output(torch.float32)
    cloned(x / x.abs().max().item())
    x[0] = x.sum().item()


def prints_a_token():
    print(output(torch.float32).argmax().item())


def prints_a_speed():
    print(f"{1e-6 / triton.testing.do_bench(output):.1f} GB/s")


def polls_an_event():
    event = torch.cuda.current_stream().record_event()
    while not event.query():
        pass


@pytest.mark.parametrize(
    "look_at_values",
    [
        asserts,
        prints,
        checks_in_a_long_loop,
        checks_with_numpy,
        averages_losses,
        scales_by_a_maximum,
        prints_a_token,
        prints_a_speed,
        polls_an_event,
    ],
)
def test_checks_and_prints_do_not_stop_the_case(run_case, look_at_values):
    run = run_case(lambda: (look_at_values(), look[(7,)](0)))
    assert run.launches[-1].grid == (7, 1, 1)
    assert any("not checked" in note for note in run.ending.notes)


def overrun():
    cloned(torch.empty(5, device="cuda"), masked=False)


def clip(total):
    return total > 1.0


def raises_and_catches():
    try:
        if output()[0].item():
            raise OverflowError
    except OverflowError:
        return True
    return False


def fails_a_comparison():
    try:
        torch.testing.assert_close(output(), output())
    except AssertionError:
        return True
    return False


def divides_by_zero():
    try:
        print(1 / output().sum().item())
    except ZeroDivisionError:
        return True
    return False


def is_quick():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    end.record()
    return start.elapsed_time(end) < 1


CONDITIONS = {
    "any": lambda: output().any(),
    "a count": lambda: output().sum(),
    "not allclose": lambda: not torch.allclose(output(), output()),
    "not equal": lambda: not torch.equal(output(), output()),
    "equal as an operator": lambda: not torch.ops.aten.equal(output().cpu(), torch.zeros(4).long()),
    "in a helper": lambda: clip(output(torch.float32).max().item()),
    "a caught exception": raises_and_catches,
    "a caught comparison": fails_a_comparison,
    "a caught division": divides_by_zero,
    "a timer": is_quick,
    "memory in use": lambda: torch.cuda.memory_allocated() > 2**30,
    "a list": lambda: 3 in output().tolist(),
    "membership": lambda: 3 in output(),
    "an array": lambda: output().cpu().numpy()[0] > 0,
    "text": lambda: "nan" in str(output(torch.float32).sum().item()),
    "identity": lambda: torch.equal(output(), output()) is False,
    "its type": lambda: isinstance(output()[0].item(), int) and output().any(),
    "a chosen token": lambda: output(torch.float32).argmax().item() == 2,
    "a random float": lambda: torch.rand(()).item() < 1e-9,
    "a random truth": lambda: torch.rand(()) < 1e-9,
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_a_launch_behind_an_unknown_condition_is_audited(run_case, name):
    def case(launch):
        look[(1,)](0)
        if CONDITIONS[name]():
            launch()

    assert (7, 1, 1) in [it.grid for it in run_case(lambda: case(lambda: look[(7,)](0))).launches]
    assert "only a real run could tell" in run_case(lambda: case(overrun), "undecided").gaps[0].reason


def assert_fits(count):
    look[(count + 1,)](0)


def catches_everything():
    with contextlib.suppress(BaseException):
        int(output()[0])


NEED_NUMBERS = {
    "a grid": lambda: look[(output()[0],)](0),
    "a helper that is named like a check": lambda: assert_fits(output()[0].item()),
    "a size": lambda: print(torch.empty(output()[0].item(), device="cuda")),
    "an integer argument": lambda: look[(1,)](output()[0].item()),
    "a float": lambda: float(output(torch.float32)[0]),
    "a range": lambda: range(output().tolist()[0]),
    "a key": lambda: {0: 1}.get(output()[0].item()),
    "text": lambda: int(f"{output()[0]:d}"),
    "longer text": lambda: int(f"0{output()[0]:d}"),
    "json": lambda: json.dumps(output().tolist()),
    "a shape": lambda: output().nonzero(),
    "a shape on the cpu": lambda: output().cpu().unique(),
    "places to split at": lambda: torch.arange(9).tensor_split(output().cpu()),
    "a caught stop": catches_everything,
}


@pytest.mark.parametrize("name", NEED_NUMBERS)
def test_making_a_number_of_an_unknown_value_is_undecided(run_case, name):
    (gap,) = run_case(NEED_NUMBERS[name], "undecided").gaps
    assert gap.file == __file__
    assert "real run" in gap.reason


def test_a_random_integer_that_skips_a_launch_is_only_a_sample(run_case):
    run_case(lambda: (look[(1,)](0), torch.randint(10**6, (3,))[1].item() == 5 and overrun()), "undecided")


@triton.jit
def store_scaled(x, scale, AS_OFFSET: tl.constexpr):
    tl.store(x + (scale.to(tl.int32, bitcast=True) >> 31 if AS_OFFSET else 0), scale)


def test_an_unknown_float_may_be_a_kernels_argument(run_case):
    def case(as_offset):
        x = output(torch.float32)
        store_scaled[(1,)](x, 448 / x.max().item(), as_offset)

    run_case(lambda: case(as_offset=False))
    run_case(lambda: case(as_offset=True), "undecided")
