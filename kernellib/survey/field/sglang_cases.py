"""Triton kernels of SGLang, through its own wrappers. `field.toml` gives each the shape of a model.

Indices have the types that the engine's scheduler and attention back ends give them.
"""

import itertools

import torch

from kernellib.survey.field.tensors import data, indices, integers

_LENGTHS = (1, 17, 100, 1000, 2048, 3000, 4095, 4096)
_BATCH = len(_LENGTHS)


def _floats(*shape: int) -> torch.Tensor:
    return data(*shape, dtype=torch.float32)


def _starts(*lengths: int) -> torch.Tensor:
    return integers(*itertools.accumulate(lengths, initial=0))


def decode_attention(slots: int, heads: int, kv_heads: int, head_dim: int) -> None:
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

    n_splits = 8
    decode_attention_fwd(
        data(_BATCH, heads, head_dim),
        data(slots, kv_heads, head_dim),
        data(slots, kv_heads, head_dim),
        data(_BATCH, heads, head_dim),
        _starts(*_LENGTHS),
        indices(slots, sum(_LENGTHS)),
        _floats(_BATCH, heads, n_splits, head_dim),
        _floats(_BATCH, heads, n_splits),
        integers(*[n_splits] * _BATCH),
        n_splits,
        sm_scale=0.1,
        k_scale=1.0,
        v_scale=1.0,
    )


def extend_attention(slots: int, heads: int, kv_heads: int, head_dim: int) -> None:
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

    new, cached = (300, 1), (1000, 77)
    q, k, v, output = (data(sum(new), count, head_dim) for count in (heads, kv_heads, kv_heads, heads))
    keys, values = data(slots, kv_heads, head_dim), data(slots, kv_heads, head_dim)
    places = (_starts(*new).long(), _starts(*cached), indices(slots, sum(cached)))
    extend_attention_fwd(q, k, v, output, keys, values, *places, None, True, None, max(new), 1.0, 1.0)


def merge_attention(tokens: int, heads: int, head_dim: int) -> None:
    from sglang.kernels.ops.attention.merge_state import merge_state_triton

    prefix, suffix = data(tokens, heads, head_dim), data(tokens, heads, head_dim)
    merge_state_triton(prefix, _floats(tokens, heads), suffix, _floats(tokens, heads))


def latent_cache(slots: int, latent_dim: int, rope_dim: int) -> None:
    from sglang.kernels.ops.kvcache import mla_buffer

    cache, places = data(slots, 1, latent_dim + rope_dim, dtype=torch.float8_e4m3fn), indices(slots, _BATCH)
    parts = (data(_BATCH, 1, latent_dim), data(_BATCH, 1, rope_dim))
    mla_buffer.get_mla_kv_buffer_triton(cache, places, *parts)
    mla_buffer.set_mla_kv_buffer_triton_fp8_quant(cache, places, *parts, cache.dtype)


def grok_layer(tokens: int, hidden: int, width: int, experts: int) -> None:
    from sglang.kernels.ops.activation.gelu_and_mul_triton import gelu_and_mul_triton
    from sglang.kernels.ops.layernorm import fused_rmsnorm
    from sglang.kernels.ops.moe.router import fused_moe_router_cudacore

    weight = data(hidden)
    fused_rmsnorm.fused_rmsnorm(data(tokens, hidden), weight, 1e-5)
    fused_rmsnorm.fused_dual_residual_rmsnorm(data(tokens, hidden), data(tokens, hidden), weight, weight, 1e-5)
    fused_moe_router_cudacore(data(tokens, hidden), data(experts, hidden), topk=2, moe_softcapping=30.0)
    gelu_and_mul_triton(data(tokens, 2 * width))


def gemma_norms(tokens: int, hidden: int, heads: int, kv_heads: int, head_dim: int) -> None:
    from sglang.kernels.ops.layernorm import gemma4_fused_ops as fused

    x, weight, scalar = data(tokens, hidden), data(hidden), data(1)
    fused.gemma_rmsnorm_residual_scalar(x, weight, x, scalar)
    fused.gemma_dual_rmsnorm_residual_scalar(x, weight, x, weight, weight, x, scalar)
    widths = [count * head_dim for count in (heads, kv_heads, kv_heads)]
    q, k, v = data(tokens, sum(widths)).split(widths, dim=1)
    fused.gemma_qkv_rmsnorm(q, k, v, data(head_dim), data(head_dim), heads, kv_heads, head_dim)


def gates(tokens: int, hidden: int, width: int, value_heads: int) -> None:
    from sglang.kernels.ops.attention.linear.fused_gdn_gating import fused_gdn_gating
    from sglang.kernels.ops.elementwise import elementwise

    elementwise.fused_sigmoid_mul(data(tokens, width), data(tokens, width))
    elementwise.sigmoid_gate_mul_broadcast(data(tokens, hidden), data(tokens, 1))
    fused_gdn_gating(_floats(value_heads), data(tokens, value_heads), data(tokens, value_heads), data(value_heads))


def quantisation(tokens: int, hidden: int) -> None:
    from sglang.kernels.ops.quantization import act_quant_triton, fp8_kernel, int8_kernel

    x = data(tokens, hidden)
    int8_kernel.per_token_quant_int8(x)
    int8_kernel.per_token_group_quant_int8(x, 128)
    act_quant_triton.act_quant(x)
    fp8_kernel.static_quant_fp8(x, _floats(1))


def logit_processors(rows: int, vocabulary: int) -> None:
    from sglang.kernels.ops.activation.softcap import softcap_inplace_logits
    from sglang.kernels.ops.grammar.bitmask_ops import apply_token_bitmask_inplace_triton

    logits = _floats(rows, vocabulary)
    softcap_inplace_logits(logits, 30.0)
    any_bits = torch.randint(-(2**31), 2**31, (rows, -(-vocabulary // 32)), dtype=torch.int32, device="cuda")
    apply_token_bitmask_inplace_triton(logits, any_bits)


def expert_sum(tokens: int, hidden: int, top_k: int, experts: int) -> None:
    from sglang.kernels.ops.moe import fused_moe_triton_kernels as moe

    chosen = indices(experts, tokens, top_k, dtype=torch.int32)
    moe.fused_append_shared_experts(chosen, _floats(tokens, top_k), 1, 1.0, N=experts)
    moe.moe_sum_reduce_triton(data(tokens, top_k + 1, hidden), data(tokens, hidden), 2.5)
