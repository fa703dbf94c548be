"""Liger's Triton kernels, forward and backward. `field.toml` gives each the shape of a model."""

import importlib
from typing import Any

import torch

from kernellib.survey.field.tensors import backward, data, indices, leaf

EPS = 1e-6


def _train(module: str, function: str, *arguments: Any) -> None:
    backward(getattr(importlib.import_module(f"liger_kernel.ops.{module}"), function).apply(*arguments))


def swiglu(tokens: int, width: int) -> None:
    _train("swiglu", "LigerSiLUMulFunction", leaf(1, tokens, width), leaf(1, tokens, width))


def fused_gate_up(tokens: int, width: int) -> None:
    _train("swiglu", "LigerFusedGateUpSiLUMulFunction", leaf(tokens, 2 * width))


def geglu(tokens: int, width: int) -> None:
    _train("geglu", "LigerGELUMulFunction", leaf(1, tokens, width), leaf(1, tokens, width))


def relu_squared(tokens: int, width: int) -> None:
    _train("relu_squared", "LigerReLUSquaredFunction", leaf(1, tokens, width))


def mlp(tokens: int, hidden: int, width: int) -> None:
    weights = leaf(width, hidden), leaf(width, hidden), leaf(hidden, width)
    _train("mlp", "LigerMLPFunction", leaf(1, tokens, hidden), *weights)


def rms_norm(tokens: int, width: int, heads: int = 1) -> None:
    _train("rms_norm", "LigerRMSNormFunction", leaf(tokens, heads, width), leaf(width), EPS)


def add_rms_norm(tokens: int, width: int) -> None:
    inputs = leaf(1, tokens, width), leaf(1, tokens, width)
    _train("fused_add_rms_norm", "LigerFusedAddRMSNormFunction", *inputs, leaf(width), EPS)


def modulated_rms_norm(tokens: int, width: int) -> None:
    modulation = leaf(1, width), leaf(1, width)
    _train("modulated_rms_norm", "LigerModulatedRMSNormFunction", leaf(1, tokens, width), leaf(width), *modulation, EPS)


def layer_norm(tokens: int, width: int) -> None:
    _train("layer_norm", "LigerLayerNormFunction", leaf(1, tokens, width), leaf(width), leaf(width), EPS)


def group_norm(images: int, channels: int, side: int, groups: int) -> None:
    pictures = leaf(images, channels, side, side)
    _train("group_norm", "LigerGroupNormFunction", pictures, leaf(channels), leaf(channels), channels, groups, EPS)


def poly_norm(tokens: int, width: int) -> None:
    _train("poly_norm", "LigerPolyNormFunction", leaf(1, tokens, width), leaf(3), leaf())


def dynamic_tanh(tokens: int, width: int) -> None:
    _train("dyt", "LigerDyTFunction", leaf(1, tokens, width), leaf(1), leaf(width), leaf(width))


def attention_residuals(tokens: int, width: int, blocks: int) -> None:
    _train("attn_res", "LigerAttnResFunction", leaf(blocks, 1, tokens, width), leaf(width), leaf(width), EPS)


def hyper_connections(sequences: int, tokens: int, width: int, streams: int) -> None:
    from liger_kernel.transformers import functional

    x = leaf(sequences, tokens, streams, width)
    shapes = (streams,), (streams,), (streams, streams)
    before, after, mixing = (leaf(sequences, tokens, *shape, dtype=torch.float32) for shape in shapes)
    backward(functional.liger_mhc_post_res(x, functional.liger_mhc_pre(x, before), after, mixing))


def _heads_first(tokens: int, heads: int, kv_heads: int, head_dim: int) -> list[torch.Tensor]:
    """Queries and keys as transformers hands them over."""
    return [leaf(1, tokens, count, head_dim).transpose(1, 2) for count in (heads, kv_heads)]


def rope(tokens: int, heads: int, kv_heads: int, head_dim: int) -> None:
    tables = data(1, tokens, head_dim), data(1, tokens, head_dim)
    _train("rope", "LigerRopeFunction", *_heads_first(tokens, heads, kv_heads, head_dim), *tables)


