"""Cases that are right at every size, and cases that fail at sizes which no sample finds. They share one worker."""

import contextlib
import functools
import json
import math

import pytest
import torch
import triton
import triton.language as tl

from kernellib.audit.api import Options, find_case, make_report, open_session, run_case

SIZES = range(1, 3_000_001)
# No constant of the code suggests this size: it is the first that leaves these remainders.
RARE = 1_234_567
MODULI = {"first": (1009, RARE % 1009), "second": (1777, RARE % 1777)}
TUNED_FOR = {str(RARE): False}


def is_rare(n):
    return all(n % modulus == rest for modulus, rest in MODULI.values())


def empty(*shape):
    return torch.empty(shape, device="cuda")


@triton.jit
def fill(out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, 1.0, mask=i < n)


@triton.jit
def scaled_copy(out, x, n, scale, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * scale, mask=i < n)


@triton.jit
def gather(out, pool, index):
    tl.store(out + tl.program_id(0), tl.load(pool + tl.load(index + tl.program_id(0))))


@triton.jit
def mark(out, step):
    tl.store(out + tl.program_id(0) * step, tl.program_id(0))


@triton.jit(do_not_specialize=["step"])
def mark_at(out, step):
    tl.store(out + tl.program_id(0) * step, tl.program_id(0))


@triton.jit
def diagonal(out, n):
    tl.store(out + tl.program_id(0) * (n + 1), 1.0)


@triton.jit
def fill_splits(out, n, n_splits):
    tl.store(out + tl.program_id(1) * n + tl.program_id(0), 1.0, mask=tl.program_id(1) < n_splits)


@triton.jit
def fill_requests(out, starts):
    for i in range(tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)):
        tl.store(out + i, tl.program_id(0))


@triton.autotune([triton.Config({"EXTRA": 0}), triton.Config({"EXTRA": 1})], key=["n"])
@triton.jit
def mark_last(out, n, flag, EXTRA: tl.constexpr):
    tl.store(out + n - 1 + flag * EXTRA, 1.0)


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        scaled_copy[(math.ceil(x.numel() / 256),)](out, x, x.numel(), 1.0 / len(x), 256)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return Copy.forward(ctx, gradient.contiguous())


@functools.lru_cache
def blocks_for(shape):
    return triton.cdiv(math.prod(shape), 128)


def doubling_block(n, wrong):
    block = min(triton.next_power_of_2(n), 8)
    fill[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](empty(n - wrong * is_rare(n)), n, block)


def forward_and_backward(n, wrong):
    x = empty(n, 3).requires_grad_()
    Copy.apply(Copy.apply(x.t().contiguous())).sum().backward()
    doubling_block(n, wrong)


def cached_grid(n, wrong):
    out = empty(2, n)
    fill[(blocks_for(out.shape),)](out, 2 * n + wrong * is_rare(n), 128)


def random_slots(n, wrong):
    gather[(8,)](empty(8), empty(n), torch.randint(n + wrong * is_rare(n), (8,), device="cuda"))


def places_in_order(n, wrong):
    gather[(n,)](empty(n), empty(n), torch.arange(n, device="cuda") + wrong * is_rare(n))


def sum_of_remainders(n):
    """It is 0 at the rare size alone, and the host code takes no branch on it."""
    return sum((n - rest) % modulus for modulus, rest in MODULI.values())


def racing_programs(n, wrong):
    mark[(2,)](torch.empty(4096, device="cuda", dtype=torch.int32), sum_of_remainders(n) + 1 - wrong)


def unwritten_tail(n, wrong):
    scratch, n_written = empty(n + 3000), n + 2999 + sum_of_remainders(n) + 1 - wrong
    fill[(triton.cdiv(n + 3000, 128),)](scratch, min(n_written, n + 3000), 128)
    scaled_copy[(triton.cdiv(n + 3000, 128),)](empty(n + 3000), scratch, n + 3000, 1.0, 128)


