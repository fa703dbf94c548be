"""kernellib's kernels, through their public functions. An uninitialised index stands for every value of its type."""

import torch

from kernellib.incidents import gdn_cases
from kernellib.ops import fp4, moe, sampling, turboquant
from kernellib.ops._modes import Backend
from kernellib.ops.paged_decode import BatchDecodeWithPagedKVCacheWrapper
from kernellib.survey.field.tensors import data

REQUESTS, PAGE = 64, 16


def gdn_decode(slots: int, backend: Backend, dtype: str) -> None:
    gdn_cases.any_slot(slots, backend=backend, dtype=dtype, heads=32)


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


def quantise(tokens: int, width: int) -> None:
    fp4.mxfp4_quantize(data(tokens, width))


def interleave(experts: int, rows: int, scales: int) -> None:
    fp4.block_scale_interleave(data(experts, rows, scales, dtype=torch.uint8))
