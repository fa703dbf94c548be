from collections import Counter

import pytest

from tests.audit.analysis.generated import GeneratedKernel


@pytest.mark.parametrize("first_seed", [0, 100, 200])
def test_verdicts_and_witnesses_match_brute_force(first_seed, tmp_path):
    outcomes = Counter()
    for seed in range(first_seed, first_seed + 20):
        kernel = GeneratedKernel(seed, tmp_path)
        outcomes.update(kernel.check_one_launch() for _ in range(12))
    # An analysis that answered "undecided" to everything would contradict nothing.
    assert outcomes["clean", "clean"] > 100
    assert outcomes["fault", "fault"] > 30
    assert outcomes["clean", "undecided"] + outcomes["fault", "undecided"] <= 2


@pytest.mark.parametrize("seed", [20021, 20040, 20042, 20105, 20111, 20154, 20197, 20214, 20249, 20259, 20268, 30054])
def test_narrow_kernels_whose_wraps_the_compiler_moves_or_merges(seed, tmp_path):
    """Each wrap must be found, or be covered by an assumption."""
    kernel = GeneratedKernel(seed, tmp_path, narrow=True)
    outcomes = {kernel.check_one_launch() for _ in range(12)}
    assert outcomes & {("fault", "fault"), ("assumed", "clean")}


@pytest.mark.parametrize("seed", [30026, 30085, 30171])
def test_negative_bytes_that_the_compiler_packs_are_no_fault(seed, tmp_path):
    kernel = GeneratedKernel(seed, tmp_path, narrow=True)
    assert ("clean", "clean") in {kernel.check_one_launch() for _ in range(12)}


def test_a_16_bit_wrap_that_leaves_the_remainder_as_it_was_is_no_fault(tmp_path):
    """The compiler takes that remainder by a reciprocal, which is exact only within 16 bits."""
    kernel = GeneratedKernel(20326, tmp_path, narrow=True)
    assert {kernel.check_one_launch() for _ in range(12)} == {("clean", "clean"), ("fault", "fault")}