def rows_as_long_as_the_size(n, wrong):
    scratch = empty(3, n)
    fill_splits[(n, 3)](scratch, n, 3 - wrong * is_rare(n))
    scaled_copy[(triton.cdiv(3 * n, 128),)](empty(3, n), scratch, 3 * n, 1.0, 128)


def listed_offsets(n, wrong):
    starts = torch.tensor([0, n, 2 * n], device="cuda", dtype=torch.int32)
    fill_requests[(2,)](empty(2 * n), starts)
    fill_requests[(3,)](empty(3 * n - wrong * is_rare(n)), torch.arange(0, 4 * n, n, device="cuda"))


def converting(n, wrong):
    out = empty(int(n)) / n
    n_ones = int(torch.ones(n, device="cuda", dtype=torch.int32).sum().item())
    fill[(int(math.ceil(float(n) / 128)),)](out, n_ones + wrong * is_rare(n), 128)  # noqa: RUF046


def second_configuration(n, wrong):
    mark_last[(1,)](empty(n), n, (2999 - sum_of_remainders(n)) // 2999 * wrong)


@triton.jit
def fill_with_a_key(out, n, KEY: tl.constexpr):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out + i, 1.0, mask=i < n)


def unused_constant(n, wrong):
    fill_with_a_key[lambda named: (named["KEY"],)](empty(n), n + wrong * is_rare(n), KEY=triton.cdiv(n, 128))


tuned_by_a_key = triton.autotune([triton.Config({}, num_warps=it) for it in (1, 2)], key=["KEY"])(fill_with_a_key)


def size_in_an_autotune_key(n, wrong):
    tuned_by_a_key[(triton.cdiv(n, 128),)](empty(n), n + wrong * is_rare(n), KEY=triton.cdiv(n, 128))


def narrow_square(n, wrong):
    diagonal[(n,)](empty(n, n), n)


def looked_up(n, wrong):
    fill[(triton.cdiv(n, 128),)](empty(n), n + (not TUNED_FOR.get(str(n), True)), 128)


def swallowing_errors(n, wrong):
    try:
        extra = {int(name): 1 for name in TUNED_FOR}[n]
    except Exception:
        extra = 0
    fill[(triton.cdiv(n, 128),)](empty(n), n + extra, 128)


def telling_types_apart(n, wrong):
    fill[(triton.cdiv(n + 2, 128),)](empty(n + 1), n + 2 * (type(n) is int and is_rare(n)) * wrong, 128)


def share_of_a_wave(n, wrong):
    fill[(triton.cdiv(n, 128),)](empty(n), n + wrong * ((RARE - 1) / 4224 < n / 4224 <= RARE / 4224), 128)


def swallowing_everything(n, wrong):
    with contextlib.suppress(BaseException):
        fill[(triton.cdiv(n, 128),)](empty(n), n + is_rare(n), 128)
    fill[(1,)](empty(1), 1, 128)


def comparing_floats(n, wrong):
    fill[(triton.cdiv(n, 128),)](empty(n), n + (1 if abs(n / 3 - RARE / 3) < 0.1 else 0), 128)


def float_window(n, wrong):
    fill[(triton.cdiv(n, 128),)](empty(n - 1 if 555.4 < n**0.5 < 555.41 else n), n, 128)


def is_in_the_window(n):
    return 0 <= n - RARE < 5


def narrow_window(n, wrong):
    fill[(triton.cdiv(n, 64),)](empty(n), n, 64 if is_in_the_window(n) else 128)


def idle_at_one(n, wrong):
    if n > 1:
        doubling_block(n, wrong)


def repeated_launch(n, wrong):
    """The launches differ in nothing but the formula of one argument."""
    for least in (1, 1, 1 - wrong):
        mark_at[(2,)](torch.empty(4096, device="cuda", dtype=torch.int32), sum_of_remainders(n) + least)


