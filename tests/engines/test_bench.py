import copy
import functools
import itertools
import json
import multiprocessing
from unittest.mock import Mock

import pytest
import torch

from kernellib.bench.engines import children, measuring, reading, server, tables
from kernellib.bench.engines.setups import ATTENTION, ROUTER, UPDATE
from kernellib.engines._differences import differences
from kernellib.engines._tally import tally
from tests.engines.servers import Server


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "Child", functools.partial(children.Child, server=Server))
    monkeypatch.setattr(measuring, "machine", lambda packages: {"device": "no GPU"})
    return functools.partial(measuring.run, folder=tmp_path)


def test_a_failing_engine_costs_only_its_own_results(run, tmp_path):
    result = run(["time-qwen-graphs", "check-qwen-eager", "check-drafts-eager", "check-drafts-graphs"])
    assert [row[2:7] for row in tables.timings(result)[1:]] == [
        [f"{batch}", "1,024", f"{batch}", f"{2 * batch}", "2.00x"] for batch in (1, 16, 128)
    ]
    profiled = {each["batch"]: each["kernels"]["plugin"][0]["name"] for each in result["profiles"].values()}
    assert profiled == {1: "batch 1", 128: "batch 128"}
    assert result["checks"]["check-qwen-eager"]["verify"] == "1"
    assert "Traceback" in result["errors"]["check-drafts-eager"]
    assert result["errors"]["check-drafts-graphs"].endswith("died in start. Its log ends:\nthe last words")
    assert json.loads((tmp_path / "engines.json").read_text()) == json.loads(json.dumps(result))
    assert multiprocessing.active_children() == []


def test_the_engines_go_first_in_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "machine", lambda packages: {})
    clock, results = itertools.count(), measuring.Results(tmp_path / "engines.json", "all")
    child = Mock(call=lambda method, *arguments: next(clock) if method == "time" else {"site": {"calls": 1}})
    measuring._time(results, "time-qwen-eager", [child, child])
    rounds = results.data["timings"]["time-qwen-eager-1"]["rounds"]
    assert (rounds["vllm"][:4], rounds["plugin"][:4]) == ([0, 3, 4, 7], [1, 2, 5, 6])


def test_a_step_beside_its_kernels():
    kernels = {"vllm": [{"us": 1500}, {"us": 500}], "plugin": [{"us": 1000}]}
    result = {
        "timings": {"case": {"tokens_per_second": {"vllm": 4000, "plugin": 8000}}},
        "profiles": {"case": {"model": "small", "batch": 16, "kernels": kernels}},
    }
    assert tables.steps(result)[1:] == [["small", "16", "4.00 ms", "2.00 ms", "2.00 ms", "1.00 ms"]]


def test_an_engine_that_hangs_is_stopped(run):
    assert "ran out of time in start" in run(["check-qwen-graphs"], seconds=1)["errors"]["check-qwen-graphs"]
    assert multiprocessing.active_children() == []


def test_a_site_that_only_graphs_replay_is_recorded(monkeypatch):
    monkeypatch.setattr(tally, "_sites", {})
    for label in ("replayed", "idle"):
        tally.site(label, "vLLM")
    # A replay adds to the table on the device, and runs none of the Python that counts calls.
    differences.add("replayed", "output", torch.tensor([0.25, 9]), torch.tensor([True, False]))
    compared = {"output": {"calls": 1, "rows": 1, "padded_rows": 1, "largest": 0.25}}
    assert server.Server().report() == {"replayed": {"calls": 0, "declined": {}, "compared": compared}}


def test_an_unknown_setup(run):
    with pytest.raises(ValueError, match="no setup 'qwen'; choose from time-qwen-graphs"):
        run(["qwen"])


@pytest.mark.parametrize(
    ("kernel", "job", "is_ours"),
    [
        ("kernel_cutlass_kernel_GdnDecodeMmashareSharewarps8_0", "GDN", True),
        ("fused_recurrent_gated_delta_rule_packed_decode_kernel", "GDN", False),
        ("_tq_decode_stage1", "TurboQuant", False),
        ("block_table_kernel", "attention", True),
        ("_topk_topp_kernel", "sampling", False),
        ("moe_topk_kernel", "MoE routing", True),
        ("fused_moe_kernel", "matrix products", False),
        ("_causal_conv1d_update_kernel", "the rest", False),
    ],
)
def test_kernels_are_sorted_by_their_names(kernel, job, is_ours):
    assert (reading.job(kernel), bool(reading.our_family(kernel))) == (job, is_ours)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        ("kernel_cutlass_kernel_ClusterDrawtilingTilingblocks10_quads15", "ClusterDraw"),
        ("kernel_cutlass_merge_blocks_ResultsmOutputtensorptrbf16", "merge_blocks"),
        ("void cutlass::device_kernel<flash::FlashAttnFwdCombine<cute::tuple<", "FlashAttnFwdCombine"),
        ("void vllm::moe::topkGating<8, 64>(int)", "vllm::moe::topkGating"),
        ("_tq_decode_stage1", "_tq_decode_stage1"),
    ],
)
def test_short_names(kernel, name):
    assert reading.short_name(kernel) == name


PASSING = {
    "most_tokens_in_a_step": 3,
    "kernels": [
        {"name": name, "launches": 1} for name in ("gdn_decode_kernel", "block_table_kernel", "moe_topk_kernel")
    ],
    "sites": {
        label: {"calls": 2, "compared": {"output": {"calls": 9, "rows": 50, "padded_rows": 7, "largest": 0.003}}}
        for label in (UPDATE, ATTENTION, ROUTER)
    },
}


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda check, numbers: numbers.update(largest=0.5), "differs by 0.5 in its output"),
        (lambda check, numbers: numbers.update(rows=0), "has no comparison on record"),
        (lambda check, numbers: numbers.update(padded_rows=0), "gdn has no replay of a padded batch on record"),
        (lambda check, numbers: numbers.update(calls=2), "gdn has no replay"),
        (lambda check, numbers: check["kernels"].pop(), "no launch of ours for moe"),
        (lambda check, numbers: check.update(most_tokens_in_a_step=1), "no draft was accepted"),
    ],
)
def test_a_check_passes_only_with_all_its_evidence(spoil, problem):
    check = copy.deepcopy(PASSING)
    assert list(reading.problems("check-drafts-graphs", check)) == []
    spoil(check, check["sites"][UPDATE]["compared"]["output"])
    (found,) = reading.problems("check-drafts-graphs", check)
    assert problem in found
