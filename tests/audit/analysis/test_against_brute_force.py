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
