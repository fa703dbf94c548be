"""Inputs that both engines' tests use, and attention in torch for the FlashAttention that needs a GPU."""

import torch

HEADS, SIZE = 2, 16


def gdn_inputs(tokens):
    """In fp16, since Triton's interpreter has no bf16. The pool has a padded slot stride, as the engines' have."""
    torch.manual_seed(0)
    q, k = torch.randn(2, 1, tokens, 1, SIZE).half()
    a, b = torch.randn(tokens, 2 * HEADS).half().chunk(2, 1)
    gates = {"a": a, "b": b, "A_log": torch.randn(HEADS) - 2, "dt_bias": torch.randn(HEADS)}
    pool = torch.randn(10, HEADS + 1, SIZE, SIZE)[:, :HEADS]
    return {"q": q, "k": k, "v": torch.randn(1, tokens, HEADS, SIZE).half()}, gates, pool


def packed(vectors):
    return torch.cat([each[0].flatten(1) for each in vectors.values()], 1)


def changed_slots(pool, before):
    return (pool != before).flatten(1).any(1).nonzero()[:, 0].tolist()


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def causal_attention(q, keys, values, table, lengths, offsets, scale, out):
    out = torch.zeros_like(q) if out is None else out
    for pages, length, start, end in zip(table.long(), lengths.tolist(), offsets, offsets[1:], strict=False):
        if end > start:
            k, v = (cache[pages].flatten(0, 1)[:length] for cache in (keys, values))
            mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - int(end - start))
            heads_first = (each.float().transpose(0, 1) for each in (q[start:end], k, v))
            attend = torch.nn.functional.scaled_dot_product_attention
            out[start:end] = attend(*heads_first, mask, scale=scale, enable_gqa=True).transpose(0, 1)
    return out


def peaked_logits(rows, vocabulary=300):
    return 2 * torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(0))
