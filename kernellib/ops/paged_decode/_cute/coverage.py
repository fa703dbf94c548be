"""A call as the Hopper kernel takes it, and which calls those are. Deciding that does not import CuTe DSL."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernellib.ops._launch.operation import VECTOR_BYTES, choose_backend
from kernellib.ops._modes import Backend
from kernellib.ops.paged_decode._cute.tiling import TILE, Tiling, choose_tiling

HOPPER = (9, 0)
# Tokens, scratch memory and the stages of a whole batch are counted in int32, with room for a sum of two.
MAX_COUNT = 2**30 - 2**10
MAX_GRID_Y = 2**16 - 1


class Call(NamedTuple):
    """The caches are [pages, page_size, Hk, D]. From a plan, `table` is its `indices` and `lengths` its spans."""

    q: Tensor
    keys: Tensor
    values: Tensor
    table: Tensor
    lengths: Tensor
    query_offsets: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    sinks: Tensor | None
    out: Tensor
    lse: Tensor | None


def as_bytes(tensor: Tensor) -> Tensor:
    """Kernels take FP8 as bytes."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def tiling_of(call: Call, query_tokens: int) -> Tiling:
    kv_heads, head_size = call.keys.shape[2:]
    return choose_tiling(kv_heads, call.q.shape[1] // kv_heads, query_tokens, head_size, call.keys.itemsize)


def count_blocks(call: Call, tiling: Tiling) -> int:
    return tiling.count_blocks(torch.cuda.get_device_properties(call.q.device).multi_processor_count)


def obstacle(call: Call, query_tokens: int, may_split: bool, scratch_room: int = MAX_COUNT) -> str | None:
    """What the kernel needs and the call lacks, if anything."""
    if not _is_hopper(call.q.device):
        return "a Hopper GPU"
    tiling, capacity = tiling_of(call, query_tokens), call.table.shape[-1] * call.keys.shape[1]
    # A plan's requests share its table, and each row of a block table has room for as many tokens.
    most_stages = call.table.numel() * call.keys.shape[1] // TILE + 3 * len(call.lengths)
    counts = (len(call.keys), len(call.q), capacity, most_stages)
    scratch_size = tiling.scratch.size(count_blocks(call, tiling), len(call.lengths))
    needs = {
        "keys and values that start at multiples of 16 bytes": all(map(_is_aligned, (call.keys, call.values))),
        "that requests may be split": may_split,
        "a cache and a table that are not empty": len(call.keys) > 0 and capacity > 0,
        "fewer pages, heads, queries or table entries": max(counts) <= MAX_COUNT and tiling.teams <= MAX_GRID_Y,
        "more scratch memory": scratch_size <= min(scratch_room, MAX_COUNT),
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def choose(device: torch.device, need: str | None) -> Backend:
    """The back end for a call whose `obstacle` is `need`."""
    backend = choose_backend(device, fastest="triton" if need else "cute")
    if backend == "cute" and need:
        raise ValueError(f"the 'cute' back end needs {need}; use 'triton', which is the default for this call")
    return backend


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == HOPPER


def _is_aligned(cache: Tensor) -> bool:
    # The stride of an axis of size 1 means nothing.
    steps = [stride * cache.itemsize for stride, size in zip(cache.stride()[:3], cache.shape, strict=False) if size > 1]
    return all(start % VECTOR_BYTES == 0 for start in (cache.data_ptr(), *steps))
