"""Routing in plain torch, in fp32."""

import torch
from torch import Tensor

from kernellib.ops.moe._arguments import Options, Tensors


def best(values: Tensor, count: int) -> Tensor:
    """The places of each row's largest values, best first. Unlike `torch.topk`, it gives a tie to the lower place."""
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count]


def scores_and_merits(logits: Tensor, bias: Tensor | None, softmax: bool) -> tuple[Tensor, Tensor]:
    """A score becomes an expert's weight. Its merit, the score plus the bias, decides whether it is chosen."""
    scores = (logits.float().softmax(-1) if softmax else logits.float().sigmoid()).nan_to_num(0.0)
    return scores, scores if bias is None else _nan_last(scores + bias.float())


def group_merits(merits: Tensor, groups: int, biased: bool) -> Tensor:
    """The sum of a group's best two with a bias (DeepSeek-V3), and its best one without (V2)."""
    return _nan_last(merits.unflatten(1, (groups, -1)).topk(2 if biased else 1).values.sum(-1))


def choose(logits: Tensor, bias: Tensor | None, topk: int, options: Options) -> tuple[Tensor, Tensor]:
    scores, merits = scores_and_merits(logits, bias, options.softmax)
    candidates = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
    if options.kept_groups < options.groups:
        kept = best(group_merits(merits, options.groups, bias is not None), options.kept_groups).sort().values
        candidates = candidates.unflatten(1, (options.groups, -1)).take_along_dim(kept[:, :, None], 1).flatten(1)
    ids = candidates.gather(1, best(merits.gather(1, candidates), topk))
    weights = scores.gather(1, ids)
    if options.renormalize:
        total = weights.sum(1, keepdim=True)
        weights = weights / total.where(total > 0, 1.0)
    return weights * options.scale, ids


@torch.no_grad()
def route(call: Tensors, options: Options) -> None:
    tokens, topk = call.ids.shape
    weights, ids = choose(call.logits, call.bias, topk, options)
    if call.is_padding is not None:
        weights, ids = weights.masked_fill(call.is_padding[:, None], 0), ids.masked_fill(call.is_padding[:, None], -1)
    call.weights.copy_(weights)
    call.ids.copy_(ids)
    if call.token_expert_indices is not None:
        call.token_expert_indices.copy_(torch.arange(topk * tokens, device=ids.device).view(topk, tokens).T)


def _nan_last(merits: Tensor) -> Tensor:
    return merits.masked_fill(merits.isnan(), -torch.inf)
