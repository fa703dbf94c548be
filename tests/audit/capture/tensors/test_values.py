"""What a launch is told about the contents of its tensors must be true."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernellib.audit.model.records import ValueRange
from tests.audit.kernels import cloned, copy, gathered, look

HUGE = 5_000_000_000


@pytest.fixture
def storage_of(run_case):
    return lambda make: run_case(lambda: look[(1,)](make())).launches[-1].launch.tensors[0].storage


def changed(tensor, change):
    change(tensor)
    return tensor


def filled_in_pieces(device):
    offsets = torch.empty(4, dtype=torch.int32, device=device)
    offsets[0] = 0
    offsets[1:] = torch.tensor([37, 1, 16], device=device).cumsum(0)
    return offsets


def inverse_permutation(device):
    inverse = torch.empty(3, dtype=torch.int64, device=device)
    inverse[torch.tensor([2, 0, 1], device=device)] = torch.arange(3, device=device)
    return inverse


EXACT = {
    "list": lambda d: torch.tensor([37, 1, 16], device=d),
    "moved": lambda d: torch.tensor([3, 4]).to(d, torch.int16),
    "numpy": lambda d: torch.as_tensor(np.array([5, 6]), device=d),
    "new_tensor": lambda d: torch.zeros(1, device=d).long().new_tensor([1, 2]),
    "cu_seqlens": lambda d: F.pad(torch.tensor([37, 1, 16], device=d).cumsum(0), (1, 0)).int(),
    "pieces": filled_in_pieces,
    "inverse": inverse_permutation,
    "through a view": lambda d: changed(torch.arange(6, device=d), lambda x: x.view(2, 3)[:, 1].mul_(7)),
    "out": lambda d: torch.cumsum(torch.arange(4, device=d), 0, out=torch.empty(4, dtype=torch.int64, device=d)),
    "list index": lambda d: changed(torch.arange(5, device=d), lambda x: x.__setitem__([0, 3], 9))[[3, 1]],
    "mask": lambda d: (x := torch.arange(9, device=d))[x % 3 == 1],
    "masked write": lambda d: changed(torch.arange(5, device=d), lambda x: x.__setitem__(x > 2, -1)),
    "repeats": lambda d: torch.arange(3, device=d).repeat_interleave(torch.tensor([2, 0, 3], device=d)),
    "unique": lambda d: torch.tensor([4, 1, 4], device=d).unique(),
    "from floats": lambda d: torch.tensor([0.5, 9.5, 2.0], device=d).ceil().argsort(),
    "from scalars": lambda d: torch.tensor([torch.tensor(4, device=d), 5], device=d),
    "round trip": lambda d: (torch.arange(3, device=d).cpu() + 1).to(d),
    "bytes": lambda d: changed(torch.ones(2, device=d).int(), lambda x: x.view(torch.uint8)[1].fill_(1)),
    "data": lambda d: changed(torch.arange(3, device=d), lambda x: x.data.add_(1)),
    "foreach": lambda d: changed(torch.arange(3, device=d), lambda x: torch._foreach_add_([x], 2)),
}


@pytest.mark.parametrize("name", EXACT)
def test_small_tensors_hold_what_torch_computes(storage_of, name):
    assert storage_of(lambda: EXACT[name]("cuda")).contents == EXACT[name]("cpu").numpy().tobytes()


@pytest.mark.parametrize("name", EXACT)
def test_the_same_in_inference_mode_where_operators_arrive_whole(storage_of, name):
    make = EXACT[name]
    assert storage_of(lambda: torch.inference_mode()(make)("cuda")).contents == make("cpu").numpy().tobytes()


def draw(device, low=-3, high=9, size=(6,)):
    return torch.randint(low, high, size, device=device)


# The flag says whether any element can hold any value of the range.
RANGED = {
    "randint": (draw, True),
    "from the cpu": (lambda d: draw("cpu").int().to(d), True),
    "in place": (lambda d: torch.empty(6, dtype=torch.int32, device=d).random_(2, 7), True),
    "like": (lambda d: torch.randint_like(draw(d), 5), True),
    "views": (lambda d: draw(d).view(2, 3).t()[1:].contiguous(), True),
    "affine": (lambda d: 5 - draw(d) * 3, True),
    "shift": (lambda d: draw(d) << 2, True),
    "divide": (lambda d: draw(d) // 4, True),
    "modulo": (lambda d: draw(d) % 5, True),
    "clamp": (lambda d: draw(d).clamp(0, 4), True),
    "abs": (lambda d: draw(d).abs(), True),
    "randperm": (lambda d: torch.randperm(7, device=d)[:3].int(), True),
    "topk": (lambda d: torch.randn(3, 8, device=d).softmax(-1).topk(2).indices, True),
    "argsort": (lambda d: torch.rand(2, 5, device=d).argsort(), True),
    "argsort of integers": (lambda d: draw(d).argsort(), True),
    "argmax": (lambda d: torch.rand(2, 5, device=d).argmax(1), True),
    "sorted": (lambda d: draw(d).sort().values, False),
    "twice itself": (lambda d: (x := draw(d)) - x, False),
    "product": (lambda d: draw(d) * draw(d), False),
    "coarse modulo": (lambda d: draw(d) * 2 % 4, False),
    "coarse divide": (lambda d: draw(d) * 8 // 4, False),
    "plus positions": (lambda d: draw(d) + torch.arange(6, device=d), False),
    "cumsum": (lambda d: draw(d).cumsum(0), False),
    "sum": (lambda d: draw(d, size=(3, 2)).sum(1), False),
    "cat": (lambda d: torch.cat([draw(d), torch.tensor([50], device=d)]), False),
    "expanded": (lambda d: draw(d, size=(1,)).expand(4).contiguous(), False),
    "where": (lambda d: torch.where(draw(d) > 0, draw(d), -20), False),
    "partly set": (lambda d: changed(draw(d), lambda x: x[:2].fill_(40)), False),
    "partly drawn": (lambda d: changed(torch.full((6,), -9, device=d), lambda x: x[:3].random_(0, 4)), False),
    "looked up": (lambda d: torch.tensor([7, 70, 700], device=d)[draw(d, 0, 3)], False),
    "counts": (lambda d: torch.bincount(draw(d, 0, 3), minlength=3), False),
    "scatter_add": (lambda d: draw(d).scatter_add_(0, draw(d, 0, 2), draw(d)), False),
    "tensor clamp": (lambda d: torch.minimum(draw(d), draw(d, 0, 3)), False),
    "inverse": (lambda d: empty(5, d).scatter_(0, torch.randperm(5, device=d), torch.arange(5, device=d)), False),
    "stale mask": (lambda d: torch.where((x := draw(d)) < 0, 0, x.sub_(5)), False),
    "mask of another view": (lambda d: torch.where((x := draw(d))[:3] < 0, 0, x[3:]), False),
    "mask changed": (lambda d: (x := draw(d)).masked_fill((x < 0).logical_not_(), 0), False),
    **{
        f"where {test}": (lambda d, test=test: torch.where(getattr(x := draw(d), test)(-3), x, 2), False)
        for test in ("le", "gt", "eq", "ne")
    },
    "bits": (lambda d: draw(d) & 5, False),
}


@pytest.mark.parametrize("name", RANGED)
def test_ranges_hold_every_value_that_real_draws_give(storage_of, name):
    make, attained = RANGED[name]
    storage = storage_of(lambda: make("cuda"))
    declared = set(range(storage.values.low, storage.values.high + 1, storage.values.step))
    torch.manual_seed(0)
    draws = torch.stack([make("cpu").flatten() for _ in range(400)])
    assert storage.contents is None
    assert set(draws.flatten().tolist()) <= declared
    assert storage.values.attained == attained
    if attained:
        assert all(set(element.tolist()) == declared for element in draws.T)


LARGE = {
    "zeros": (lambda: torch.zeros(HUGE, dtype=torch.int32, device="cuda"), ValueRange(0, 0, 4)),
    "full": (lambda: torch.full((HUGE,), -1).cuda(), ValueRange(-1, -1, 8)),
    "randint": (lambda: torch.randint(7, (HUGE,)).cuda().int() + 1, ValueRange(1, 7, 4)),
    "arange": (lambda: torch.arange(HUGE, device="cuda")[2:] * 3, ValueRange(6, 3 * HUGE - 3, 8, 3, False, True)),
    "reversed": (lambda: torch.arange(HUGE, device="cuda").flip(0), ValueRange(0, HUGE - 1, 8, attained=False)),
    "argsort": (lambda: torch.randint(64, (HUGE,), device="cuda").argsort(), ValueRange(0, HUGE - 1, 8, distinct=True)),
    "topk": (lambda: torch.randn(HUGE, 64, device="cuda").topk(8).indices.int(), ValueRange(0, 63, 4)),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_tensors_keep_a_range_without_memory(storage_of, name):
    assert storage_of(LARGE[name][0]).values == LARGE[name][1]


def empty(size=4, device="cuda"):
    return torch.empty(size, dtype=torch.int64, device=device)


UNKNOWN = {
    "uninitialised": empty,
    "uninitialised on the cpu": lambda: empty(device="cpu").cuda(),
    "half written": lambda: changed(empty(), lambda x: x[:2].zero_()),
    "half scattered": lambda: changed(empty(), lambda x: x.__setitem__([0, 1], 3)),
    "scattered at random": lambda: changed(empty(), lambda x: x.__setitem__(draw("cuda", 0, 4, (4,)), 3)),
    "half clobbered": lambda: changed(draw("cuda"), lambda x: x[:4].copy_(empty())),
    "grown": lambda: draw("cuda").resize_(100),
    "narrowed": lambda: draw("cuda", 0, 2**40).int(),
    "reinterpreted": lambda: draw("cuda").view(torch.int32),
    "divided by too much": lambda: draw("cuda", 0, 9).int() // (2**32 + 1),
    "no rule": lambda: draw("cuda") ** 2,
    "written by numpy": lambda: changed(draw("cpu"), lambda x: x.numpy().fill(99)).cuda(),
    "written by a kernel": lambda: changed(torch.arange(4, device="cuda"), lambda x: copy[(1,)](x, empty(), 4, 128)),
    "from a kernel's output": lambda: cloned(empty()).cpu().cuda() + 1,
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_nothing_is_claimed_of_unknown_values(run_case, name):
    storage = run_case(lambda: look[(1,)](UNKNOWN[name]()), None).launches[-1].launch.tensors[0].storage
    assert storage.contents is None
    assert storage.values is None or storage.values.high - storage.values.low >= 2**63


def test_a_tensor_that_a_kernel_only_reads_keeps_its_contents(run_case):
    def case():
        index = torch.tensor([0, 9], device="cuda")
        gathered(index, 10)
        gathered(index, 9)

    assert [it.result.verdict for it in run_case(case, "fault").launches] == ["clean", "fault"]


def test_indices_that_one_kernel_writes_reach_the_next(run_case):
    def case(source, written, slots):
        index = empty()
        copy[(1,)](index, source(), written, BLOCK=128)
        gathered(index, slots)

    def listed():
        return torch.tensor([0, 9, 3, 3], device="cuda")

    run_case(lambda: case(listed, written=4, slots=10), "clean")
    run_case(lambda: case(listed, written=4, slots=9), "fault")
    run_case(lambda: case(listed, written=3, slots=10), "undecided")
    run_case(lambda: case(lambda: draw("cuda", 0, 10), written=4, slots=10), "clean")
    run_case(lambda: case(lambda: draw("cuda", 0, 10), written=3, slots=10), "undecided")


def test_a_range_that_is_only_a_bound_still_finds_a_fault_in_its_sample(run_case):
    run_case(lambda: gathered(draw("cuda", 0, 10).sort().values, 10), "clean")
    run_case(lambda: gathered(draw("cuda", 0, 10).sort().values, 9), "fault")


def test_the_sample_of_a_choice_reaches_the_top_of_its_range(run_case):
    run_case(lambda: gathered(torch.randperm(1000, device="cuda")[:2].sort().values, 999), "fault")
    run_case(lambda: gathered(torch.randperm(10**7, device="cuda")[:2].sort().values, 10**7 - 1), "fault")
    run_case(lambda: gathered(torch.randn(1000, device="cuda").topk(2).indices.sort().values, 999), "fault")


def test_a_range_that_is_only_a_bound_gives_no_false_fault(run_case):
    run = run_case(lambda: gathered((x := draw("cuda").sort().values) - x.sort().values, 1), "undecided")
    assert "One sample" in run.ending.notes[0]


@pytest.mark.parametrize(
    "without_padding",
    [
        lambda x: torch.where(x < 0, 0, x),
        lambda x: torch.where(x != -1, x, 0),
        lambda x: x.masked_fill(x == -1, 0),
        lambda x: changed(x, lambda x: x.__setitem__(x < 0, 0)),
        lambda x: x[x >= 0],
    ],
)
def test_padding_that_the_host_removes_is_gone(run_case, without_padding):
    run_case(lambda: gathered(without_padding(draw("cuda", -1, 10)), 10), "clean")
    run_case(lambda: gathered(without_padding(draw("cuda", -1, 10)), 9), "fault")


@triton.jit
def at_sum_of_two(x, index):
    tl.store(x + tl.load(index) + tl.load(index + 1), 0)


def test_no_witness_repeats_a_value_of_a_permutation(run_case):
    run_case(lambda: at_sum_of_two[(1,)](empty(14), torch.randperm(8, device="cuda")), "undecided")
    run_case(lambda: at_sum_of_two[(1,)](empty(14), draw("cuda", 0, 8)), "fault")


def test_an_index_that_torch_has_wrapped_is_not_proved(run_case):
    run_case(lambda: gathered(torch.tensor([2**32 + 4]).int().cuda(), 10), "undecided")
    run_case(lambda: gathered(torch.tensor([2**32 - 4], device="cuda").int(), 10), "fault")


def test_the_report_notes_values_that_it_takes_as_they_come(run_case):
    assert "may wrap" in run_case(lambda: look[(1,)](torch.tensor([2**32 + 4]).int().cuda())).ending.notes[0]
    assert "numpy" in run_case(lambda: look[(1,)](torch.tensor(np.random.randint(9)).cuda())).ending.notes[0]
    assert not run_case(lambda: look[(1,)](draw("cuda").int())).ending.notes


def test_two_tensors_from_one_draw_are_not_independent(run_case):
    def case():
        starts = draw("cuda")
        look[(1,)]((starts, starts + 5))

    assert [it.storage.values.attained for it in run_case(case).launches[0].launch.tensors] == [False, False]
