"""Random host arithmetic on a varying size, against the same arithmetic on each size of its part."""

import operator
import random

import pytest

from kernellib.audit.analysis.proof.covering import largest_outside
from kernellib.audit.model.ranges.parts import NeedsOneSize, Part, Tracker
from kernellib.audit.model.ranges.polynomials import SIZE, value_at
from kernellib.audit.model.ranges.varying import Varying, bounds_of, polynomial_of


def next_power_of_2(n, _):
    n -= 1
    for shift in (1, 2, 4, 8, 16, 32):
        n |= n >> shift
    return n + 1


OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.and_, operator.or_),
    *(min, max, next_power_of_2),
    lambda a, b: a if a % b == 0 else -b,
    lambda a, b: -(-a // b) * b,
    lambda a, b: a & -8,
    lambda a, b: abs(a).bit_length(),
    lambda a, b: int(a // 64),
    lambda a, b: a**2 >> 3,
    lambda a, b: b if a != b else ~a,
]


def host_code(seed, size):
    choices, numbers = random.Random(seed), [size]
    for _ in range(6):
        other = choices.choice([choices.choice(numbers), choices.choice([-7, 1, 2, 3, 15, 16, 48, 100, 333])])
        try:
            numbers.append(choices.choice(OPERATIONS)(*choices.sample([choices.choice(numbers), other], 2)))
        except ZeroDivisionError:
            numbers.append(0)
    return numbers


@pytest.mark.parametrize("searched", [range(1, 400), range(-40, 1500, 7)])
def test_the_parts_cover_the_range_and_each_predicts_all_its_sizes(searched):
    n_in_larger_parts = 0
    for seed in range(40):
        parts = []
        while len(parts) < 6 and (size := largest_outside(searched, parts)) is not None:
            assert size in searched
            assert not any(size in part for part in parts)
            tracker = Tracker(searched, size)
            try:
                numbers = host_code(seed, Varying(SIZE, tracker))
            except NeedsOneSize:
                parts.append(Part(range(size, size + 1)))
                continue
            parts.append(tracker.part)
            assert size in tracker.part
            for each in (it for it in searched if it in tracker.part):
                expected, n_in_larger_parts = host_code(seed, each), n_in_larger_parts + 1
                assert [value_at(polynomial_of(it), each) for it in numbers] == expected, (seed, size, each)
                for (low, high, step), value in zip(map(bounds_of, numbers), expected, strict=True):
                    assert value in range(low, high + 1, step or 1), (seed, size, each)
        if size is None:
            assert all(any(each in part for part in parts) for each in searched), seed
    assert n_in_larger_parts > 20 * len(searched)


@pytest.mark.parametrize(
    ("test", "size", "expected"),
    [
        (lambda n: n > 4096, 5000, range(4097, 10**9 + 1)),
        (lambda n: n * 24 % 16 == 0, 5000, range(2, 10**9 + 1, 2)),
        (lambda n: int(next_power_of_2(n, None)), 5000, range(4097, 8193)),
        (lambda n: n * n < 2**31, 5000, range(1, 46_341)),
    ],
)
def test_a_threshold_or_an_alignment_leaves_a_plain_range(test, size, expected):
    tracker = Tracker(range(1, 10**9 + 1), size)
    test(Varying(SIZE, tracker))
    assert tracker.part == Part(expected)


@pytest.mark.parametrize("use", [int, float, str, hash, range, lambda n: [0] * n, lambda n: n.to_bytes(8, "little")])
def test_no_use_reads_the_size_unnoticed(use):
    with pytest.raises(NeedsOneSize):
        use(Varying(SIZE, Tracker(range(1, 1000), 500)))
