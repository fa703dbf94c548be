"""CuTe DSL kernels of quack and FlashInfer. `field.toml` gives each the shape of a model."""

import os

import torch

from kernellib.survey.field.tensors import backward, data, indices, leaf

# A kernel from a library's own cache comes without its PTX.
os.environ["QUACK_CACHE_ENABLED"] = "0"
os.environ["FLASHINFER_CUTE_DSL_DISABLE_CACHE"] = "1"


def quack_rms_norm(tokens: int, width: int) -> None:
    import quack

    backward(quack.rmsnorm(leaf(tokens, width), leaf(width)))


def quack_softmax(tokens: int, vocabulary: int) -> None:
    import quack

    backward(quack.softmax(leaf(tokens, vocabulary)))


def quack_cross_entropy(tokens: int, vocabulary: int) -> None:
    import quack

    backward(quack.cross_entropy(leaf(tokens, vocabulary), indices(vocabulary, tokens)))


def flashinfer_rms_norm(tokens: int, width: int) -> None:
    from flashinfer import norm

    norm.rmsnorm(data(tokens, width), data(width))


def flashinfer_add_rms_norm(tokens: int, width: int) -> None:
    from flashinfer import norm

    norm.fused_add_rmsnorm(data(tokens, width), data(tokens, width), data(width))


def flashinfer_gdn_decode(slots: int, heads: int, value_heads: int, head_dim: int) -> None:
    from flashinfer.gdn_decode import gated_delta_rule_decode_pretranspose

    batch = 8
    q, k, v = (data(batch, 1, count, head_dim) for count in (heads, heads, value_heads))
    gated_delta_rule_decode_pretranspose(
        q,
        k,
        v,
        state=None,
        A_log=data(value_heads, dtype=torch.float32),
        a=data(batch, 1, value_heads),
        dt_bias=data(value_heads, dtype=torch.float32),
        b=data(batch, 1, value_heads),
        initial_state=data(slots, value_heads, head_dim, head_dim, dtype=torch.float32),
        initial_state_indices=indices(slots, batch, dtype=torch.int32),
    )
