import numpy as np
import pytest
import torch

import kernellib
from kernellib.ops import moe

LOGITS = torch.zeros(4, 12)


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gating_output": None}, "gating_output is None"),
        ({"gating_output": torch.zeros(4)}, r"gating_output has shape \[4\]; expected \[N, E\]"),
        ({"gating_output": torch.zeros(4, 0)}, "1 <= E <= 1024"),
        ({"gating_output": torch.zeros(4, 1026)}, "1 <= E <= 1024"),
        ({"gating_output": LOGITS.double()}, "gating_output has dtype torch.float64"),
        ({"gating_output": LOGITS.to("meta")}, "expected a CUDA device or the CPU"),
        ({"hidden_states": torch.zeros(5, 2)}, r"hidden_states has shape \[5, 2\]"),
        ({"topk": 0}, "topk is 0"),
        ({"topk": 2.0}, "topk is 2.0"),
        ({"topk": True}, "topk is True"),
        ({"num_expert_group": True}, "num_expert_group is True"),
        ({"topk_group": True}, "topk_group is True"),
        ({"topk": 9}, "topk is 9; expected a whole number from 1 to 8"),
        ({"renormalize": "no"}, "renormalize is 'no'"),
        ({"num_expert_group": 0}, "num_expert_group is 0"),
        ({"num_expert_group": 5}, "expected a divisor of the 12 experts"),
        ({"topk_group": 4}, "topk_group is 4"),
        ({"scoring_func": "sqrtsoftplus"}, "scoring_func is 'sqrtsoftplus'"),
        ({"routed_scaling_factor": torch.ones(())}, "routed_scaling_factor is a Tensor"),
        ({"e_score_correction_bias": torch.zeros(11)}, r"e_score_correction_bias has shape \[11\]; expected \[E=12\]"),
        ({"e_score_correction_bias": [0.0] * 12}, "e_score_correction_bias is a list"),
        ({"e_score_correction_bias": torch.zeros(12, device="meta")}, "e_score_correction_bias is on meta"),
        ({"e_score_correction_bias": torch.zeros(12), "num_expert_group": 12}, "one expert a group"),
        ({"is_padding": torch.zeros(4)}, "is_padding has dtype torch.float32"),
        ({"is_padding": torch.zeros(3).bool()}, r"is_padding has shape \[3\]"),
    ],
)
def test_bad_arguments(backend, changes, message):
    good = {"hidden_states": LOGITS, "gating_output": LOGITS, "topk": 2, "renormalize": True}
    with kernellib.backend(backend), pytest.raises(ValueError, match=message):
        moe.grouped_topk(**good | {"num_expert_group": 3, "topk_group": 2} | changes)


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_numpy_scalars(backend):
    logits = torch.zeros(1, 256)
    logits[0, [3, 130, 140]] = torch.tensor([1.0, 2.0, 2.0])
    with kernellib.backend(backend):
        weights, ids = moe.grouped_topk(
            logits, logits, np.int64(2), np.True_, np.int8(2), np.int32(1), routed_scaling_factor=np.float32(3)
        )
    assert ids.tolist() == [[130, 140]]
    torch.testing.assert_close(weights, torch.full((1, 2), 1.5))


def test_an_error_uses_the_callers_name_for_the_bias():
    with pytest.raises(ValueError, match=r"^correction_bias has dtype torch\.int64"):
        moe.moe_fused_topk(LOGITS, 2, True, torch.zeros(12).long())


@pytest.mark.parametrize("option", [{"hash_indices_table": LOGITS}, {"bias_vl": LOGITS}, {"image_sentinel_lo": 7}])
def test_options_that_we_lack(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} is not supported"):
        moe.fused_topk_bias(LOGITS, LOGITS, "sigmoid", LOGITS[0], 2, True, **option)


def test_an_unknown_type_of_ids():
    with pytest.raises(ValueError, match=r"indices_type is torch\.int16"):
        moe.fused_topk(LOGITS, LOGITS, 2, True, torch.int16)


def test_more_choices_than_int32_can_number():
    logits = LOGITS[:1].expand(2**28 + 1, 12)
    with pytest.raises(ValueError, match="expected at most 268,435,456"):
        moe.fused_topk(logits, logits, 8, True)


def test_there_is_no_cute_kernel():
    with kernellib.backend("cute"), pytest.raises(ValueError, match="'cute' back end"):
        moe.moe_fused_topk(LOGITS, 2, True)
