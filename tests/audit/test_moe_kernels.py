"""The routing kernel is proved clean past 2**31 logits, whatever the tensors hold."""

import pytest
import torch

from kernellib.incidents.moe.models import MODELS, Router
from kernellib.ops import moe


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


# One thread for a row; a masked tail; two turns for a lane; padded groups; a bias with groups; a warp for a row.
@pytest.mark.parametrize(
    "model", ["Mixtral-8x7B", "Qwen1.5-MoE-A2.7B", "Qwen3-30B-A3B", "DeepSeek-V2", "DeepSeek-V3", "Qwen3-Next-80B-A3B"]
)
def test_a_small_batch_and_one_past_32_bit_offsets(run_case, model):
    def case(router=MODELS[model]):
        bias = empty(router.experts, dtype=torch.float32) if router.biased else None
        for tokens in (129, 2**32 // router.experts + 1):
            router.route(empty(tokens, router.experts), bias)

    assert len(run_case(case).launches) == 2


def test_a_row_that_takes_two_warps(run_case):
    def case():
        Router(900, 2, groups=3, kept_groups=2).route(empty(2**32 // 900 + 1, 900))

    assert len(run_case(case).launches) == 1


def test_every_optional_tensor_and_a_transposed_view(run_case):
    def case(tokens=2**25 + 1):
        logits, is_padding = empty(64, tokens, dtype=torch.float32).T, empty(tokens, dtype=torch.bool)
        moe.fused_topk(logits, logits, 4, True, torch.int64)
        moe.grouped_topk(logits, logits, 4, True, 4, 2, "softmax", 1.0, empty(128)[::2], is_padding)

    assert len(run_case(case).launches) == 2
