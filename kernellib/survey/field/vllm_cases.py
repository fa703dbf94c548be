"""Triton kernels of vLLM, through its own wrappers. `field.toml` gives each the shape of a model.

Indices have the types that the engine's model runner gives them.
"""

import torch

from kernellib.survey.field.tensors import data, indices, integers

FP8 = torch.float8_e4m3fn
_PAGE, _BATCH, _CONTEXT = 16, 8, 4096
# The most requests that the engine keeps sampling state for, by default.
_REQUESTS = 1024


def _floats(*shape: int) -> torch.Tensor:
    return data(*shape, dtype=torch.float32)


def merge_attention(tokens: int, heads: int, head_dim: int) -> None:
    from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

    output, prefix, suffix = (data(tokens, heads, head_dim) for _ in range(3))
    merge_attn_states(output, prefix, _floats(heads, tokens), suffix, _floats(heads, tokens), _floats(heads, tokens))


def cache_store(pages: int, kv_heads: int, head_dim: int) -> None:
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

    keys, values = data(pages, 2, _PAGE, kv_heads, head_dim).unbind(1)
    key, value, scale = data(_BATCH, kv_heads, head_dim), data(_BATCH, kv_heads, head_dim), _floats(1)
    triton_reshape_and_cache_flash(key, value, keys, values, indices(pages * _PAGE, _BATCH), "auto", scale, scale)


