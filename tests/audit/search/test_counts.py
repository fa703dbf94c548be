"""Integers that a kernel or torch computes, and that Python reads back to size the next launch."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernellib import audit


@triton.jit
def count_positive(count, scores, n):
    places = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.atomic_add(count, tl.sum((tl.load(scores + places, places < n, other=0) > 0).to(tl.int32)))


@triton.jit(do_not_specialize=["n"])
def fill(out, n):
    places = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out + places, 1.0, places < n)


def counted(scores, short=0):
    made = {
        "exact": lambda: torch.arange(1000, device="cuda") % 3,
        "random": lambda: torch.randint(2, (1000,), device="cuda"),
        "floats": lambda: torch.randn(1000, device="cuda"),
    }
    count = torch.zeros(1, dtype=torch.int32, device="cuda")
    count_positive[(16,)](count, made[scores](), 1000)
    n = count.item()
    fill[(triton.cdiv(n + 2, 64),)](torch.empty(n + 2 - short, device="cuda"), n + 2)


def test_a_count_of_known_values_is_exact():
    audit.check(counted, scores="exact").assert_clean()
    (fault,) = audit.check(counted, scores="exact", short=1).faults
    assert fault.kernel == "fill"


def test_a_count_of_random_values_is_proved_for_each_of_its_values():
    report = audit.check(counted, scores="random")
    report.assert_clean()
    assert any("every value from 0 to 1,024" in note for note in report.notes)
    assert audit.check(counted, scores="random", short=1).verdict == "fault"


def test_a_count_that_no_known_input_gives_is_no_counterexample():
    report = audit.check(counted, scores="floats", short=1)
    assert report.verdict == "undecided"
    assert "if some input makes the count" in report.gaps[0].reason


@triton.jit
def mark_ends(out, offsets):
    tl.store(out + tl.load(offsets + tl.program_id(0) + 1) - 1, tl.program_id(0))


def sized_by_the_total(most=10**6, short=0, short_at=-1):
    offsets = F.pad(torch.randint(1, 101, (8,), device="cuda").cumsum(0), (1, 0))
    total = int(offsets[-1])
    size = min(total, most) + 2 - short - 3 * (total == short_at)
    mark_ends[(8,)](torch.empty(size, dtype=torch.int32, device="cuda"), offsets)


def test_a_total_is_tied_to_the_offsets_that_it_was_read_from():
    audit.check(sized_by_the_total).assert_clean()
    assert audit.check(sized_by_the_total, short=3).verdict == "fault"


def test_a_total_that_the_sample_does_not_reach_is_tried():
    assert audit.check(sized_by_the_total, most=790).verdict == "fault"
    assert audit.check(sized_by_the_total, short_at=777).verdict == "undecided"


@triton.jit
def sort_by_expert(order, experts):
    places = tl.arange(0, 256)
    tl.store(order + places, tl.sort(tl.load(experts + places).to(tl.int32) * 256 + places) % 256 + 1)


@triton.jit
def scatter_rows(out, order, width):
    tl.store(out + tl.load(order + tl.program_id(0)) * width, 1.0)


def routed(width):
    # These are too many scores to have a sample.
    experts = torch.randn(256, 2**14, device="cuda").topk(1).indices
    order = torch.empty(256, dtype=torch.int32, device="cuda")
    sort_by_expert[(1,)](order, experts)
    scatter_rows[(256,)](torch.empty(257, width, device="cuda"), order, width)


def test_an_overflow_behind_a_sort_in_an_earlier_kernel_is_found():
    assert [fault.kind for fault in audit.check(routed, width=2**23).faults] == ["overflow"]
    assert not audit.check(routed, width=2**23 - 1).faults


def test_a_search_tries_the_extreme_totals_at_each_size():
    assert audit.check(sized_by_the_total, most=range(795, 797)).first_failing == {"most": 795}


def test_a_search_proves_every_count_at_its_largest_size():
    def filled(n, short_at):
        lengths = torch.randint(1, 9, (4,), device="cuda")
        mark_ends[(1,)](torch.empty(8, device="cuda"), lengths)
        total = lengths.sum().item()
        fill[(2,)](torch.empty(total + n - (total == short_at), device="cuda"), total + n)

    report = audit.check(filled, n=range(1, 3), short_at=0)
    assert report.verdict == "clean"
    assert any("both extremes" in it.statement for it in report.assumptions)
    assert audit.check(filled, n=range(1, 3), short_at=31).verdict == "undecided"


@triton.jit
def copy_one_too_many(out, x, offsets):
    start, places = tl.load(offsets + tl.program_id(0)), tl.arange(0, 16)
    is_taken = start + places <= tl.load(offsets + tl.program_id(0) + 1)
    tl.store(out + tl.program_id(0) * 16 + places, tl.load(x + start + places, is_taken, other=0))


def test_a_witness_fits_the_total_that_python_has_read():
    def case():
        offsets = F.pad(torch.randint(1, 17, (4,), device="cuda").cumsum(0), (1, 0))
        x = torch.empty(int(offsets[-1]), device="cuda")
        copy_one_too_many[(4,)](torch.empty(64, device="cuda"), x, offsets)

    (fault,) = audit.check(case).faults
    assert "reads 4 bytes past the end of x" in fault.message


def test_lengths_that_size_the_launches_are_not_clean_on_one_sample():
    def one_launch_for_each():
        lengths = torch.randint(1, 100, (3,), device="cuda")
        mark_ends[(1,)](torch.empty(100, device="cuda"), lengths)
        for n in lengths.tolist():
            fill[(2,)](torch.empty(n - (n == 77), device="cuda"), n)

    report = audit.check(one_launch_for_each)
    assert report.verdict == "undecided"
    assert "not proved for all their values" in report.gaps[0].reason


@triton.jit
def read_pages(out, table, lengths, n_columns):
    request, total = tl.program_id(0), 0
    for column in range(tl.cdiv(tl.load(lengths + request), 16)):
        total += tl.load(table + request * n_columns + column)
    tl.store(out + request, total)


def sized_by_the_longest(rounding=15, short_at=0, of_first=8, with_total=False):
    lengths = torch.randint(16, 257, (8,), device="cuda").int()
    longest = int(lengths[:of_first].max())
    n_columns = (longest + rounding) // 16 - (longest == short_at)
    table = torch.zeros(8, n_columns, dtype=torch.int32, device="cuda")
    out = torch.empty(int(lengths.sum()) if with_total else 8, dtype=torch.int32, device="cuda")
    read_pages[(8,)](out, table, lengths, n_columns)


def test_a_maximum_is_proved_for_each_of_its_values():
    report = audit.check(sized_by_the_longest)
    report.assert_clean()
    assert not report.assumptions
    assert any("every value from 16 to 256" in note for note in report.notes)


@pytest.mark.parametrize("mistake", [{"rounding": 0}, {"rounding": 14}, {"short_at": 77}, {"of_first": 4}], ids=str)
def test_a_mistake_that_the_highest_maximum_hides_is_not_clean(mistake):
    verdict = audit.check(sized_by_the_longest, **mistake).verdict
    assert verdict == "fault" or (verdict == "undecided" and "of_first" in mistake)


def test_a_maximum_beside_another_count_is_proved_in_its_turn():
    report = audit.check(sized_by_the_longest, with_total=True)
    report.assert_clean()
    assert ["others at their highest" in it.statement for it in report.assumptions] == [True, True]
    assert audit.check(sized_by_the_longest, with_total=True, short_at=77).verdict == "fault"


def test_a_count_that_changes_no_launch_in_three_samples_is_still_proved():
    def case(short_at):
        total = torch.randint(1, 100, (8,), device="cuda").sum().item()
        fill[(1,)](torch.empty(64 - (total == short_at), device="cuda"), 64)

    audit.check(case, short_at=0).assert_clean()
    assert audit.check(case, short_at=123).verdict == "undecided"


def test_the_longest_request_has_the_bounds_of_a_length_when_it_comes_from_offsets():
    def case():
        offsets = F.pad(torch.randint(1, 101, (8,), device="cuda").cumsum(0), (1, 0))
        longest = offsets.diff().max().item()
        fill[(triton.cdiv(longest, 64),)](torch.empty(100, device="cuda"), longest)

    assert any("every value from 1 to 100" in note for note in audit.check(case).notes)


def test_a_maximum_that_no_proof_follows_is_undecided():
    def case():
        longest = torch.randint(1, 1025, (8,), device="cuda").max().item()
        fill[(16,)](torch.empty(round(longest * 1.5) - 10**3 * (longest == 700), device="cuda"), longest)

    assert audit.check(case).verdict == "undecided"


@pytest.mark.parametrize(("capacity", "verdict"), [(48, "fault"), (64, "undecided")])
def test_a_shape_that_random_values_decide_is_not_clean_on_one_sample(capacity, verdict):
    def case():
        chosen = (torch.randint(8, (64,), device="cuda") == 7).nonzero()
        fill[(1,)](torch.empty(capacity, device="cuda"), len(chosen))

    assert audit.check(case).verdict == verdict
