"""Decode attention in SGLang's FlashAttention back end, which stays in charge of the cache and of prefill."""

from typing import Any

from kernellib.engines._attention import check_is_decode, verify_attention
from kernellib.engines._comparing import Comparison
from kernellib.engines._sites import Site
from kernellib.ops import paged_decode

PARAMETERS = """q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad page_table
    cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens q_descale k_descale v_descale softmax_scale causal
    window_size attention_chunk softcap rotary_interleaved scheduler_metadata num_splits pack_gqa only_qv sm_margin
    return_softmax_lse sinks out"""
# Our function with vLLM's names is the one that takes `out`.
RENAMED = {"k_cache": "k", "v_cache": "v", "cache_seqlens": "seqused_k", "page_table": "block_table", "sinks": "s_aux"}
SAME = """q cu_seqlens_q max_seqlen_q max_seqlen_k q_descale k_descale v_descale softmax_scale causal window_size
    softcap scheduler_metadata num_splits return_softmax_lse out"""
OUR_NAMES = RENAMED | {name: name for name in SAME.split()}
# These choose among kernels that give the same result, or concern only new keys, which are refused.
IGNORED = ("ver", "pack_gqa", "cu_seqlens_k_new", "rotary_interleaved")


def attend(backend: Any, *arguments: Any, **call: Any) -> Any:
    if arguments or call.get("cu_seqlens_q") is None:
        raise ValueError("the queries do not come by name with their offsets, as those of a decode do")
    check_is_decode(call.get("page_table"), call.get("max_seqlen_q"))
    renamed: dict[str, Any] = {"max_seqlen_q": None}
    for name, value in call.items():
        if name in OUR_NAMES:
            renamed[OUR_NAMES[name]] = value
        elif name not in IGNORED and value is not None and value is not False:
            raise ValueError(f"{name} is not supported")
    return paged_decode.flash_attn_varlen_func(**renamed)


def verify(comparison: Comparison, *arguments: Any, **call: Any) -> Any:
    return verify_attention(comparison, arguments, call, call.get("cache_seqlens"))


SITES = (
    Site(
        "paged_decode",
        ("sglang.srt.layers.attention.flashattention_backend",),
        "FlashAttentionBackend.flash_attn_with_kvcache",
        attend,
        verify,
        PARAMETERS,
        "sglang.kernels.ops.attention.flash_attention_v3:flash_attn_with_kvcache",
    ),
)