def latent_decode(pages: int, heads: int, latent_dim: int, rope_dim: int) -> None:
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    n_splits, cache = 4, data(pages, _PAGE, 1, latent_dim + rope_dim)
    decode_attention_fwd(
        data(_BATCH, heads, latent_dim + rope_dim),
        cache,
        cache[..., :latent_dim],
        data(_BATCH, heads, latent_dim),
        data(_BATCH, heads),
        indices(pages, _BATCH, _CONTEXT // _PAGE, dtype=torch.int32),
        integers(1, 17, 100, 1000, 2048, 3000, _CONTEXT - 1, _CONTEXT),
        _floats(_BATCH, heads, n_splits, latent_dim + 1),
        n_splits,
        sm_scale=0.1,
        page_size=_PAGE,
        is_mla=True,
    )


def encoder_attention(tokens: int, heads: int, head_dim: int) -> None:
    from vllm.v1.attention.ops.triton_prefill_attention import context_attention_fwd

    q, k, v, output = (data(tokens, heads, head_dim) for _ in range(4))
    # The encoder packs its images end to end, and this is the last. A single one of all the tokens would run for hours.
    length = min(tokens, _CONTEXT)
    context_attention_fwd(q, k, v, output, integers(tokens - length), integers(length), length, is_causal=False)


def logit_processors(rows: int, vocabulary: int) -> None:
    from vllm.v1.worker.gpu.sample import gumbel, min_p, penalties

    logits, requests = _floats(rows, vocabulary), indices(_REQUESTS, rows, dtype=torch.int32)
    penalties.apply_penalties(
        logits,
        requests,
        indices(vocabulary, rows, dtype=torch.int32),
        torch.zeros(rows, dtype=torch.int32, device="cuda"),
        *(_floats(_REQUESTS) for _ in range(3)),
        data(_REQUESTS, -(-vocabulary // 32), dtype=torch.int32),
        data(_REQUESTS, vocabulary, dtype=torch.int32),
    )
    gumbel.apply_temperature(logits, requests, _floats(_REQUESTS))
    min_p.apply_min_p(logits, requests, _floats(_REQUESTS))


def logit_statistics(rows: int, vocabulary: int) -> None:
    from vllm.v1.worker.gpu.metrics.logits import get_num_nans
    from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores

    logits = _floats(rows, vocabulary)
    get_num_nans(logits)
    compute_topk_scores(logits, 5, indices(vocabulary, rows))


def block_fp8_mlp(tokens: int, hidden: int, width: int) -> None:
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    # The first step is a precompiled operator.
    x, scales = fp8_utils.per_token_group_quant_fp8(data(tokens, hidden), 128, use_ue8m0=False)
    weight, weight_scales = data(2 * width, hidden, dtype=FP8), _floats(2 * width // 128, hidden // 128)
    gate_up = fp8_utils.w8a8_triton_block_scaled_mm(x, weight, scales, weight_scales, [128, 128], torch.bfloat16)
    fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(gate_up, use_ue8m0=False)


def int8_linear(tokens: int, hidden: int, width: int) -> None:
    from vllm.model_executor.layers.quantization.compressed_tensors.triton_scaled_mm import triton_scaled_mm
    from vllm.model_executor.layers.quantization.utils import int8_utils

    x, scales = int8_utils.per_token_quant_int8(data(tokens, hidden))
    triton_scaled_mm(x, data(width, hidden, dtype=torch.int8).T, scales, _floats(width, 1), torch.bfloat16)


def awq_linear(tokens: int, hidden: int, width: int) -> None:
    from vllm.model_executor.layers.quantization import awq_triton

    weight, zeros = (data(rows, width // 8, dtype=torch.int32) for rows in (hidden, hidden // 128))
    scales = data(hidden // 128, width, dtype=torch.float16)
    awq_triton.awq_dequantize_triton(weight, scales, zeros)
    awq_triton.awq_gemm_triton(data(tokens, hidden, dtype=torch.float16), weight, scales, zeros, split_k_iters=8)


def multimodal_rope(tokens: int, heads: int, kv_heads: int, head_dim: int) -> None:
    from vllm.model_executor.layers.rotary_embedding.mrope import triton_mrope

    q, k = data(tokens, heads * head_dim), data(tokens, kv_heads * head_dim)
    cos, sin = data(3, tokens, head_dim // 2), data(3, tokens, head_dim // 2)
    triton_mrope(q, k, cos, sin, [16, 24, 24], head_dim, head_dim, mrope_interleaved=False, is_neox_style=True)


def gated_norms(tokens: int, heads: int, kv_heads: int, head_dim: int, rotary_dim: int) -> None:
    from vllm.model_executor.layers.fused_qk_norm_rope import fused_qk_rmsnorm_rope_gate
    from vllm.model_executor.layers.mamba.ops.layernorm_gated import rms_norm_gated

    width, longest = heads * head_dim, 262_144
    rms_norm_gated(data(tokens, width), data(width), None, z=data(tokens, width))
    q_and_gate, k, weight = data(tokens, 2 * width), data(tokens, kv_heads * head_dim), data(head_dim)
    angles, positions = data(longest, rotary_dim), indices(longest, tokens)
    fused_qk_rmsnorm_rope_gate(
        q_and_gate, k, weight, weight, angles, positions, 1e-6, heads, kv_heads, head_dim, rotary_dim
    )


def mamba_decode(slots: int, heads: int, head_dim: int, state_dim: int, groups: int) -> None:
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
    from vllm.model_executor.layers.mamba.ops.mamba_ssm import selective_state_update

    channels, chosen = heads * head_dim + 2 * groups * state_dim, indices(slots, _BATCH, dtype=torch.int32)
    window = data(slots, 3, channels).transpose(1, 2)
    causal_conv1d_update(data(_BATCH, channels), window, data(channels, 4), data(channels), "silu", chosen)
    x, per_head = data(_BATCH, heads, head_dim), _floats(heads, 1).expand(heads, head_dim)
    selective_state_update(
        data(slots, heads, head_dim, state_dim),
        x,
        data(_BATCH, heads, 1).expand_as(x),
        per_head[..., None].expand(heads, head_dim, state_dim),
        data(_BATCH, groups, state_dim),
        data(_BATCH, groups, state_dim),
        D=per_head,
        dt_bias=per_head,
        dt_softplus=True,
        state_batch_indices=chosen,
        out=torch.empty_like(x),
    )


def lightning_decode(slots: int, heads: int, head_dim: int) -> None:
    from vllm.model_executor.layers.lightning_attn import linear_decode_forward_triton

    q, k, v = (data(_BATCH, heads, 1, head_dim) for _ in range(3))
    states, chosen = _floats(slots, heads, head_dim, head_dim), indices(slots, _BATCH, dtype=torch.int32)
    linear_decode_forward_triton(q, k, v, states, _floats(heads), chosen)