def strided_rope(tokens: int, heads: int, kv_heads: int, head_dim: int) -> None:
    q, k, _ = leaf(tokens, 1, heads + 2 * kv_heads, head_dim).split([heads, kv_heads, kv_heads], dim=2)
    tables = (data(tokens, head_dim, dtype=torch.float32) for _ in range(2))
    _train("rope", "LigerStridedRopeFunction", q, k, *tables)


def multimodal_rope(tokens: int, heads: int, kv_heads: int) -> None:
    tables = data(3, 1, tokens, 128), data(3, 1, tokens, 128)
    q, k = _heads_first(tokens, heads, kv_heads, 128)
    _train("qwen2vl_mrope", "LigerQwen2VLMRopeFunction", q, k, *tables, [16, 24, 24])


def complex_rope(tokens: int, heads: int, kv_heads: int, head_dim: int) -> None:
    q, k = (leaf(1, tokens, count, head_dim) for count in (heads, kv_heads))
    _train("llama4_rope", "LigerLlama4RopeFunction", q, k, data(tokens, head_dim // 2, dtype=torch.complex64))


def softmax(tokens: int, vocabulary: int) -> None:
    _train("softmax", "LigerSoftmaxFunction", leaf(tokens, vocabulary))


def sparsemax(tokens: int, vocabulary: int) -> None:
    _train("sparsemax", "LigerSparsemaxFunction", leaf(tokens, vocabulary), -1)


def cross_entropy(tokens: int, vocabulary: int) -> None:
    _train("cross_entropy", "LigerCrossEntropyFunction", leaf(tokens, vocabulary), indices(vocabulary, tokens), None)


def _two_distributions(tokens: int, vocabulary: int) -> tuple[torch.Tensor, torch.Tensor]:
    return leaf(tokens, vocabulary), data(tokens, vocabulary)


def kl_divergence(tokens: int, vocabulary: int) -> None:
    _train("kl_div", "LigerKLDivLossFunction", *_two_distributions(tokens, vocabulary))


def jensen_shannon(tokens: int, vocabulary: int) -> None:
    _train("jsd", "LigerJSDFunction", *_two_distributions(tokens, vocabulary))


def total_variation(tokens: int, vocabulary: int) -> None:
    _train("tvd", "LigerTVDLossFunction", *_two_distributions(tokens, vocabulary))


def distillation(tokens: int, vocabulary: int) -> None:
    logits = _two_distributions(tokens, vocabulary)
    _train("fused_ce_tvd", "LigerFusedCETVDFunction", *logits, indices(vocabulary, tokens))


def grpo(tokens: int, vocabulary: int, sequences: int) -> None:
    from liger_kernel.transformers.grpo_loss import triton_grpo_loss

    old, reference = (data(sequences, tokens, dtype=torch.float32) for _ in range(2))
    completions, advantages = indices(vocabulary, sequences, tokens), data(sequences, dtype=torch.float32)
    backward(triton_grpo_loss(leaf(sequences, tokens + 1, vocabulary), old, reference, completions, advantages))


def embedding(tokens: int, vocabulary: int, width: int) -> None:
    _train("experimental.embedding", "LigerEmbeddingFunction", leaf(vocabulary, width), indices(vocabulary, tokens))


def multi_token_attention(tokens: int, heads: int) -> None:
    scores, filters = leaf(1, heads, tokens, tokens), leaf(heads, 1, 5, 11)
    _train("multi_token_attention", "LigerMultiTokenAttentionFunction", scores, filters, None, 1, (2, 5), 1, heads)


def neighborhood_attention(images: int, heads: int, tokens: int, head_dim: int) -> None:
    q, k, v = (leaf(images, heads, tokens, head_dim) for _ in range(3))
    _train("fused_neighborhood_attention", "LigerFusedNeighborhoodAttentionFunction", q, k, v)


def experts(tokens: int, hidden: int, width: int, n_experts: int, top_k: int) -> None:
    # The kernels sort tokens by expert, so the routing is exact: each token takes the next experts in turn.
    chosen = (torch.arange(tokens * top_k, device="cuda") % n_experts).view(tokens, top_k).int()
    weights = leaf(n_experts, 2 * width, hidden), leaf(n_experts, hidden, width)
    _train("fused_moe", "LigerFusedMoEFunction", leaf(tokens, hidden), *weights, chosen, leaf(tokens, top_k))
