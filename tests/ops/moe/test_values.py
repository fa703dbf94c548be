import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernellib.incidents.moe.models import MODELS, Router
from kernellib.ops import moe
from tests.ops.moe.calls import assert_routes_rightly, assert_same, every_kernel, every_way, running

# The interpreter's maximum warns of a row of NaN.
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
NAN, INF = float("nan"), float("inf")
GOLDEN = {
    "softmax_e128_k8": Router(128, 8),
    "softmax_e60_k4_raw": Router(60, 4, renormalize=False),
    "softmax_e512_k10": Router(512, 10),
    "sigmoid_e256_k8_bias": Router(256, 8, "sigmoid"),
    "deepseek_v3": MODELS["DeepSeek-V3"],
    "deepseek_v2": MODELS["DeepSeek-V2"],
}


@every_way
@pytest.mark.parametrize("case", GOLDEN)
def test_golden(way, device, case):
    stored = np.load(Path(__file__).parent / "golden" / "moe_topk.npz")
    data = {key.partition("__")[2]: torch.tensor(stored[key], device=device) for key in stored if f"{case}__" in key}
    with running(way):
        weights, ids = GOLDEN[case].route(data["logits"], data.get("bias"))
    assert ids.dtype == torch.int32
    assert ids.tolist() == data["ids"].tolist()
    torch.testing.assert_close(weights, data["weights"], atol=1e-6, rtol=0)


@every_way
@pytest.mark.parametrize(("model", "dtype"), [(model, DTYPES[n % 3]) for n, model in enumerate(MODELS)], ids=str)
def test_every_model(way, device, model, dtype):
    with running(way):
        assert_routes_rightly(MODELS[model], *MODELS[model].random_inputs(19, dtype, device))


