"""fla's Triton kernels, forward and backward. `field.toml` gives each the shape of a model."""

import importlib
from typing import Any

import torch

from kernellib.survey.field.tensors import backward, data, indices, leaf


def _fla(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"fla.{module}"), name)


def _leaves(count: int, *shape: int) -> list[torch.Tensor]:
    return [leaf(*shape) for _ in range(count)]


def _wide(*shape: int) -> torch.Tensor:
    return leaf(*shape, dtype=torch.float32)


def gated_delta_rule(tokens: int, heads: int, value_heads: int, head_dim: int) -> None:
    q, k = _leaves(2, 1, tokens, heads, head_dim)
    v, decay, beta = leaf(1, tokens, value_heads, head_dim), _wide(1, tokens, value_heads), leaf(1, tokens, value_heads)
    backward(_fla("ops.gated_delta_rule.chunk_gated_delta_rule")(q, k, v, decay, beta, use_qk_l2norm_in_kernel=True))


def gated_delta_rule_decode(sequences: int, heads: int, value_heads: int, head_dim: int) -> None:
    q, k, v = (data(sequences, 1, count, head_dim) for count in (heads, heads, value_heads))
    _fla("ops.gated_delta_rule.fused_recurrent_gated_delta_rule")(
        q,
        k,
        v,
        g=data(sequences, 1, value_heads, dtype=torch.float32),
        beta=data(sequences, 1, value_heads),
        initial_state=data(sequences, value_heads, head_dim, head_dim, dtype=torch.float32),
        output_final_state=True,
    )


def kda(tokens: int, heads: int, head_dim: int) -> None:
    q, k, v = _leaves(3, 1, tokens, heads, head_dim)
    backward(_fla("ops.kda.chunk_kda")(q, k, v, _wide(1, tokens, heads, head_dim), leaf(1, tokens, heads)))


def kda_gate(tokens: int, heads: int, head_dim: int) -> None:
    gate = _fla("ops.kda.gate.fused_kda_gate")
    backward(gate(leaf(1, tokens, heads, head_dim), _wide(heads), _wide(heads * head_dim)))


def kda_decode(sequences: int, heads: int, head_dim: int) -> None:
    q, k, v, decay = (data(sequences, 1, heads, head_dim) for _ in range(4))
    state = data(sequences, heads, head_dim, head_dim, dtype=torch.float32)
    decode = _fla("ops.kda.fused_recurrent_kda")
    decode(q, k, v, decay, data(sequences, 1, heads), initial_state=state, output_final_state=True)


def recurrent_delta_rule(tokens: int, heads: int, head_dim: int) -> None:
    q, k, v = _leaves(3, 1, tokens, heads, head_dim)
    backward(_fla("ops.delta_rule.fused_recurrent_delta_rule")(q, k, v, leaf(1, tokens, heads)))


def gla(tokens: int, heads: int, key_dim: int, value_dim: int, form: str) -> None:
    q, k, decay = _leaves(3, 1, tokens, heads, key_dim)
    backward(_fla(f"ops.gla.{form}_gla")(q, k, leaf(1, tokens, heads, value_dim), decay))


def lightning_attention(tokens: int, heads: int, head_dim: int) -> None:
    q, k, v = _leaves(3, 1, tokens, heads, head_dim)
    backward(_fla("ops.lightning_attn.chunk_lightning_attn")(q, k, v, layer_idx=0, num_layers=80))


def hgrn(tokens: int, width: int, form: str) -> None:
    backward(_fla(f"ops.hgrn.{form}_hgrn")(*_leaves(2, 1, tokens, width)))


def recurrent_rwkv6(tokens: int, heads: int, head_dim: int) -> None:
    backward(_fla("ops.rwkv6.fused_recurrent_rwkv6")(*_leaves(4, 1, tokens, heads, head_dim), leaf(heads, head_dim)))


def rwkv7_decode(sequences: int, heads: int, head_dim: int) -> None:
    state = data(sequences, heads, head_dim, head_dim, dtype=torch.float32)
    inputs = (data(sequences, 1, heads, head_dim) for _ in range(6))
    _fla("ops.rwkv7.fused_recurrent_rwkv7")(*inputs, initial_state=state)


def rwkv7_mix(tokens: int, width: int) -> None:
    mix = _fla("ops.rwkv7.fused_addcmul.fused_addcmul_rwkv7")
    backward(mix(*_leaves(2, 1, tokens, width), *_leaves(6, 1, 1, width)))


def rwkv7_key_update(tokens: int, width: int) -> None:
    backward(_fla("ops.rwkv7.fused_k_update.fused_k_rwkv7")(*_leaves(2, 1, tokens, width), leaf(width)))


def token_shift(tokens: int, width: int) -> None:
    backward(_fla("modules.token_shift.token_shift")(leaf(1, tokens, width)))


def forgetting_attention(tokens: int, heads: int, head_dim: int) -> None:
    q, k, v = _leaves(3, 1, tokens, heads, head_dim)
    backward(_fla("ops.forgetting_attn.parallel_forgetting_attn")(q, k, v, _wide(1, tokens, heads)))


def mean_pooling(tokens: int, heads: int, head_dim: int) -> None:
    backward(_fla("ops.utils.pooling.mean_pooling")(leaf(1, tokens, heads, head_dim), 64))


def convolution(tokens: int, width: int) -> None:
    # Two sequences, packed end to end.
    starts = torch.tensor([0, tokens // 3, tokens], device="cuda")
    convolve = _fla("modules.causal_conv1d.ops.causal_conv1d")
    backward(convolve(leaf(1, tokens, width), leaf(width, 4), activation="silu", cu_seqlens=starts))


def convolution_decode(sequences: int, width: int) -> None:
    update = _fla("modules.causal_conv1d.ops.causal_conv1d_update")
    update(data(sequences, width), data(sequences, width, 4), weight=data(width, 4), activation="silu")


def rms_norm(tokens: int, width: int, heads: int = 1) -> None:
    backward(_fla("modules.norm.layernorm.rms_norm")(leaf(tokens, heads, width), leaf(width), None))


def gated_rms_norm(tokens: int, width: int, heads: int = 1) -> None:
    norm = _fla("modules.norm.fused_norm_gate.rms_norm_gated")
    backward(norm(*_leaves(2, tokens, heads, width), leaf(width), None))


def rotary(tokens: int, heads: int, head_dim: int) -> None:
    tables = data(tokens, head_dim // 2), data(tokens, head_dim // 2)
    backward(_fla("modules.rotary.rotary_embedding")(leaf(1, tokens, heads, head_dim), *tables))


def activation(tokens: int, width: int, name: str, n_inputs: int = 1) -> None:
    backward(_fla(f"modules.activations.{name}")(*_leaves(n_inputs, 1, tokens, width)))


def cross_entropy(tokens: int, vocabulary: int) -> None:
    loss = _fla("modules.fused_cross_entropy.ops.cross_entropy_loss")
    backward(loss(leaf(tokens, vocabulary), indices(vocabulary, tokens)))


def grpo(tokens: int, vocabulary: int, sequences: int) -> None:
    reference, advantages = data(sequences, tokens, dtype=torch.float32), data(sequences, dtype=torch.float32)
    logits, completions = leaf(sequences, tokens + 1, vocabulary), indices(vocabulary, sequences, tokens)
    backward(_fla("modules.grpo.fused_grpo_loss")(logits, reference, completions, advantages))
