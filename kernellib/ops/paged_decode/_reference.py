"""Paged decode in plain torch, one request at a time. It knows nothing of the schedule."""

import math

import torch
from torch import Tensor

from kernellib.ops._precision import in_full_precision
from kernellib.ops.paged_decode._arguments import Options, Tensors, token_major


def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float, soft_cap: float) -> tuple[Tensor, Tensor]:
    """One request: query [Hq, D], keys and values [tokens, Hk, D]. Gives the output and the log-sum-exp in base 2."""
    groups = query.unflatten(0, (keys.shape[1], -1))
    scores = scale * torch.einsum("kgd,tkd->kgt", groups, keys)
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    output = torch.einsum("kgt,tkd->kgd", scores.softmax(-1), values)
    return output.flatten(0, 1), scores.logsumexp(-1).flatten() / math.log(2)


@in_full_precision
def decode(call: Tensors, options: Options) -> None:
    caches = [token_major(cache, options.layout) for cache in (call.keys, call.values)]
    output: Tensor | float
    lse: Tensor | float
    for request, (pages_at, first, end) in enumerate(call.spans.tolist()):
        tokens = torch.arange(first, end, device=call.q.device)
        pages = call.indices[pages_at + tokens // options.page_size].long()
        if (pages >= len(call.keys)).any():
            output, lse = math.nan, math.nan
        elif first == end or (pages < 0).any():
            output, lse = 0.0, -math.inf
        else:
            keys, values = (cache[pages, tokens % options.page_size].float() for cache in caches)
            values *= options.value_scale
            output, lse = attend(call.q[request].float(), keys, values, options.scale, options.soft_cap)
        call.out[request] = output
        if call.lse is not None:
            call.lse[request] = lse
