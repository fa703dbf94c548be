"""The batch on which every rung of TurboQuant's decode runs, and the launches that the teaching rungs share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernellib.ops._merge_splits import plan_merge
from kernellib.ops.turboquant import TurboQuant, _decode_plan

HEAD_SIZE, BLOCK_SIZE = 128, 16
# The requests, the tokens of each, the query heads, and the KV heads.
TIMED = (8, 32_768, 32, 8)
SMALL = (1, 100, 8, 4)
# This is the default of `max_num_kv_splits`, and the number that the shipped kernel takes at the timed size.
MAX_SPLITS = 32


class Batch(NamedTuple):
    preset: TurboQuant
    query: Tensor
    cache: Tensor
    block_table: Tensor
    seq_lens: Tensor


def make(device: str, small: bool) -> Batch:
    requests, length, heads, kv_heads = SMALL if small else TIMED
    preset = TurboQuant("4bit_nc", HEAD_SIZE, device)
    pages = requests * -(-length // BLOCK_SIZE)
    cache = preset.new_cache(pages, BLOCK_SIZE, kv_heads)
    key, value = torch.randn(2, pages * BLOCK_SIZE, kv_heads, HEAD_SIZE, dtype=torch.bfloat16, device=device)
    preset.store(key, value, cache, torch.arange(len(key), device=device))
    return Batch(
        preset,
        torch.randn(requests, heads, HEAD_SIZE, dtype=torch.bfloat16, device=device),
        cache,
        torch.randperm(pages, dtype=torch.int32, device=device).view(requests, -1),
        torch.full((requests,), length, dtype=torch.int32, device=device),
    )


def traffic(batch: Batch) -> dict[str, int]:
    return {
        "every slot, read once": batch.cache.nbytes,
        "the queries in, and the outputs out": 2 * batch.query.nbytes,
        "the block table": batch.block_table.nbytes,
    }


def decode(batch: Batch, kernel: Any, programs_per_split: int, tile: int, **compiler_options: int) -> list[Tensor]:
    """Run a rung's kernel between the library's own rotation of the queries and its merge of the splits."""
    preset, query, cache, block_table, seq_lens = batch
    requests, heads, _ = query.shape
    n_splits = min(MAX_SPLITS, -(-block_table.shape[1] * BLOCK_SIZE // _decode_plan.TILE))
    rotated = torch.empty_like(query, dtype=torch.float32)
    partial, output = rotated.new_empty(requests, heads, n_splits, HEAD_SIZE + 1), torch.empty_like(query)
    _decode_plan.plan_rotation(query, preset.rotation)(query, preset.rotation, rotated)
    kernel[programs_per_split, n_splits, requests](
        *(rotated, cache, block_table, seq_lens, preset.centroids, partial, block_table.stride(0)),
        *(cache.stride(), heads, heads // cache.shape[2], HEAD_SIZE, BLOCK_SIZE, tile),
        num_stages=1,
        **compiler_options,
    )
    plan_merge(partial, output, None, n_splits)(partial, output, None)
    return [output]
