"""Someone's GPU tests, which know nothing of kernellib. `test_plugin.py` runs them."""

import unittest

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@triton.jit
def double(x, out, n):
    offsets = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out + offsets, 2 * tl.load(x + offsets, offsets < n), offsets < n)


@triton.jit
def unmasked(x):
    tl.store(x + tl.arange(0, 128), 1.0)


@triton.jit
def after_the_comparison(x):
    tl.store(x, 1.0)


@triton.jit
def scatter(x, index):
    tl.store(x + tl.load(index), 1.0)


def doubled(x):
    out = torch.empty_like(x)
    double[(triton.cdiv(len(x), 128),)](x, out, len(x))
    return out


def compare(got, expected, most=3):
    wrong = torch.nonzero(got != expected)
    if len(wrong):
        raise AssertionError("\n".join(f"{got[place]} at {place.tolist()}" for place in wrong[:most]))


def assert_no_mismatch(got, expected):
    assert len(torch.nonzero(got != expected)) == 0


def assert_fits(count, x):
    assert count < 1000
    double[(count,)](x, x, 10**6)


def assert_both_passes(x):
    assert len(torch.nonzero(doubled(x) != 2 * x)) == 0
    unmasked[(1,)](x)


@pytest.fixture
def x():
    return torch.randn(100, device="cuda")


@pytest.fixture
def spoilt(x):
    unmasked[(1,)](x)


@pytest.fixture
def spoilt_afterwards(x):
    yield
    unmasked[(1,)](x)


@pytest.fixture
def steered(x):
    return torch.nonzero(doubled(x))


def test_good_shape(x):
    assert doubled(x).shape == x.shape


def test_good_values(x):
    torch.testing.assert_close(doubled(x), 2 * x)
    assert (doubled(x) == 2 * x).all()


def test_good_with_a_helper(x):
    assert_no_mismatch(doubled(x), 2 * x)
    compare(doubled(x), 2 * x)
    after_the_comparison[(1,)](x)


@pytest.mark.xfail(strict=True)
def test_good_but_for_its_values(x):
    assert torch.allclose(doubled(x), 3 * x)


def test_good_by_numpy_and_triton(x):
    np.testing.assert_allclose(doubled(x).cpu().numpy(), 1.0)
    triton.testing.assert_close(doubled(x), x + 1)
    after_the_comparison[(1,)](x)


def test_good_to_its_last_line(x):
    assert doubled(x).sum().item() == pytest.approx(3)


class TestInUnittest(unittest.TestCase):
    def test_good_by_its_methods(self):
        x = torch.randn(100, device="cuda")
        self.assertTrue((doubled(x) == 2 * x).all())  # noqa: PT009

    def test_unsure_of_a_shape(self):
        torch.nonzero(doubled(torch.randn(100, device="cuda")))


def test_bad_after_a_subtest(x, subtests):
    with subtests.test():
        assert doubled(x).sum().item() > 1
    unmasked[(1,)](x)


def test_bad_in_a_call_that_a_value_guards(x):
    assert doubled(x).sum().item() > 1 and unmasked[(1,)](x)  # noqa: PT018


def test_good_in_raising(x):
    with pytest.raises(AssertionError):
        torch.testing.assert_close(doubled(x), x)


def test_bad_mask(x):
    unmasked[(1,)](x)


@pytest.mark.xfail
def test_bad_though_expected_to_fail(x):
    unmasked[(1,)](x)
    raise ValueError


def test_bad_fixture(spoilt):
    pass


def test_bad_teardown(spoilt_afterwards):
    pass


def test_bad_python(x):
    assert_no_mismatch(x, 2 * x)


def test_unsure_of_an_index(x):
    scatter[(1,)](x, torch.empty(1, dtype=torch.int32, device="cuda"))


def test_bad_after_an_unknown_value(x):
    assert doubled(x).sum().item() > 1
    unmasked[(1,)](x)


def test_unsure_inside_a_helper_that_launches(x):
    assert_both_passes(x)


def test_unsure_of_a_helper_that_is_named_like_a_check(x):
    assert_fits(doubled(x).long().sum().item(), x)


def test_unsure_of_a_branch(x):
    if doubled(x).sum() > 1:
        unmasked[(1,)](x)


def test_good_in_many_ways(x):
    for _ in range(50):
        assert not doubled(x).isnan().any()
        assert doubled(x).tolist() == [0.0] * 100, f"the sum is {float(doubled(x).sum())}"


def test_unsure_of_a_fixture(steered):
    pass