@st.composite
def routers(draw):
    groups = draw(st.sampled_from([1, 1, 2, 3, 8, 40]))
    size, kept = draw(st.integers(2 if groups > 1 else 1, 1024 // groups)), draw(st.integers(1, groups))
    topk = draw(st.integers(1, min(12, size * kept)))
    scoring = draw(st.sampled_from(["softmax", "sigmoid"]))
    return Router(groups * size, topk, scoring, draw(st.booleans()), groups, kept, draw(st.sampled_from([1.0, 2.5])))


@every_way
@settings(max_examples=8)
@given(routers(), st.booleans(), st.sampled_from(DTYPES), st.integers(1, 5))
def test_any_router_with_many_ties(way, device, router, biased, dtype, tokens):
    """Few distinct logits and biases, so that merits are either equal or further apart than any rounding."""
    generator = torch.Generator().manual_seed(router.experts)
    logits = torch.randint(-9, 10, (tokens, router.experts), generator=generator) * 0.375 + 0.0625
    bias = torch.randint(-1, 1, (router.experts,), generator=generator).to(device) * 2.0 if biased else None
    with running(way):
        assert_routes_rightly(router, logits.to(device, dtype), bias)


# One expert; all chosen, which empties each lane; more turns than lanes; the most experts; lone experts as groups.
@every_way
@pytest.mark.parametrize(
    "router",
    [Router(1, 1), Router(5, 5), Router(33, 33), Router(1024, 3), Router(6, 2, groups=6, kept_groups=3)],
    ids=str,
)
def test_extreme_sizes(way, device, router):
    with running(way):
        assert_routes_rightly(router, *router.random_inputs(3, device=device))


@every_way
@pytest.mark.parametrize(
    "router", [Router(900, 8, "sigmoid", groups=3, kept_groups=2), Router(561, 8, groups=33, kept_groups=20)], ids=str
)
def test_groups_that_are_padded_to_2048_places(way, device, router):
    with running(way):
        assert_routes_rightly(router, *router.random_inputs(5, device=device))


@every_way
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_the_bias_steers_the_choice_and_leaves_the_weights_alone(way, device, scoring):
    logits = torch.tensor([[3.0, 2.0, -9.0, 1.0]], device=device)
    scores = logits.softmax(1) if scoring == "softmax" else logits.sigmoid()
    with running(way):
        weights, ids = moe.moe_fused_topk(logits, 2, False, torch.tensor([0, 0, 1000.0, 0], device=device), scoring)
    assert ids.tolist() == [[2, 0]]
    # (score + 1000) - 1000 would lose the small weight's digits.
    torch.testing.assert_close(weights, scores[:, [2, 0]], atol=0, rtol=1e-5)


@every_way
def test_merits_one_ulp_apart_are_told_apart(way, device):
    order = torch.randperm(256, generator=torch.Generator().manual_seed(0))
    bias = torch.empty(256).index_copy(0, order, 1.25 - torch.arange(256) * 2.0**-23)
    with running(way):
        _, ids = moe.moe_fused_topk(torch.zeros(1, 256, device=device), 8, True, bias.to(device), "sigmoid")
    assert ids.tolist() == [order[:8].tolist()]


@every_way
@pytest.mark.parametrize("gap", [10.0, 11.0, 11.1, 12.0, 60.0])
def test_choices_far_below_the_best_are_exact(way, device, gap):
    """The kernel's short keys reach a factor of 65,536, which is a gap of 11.09."""
    logits = torch.linspace(0, 0.01, 128).repeat(3, 1)
    logits[1, 77] = gap
    with running(way):
        assert_routes_rightly(Router(128, 8), logits.to(device), None)


@every_way
def test_choices_on_both_sides_of_zero(way, device):
    bias = torch.linspace(-3, -0.4, 60, device=device)
    with running(way):
        assert_routes_rightly(Router(60, 8, "sigmoid"), torch.zeros(1, 60, device=device), bias)


@every_way
@pytest.mark.parametrize(
    ("scoring", "logits", "ids", "weights"),
    [
        ("sigmoid", [0, 20, 30, INF, 25], [1, 2, 3], [1 / 3] * 3),  # All saturate to 1, and tie.
        ("softmax", [-400, -300, 0, -200, -INF], [2, 0, 1], [1, 0, 0]),  # All underflow to 0, and tie.
        ("sigmoid", [NAN, 0, NAN, -INF, 0], [1, 4, 0], [0.5, 0.5, 0]),
        ("sigmoid", [NAN] * 5, [0, 1, 2], [0] * 3),
        ("softmax", [1, 2, 3, NAN, 5], [0, 1, 2], [0] * 3),
        ("softmax", [1, 2, 3, INF, 5], [0, 1, 2], [0] * 3),
        ("softmax", [-INF] * 5, [0, 1, 2], [0] * 3),
        ("softmax", [-3e38, 3e38, 0, 3e38, 0], [1, 3, 0], [0.5, 0.5, 0]),
    ],
)
def test_scores_that_saturate_or_are_not_numbers(way, device, scoring, logits, ids, weights):
    with running(way):
        result = moe.moe_fused_topk(torch.tensor([logits], device=device).float(), 3, True, None, scoring)
    assert_same(result, (torch.tensor([weights]).float(), torch.tensor([ids]).int()))


@every_way
@pytest.mark.parametrize("model", ["Qwen1.5-MoE-A2.7B", "DeepSeek-V2", "DeepSeek-V3"])
@pytest.mark.parametrize("shifts", [[NAN], [-INF], [0, 0.5, NAN, INF, -INF, -INF, -INF]], ids=str)
def test_ids_are_distinct_and_in_range_for_any_input(way, device, model, shifts):
    router, generator = MODELS[model], torch.Generator().manual_seed(0)
    logits = torch.tensor([0, 1, NAN, INF, -INF])[torch.randint(5, (4, router.experts), generator=generator)]
    bias = torch.tensor(shifts)[torch.randint(len(shifts), (router.experts,), generator=generator)]
    with running(way):
        weights, ids = router.route(logits.to(device), bias.to(device))
    assert all(len(set(row) & set(range(router.experts))) == router.topk for row in ids.tolist())
    assert weights.isfinite().all()
    assert_same((weights, ids), router.route(logits, bias))


@every_way
@pytest.mark.parametrize(("bias", "ids"), [(None, [0, 1]), (-5.0, [3, 4])])
def test_a_group_counts_its_best_one_or_with_a_bias_its_best_two(way, device, bias, ids):
    """The second group's best comes twice. With the bias every merit is negative, so a dropped group cannot be 0."""
    logits = torch.tensor([[3.0, -2.0, -3.0, 1.0, 1.0, -9.0]], device=device)
    bias = bias and torch.full((6,), bias, device=device)
    with running(way):
        assert moe.grouped_topk(logits, logits, 2, True, 2, 1, "sigmoid", 1.0, bias)[1].tolist() == [ids]


@every_way
def test_padding_rows(way, device):
    logits, bias = MODELS["DeepSeek-V3"].random_inputs(5, device=device)
    expected = MODELS["DeepSeek-V3"].route(logits.cpu(), bias.cpu())
    is_padding = torch.tensor([0, 1, 0, 0, 1], dtype=torch.bool).repeat_interleave(2).to(device)[::2]
    expected[0][1::3], expected[1][1::3], logits[1] = 0, -1, NAN
    with running(way):
        assert_same(moe.grouped_topk(logits, logits, 8, True, 8, 4, "sigmoid", 2.5, bias, is_padding), expected)


@every_way
@pytest.mark.parametrize("indices_type", [torch.int32, torch.int64, torch.uint32], ids=str)
def test_padding_rows_without_groups(way, device, indices_type):
    logits, bias = Router(60, 3, "sigmoid").random_inputs(4, device=device)
    is_padding = torch.tensor([False, True, False, True], device=device)
    routers = [
        lambda **more: moe.fused_topk(logits, logits, 3, True, indices_type, **more)[:2],
        lambda **more: moe.fused_topk_bias(logits, logits, "sigmoid", bias, 3, True, indices_type, **more),
    ]
    for route in routers:
        with running(way):
            weights, ids = (each.cpu() for each in route(is_padding=is_padding))
            unmarked = [each.cpu() for each in route()]
        assert ids[1::2].tolist() == [[2**32 - 1 if indices_type == torch.uint32 else -1] * 3] * 2
        assert not weights[1::2].any()
        assert ids[::2].tolist() == unmarked[1][::2].tolist()
        assert torch.equal(weights[::2], unmarked[0][::2])


@every_way
@pytest.mark.parametrize("indices_type", [None, torch.int64, torch.uint32], ids=str)
def test_vllms_entry_points(way, device, indices_type):
    logits, bias = Router(60, 3, "sigmoid").random_inputs(4, torch.bfloat16, device)
    hidden, bias = torch.empty(4, 7, device=device), bias.bfloat16()
    with running(way):
        weights, ids, numbers = moe.fused_topk(hidden, logits, 3, True, indices_type)
        biased = moe.fused_topk_bias(hidden, logits, "softmax", bias, 3, True, indices_type, routed_scaling_factor=2)
    assert ids.dtype == biased[1].dtype == (indices_type or torch.int32)
    assert numbers.dtype == torch.int32
    assert numbers.tolist() == [[0, 4, 8], [1, 5, 9], [2, 6, 10], [3, 7, 11]]
    assert_same((weights, ids.cpu().int()), Router(60, 3).route(logits.cpu()))
    assert_same((biased[0], biased[1].cpu().int()), Router(60, 3, scale=2).route(logits.cpu(), bias.cpu()))


VIEWS = {
    "padded rows": lambda wide: wide[:5, :64],
    "misaligned": lambda wide: wide[1:6, 1:65],
    "every other column": lambda wide: wide[:5, :128:2],
    "transposed": lambda wide: wide[:64, :5].T,
    "one row repeated": lambda wide: wide[:1, :64].expand(5, 64),
}


@every_kernel
@pytest.mark.parametrize("view", VIEWS)
def test_views(way, device, view):
    wide, bias = Router(130, 4, "sigmoid").random_inputs(64, torch.bfloat16, device)
    with running(way):
        assert_routes_rightly(Router(64, 4, "sigmoid"), VIEWS[view](wide), bias[1:129:2])


@every_way
def test_no_tokens(way, device):
    logits = torch.empty(0, 60, device=device)
    with running(way):
        assert [result.shape for result in moe.fused_topk(logits, logits, 4, True)] == [(0, 4)] * 3


@every_way
def test_logits_that_require_gradients(way, device):
    logits, _ = Router(8, 2).random_inputs(2, device=device)
    with running(way):
        assert not moe.moe_fused_topk(logits.requires_grad_(), 2, True)[0].requires_grad


@every_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(
    "row",
    [
        [-0.0, 0.0, -1.0, -0.0, -1.0, 2.0],
        [-3.0, -2.0, -2.0, -5.0, -2.5, -3.0],
        [-900.0, 1.0, -500.0, -700.0, 0.0, -300.0],
        [1.0, math.nan, 2.0, 3.0, 4.0, 5.0],
        [1.0, -math.nan, 2.0, 3.0, 4.0, 5.0],
        [1.0, math.inf, 2.0, 3.0, 4.0, 5.0],
        [-math.inf, -math.inf, 2.0, -math.inf, 1.0, -math.inf],
        [-math.inf] * 6,
    ],
    ids=["zeros", "negative", "scores of 0", "NaN", "negative NaN", "inf", "few finite", "none finite"],
)
def test_16_bit_logits_are_ranked_as_their_scores_are(way, device, dtype, renormalize, row):
    logits = torch.tensor([row, [0.5, 1, 1, 3, -1, 2]], dtype=dtype, device=device)
    with running("reference"):
        expected = moe.fused_topk(logits, logits, 4, renormalize)
    with running(way):
        assert_same(moe.fused_topk(logits, logits, 4, renormalize), expected)
