"""FlashAttention 3's two entry points, as vLLM and SGLang call them for decode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernellib.ops._checks import check_is_tensor
from kernellib.ops.paged_decode._block_table.arguments import MAX_QUERY_TOKENS, output_dtype
from kernellib.ops.paged_decode._block_table.plan import decode_table
from kernellib.ops.paged_decode._options import Lacking, number, refuse_lacking, whole_number
from kernellib.ops.paged_decode._page_table import MAX_TOKENS

LACKING_IN_VARLEN: Lacking = {
    **dict.fromkeys(("cu_seqlens_k", "q_v", "alibi_slopes", "output_scale", "cp_tot_seqused_k", "mask_mod"), (None,)),
    **dict.fromkeys(("block_sparse_tensors", "aux_tensors", "aux_tensor_leading_dims", "dynamic_causal"), (None,)),
    **dict.fromkeys(("gather_kv_indices", "gather_kv_valid_length"), (None,)),
    "dropout_p": (0.0,),
    "return_attn_probs": (False,),
    "cp_world_size": (1,),
    "cp_rank": (0,),
    # These choose among kernels that give the same result, or concern only a backward pass.
    "fa_version": (3, 2, 4),
    "deterministic": (False, True),
}
LACKING_IN_KVCACHE: Lacking = {
    **dict.fromkeys(("k", "v", "qv", "rotary_cos", "rotary_sin", "rotary_seqlens", "cache_batch_idx"), (None,)),
    **dict.fromkeys(("cache_leftpad", "score_mod", "aux_tensors"), (None,)),
    "attention_chunk": (0, None),
    "sm_margin": (0,),
    # These choose among kernels that give the same result, or concern only the rotation.
    "ver": (3, 4),
    "pack_gqa": (None, False, True),
    "rotary_interleaved": (True, False),
}


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int | None = None,
    *,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    s_aux: Tensor | None = None,
    **lacking: object,
) -> Any:
    """vLLM's call. It gives the output, [total_q, Hq, D], or that and the natural log-sum-exp, fp32 [Hq, total_q].

    Args:
        q: [total_q, Hq, D], in bf16, fp16 or, with an FP8 cache, FP8. The output has its dtype, or bf16 for FP8.
        k, v: [pages, page_size, Hk, D], in q's dtype or `float8_e4m3fn`, with any strides but a last one of 1.
        max_seqlen_q: the most query tokens that a request has, from 1 to 8.
        cu_seqlens_q: int32 [B + 1]. Request b has the rows of q from entry b up to entry b + 1, which are its last
            tokens. Rows of no request are not written.
        max_seqlen_k, scheduler_metadata: not needed, since the kernel shares out the tokens itself.
        seqused_k: int32 [B], the lengths, which include the query tokens. A length of 0 gives zeros.
        block_table: int32 [B, max_pages]. Only the entries of tokens that some query sees are used.
        softmax_scale: multiplies the scores; by default D ** -0.5.
        causal: a query does not see the tokens after its own.
        window_size: (w, 0) lets a query see its own token and the w before it, and (w, -1) those after it too.
        softcap: m > 0 maps a score x to m * tanh(x / m).
        q_descale, k_descale, v_descale: fp32 [B, Hk], by which q, K and V count as multiplied.
        num_splits: 1 never cuts a request, so that its bits do not depend on the rest of the batch.
        s_aux: [Hq], the sinks. Each is one more score in its head's softmax, which has no value.
    """
    refuse_lacking("flash_attn_varlen_func", lacking, LACKING_IN_VARLEN)
    check_is_tensor("q", q)
    check_is_tensor("cu_seqlens_q", cu_seqlens_q)
    options = _options(
        "flash_attn_varlen_func", q, max_seqlen_q, causal, window_size, softcap, softmax_scale, num_splits
    )
    inputs = (k, v, block_table, seqused_k, cu_seqlens_q, q_descale, k_descale, v_descale, s_aux)
    out, lse = _attend(q, inputs, options, out, return_softmax_lse)
    return (out, lse) if return_softmax_lse else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    cache_seqlens: Tensor | int | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    **lacking: object,
) -> Any:
    """SGLang's call: `flash_attn_varlen_func` under other names.

    Args:
        q: as there, or without `cu_seqlens_q` [B, tokens, Hq, D]. Then the log-sum-exp is [B, Hq, tokens].
        cache_seqlens: the lengths, or one length for all.
        cu_seqlens_k_new: it divides the new keys `k`, which are not supported, so it means nothing.
    """
    refuse_lacking("flash_attn_with_kvcache", lacking, LACKING_IN_KVCACHE)
    check_is_tensor("q", q)
    check_is_tensor("page_table", page_table)
    assert page_table is not None
    if isinstance(cache_seqlens, int):
        length = whole_number("cache_seqlens", cache_seqlens, 0, MAX_TOKENS)
        cache_seqlens = q.new_full(page_table.shape[:1], length, dtype=torch.int32)
    rows = q
    if cu_seqlens_q is None:
        if q.ndim != 4 or not 1 <= q.shape[1] <= MAX_QUERY_TOKENS:
            raise ValueError(
                f"q has shape {list(q.shape)}; expected [batch, 1 to {MAX_QUERY_TOKENS} tokens, nheads, headdim], "
                "or else cu_seqlens_q"
            )
        rows, max_seqlen_q = q.flatten(0, 1), q.shape[1]
    options = _options(
        "flash_attn_with_kvcache", q, max_seqlen_q, causal, window_size, softcap, softmax_scale, num_splits
    )
    inputs = (k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, q_descale, k_descale, v_descale, sinks)
    out, lse = _attend(rows, inputs, options, None, return_softmax_lse)
    if cu_seqlens_q is None:
        out, lse = out.view(q.shape), None if lse is None else lse.unflatten(1, q.shape[:2]).transpose(0, 1)
    return (out, lse) if return_softmax_lse else out


def _options(
    function: str, q: Tensor, max_seqlen_q: Any, causal: bool, window_size: Any, softcap: Any, scale: Any, splits: Any
) -> tuple[Any, ...]:
    """The fields of `TableOptions`."""
    tokens = whole_number("max_seqlen_q", max_seqlen_q, 1, MAX_QUERY_TOKENS)
    window_size = (-1, -1) if window_size is None else window_size
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise ValueError(f"window_size is {window_size!r}; expected a pair (left, right)")
    left, right = whole_number("window_size[0]", window_size[0], -1), whole_number("window_size[1]", window_size[1], -1)
    if not causal and 0 < right < tokens - 1:
        raise ValueError(f"window_size[1] is {right}, which is not supported; expected 0, or -1 for no limit")
    if (soft_cap := number("softcap", softcap, 0.0)) < 0:
        raise ValueError(f"softcap is {soft_cap}; expected a positive number, or 0 for no cap")
    scale = number("softmax_scale", scale, q.shape[-1] ** -0.5 if q.ndim and q.shape[-1] else 1.0)
    may_split = whole_number("num_splits", splits, 0) != 1
    return function, tokens, bool(causal) or right == 0, min(left, MAX_TOKENS), soft_cap, scale, may_split


def _attend(
    q: Tensor, inputs: tuple[Any, ...], options: tuple[Any, ...], out: Tensor | None, wants_lse: bool
) -> tuple[Tensor, Tensor | None]:
    if out is None:
        out = q.new_empty(q.shape, dtype=output_dtype(q))
    lse = q.new_empty(q.shape[:2][::-1], dtype=torch.float32) if wants_lse and q.ndim == 3 else None
    decode_table((q, *inputs, out, None if lse is None else lse.T), options)
    return out, lse
