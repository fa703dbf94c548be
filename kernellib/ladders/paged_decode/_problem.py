"""The ragged batch on which every rung of paged decode runs."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernellib.ops.paged_decode import BatchDecodeWithPagedKVCacheWrapper

HEAD_SIZE, PAGE_SIZE = 128, 16
# The tokens of each request, the query heads, and the KV heads.
TIMED = ([131_072] + [1000] * 127, 32, 8)
SMALL = ([300, 9], 4, 2)
WORKSPACE_BYTES = 2**23


class Batch(NamedTuple):
    query: Tensor
    keys: Tensor
    values: Tensor
    indptr: Tensor
    indices: Tensor
    last_page_len: Tensor
    # It is already planned. One plan serves every layer of a model, so planning is not timed.
    wrapper: BatchDecodeWithPagedKVCacheWrapper
    n_tokens: int


def make(device: str, small: bool) -> Batch:
    lengths, heads, kv_heads = SMALL if small else TIMED
    indptr = torch.tensor([0, *(-(-length // PAGE_SIZE) for length in lengths)]).cumsum(0).int()
    pages = int(indptr[-1])
    table = (indptr, torch.randperm(pages).int(), ((torch.tensor(lengths) - 1) % PAGE_SIZE + 1).int())
    wrapper = BatchDecodeWithPagedKVCacheWrapper(torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device))
    wrapper.plan(*table, heads, kv_heads, HEAD_SIZE, PAGE_SIZE, q_data_type=torch.bfloat16)
    query = torch.randn(len(lengths), heads, HEAD_SIZE, dtype=torch.bfloat16, device=device)
    keys, values = torch.randn(pages, 2, PAGE_SIZE, kv_heads, HEAD_SIZE, dtype=torch.bfloat16, device=device).unbind(1)
    indptr, indices, last_page_len = (each.to(device) for each in table)
    return Batch(query, keys, values, indptr, indices, last_page_len, wrapper, sum(lengths))


def traffic(batch: Batch) -> dict[str, int]:
    token_bytes = batch.keys[0, 0].nbytes
    return {
        "every key, read once": batch.n_tokens * token_bytes,
        "every value, read once": batch.n_tokens * token_bytes,
        "the queries in, and the outputs out": 2 * batch.query.nbytes,
        "the page table": batch.indices.nbytes,
    }
