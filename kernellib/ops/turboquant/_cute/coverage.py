"""Which calls the Hopper kernels take. Deciding that does not import CuTe DSL."""

import math

import torch
from torch import Tensor

from kernellib.ops._launch.operation import VECTOR_BYTES
from kernellib.ops.turboquant._arguments import DecodeOptions, DecodeTensors, StoreTensors, table_capacity
from kernellib.ops.turboquant._cute.tiling import COLUMNS, TILE
from kernellib.ops.turboquant._format import SlotFormat

HOPPER, MAX_PROCESSORS = (9, 0), 144
# Pages, slots, scratch memory and the stages of a whole batch are counted in int32, with room for a sum of two.
MAX_COUNT = 2**30


def decode_obstacle(call: DecodeTensors, options: DecodeOptions, slot: SlotFormat) -> str | None:
    """What the kernel needs and the call lacks, if anything."""
    cache = call.kv_cache
    pages, page_tokens, kv_heads, _ = cache.shape
    most_stages = len(call.query) * (table_capacity(call) // TILE + 2)
    most_parts = (len(call.query) + MAX_PROCESSORS) * COLUMNS * call.query.shape[1] * (slot.head_size + 4)
    needs = {
        "a Hopper GPU": _is_hopper(cache.device),
        "pages that hold their slots token by token, without gaps": _is_packed(cache, slot),
        "pages that start at multiples of 16 bytes": math.gcd(cache.data_ptr(), cache.stride(0)) % VECTOR_BYTES == 0,
        "a multiple of 8 slots in a page": page_tokens * kv_heads % COLUMNS == 0,
        "max_num_kv_splits above 1": options.max_splits > 1,
        "a cache and a block table that are not empty": pages > 0 and table_capacity(call) > 0,
        "fewer pages, queries or table entries": max(pages, most_parts, most_stages) <= MAX_COUNT,
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def store_obstacle(call: StoreTensors, slot: SlotFormat) -> str | None:
    cache = call.kv_cache
    pages, page_tokens, kv_heads, _ = cache.shape
    page_bytes = max(cache.stride(0), page_tokens * cache.stride(1) + kv_heads * cache.stride(2))
    rows = len(call.key) * kv_heads
    needs = {
        "a Hopper GPU": _is_hopper(cache.device),
        "coded keys for a store": not slot.key_fp8,  # With FP8 keys, the Triton kernel is at the memory floor.
        "fewer slots or tokens, or smaller pages": max(pages * page_tokens, page_bytes, rows) <= MAX_COUNT,
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == HOPPER


def _is_packed(cache: Tensor, slot: SlotFormat) -> bool:
    _, page_tokens, kv_heads, _ = cache.shape
    # The stride of an axis of size 1 means nothing.
    tokens_are_packed = page_tokens == 1 or cache.stride(1) == kv_heads * slot.size
    return tokens_are_packed and (kv_heads == 1 or cache.stride(2) == slot.size)
