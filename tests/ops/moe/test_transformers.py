"""Agreement with the routers of Hugging Face Transformers, at each model's published sizes."""

import pytest
import torch
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Config, DeepseekV3TopkRouter
from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralTopKRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeTopKRouter

from kernellib.incidents.moe.models import MODELS
from tests.ops.moe.calls import assert_same, every_way, running

HIDDEN = 128
THEIRS = {
    "Mixtral-8x7B": lambda: MixtralTopKRouter(MixtralConfig(hidden_size=HIDDEN)),
    "Qwen3-30B-A3B": lambda: Qwen3MoeTopKRouter(Qwen3MoeConfig(hidden_size=HIDDEN, norm_topk_prob=True)),
    "DeepSeek-V3": lambda: DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=HIDDEN)),
}


def by_id(weights, ids):
    """Transformers promises no order within a row."""
    ids, order = ids.long().sort()
    return weights.gather(1, order), ids


@every_way
@pytest.mark.parametrize("model", THEIRS)
@torch.no_grad()
def test_agrees_with_transformers(way, device, model):
    torch.manual_seed(0)
    theirs = THEIRS[model]()
    theirs.weight.normal_(std=theirs.hidden_dim**-0.5)
    bias = theirs.e_score_correction_bias.normal_(std=0.1).to(device) if MODELS[model].biased else None
    logits, *expected = theirs(torch.randn(64, theirs.hidden_dim))
    with running(way):
        assert_same(by_id(*MODELS[model].route(logits.to(device), bias)), by_id(*expected))
