"""Kernels that fail only at sizes which their own constants suggest. They share one worker."""

import json
import operator

import pytest
import torch
import triton
import triton.language as tl

from kernellib import audit
from kernellib.audit.api import Options, find_case, make_report, open_session, run_case

PAGE = 416


@triton.jit
def fill(out, n, TILE: tl.constexpr, FULL: tl.constexpr):
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(out + i, 0.0, mask=FULL | (i < n))


@triton.jit
def mark_every(out, n, STEP: tl.constexpr):
    for start in range(0, n + 1, STEP):
        tl.store(out + start, 1.0)


@triton.jit
def mark_next_page(table, n, page):
    tl.store(table + n // page, 1.0)


@triton.jit
def two_paths(out, n):
    if n < 7000:
        tl.store(out + n - 1, 1.0)
    else:
        tl.store(out + tl.where(n > 7000, n - 1, n), 2.0)


_held = []


def _hold(arguments):
    _held.append(torch.empty_like(arguments["out"]))


@triton.autotune([triton.Config({"TILE": 32}), triton.Config({"TILE": 64}, pre_hook=_hold)], key=[])
@triton.jit
def tuned_fill(out, n, TILE: tl.constexpr):
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(out + i, 0.0, mask=i < n)


def holds_more_with_every_config(n):
    tuned_fill[(triton.cdiv(n, 32),)](torch.empty(n, device="cuda"), n)
    _held.clear()


def _is_aligned(n):
    return n % PAGE == 0


def flag_tests_half_a_tile(n):
    fill[(triton.cdiv(n, 256),)](torch.empty(n, device="cuda"), n, TILE=256, FULL=n % 128 == 0)


def flag_from_a_helper(n):
    fill[(triton.cdiv(n, 32),)](torch.empty(n - _is_aligned(n), device="cuda"), n, TILE=32, FULL=False)


def special_sizes_in_a_table(n):
    fill[(triton.cdiv(n, 32),)](torch.empty(n - (n in (769, 5121)), device="cuda"), n, TILE=32, FULL=False)


def loop_includes_its_end(n):
    mark_every[(1,)](torch.empty(n, device="cuda"), n, STEP=int("168"))


def page_size_is_an_argument(n):
    page = int("272")
    mark_next_page[(1,)](torch.empty(triton.cdiv(n, page), device="cuda"), n, page)


def threshold_in_the_kernel(n):
    two_paths[(1,)](torch.empty(n, device="cuda"), n)


_CUDA = "__global__ void ends(float* out, int n) { out[n / 1500 * 1500 + threadIdx.x / 32] = 1; }"


def literal_in_cuda(n):
    audit.cuda_kernel(_CUDA, "ends")(1, 32, torch.empty(n, device="cuda"), n)


def right(n):
    if n:
        fill[(triton.cdiv(n, 32),)](torch.empty(n, device="cuda"), n, TILE=32, FULL=False)


def any_case(name, n):
    # A plain number keeps the range from being proved, so that only the choice of sizes can find a fault.
    globals()[name](operator.index(n))


@pytest.fixture(scope="module")
def search():
    with open_session(find_case(any_case, {})[0], Options(timeout=10_000)) as session:

        def search(case, sizes):
            found = run_case(session, {"name": case.__name__, "n": sizes})
            return make_report("case", "sm_90", found.reported, list(found.runs), found.search, 0.0)

        yield search


@pytest.mark.parametrize(
    ("case", "sizes", "first_failing"),
    [
        (flag_tests_half_a_tile, range(3000, 50_000), 3200),
        (flag_from_a_helper, range(1, 50_000), 416),
        (special_sizes_in_a_table, range(1000, 50_000), 5121),
        (loop_includes_its_end, range(1, 50_000), 168),
        (page_size_is_an_argument, range(900, 50_000), 1088),
        (threshold_in_the_kernel, range(1, 50_000), 7000),
        (literal_in_cuda, range(1, 50_000), 1500),
    ],
)
def test_a_fault_at_rare_sizes_is_found(search, case, sizes, first_failing):
    report = search(case, sizes)
    assert report.first_failing == {"n": first_failing}
    assert f"tried {len(report.search.tried)} of {len(sizes):,} sizes" in str(report).partition("\n")[0]
    assert not report.search.proved


@pytest.mark.parametrize(
    ("case", "sizes", "proved", "words"),
    [
        (right, range(2, 12), True, "is proved for every size from 2 to 11 of n"),
        (right, range(10), False, "is proved at 9 of 10 sizes"),
        (right, range(2, 200), False, " of 198 sizes in n=2..199"),
        (loop_includes_its_end, range(150, 50_000), True, "It is clean at 167. Every smaller size is proved."),
    ],
)
def test_the_first_line_says_how_much_is_proved(search, case, sizes, proved, words):
    report = search(case, sizes)
    assert json.loads(report.to_json())["search"]["proved"] is proved
    assert words in str(report).partition("\n")[0]


def test_garbage_that_other_configurations_leave_does_not_end_the_range_sooner():
    with open_session(find_case(holds_more_with_every_config, {})[0], Options()) as session:
        found = run_case(session, {"n": range(1, 10**6)}, memory_bytes=40_000, proves_early=True)
    assert max(found.search.tried) == found.search.sizes[-1] > 9000