RARELY_WRONG = [
    *(doubling_block, forward_and_backward, cached_grid, random_slots, places_in_order),
    *(racing_programs, unwritten_tail, rows_as_long_as_the_size, second_configuration),
    *(listed_offsets, converting, telling_types_apart, share_of_a_wave, unused_constant, size_in_an_autotune_key),
]
OPAQUE = [looked_up, swallowing_errors, swallowing_everything, comparing_floats, float_window]
CASES = {it.__name__: it for it in (*RARELY_WRONG, *OPAQUE, narrow_square, narrow_window, repeated_launch, idle_at_one)}


def any_case(name, n, wrong):
    CASES[name](n, wrong)


@pytest.fixture(scope="module")
def search():
    with open_session(find_case(any_case, {})[0], Options(timeout=3000)) as session:

        def run(case, sizes=SIZES, wrong=0, **options):
            found = run_case(session, {"name": case.__name__, "n": sizes, "wrong": wrong}, **options)
            return make_report("case", "sm_90", found.reported, list(found.runs), found.search, 0.0)

        yield run


@pytest.mark.parametrize("case", RARELY_WRONG)
def test_a_right_case_is_proved_for_every_size(search, case):
    report = search(case)
    assert (report.verdict, report.search.proved) == ("clean", True), report.search.proof
    assert "for every size from 1 to 3,000,000 of n" in str(report).partition("\n")[0]
    assert len(report.search.tried) < 200


@pytest.mark.parametrize("case", RARELY_WRONG)
def test_the_first_failing_size_is_the_true_first(search, case):
    report = search(case, wrong=1)
    assert (report.first_failing, report.search.proved) == ({"n": RARE}, True), report.search.proof


@pytest.mark.parametrize("case", [doubling_block, second_configuration, unwritten_tail])
def test_an_early_proof_spares_most_sizes_and_misses_no_fault(search, case):
    right, wrong = (search(case, wrong=it, proves_early=True) for it in (0, 1))
    assert (right.verdict, right.search.proved) == ("clean", True), right.search.proof
    assert len(right.search.tried) < 30
    assert (wrong.first_failing, wrong.search.proved) == ({"n": RARE}, True), wrong.search.proof


def test_after_an_early_proof_each_part_has_had_an_ordinary_run(search):
    report = search(narrow_window, proves_early=True)
    assert report.search.proved
    assert any(map(is_in_the_window, report.search.tried))


def test_the_whole_sample_follows_an_early_proof_that_fails(search):
    assert search(float_window, proves_early=True).search.tried == search(float_window).search.tried


def test_a_launch_that_comes_again_in_a_part_is_proved_again_if_its_formula_differs(search):
    assert search(repeated_launch).search.proved
    assert search(repeated_launch, wrong=1).first_failing == {"n": RARE}


def test_a_small_size_that_launches_nothing_is_named_and_does_not_end_the_proof(search):
    headline = str(search(idle_at_one)).partition("\n")[0]
    assert "for every size from 1 to 3,000,000" in headline
    assert "It launches nothing at 1 size." in headline
    assert search(idle_at_one, wrong=1).first_failing == {"n": RARE}


def test_a_product_of_sizes_is_proved_up_to_its_overflow(search):
    report = search(narrow_square, range(3, 100_000, 3))
    assert (report.first_failing, report.search.proved) == ({"n": 46_341}, True), report


@pytest.mark.parametrize("case", OPAQUE)
def test_a_case_that_cannot_be_followed_is_sampled_and_says_why(search, case):
    report = search(case)
    data = json.loads(report.to_json())["search"]
    if report.verdict == "clean":
        assert (data["proved"], data["proved_checks"]) == (False, [])
        assert data["gap"]["reason"] in " ".join(str(report).split())
        assert "The others were not tried." in str(report)
    else:
        assert report.first_failing == {"n": RARE}
