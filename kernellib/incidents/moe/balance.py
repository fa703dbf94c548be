"""What a router's bias is for: made-up logits in which some experts are popular, and a bias that evens out the load."""

import torch
from torch import Tensor

from kernellib.ops import moe

POPULARITY = 0.35  # The spread of the experts' mean logits. A token's own spread is 1.
TRAINING_STEPS = 40


def batches(tokens: int, experts: int) -> tuple[Tensor, Tensor]:
    """Two batches with the same popular experts: one to learn a bias on, and one to route."""
    if tokens < 1:
        raise ValueError(f"tokens is {tokens}; expected at least 1")
    generator = torch.Generator().manual_seed(0)
    popularity = POPULARITY * torch.randn(experts, generator=generator)
    training, serving = torch.randn(2, tokens, experts, generator=generator) + popularity
    return training, serving


def load(ids: Tensor, experts: int) -> Tensor:
    """Each expert's tokens, over an even share."""
    return ids.flatten().bincount(minlength=experts) * experts / ids.numel()


def learn_bias(logits: Tensor, topk: int) -> Tensor:
    """For softmax scores. Each step lowers the bias of the busy experts and raises the others', by less each time."""
    experts = logits.shape[1]
    bias = torch.zeros(experts)
    for step in range(TRAINING_STEPS):
        _, ids = moe.moe_fused_topk(logits, topk, True, bias)
        bias -= 0.9**step * 0.5 / experts * (load(ids, experts) - 1).sign()
    return bias


def share_rerouted(ids: Tensor, other_ids: Tensor) -> float:
    """The share of tokens whose sets of experts differ."""
    return float((ids.sort().values != other_ids.sort().values).any(1).float().mean())
