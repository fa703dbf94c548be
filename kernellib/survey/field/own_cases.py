"""kernellib's kernels, through their public functions. An uninitialised index stands for every value of its type."""

from typing import Any

import torch

import kernellib
from kernellib.ops import fp4, gdn, moe, sampling, turboquant
from kernellib.ops._modes import Backend
from kernellib.ops.paged_decode import BatchDecodeWithPagedKVCacheWrapper, flash_attn_varlen_func
from kernellib.survey.field.tensors import data

REQUESTS, PAGE = 64, 16


def gdn_decode(slots: int, heads: int, value_heads: int, backend: Backend, dtype: str) -> None:
    q, k, v = (data(REQUESTS, 1, count, 128) for count in (heads, heads, value_heads))
    with kernellib.backend(backend):
        gdn.gated_delta_rule_decode_pretranspose(
            q,
            k,
            v,
            state=None,
            A_log=data(value_heads, dtype=torch.float32),
            a=data(REQUESTS, 1, value_heads),
            dt_bias=data(value_heads, dtype=torch.float32),
            b=data(REQUESTS, 1, value_heads),
            initial_state=data(slots, value_heads, 128, 128, dtype=getattr(torch, dtype)),
            initial_state_indices=data(REQUESTS, dtype=torch.int32),
        )


def gdn_tokens(slots: int, tokens: int, dtype: str, form: str, backend: Backend = "cute") -> None:
    """Several tokens for each request of Qwen3-Next, in the "plain", the "deferred" or vLLM's "ragged" form."""
    shape = (1, REQUESTS * tokens) if form == "ragged" else (REQUESTS, tokens)
    inputs = {name: data(*shape, heads, 128) for name, heads in (("q", 16), ("k", 16), ("v", 32))}
    inputs |= {name: data(*shape, 32) for name in "ab"}
    inputs |= {name: data(32, dtype=torch.float32) for name in ("A_log", "dt_bias")}
    pool = inputs["initial_state"] = data(slots, 32, 128, 128, dtype=getattr(torch, dtype))
    indices, accepted = data(REQUESTS, dtype=torch.int32), data(REQUESTS, dtype=torch.int32)
    call: dict[str, Any] = inputs
    with kernellib.backend(backend):
        if form == "plain":
            gdn.gated_delta_rule_mtp(**call, initial_state_indices=indices, disable_state_update=False)
        elif form == "ragged":
            # Offsets that do not rise would race, so these are real ones. They leave a tail of padding.
            lengths = torch.tensor([0, *(request % (tokens + 1) for request in range(REQUESTS))], device="cuda")
            starts, table = lengths.cumsum(0).int(), data(REQUESTS, tokens, dtype=torch.int32)
            gdn.fused_sigmoid_gating_delta_rule_update(
                **call, cu_seqlens=starts, ssm_state_indices=table, num_accepted_tokens=accepted
            )
        else:
            ring = gdn.UpdateRing(*(torch.empty_like(part) for part in gdn.UpdateRing.for_pool(pool)))
            gdn.gated_delta_rule_decode_deferred(
                **call, ring=ring, initial_state_indices=indices, num_accepted_tokens=accepted
            )
            gdn.flush_updates(pool, ring, indices)


def request_lengths(known: bool) -> torch.Tensor:
    """Some blocks share a request and some have several. One request is empty, and most end within a stage."""
    lengths = torch.tensor([57_601, 4481, 0, 5, 640, 77], dtype=torch.int32, device="cuda")
    return lengths if known else data(REQUESTS, dtype=torch.int32)


def turboquant_cache(blocks: int, heads: int, kv_heads: int, backend: Backend = "cute", known: bool = False) -> None:
    codec, lengths = turboquant.TurboQuant("4bit_nc", device="cuda"), request_lengths(known)
    cache, slots = codec.new_cache(blocks, PAGE, kv_heads), data(REQUESTS, dtype=torch.int64)
    if known:
        # Two tokens with one slot would race, and random slots are taken to be distinct.
        slots = torch.randint(-1, blocks * PAGE + 1, slots.shape, device="cuda")
    with kernellib.backend(backend):
        codec.store(data(REQUESTS, kv_heads, 128), data(REQUESTS, kv_heads, 128), cache, slots)
        codec.decode(data(len(lengths), heads, 128), cache, data(len(lengths), 8192, dtype=torch.int32), lengths)


def paged_decode(pages: int, heads: int, kv_heads: int, backend: Backend) -> None:
    indptr, last_page_len = torch.arange(REQUESTS + 1).int() * 256, torch.full((REQUESTS,), PAGE).int()
    buffers = [data(size, dtype=torch.int32) for size in (REQUESTS + 1, REQUESTS * 256, REQUESTS)]
    wrapper = BatchDecodeWithPagedKVCacheWrapper(data(2**26), "NHD", True, False, *buffers)
    table = torch.zeros(REQUESTS * 256, dtype=torch.int32)
    wrapper.plan(indptr, table, last_page_len, heads, kv_heads, 128, PAGE, q_data_type="bfloat16")
    buffers[1].copy_(torch.empty_like(buffers[1]))
    with kernellib.backend(backend):
        wrapper.run(data(REQUESTS, heads, 128), data(pages, 2, PAGE, kv_heads, 128))


def block_table(pages: int, heads: int, kv_heads: int, backend: Backend, known: bool = False) -> None:
    keys, values = data(pages, 2, PAGE, kv_heads, 128).unbind(1)
    lengths = request_lengths(known)
    query, table = data(len(lengths), heads, 128), data(len(lengths), 8192, dtype=torch.int32)
    sizes = (1, torch.arange(len(lengths) + 1, dtype=torch.int32, device="cuda"), 8192 * PAGE)
    with kernellib.backend(backend):
        flash_attn_varlen_func(query, keys, values, *sizes, seqused_k=lengths, block_table=table)


def routing(tokens: int, experts: int, top_k: int) -> None:
    moe.moe_fused_topk(data(tokens, experts), top_k, renormalize=True)


def sample(rows: int, vocabulary: int, backend: Backend, dtype: str = "bfloat16") -> None:
    with kernellib.backend(backend):
        sampling.sample(data(rows, vocabulary, dtype=getattr(torch, dtype)), top_k=50, top_p=0.9)


def sample_top_p(rows: int, vocabulary: int) -> None:
    with kernellib.backend("triton"):
        sampling.sample(data(rows, vocabulary), top_p=0.9)


def renormalise(rows: int, vocabulary: int) -> None:
    sampling.top_p_renorm_probs(data(rows, vocabulary, dtype=torch.float32), 0.9)


def quantise(tokens: int, width: int) -> None:
    fp4.mxfp4_dequantize(*fp4.mxfp4_quantize(data(tokens, width)))


def interleave(experts: int, rows: int, scales: int) -> None:
    fp4.block_scale_interleave(data(experts, rows, scales, dtype=torch.uint8))
