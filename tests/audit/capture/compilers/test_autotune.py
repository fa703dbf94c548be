"""Every configuration that a real autotuner would run is audited, and no other."""

import ast
import copy
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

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


def won(*blocks):
    kernel = tuned(*blocks)
    launch(kernel, 128)
    return kernel


BLOCK_OF_THE_WINNER = {
    "field": lambda kernel: kernel.best_config.kwargs["BLOCK"],
    "method": lambda kernel: kernel.best_config.all_kwargs()["BLOCK"],
    "cache": lambda kernel: next(iter(kernel.cache.values())).kwargs["BLOCK"],
    "vars": lambda kernel: vars(kernel.best_config)["kwargs"]["BLOCK"],
    "copy": lambda kernel: copy.deepcopy(kernel.best_config).kwargs["BLOCK"],
    "equality": lambda kernel: kernel.configs[kernel.configs.index(kernel.best_config)].kwargs["BLOCK"],
    "identity": lambda kernel: next(it.kwargs["BLOCK"] for it in kernel.configs if it is kernel.best_config),
    "identity in the cache": lambda kernel: next(
        it.kwargs["BLOCK"] for it in kernel.configs if any(it is other for other in kernel.cache.values())
    ),
    "a copy of the cache": lambda kernel: next(iter(kernel.cache.copy().values())).kwargs["BLOCK"],
    "text": lambda kernel: int(str(kernel.best_config).split(",")[0].removeprefix("BLOCK: ")),
    "hash": lambda kernel: {it: it.kwargs["BLOCK"] for it in kernel.configs}[kernel.best_config],
}


@pytest.mark.parametrize("read", BLOCK_OF_THE_WINNER.values(), ids=BLOCK_OF_THE_WINNER)
def test_launches_that_depend_on_the_winner_are_audited_for_each(run_all_configs, read):
    def case(n):
        fill[(1,)](torch.empty(n, dtype=torch.int32, device="cuda"), n, BLOCK=read(won(16, 64, 32)))

    run_all_configs(lambda: case(64))
    run = run_all_configs(lambda: case(32), "fault")
    assert [run.config_of(it).split(",")[0] for it in run.findings] == ["BLOCK: 64"]


def test_a_launch_that_only_another_winner_makes_is_audited(run_all_configs):
    def case():
        if won(32, 64).best_config.kwargs["BLOCK"] == 64:
            gathered(torch.tensor([9], device="cuda"), 9)

    assert run_all_configs(case, None).outcome in ("fault", "undecided")


def test_the_winner_may_be_given_to_another_autotuner(run_all_configs):
    run_all_configs(lambda: launch(tuned(won(32, 64).best_config), 64))
    run_all_configs(lambda: launch(tuned(won(32, 64).best_config), 32), "fault")


def in_a_dict():
    kept = {}
    return lambda block: kept.update(block=block), lambda: kept["block"]


def in_a_list():
    kept = []
    return kept.append, lambda: kept[-1]


def in_an_object():
    kept = SimpleNamespace()
    return lambda block: setattr(kept, "block", block), lambda: kept.block


def in_an_attribute_of(kept):
    def keep(block):
        kept.block = block

    return keep, lambda: kept.block


def in_a_class():
    return in_an_attribute_of(type("Kept", (), {}))


def in_a_module():
    return in_an_attribute_of(ModuleType("kept"))


def behind_many_objects():
    kept = [*range(5000), {}]
    return lambda block: kept[-1].update(block=block), lambda: kept[-1]["block"]


def in_a_variable():
    kept = None

    def keep(block):
        nonlocal kept
        kept = block

    return keep, lambda: kept


@pytest.mark.parametrize("by_hook", [False, True])
@pytest.mark.parametrize(
    "place", [in_a_dict, in_a_list, in_an_object, in_a_variable, in_a_class, in_a_module, behind_many_objects]
)
def test_a_callback_that_keeps_its_configuration_learns_the_winner(run_all_configs, place, by_hook):
    def case(n):
        keep, recall = place()
        hook = (lambda meta: keep(meta["BLOCK"])) if by_hook else None
        grid = (1,) if by_hook else lambda meta: keep(meta["BLOCK"]) or (1,)
        kernel = tuned(*(triton.Config({"BLOCK": block}, pre_hook=hook) for block in (16, 64, 32)))
        kernel[grid](torch.empty(64, dtype=torch.int32, device="cuda"), 64)
        fill[(1,)](torch.empty(n, dtype=torch.int32, device="cuda"), n, BLOCK=recall())

    run_all_configs(lambda: case(64))
    run = run_all_configs(lambda: case(32), "fault")
    assert [run.config_of(it).split(",")[0] for it in run.findings] == ["BLOCK: 64"]


def test_a_later_call_launches_only_the_winner_that_python_has_read(run_all_configs):
    def case(n):
        kernel = won(32, 64)
        out = torch.empty(kernel.best_config.kwargs["BLOCK"], dtype=torch.int32, device="cuda")
        kernel[(1,)](out, n)

    run_all_configs(lambda: case(128))
    run_all_configs(lambda: case(256), "fault")


def test_a_grid_that_keeps_nothing_does_not_run_the_case_again(run_all_configs):
    def case():
        won(32, 64)
        launch(tuned(16), 16)

    assert len(run_all_configs(case).launches) == len(run_all_configs(lambda: won(32, 64)).launches) + 1


def test_running_the_case_again_adds_nothing_to_its_peak_memory(run_all_configs):
    def case(read):
        cycle = [torch.empty(10**6, device="cuda")]
        cycle.append(cycle)
        read(won(16, 32, 64))

    once, thrice = (
        run_all_configs(lambda read=read: case(read)).ending.peak_bytes
        for read in (id, lambda kernel: kernel.best_config)
    )
    assert 4e6 < thrice == once < 5e6


def test_one_key_has_one_winner_and_two_keys_have_two(run_all_configs):
    def case(second_n):
        kernel = won(32, 64)
        out = torch.empty(kernel.best_config.kwargs["BLOCK"], dtype=torch.int32, device="cuda")
        launch(kernel, second_n)
        fill[(1,)](out, 1, BLOCK=kernel.best_config.kwargs["BLOCK"])

    run_all_configs(lambda: case(128))
    run_all_configs(lambda: case(256), "fault")


@triton.jit
def mark_program(out, n, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), BLOCK)


def test_reading_what_the_winner_wrote_is_no_fault(run_all_configs):
    def case():
        kernel = tuned(32, 64, kernel=mark_program)
        marks = launch(kernel, 128)
        gathered(marks[: 128 // kernel.best_config.kwargs["BLOCK"]], 65)

    assert run_all_configs(case, None).outcome in ("clean", "undecided")


def test_a_search_finds_the_first_size_at_which_another_winner_fails():
    def case(n):
        kernel = tuned(32, 64)
        launch(kernel, 128)
        longest = 1000 if kernel.best_config.kwargs["BLOCK"] == 64 else 2**30
        out = torch.empty(n, dtype=torch.int32, device="cuda")
        fill[(n // 32 + 1,)](out, n, BLOCK=32, MASKED=True, LONGEST=longest)

    assert audit.check(case, n=range(1, 100_000)).first_failing == {"n": 1001}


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
