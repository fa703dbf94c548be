"""Every configuration that a real autotuner would run is audited, and no other."""

import ast
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from kernellib import audit
from kernellib.audit.runner.session import Session
from tests.audit.kernels import gathered


@triton.jit
def fill(out, n, BLOCK: tl.constexpr, MASKED: tl.constexpr = False, LONGEST: tl.constexpr = 2**30):
    tl.static_assert(BLOCK != 8)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, BLOCK, (offsets < n + (n > LONGEST)) | (not MASKED))


def tuned(*blocks, kernel=fill, key=("n",), **options):
    configs = [it if isinstance(it, triton.Config) else triton.Config({"BLOCK": it}) for it in blocks]
    return triton.autotune(configs, key=list(key), **options)(kernel)


def launch(kernel, n, **constants):
    out = torch.empty(n, dtype=torch.int32, device="cuda")
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](out, n, **constants)
    return out


def those_that_fit(configs, arguments, **constants):
    return [config for config in configs if config.kwargs["BLOCK"] <= arguments["n"]]


def test_every_configuration_is_audited_unless_the_first_is_asked_for():
    def case():
        launch(tuned(64, 256), 64)

    report = audit.check(case)
    assert report.verdict == "fault"
    assert "BLOCK: 256" in str(report)
    report = audit.check(case, all_configs=False)
    assert report.verdict == "clean"
    assert report.notes == (
        "Only the first autotune configuration was audited. Without all_configs=False, all are audited.",
    )


def test_discarded_configurations_are_no_fault_and_are_counted():
    def case():
        too_many_threads = triton.Config({"BLOCK": 128}, num_warps=64)
        launch(tuned(8, 64, too_many_threads, 32, 256, prune_configs_by={"early_config_prune": those_that_fit}), 192)

    report = audit.check(case)
    assert report.verdict == "clean"
    assert "2 configurations of fill" in str(report)
    assert "discards 3 of the 5 autotune configurations of fill" in report.notes[0]


def test_a_heuristic_sees_each_configuration(run_all_configs):
    def case(block_of):
        needs_a_mask = triton.heuristics({"MASKED": lambda arguments: arguments["n"] % block_of(arguments) != 0})
        launch(tuned(64, 256, kernel=needs_a_mask(fill)), 64)

    run_all_configs(lambda: case(lambda arguments: arguments["BLOCK"]))
    run_all_configs(lambda: case(lambda arguments: 64), "fault")


def test_a_pruned_configuration_is_still_used_by_a_later_call_with_the_same_key(run_all_configs):
    def case(key):
        kernel = tuned(64, 256, key=key, prune_configs_by={"early_config_prune": those_that_fit})
        launch(kernel, 256)
        launch(kernel, 64)

    run_all_configs(lambda: case(["n"]))
    run_all_configs(lambda: case([]), "fault")


def test_a_choice_that_was_put_in_the_cache_is_audited(run_all_configs):
    def case():
        kernel = tuned(32, 64)
        kernel.cache[64, "torch.int32"] = triton.Config({"BLOCK": 256})
        launch(kernel, 64)

    run_all_configs(case, "fault")


def test_a_kernel_that_a_hook_launches_is_audited(run_all_configs):
    def hook(arguments, reset_only=False):
        if arguments["BLOCK"] == 64 and not reset_only:
            gathered(torch.tensor([9], device="cuda"), 9)

    run_all_configs(lambda: launch(tuned(64, 32, pre_hook=hook), 64), "fault")


def test_later_kernels_see_what_any_configuration_may_have_written(run_all_configs):
    run_all_configs(lambda: gathered(launch(tuned(32, 64), 64), 65))
    assert run_all_configs(lambda: gathered(launch(tuned(32, 64), 64), 33), None).outcome != "clean"


def test_launches_that_depend_on_the_winner_are_not_called_clean(run_all_configs):
    def case(then):
        kernel = tuned(32, 64)
        launch(kernel, 64)
        then(kernel.best_config)

    run_all_configs(lambda: case(print))
    run = run_all_configs(lambda: case(lambda best: gathered(torch.tensor([best.kwargs["BLOCK"]]).cuda(), 33)), None)
    assert run.outcome != "clean"


def test_the_winner_in_the_autotuners_cache_is_no_more_certain(run_all_configs):
    def case():
        kernel = tuned(32, 64)
        launch(kernel, 64)
        (best,) = kernel.cache.values()
        gathered(torch.tensor([best.kwargs["BLOCK"]]).cuda(), 33)

    run_all_configs(case, "undecided")


@triton.jit
def append(cursor, log, BLOCK: tl.constexpr):
    place = tl.load(cursor)
    tl.store(log + place, BLOCK)
    tl.store(cursor, place + 1)


@pytest.mark.parametrize(
    ("options", "outcome"),
    [({}, "undecided"), ({"restore_value": ["cursor"]}, "clean"), ({"reset_to_zero": ["cursor"]}, "clean")],
)
def test_timing_repeats_a_launch_that_advances_a_counter(run_all_configs, options, outcome):
    def case():
        cursor = torch.zeros(1, dtype=torch.int32, device="cuda")
        tuned(32, 64, kernel=append, key=(), **options)[(1,)](cursor, torch.empty(1, device="cuda"))

    run_all_configs(case, outcome)


def late_fault(n, longest=1000):
    launch(tuned(64, triton.Config({"BLOCK": 64, "LONGEST": longest})), n, MASKED=True)


def test_a_search_without_time_to_spare_still_finds_another_configurations_limit(monkeypatch):
    monkeypatch.setattr(Session, "has_time_for_configs", lambda session: False)
    monkeypatch.setattr(Session, "has_time_for_the_range", lambda session: False)
    assert audit.check(late_fault, n=range(960, 1020)).first_failing == {"n": 1001}
    report = audit.check(late_fault, n=range(980, 993))
    assert report.search.tried == {991: "clean", 992: "clean"}
    assert "They do not count as tried" in report.notes[0]


@pytest.mark.parametrize("lacking", ["has_time_for_configs", "has_time_for_the_range"])
def test_every_configuration_is_covered_by_the_proof_or_else_size_by_size(monkeypatch, lacking):
    monkeypatch.setattr(Session, lacking, lambda session: False)
    report = audit.check(late_fault, n=range(990, 1000))
    assert (len(report.search.tried), report.verdict, report.notes, report.search.proved) == (10, "clean", (), True)


def test_running_out_of_time_is_undecided_and_names_the_option():
    # The time limit is too short for a cold start.
    audit.check(lambda: launch(tuned(64, 32), 64))
    slow = triton.Config({"BLOCK": 32}, pre_hook=lambda arguments: time.sleep(600))
    report = audit.check(lambda: launch(tuned(64, slow), 64), timeout=3)
    assert report.verdict == "undecided"
    assert "all_configs=False audits the first alone" in report.gaps[0].reason


def test_threads_can_parse_at_once(run_case):
    """A garbage collection in the middle of one parse lets the next begin, at another depth of the stack."""

    def parse_at(depth):
        return parse_at(depth - 1) if depth else ast.parse("x = [f(a) + 1]\n" * 300)

    def pause(phase, details):
        time.sleep(1e-4)

    def case():
        gc.callbacks.append(pause)
        try:
            with ThreadPoolExecutor(4) as pool:
                assert len(list(pool.map(parse_at, range(16)))) == 16
        finally:
            gc.callbacks.remove(pause)

    assert run_case(case, None).ending.error is None
