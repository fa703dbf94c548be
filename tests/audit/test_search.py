import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernellib.audit.search import Answer, search

SIZES = range(1, 1_000_001)


def first_found(sizes, fails, variant=lambda size: ""):
    tried = []

    def probe(size):
        assert size in sizes
        assert size not in tried
        tried.append(size)
        return Answer(fails(size), variant(size))

    search(sizes, probe)
    assert len(tried) < 160
    found = min(filter(fails, tried), default=None)
    assert found in (None, sizes[0]) or found - sizes.step in tried
    return found


@given(st.integers(-5, 10**6), st.integers(1, 10**7), st.integers(1, 100), st.floats(0, 1.1))
def test_a_threshold_is_found_exactly(start, count, step, share):
    sizes = range(start, start + count * step, step)
    place = int(share * count)
    expected = sizes[place] if place < count else None
    assert first_found(sizes, lambda size: size >= start + place * step) == expected


@pytest.mark.parametrize(
    "fails",
    [
        pytest.param(lambda n: n % 4 != 1, id="a missing mask"),
        pytest.param(lambda n: n > 300_000 and n % 128 != 0, id="a missing mask in the kernel for large sizes"),
        pytest.param(lambda n: n > 300_000 and n % 16 == 0, id="only the aligned kernel wraps"),
        pytest.param(lambda n: n > 300_000 and n % 2 == 1, id="only odd sizes wrap"),
        pytest.param(lambda n: 3000 < n < 5000 or n > 700_000, id="a window below a threshold"),
        pytest.param(lambda n: n == 27 or n > 40, id="one small size"),
    ],
)
def test_failure_need_not_grow_with_size(fails):
    assert first_found(SIZES, fails) == next(filter(fails, SIZES))


def test_a_wrapper_that_switches_to_its_wide_kernel_too_late():
    assert first_found(SIZES, lambda n: 149_797 <= n < 150_000, lambda n: str(n >= 150_000)) == 149_797


def test_a_kernel_that_is_compiled_for_each_size_does_not_prolong_the_search():
    assert first_found(SIZES, lambda n: False, str) is None


def test_a_hurried_search_still_ends_its_bisection():
    tried = []
    search(SIZES, lambda size: tried.append(size) or Answer(size >= 149_797, ""), hurried=lambda: True)
    assert {149_796, 149_797} <= set(tried)
    assert len(tried) < 40


@pytest.mark.parametrize("only", range(100, 140))
def test_a_short_range_is_tried_whole(only):
    assert first_found(range(100, 140), lambda n: n == only) == only
