"""The Triton that `torch.compile` generates for a model. `field.toml` gives it a real shape."""

import torch
from torch.nn import functional

from kernellib.survey.field.tensors import backward, data, indices, leaf


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


@torch.compile
def _decoder(ids: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, weights: dict[str, torch.Tensor]) -> torch.Tensor:
    """The embedding and one layer of a Llama."""
    x = functional.embedding(ids, weights["embedding"])
    normed = functional.rms_norm(x, x.shape[-1:], weights["attention_norm"])
    q, k, v = (
        functional.linear(normed, weights[name]).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2) for name in "qkv"
    )
    attended = functional.scaled_dot_product_attention(
        _rotate(q, cos, sin), _rotate(k, cos, sin), v, is_causal=True, enable_gqa=True
    )
    x = x + functional.linear(attended.transpose(1, 2).flatten(2), weights["output"])
    normed = functional.rms_norm(x, x.shape[-1:], weights["mlp_norm"])
    gated = functional.silu(functional.linear(normed, weights["gate"])) * functional.linear(normed, weights["up"])
    return x + functional.linear(gated, weights["down"])


def llama(tokens: int, vocabulary: int, hidden: int, width: int, kv_heads: int, head_dim: int) -> None:
    weights = {"embedding": leaf(vocabulary, hidden), "down": leaf(hidden, width)}
    for names, shape in (
        (("attention_norm", "mlp_norm"), (hidden,)),
        (("q", "output"), (hidden, hidden)),
        (("k", "v"), (kv_heads * head_dim, hidden)),
        (("gate", "up"), (width, hidden)),
    ):
        weights |= {name: leaf(*shape) for name in names}
    backward(_decoder(indices(vocabulary, 1, tokens), data(tokens, head_dim), data(tokens, head_dim), weights))
