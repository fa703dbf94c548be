"""A truth test on an unknown value is run both ways, and only a fault that a real run can reach is called one."""

import itertools

import pytest
import torch

from tests.audit.kernels import cloned, gathered, look


def flag():
    return cloned(torch.empty(1, device="cuda")).item() > 0


def overrun():
    cloned(torch.empty(5, device="cuda"), masked=False)


def after_a_check():
    assert flag()
    overrun()


def after_a_branch():
    print("yes" if flag() else "no")
    overrun()


def on_the_samples_side():
    index = torch.randint(10, (8,), device="cuda")
    if index.max() > 5:
        gathered(index, 9)


@pytest.mark.parametrize("case", [after_a_check, after_a_branch, on_the_samples_side])
def test_a_fault_that_needs_no_particular_answer_stands(run_case, case):
    run_case(case, "fault")


def test_one_value_gives_one_answer(run_case):
    def case():
        is_large = flag()
        index = torch.tensor([99 if is_large else 9], device="cuda")
        gathered(index, 100 if is_large else 10)

    run_case(case)


def test_answers_that_contradict_each_other_give_no_false_fault(run_case):
    def case():
        total = cloned(torch.empty(1, device="cuda")).item()
        gathered(torch.tensor([99 if total > 2 else 9], device="cuda"), 100 if total > 1 else 10)

    run_case(case, "undecided")


def test_a_guard_on_random_values_gives_no_false_fault(run_case):
    def case():
        index = torch.randint(10, (8,), device="cuda")
        if index.max() < 5:
            gathered(index, 5)

    run_case(case, "undecided")


def test_a_check_that_is_caught_in_one_iteration_is_followed_there(run_case):
    def case():
        for step in range(4):
            try:
                assert flag()
            except AssertionError:
                if step != 1:
                    raise
                overrun()

    run_case(case, "undecided")


def test_launches_before_a_test_are_counted_once(run_case):
    assert [it.grid[0] for it in run_case(lambda: look[(2 if flag() else 3,)](0)).launches] == [1, 2, 3]


def test_a_loop_that_waits_for_a_value_ends_at_the_limit(run_case):
    def case():
        total = cloned(torch.empty(1, device="cuda")).item()
        while total > 1:
            total /= 2

    assert "more than 32 ways" in run_case(case, "undecided").gaps[0].reason


def test_a_case_that_does_not_repeat_itself_is_undecided(run_case):
    def case():
        calls = vars(itertools).setdefault("calls_of_a_test_case", itertools.count())
        if next(calls) == 0 and not flag():
            overrun()

    assert "second call" in run_case(case, "undecided").gaps[0].reason


def test_an_error_that_every_way_meets_is_the_cases_own(run_case):
    assert "KeyError" in run_case(lambda: {}["yes" if flag() else "no"], "raised").ending.error


def test_an_error_that_is_no_check_may_hide_launches(run_case):
    assert "KeyError" in run_case(lambda: flag() or {}["missing"], "undecided").gaps[0].reason


ONLY_A_REAL_RUN_KNOWS = {
    "free memory": lambda: torch.cuda.mem_get_info()[0] < 2**30,
    "a busy stream": lambda: not torch.cuda.current_stream().query(),
    "the start of a number's text": lambda: str(cloned(torch.empty(1, device="cuda")).item()).startswith("-"),
}


@pytest.mark.parametrize("name", ONLY_A_REAL_RUN_KNOWS)
def test_a_fault_behind_a_state_of_the_card_is_not_called_clean(run_case, name):
    def case():
        look[(1,)](0)
        if ONLY_A_REAL_RUN_KNOWS[name]():
            overrun()

    assert "goes one way" in run_case(case, "undecided").gaps[0].reason


def test_a_loop_that_polls_a_stream_comes_to_an_end(run_case):
    def case():
        while not torch.cuda.current_stream().query():
            pass
        look[(1,)](0)

    run_case(case)
