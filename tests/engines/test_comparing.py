"""Verify mode must notice each kind of wrong result, and pass over what is not wrong."""

import math

import pytest
import torch

from kernellib.engines import _gdn
from kernellib.engines._comparing import Comparison, live_tokens, note_routes, note_tokens
from kernellib.engines._differences import differences
from kernellib.ops import gdn

NAN = math.nan
NOTES = Comparison("site", print, print)


def largest():
    return {quantity: numbers["largest"] for quantity, numbers in differences.read()["site"].items()}


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([3, 4], [3, 4], 0),
        ([0, 0], [0, 0], 0),
        ([3, 0], [3, 4], 0.8),
        ([3e-9, 0], [3e-9, 4e-9], 0.8),
        ([3, 4], [0, 0], 1),
        ([3, NAN], [3, 4], math.inf),
        ([3, 0], [3, NAN], 0),
        ([3e38, 3e38], [3e38, 3e38], 0),
    ],
)
def test_the_difference_of_a_row(ours, theirs, expected):
    # A far larger row beside it must not hide the difference.
    ours, theirs = (torch.tensor([row, [1e9, 1e9]]) for row in (ours, theirs))
    NOTES.note_values("output", ours, theirs)
    assert largest() == {"output": pytest.approx(expected)}


def test_padded_rows_are_counted_and_not_compared():
    live = live_tokens(6, torch.tensor([0, 2, 3, 5, 5]), torch.tensor([True, False, True, True]))
    assert live.tolist() == [True, True, False, True, True, False]
    NOTES.note_values("output", torch.ones(6, 2).masked_fill(~live[:, None], NAN), torch.ones(6, 2), live)
    assert differences.read()["site"] == {"output": {"calls": 1, "rows": 4, "padded_rows": 2, "largest": 0}}


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([[0, 1], [-1, -1]], {"experts": 0, "padding": 0}),
        ([[2, 0], [-1, -1]], {"experts": 0, "padding": 0}),
        ([[0, 3], [-1, -1]], {"experts": 0.5, "padding": 0}),
        ([[0, 1], [0, 1]], {"experts": 0, "padding": 1}),
    ],
    ids=["same", "tie", "wrong expert", "padding routed"],
)
def test_routes(ids, expected):
    logits, weights = torch.tensor([[3.0, 2, 2, 1]] * 2), torch.full((2, 2), 0.5)
    note_routes(NOTES, logits, (weights, torch.tensor(ids)), (weights, torch.tensor([[0, 1], [-1, -1]])))
    assert largest() == {"weights": 0} | expected


@pytest.mark.parametrize(("token", "expected"), [(0, 0), (2, 0), (3, 1.5)])
def test_tokens(token, expected):
    note_tokens(NOTES, torch.tensor([token]), torch.tensor([[3, 2, 2, 0.5]]), torch.tensor([2.0]))
    assert largest() == {"tokens": expected}


def packed_call(device):
    torch.manual_seed(0)
    a, b = torch.randn(2, 3, 2, device=device).bfloat16()
    A_log, dt_bias = torch.zeros(2, 2, device=device)
    pool, out = torch.randn(4, 2, 128, 128, device=device), torch.empty(3, 1, 2, 128, device=device).bfloat16()
    slots = torch.tensor([2, 3, 0], device=device)
    return torch.randn(3, 512, device=device).bfloat16(), a, b, A_log, dt_bias, 0.1, pool, out, slots, True


def writes_slot_0(**call):
    return gdn.fused_recurrent_gated_delta_rule_packed_decode(**call, null_slot=False)


def test_a_write_to_the_null_slot_is_seen():
    comparison = Comparison("site", writes_slot_0, gdn.fused_recurrent_gated_delta_rule_packed_decode)
    _gdn.verify_packed(1, comparison, *packed_call("cpu"))
    assert largest()["output"] == 0
    assert largest()["state"] > 0.1


@pytest.mark.gpu
def test_the_replays_of_a_graph_are_compared():
    comparison = Comparison("site", writes_slot_0, gdn.fused_recurrent_gated_delta_rule_packed_decode)
    call, graph = packed_call("cuda"), torch.cuda.CUDAGraph()
    call[8][2] = 1
    _gdn.verify_packed(1, comparison, *call)
    with torch.cuda.graph(graph):
        _gdn.verify_packed(1, comparison, *call)
    graph.replay()
    assert largest()["state"] == 0
    call[8][2] = 0
    graph.replay()
    assert largest()["state"] > 0.1
    assert differences.read(wait=False)["site"]["state"]["calls"] == 3
