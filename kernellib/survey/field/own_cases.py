"""kernellib's kernels, through their public functions. An uninitialised index stands for every value of its type."""

import torch

import kernellib
from kernellib.ops import fp4, gdn, moe, sampling, turboquant
from kernellib.ops._modes import Backend
from kernellib.ops.paged_decode import BatchDecodeWithPagedKVCacheWrapper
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


def turboquant_cache(blocks: int, heads: int, kv_heads: int) -> None:
    codec = turboquant.TurboQuant("4bit_nc", device="cuda")
    cache = codec.new_cache(blocks, PAGE, kv_heads)
    codec.store(data(REQUESTS, kv_heads, 128), data(REQUESTS, kv_heads, 128), cache, data(REQUESTS, dtype=torch.int64))
    table, lengths = data(REQUESTS, 8192, dtype=torch.int32), data(REQUESTS, dtype=torch.int32)
    codec.decode(data(REQUESTS, heads, 128), cache, table, lengths)


def paged_decode(pages: int, heads: int, kv_heads: int) -> None:
    indptr, last_page_len = torch.arange(REQUESTS + 1).int() * 256, torch.full((REQUESTS,), PAGE).int()
    buffers = [data(size, dtype=torch.int32) for size in (REQUESTS + 1, REQUESTS * 256, REQUESTS)]
    wrapper = BatchDecodeWithPagedKVCacheWrapper(data(2**26), "NHD", True, False, *buffers)
    table = torch.zeros(REQUESTS * 256, dtype=torch.int32)
    wrapper.plan(indptr, table, last_page_len, heads, kv_heads, 128, PAGE, q_data_type="bfloat16")
    buffers[1].copy_(torch.empty_like(buffers[1]))
    wrapper.run(data(REQUESTS, heads, 128), data(pages, 2, PAGE, kv_heads, 128))


def routing(tokens: int, experts: int, top_k: int) -> None:
    moe.moe_fused_topk(data(tokens, experts), top_k, renormalize=True)


def sample(rows: int, vocabulary: int) -> None:
    sampling.sample(data(rows, vocabulary), top_k=50, top_p=0.9)


def sample_top_p(rows: int, vocabulary: int) -> None:
    sampling.sample(data(rows, vocabulary), top_p=0.9)


def renormalise(rows: int, vocabulary: int) -> None:
    sampling.top_p_renorm_probs(data(rows, vocabulary, dtype=torch.float32), 0.9)


def quantise(tokens: int, width: int) -> None:
    fp4.mxfp4_dequantize(*fp4.mxfp4_quantize(data(tokens, width)))


def interleave(experts: int, rows: int, scales: int) -> None:
    fp4.block_scale_interleave(data(experts, rows, scales, dtype=torch.uint8))
