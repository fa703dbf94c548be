"""The benchmarks' checks and rows on a CPU, with a fixed clock and with stand-ins that have the peers' signatures."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

import kernellib
from kernellib import ops
from kernellib.bench import fp4, moe
from kernellib.bench.results import WrongResultError


def topk_softmax(weights, ids, token_expert_indices, gating_output, renormalize, bias, is_padding):
    results = ops.moe.moe_fused_topk(gating_output, ids.shape[1], renormalize, bias)
    weights[:], ids[:] = (result.flip(1) for result in results)


def grouped_topk(scores, n_group, topk_group, topk, renormalize, routed_scaling_factor, bias, scoring_func):
    scoring = {1: "sigmoid"}[scoring_func]
    return ops.moe.grouped_topk(
        scores, scores, topk, renormalize, n_group, topk_group, scoring, routed_scaling_factor, bias
    )


def fused_topk_deepseek(scores, bias, n_group, topk_group, topk, routed_scaling_factor, topk_values, topk_indices):
    topk_values[:], topk_indices[:] = grouped_topk(
        scores, n_group, topk_group, topk, True, routed_scaling_factor, bias, 1
    )


@pytest.fixture
def peers(fixed_clock, monkeypatch):
    vllm = SimpleNamespace(topk_softmax=topk_softmax, grouped_topk=grouped_topk)
    flashinfer = SimpleNamespace(block_scale_interleave=ops.fp4.block_scale_interleave)
    monkeypatch.setattr(moe, "_vllm_operators", lambda: vllm)
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer)
    monkeypatch.setitem(sys.modules, "flashinfer.fused_moe", SimpleNamespace(fused_topk_deepseek=fused_topk_deepseek))
    return {"vllm": vllm, "flashinfer": flashinfer}


def test_routing_rows(peers, capsys):
    rows = [moe.measure(case, 4, list(peers), 1024, "cpu") for case in moe.CASES[2:]]
    assert [list(row["peers_us"]) for row in rows] == [["vllm"], ["vllm", "flashinfer"]]
    assert rows[1]["floor_us"] == (4 * 256 * 2 + 4 * 8 * 8) / 1024
    rows[0]["peers_us"]["vllm"], rows[1]["peers_us"]["vllm"] = 1.0, 16.0
    moe.show(json.loads(json.dumps({"device": "card", "rows": rows})))
    assert "2.00x in the geometric mean, from 0.50x to 8.00x" in capsys.readouterr().out


@pytest.mark.parametrize("mistake", [{5: 1.0}, {6: torch.zeros(256)}], ids=["no scale", "no bias"])
def test_a_wrong_router_is_not_timed(peers, mistake):
    peers["vllm"].grouped_topk = lambda *arguments: grouped_topk(*(dict(enumerate(arguments)) | mistake).values())
    with pytest.raises(WrongResultError, match="vllm on DeepSeek-V3 differs"):
        moe.measure(moe.CASES[-1], 4, ["vllm"], 1024, "cpu")


def test_layout_rows(peers):
    with kernellib.backend("triton"):
        rows = fp4.measure("down", (2, 64, 90), ["flashinfer"], 128, "cpu")
    assert [(row["case"], list(row["peers_us"]), row["floor_us"]) for row in rows] == [
        (f"{name}, down", [fp4.PEER], 90 + 2 * 92) for name in ("interleave", "shuffle")
    ]


def test_a_wrong_layout_is_not_timed(peers):
    peers["flashinfer"].block_scale_interleave = fp4.OURS["shuffle"]
    with pytest.raises(WrongResultError, match="flashinfer interleave of the down scales differs"):
        fp4.measure("down", (2, 64, 90), ["flashinfer"], 128, "cpu")


@pytest.mark.gpu
def test_on_a_gpu_nothing_is_allocated_beyond_the_output():
    rows = [moe.measure(moe.CASES[-1], 128, [], 4e6), moe.measure(moe.CASES[0], 1, [], 4e6)]
    assert [row["bytes_beyond_output"] for row in rows] == [0, 0]
    assert [row["bytes_beyond_output"] for row in fp4.measure("down", (128, 2880, 90), [], 4e6)] == [0, 0]
