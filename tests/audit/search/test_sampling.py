import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernellib.audit.search.sampling import Answer, search

SIZES = range(1, 1_000_001)


def first_found(sizes, fails, variant=lambda size: "", numbers=()):
    tried = []

    def probe(size):
        assert size in sizes
        assert size not in tried
        tried.append(size)
        return Answer(fails(size), variant(size), (*numbers, size, size // 7))

    search(sizes, probe)
    assert len(tried) < 180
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


def test_a_search_that_is_short_of_time_still_ends_its_bisection():
    tried = []
    search(SIZES, lambda size: tried.append(size) or Answer(size >= 149_797, ""), short_of_time=lambda: True)
    assert {149_796, 149_797} <= set(tried)
    assert len(tried) < 40


@pytest.mark.parametrize("only", range(100, 140))
def test_a_short_range_is_tried_whole(only):
    assert first_found(range(100, 140), lambda n: n == only) == only


@pytest.mark.parametrize(
    ("sizes", "numbers", "fails"),
    [
        pytest.param(SIZES, (96,), lambda n: n % 96 == 0, id="multiples of the step"),
        pytest.param(range(1000, 100_001), (), lambda n: n % 128 == 64, id="an odd multiple of an alignment"),
        pytest.param(SIZES, (128, 1200), lambda n: n % 1200 == 1199, id="one short of a full tile"),
        pytest.param(SIZES, (360,), lambda n: n > 1 and n % 360 == 1, id="a last tile of one element"),
        pytest.param(SIZES, (96,), lambda n: n > 300_000 and n % 96 == 0, id="multiples, above a threshold"),
        pytest.param(SIZES, (5000,), lambda n: n == 5000, id="neither side of a threshold takes it"),
        pytest.param(SIZES, (3000,), lambda n: 12 * n % 3000 == 0, id="a product is a multiple"),
        pytest.param(range(700, 10**6, 14), (96,), lambda n: n % 96 == 0, id="a range with a step"),
        pytest.param(SIZES, (192, 128), lambda n: n % 192 == 0 and n % 128 != 0, id="two moduli that disagree"),
    ],
)
def test_constants_suggest_sizes(sizes, numbers, fails):
    assert first_found(sizes, fails, numbers=numbers) == next(filter(fails, sizes))


def test_many_constants_keep_to_a_budget():
    assert first_found(SIZES, lambda n: False, numbers=range(100, 2000, 7)) is None


def test_a_flag_for_aligned_sizes_does_not_hide_a_switch():
    def variant(n):
        return f"{n >= 5000} {n % 64 == 0}"

    assert first_found(SIZES, lambda n: 4950 <= n < 5000, variant) == 4950
