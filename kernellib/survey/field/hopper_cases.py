"""Kernels that specialise their warps and copy through TMA. `field.toml` gives each the shape of a model."""

import os

from kernellib.survey.field.tensors import data

# A kernel from a library's own cache comes without its PTX.
os.environ["QUACK_CACHE_ENABLED"] = "0"


def flash_attention(tokens: int, heads: int, kv_heads: int, head_dim: int) -> None:
    from flash_attn.cute import flash_attn_func

    q, k, v = (data(1, tokens, count, head_dim) for count in (heads, kv_heads, kv_heads))
    flash_attn_func(q, k, v, causal=True)


def quack_gemm(tokens: int, width: int, outputs: int) -> None:
    from quack.gemm_interface import gemm

    gemm(data(tokens, width), data(outputs, width).T, tuned=False)
