"""Decode attention in vLLM's FlashAttention back end, which stays in charge of the cache and of prefill."""

from typing import Any

from kernellib.engines._attention import check_is_decode, verify_attention
from kernellib.engines._comparing import Comparison
from kernellib.engines._sites import Site
from kernellib.ops import paged_decode

PARAMETERS = """q k v max_seqlen_q cu_seqlens_q max_seqlen_k cu_seqlens_k seqused_k q_v dropout_p softmax_scale causal
    window_size softcap alibi_slopes deterministic return_attn_probs block_table return_softmax_lse out
    scheduler_metadata q_descale k_descale v_descale num_splits output_scale fa_version s_aux cp_world_size cp_rank
    cp_tot_seqused_k mask_mod block_sparse_tensors aux_tensors aux_tensor_leading_dims dynamic_causal gather_kv_indices
    gather_kv_valid_length"""
NAMES = PARAMETERS.split()
DESCALES = ("q_descale", "k_descale", "v_descale")


def attend(*arguments: Any, **call: Any) -> Any:
    call.update(zip(NAMES, arguments, strict=False))
    check_is_decode(call.get("block_table"), call["max_seqlen_q"])
    if call["k"].itemsize > 1:
        # vLLM passes the layer's scales with every cache, and FlashAttention applies them only to FP8.
        call |= dict.fromkeys(DESCALES)
    return paged_decode.flash_attn_varlen_func(**call)


def verify(comparison: Comparison, *arguments: Any, **call: Any) -> Any:
    call.update(zip(NAMES, arguments, strict=False))
    check_is_decode(call.get("block_table"), call["max_seqlen_q"])
    return verify_attention(comparison, (), call, call.get("seqused_k"))


SITES = (
    Site(
        "paged_decode",
        ("vllm.v1.attention.backends.flash_attn",),
        "flash_attn_varlen_func",
        attend,
        verify,
        PARAMETERS,
        "vllm.vllm_flash_attn.flash_attn_interface:flash_attn_varlen_func",
    ),
)
