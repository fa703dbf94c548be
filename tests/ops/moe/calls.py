"""The back ends and tilings that routing is tested on, and routing worked out in Python's own floats."""

import math
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

import kernellib
from kernellib.ops.moe import _functions, _tiling
from tests.ops.backends import CPU, TRITON_GPU

every_backend = pytest.mark.parametrize(("backend", "device"), [*CPU, TRITON_GPU])
KERNELS = [
    pytest.param(tiling, device, id=f"{name}-{tiling}", marks=marks)
    for name, device, marks in [("interpreted", "cpu", ()), ("triton", "cuda", pytest.mark.gpu)]
    for tiling in ("small", "large")
]
every_kernel = pytest.mark.parametrize(("way", "device"), KERNELS)
every_way = pytest.mark.parametrize(("way", "device"), [pytest.param("reference", "cpu", id="reference"), *KERNELS])


@contextmanager
def running(way):
    """The reference, or the kernel as it is tiled for a "small" or a "large" batch, whatever the batch."""
    with (
        kernellib.backend("reference" if way == "reference" else "triton"),
        patch.object(_tiling, "LARGE_BATCH", 0 if way == "large" else math.inf),
        patch.object(_functions._operation, "_plans", {}),
    ):
        yield


def route_one_row(router, logits, bias):
    if router.scoring == "softmax":
        powers = [math.exp(x - max(logits)) for x in logits]
        total = sum(powers)
        scores = [power / total for power in powers]
    else:
        scores = [1 / (1 + math.exp(-x)) for x in logits]
    merits = [score + shift for score, shift in zip(scores, bias, strict=True)] if bias else scores
    size = router.experts // router.groups
    groups = [range(start, start + size) for start in range(0, router.experts, size)]
    groups.sort(key=lambda group: -sum(sorted(merits[e] for e in group)[-2 if bias else -1 :]))
    candidates = [expert for group in groups[: router.kept_groups] for expert in group]
    ids = sorted(candidates, key=lambda expert: (-merits[expert], expert))[: router.topk]
    total = sum(scores[expert] for expert in ids) if router.renormalize else 1
    return [scores[expert] / total * router.scale for expert in ids], ids


def assert_routes_rightly(router, logits, bias):
    weights, ids = router.route(logits, bias)
    shifts = None if bias is None else bias.tolist()
    expected_weights, expected_ids = zip(*(route_one_row(router, row, shifts) for row in logits.tolist()), strict=True)
    assert ids.tolist() == list(expected_ids)
    torch.testing.assert_close(weights.cpu(), torch.tensor(expected_weights), atol=0, rtol=1e-5)


def assert_same(result, expected):
    assert torch.equal(result[1].cpu(), expected[1].cpu())
    torch.testing.assert_close(result[0].cpu(), expected[0].cpu(), atol=1e-6, rtol=1e-5)
