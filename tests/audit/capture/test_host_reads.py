"""Python may look at a tensor, but must not be steered by a value that was made up."""

import sys

import pytest
import torch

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


@pytest.mark.parametrize("look_at_values", [asserts, prints])
def test_checks_and_prints_do_not_stop_the_case(run_case, look_at_values):
    run = run_case(lambda: (look_at_values(), look[(7,)](0)))
    assert run.launches[-1].grid == (7, 1, 1)
    assert any("not checked" in note for note in run.ending.notes)


def branches():
    if output().any():
        look[(1,)](0)


def branches_on_a_float():
    largest = output(torch.float32).max().item()
    if largest > 0:
        look[(1,)](0)


def branches_on_equality():
    if not torch.equal(output(), output()):
        look[(1,)](0)


def sizes_a_grid():
    look[(output()[0],)](0)


def sizes_a_buffer():
    count = int(output()[0])
    cloned(torch.empty(count, device="cuda"))


def launches_inside_a_print():
    print(cloned(torch.empty(output()[0].item(), device="cuda")))


def selects():
    cloned(output().nonzero())


def fails_a_check():
    assert output().sum().item() == 5


@pytest.mark.parametrize(
    "case",
    [
        branches,
        branches_on_a_float,
        branches_on_equality,
        sizes_a_grid,
        sizes_a_buffer,
        launches_inside_a_print,
        selects,
        fails_a_check,
    ],
)
def test_a_kernels_output_that_steers_python_is_undecided(run_case, case):
    (gap,) = run_case(case, "undecided").gaps
    assert gap.file == __file__
    assert "real run" in gap.reason
