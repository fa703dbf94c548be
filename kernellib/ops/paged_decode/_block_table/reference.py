"""Attention from a block table in plain torch, one request at a time."""

import math

import torch
from torch import Tensor

from kernellib.ops._precision import in_full_precision
from kernellib.ops.paged_decode._block_table.arguments import TableOptions, first_token, query_offsets
from kernellib.ops.paged_decode._cute.coverage import Call


def attend_with_mask(
    query: Tensor, keys: Tensor, values: Tensor, seen: Tensor, sinks: Tensor, options: TableOptions
) -> tuple[Tensor, Tensor]:
    """Query [Q, Hk, group, D], keys and values [tokens, Hk, D], seen [Q, tokens] and sinks [Hk, group].

    Gives the output and the natural log-sum-exp. A sink is a score that has no value.
    """
    scores = options.scale * torch.einsum("qkgd,tkd->qkgt", query, keys)
    if options.soft_cap:
        scores = options.soft_cap * torch.tanh(scores / options.soft_cap)
    scores = scores.masked_fill(~seen[:, None, None], -math.inf)
    scores = torch.cat([scores, sinks.expand(scores.shape[:-1])[..., None]], -1)
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1)[..., :-1].masked_fill(lse[..., None] == -math.inf, 0)
    return torch.einsum("qkgt,tkd->qkgd", weights, values), lse


def _decode_request(call: Call, options: TableOptions, request: int, rows: slice, length: int) -> tuple[Tensor, Tensor]:
    (n_pages, page_size, kv_heads, _), device = call.keys.shape, call.q.device
    queries = rows.stop - rows.start
    tokens = torch.arange(first_token(length, queries, options.window_left), length, device=device)
    pages = call.table[request, tokens // page_size].long()
    if (pages >= n_pages).any():
        return torch.tensor(math.nan), torch.tensor(math.nan)
    if (pages < 0).any():
        return torch.tensor(0.0), torch.tensor(-math.inf)

    def descale(scales: Tensor | None) -> Tensor | float:
        return 1.0 if scales is None else scales[request, :, None]

    def gather(cache: Tensor) -> Tensor:
        # torch cannot index FP8 on every device.
        return cache.view(torch.uint8 if cache.itemsize == 1 else cache.dtype)[pages, tokens % page_size]

    query = call.q[rows].float().unflatten(1, (kv_heads, -1)).transpose(1, 2) * descale(call.q_descale)
    keys = gather(call.keys).view(call.keys.dtype).float() * descale(call.k_descale)
    values = gather(call.values).view(call.values.dtype).float() * descale(call.v_descale)
    behind = torch.arange(length - queries, length, device=device)[:, None] - tokens
    seen = ((behind >= 0) | (not options.causal)) & ((behind <= options.window_left) | (options.window_left < 0))
    sinks = torch.tensor(-math.inf, device=device) if call.sinks is None else call.sinks.float().view(kv_heads, -1)
    output, lse = attend_with_mask(query.transpose(1, 2), keys, values, seen, sinks, options)
    return output.flatten(1, 2), lse.flatten(1, 2)


@in_full_precision
def decode_from_table(call: Call, options: TableOptions) -> None:
    offsets, capacity = query_offsets(call, options), call.table.shape[1] * call.keys.shape[1]
    for request, (length, start, end) in enumerate(zip(call.lengths.tolist(), offsets, offsets[1:], strict=False)):
        first_row = min(max(start, 0), len(call.q))
        rows = slice(first_row, max(first_row, min(end, len(call.q), first_row + options.query_tokens)))
        if length > capacity or rows != slice(start, end):
            output = lse = torch.tensor(math.nan)
        else:
            output, lse = _decode_request(call, options, request, rows, max(length, 0))
        call.out[rows] = output
        if call.lse is not None:
            call.lse[rows] = lse
