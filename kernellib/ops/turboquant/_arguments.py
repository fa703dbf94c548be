"""A store and a decode, as every back end receives them, and what makes each valid."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernellib.ops._checks import (
    FLOAT_TYPES,
    HALF_TYPES,
    INDEX_TYPES,
    TensorChecks,
    check_indices_below,
    check_last_stride,
    check_writable,
)
from kernellib.ops.turboquant._format import FP8_BITS, HEAD_SIZES, SlotFormat

# Token positions are int32 in the decode kernel, and a split may end past the last one.
MAX_TOKENS = 2**30


class StoreTensors(NamedTuple):
    key: Tensor
    value: Tensor
    kv_cache: Tensor
    slot_mapping: Tensor
    rotation: Tensor | None  # The tables are None with FP8 keys.
    midpoints: Tensor | None


class StoreOptions(NamedTuple):
    key_bits: int
    key_packed_size: int
    value_bits: int


class DecodeTensors(NamedTuple):
    query: Tensor
    kv_cache: Tensor
    block_table: Tensor
    seq_lens: Tensor
    rotation: Tensor | None
    centroids: Tensor | None
    partial: Tensor | None
    output: Tensor
    lse: Tensor | None


class DecodeOptions(NamedTuple):
    key_bits: int
    key_packed_size: int
    value_bits: int
    scale: float
    norm_correction: bool
    max_splits: int


def slot_options(mse_bits: int, key_packed_size: int, value_quant_bits: int, key_fp8: bool) -> tuple[int, int, int]:
    """Checked at every call, because 4.0 would pass for 4 in the cache of plans."""
    if not (key_fp8 or (isinstance(mse_bits, int) and mse_bits in (3, 4))):
        raise ValueError(f"mse_bits is {mse_bits!r}; expected 3 or 4, or key_fp8=True")
    if not (isinstance(value_quant_bits, int) and value_quant_bits in (3, 4)):
        raise ValueError(f"value_quant_bits is {value_quant_bits!r}; expected 3 or 4")
    if not isinstance(key_packed_size, int):
        raise ValueError(f"key_packed_size is {key_packed_size!r}; expected an int")
    return FP8_BITS if key_fp8 else mse_bits, key_packed_size, value_quant_bits


def check_store(call: StoreTensors, options: StoreOptions) -> SlotFormat:
    checks = TensorChecks()
    checks.require("key", call.key, "N Hk D", HALF_TYPES)
    checks.require("value", call.value, "N Hk D", HALF_TYPES)
    checks.require("slot_mapping", call.slot_mapping, "N", INDEX_TYPES)
    slot = _check_cache(checks, "key", call.kv_cache, options)
    check_writable("kv_cache", call.kv_cache)
    if not slot.key_fp8:
        checks.sizes["midpoints"] = 2**slot.key_bits - 1
        checks.require("PiT", call.rotation, "D D", [torch.float32])
        checks.require("midpoints", call.midpoints, "midpoints", [torch.float32])
    return slot


def check_decode(call: DecodeTensors, options: DecodeOptions) -> SlotFormat:
    checks = TensorChecks()
    checks.require("query", call.query, "B Hq D", FLOAT_TYPES)
    slot = _check_cache(checks, "query", call.kv_cache, options)
    checks.require("block_table", call.block_table, "B max_blocks", INDEX_TYPES)
    checks.require("seq_lens", call.seq_lens, "B", INDEX_TYPES)
    if not slot.key_fp8:
        checks.sizes["levels"] = 2**slot.key_bits
        checks.require("Pi or PiT", call.rotation, "D D", [torch.float32])
        checks.require("centroids", call.centroids, "levels", [torch.float32])
    checks.sizes["D+1"] = slot.head_size + 1
    for name, buffer, dimensions, dtype in [
        ("mid_o_buf", call.partial, "B Hq splits D+1", torch.float32),
        ("output_buf", call.output, "B Hq D", call.query.dtype),
        ("lse_buf", call.lse, "B Hq", torch.float32),
    ]:
        if buffer is not None:
            checks.require(name, buffer, dimensions, [dtype])
            check_writable(name, buffer)
    if checks.sizes["Hq"] % checks.sizes["Hk"]:
        raise ValueError(f"query has Hq={checks.sizes['Hq']} heads; expected a multiple of Hk={checks.sizes['Hk']}")
    if (capacity := table_capacity(call)) > MAX_TOKENS:
        raise ValueError(f"block_table has room for {capacity:,} tokens a request; expected at most {MAX_TOKENS:,}")
    return slot


def table_capacity(call: DecodeTensors) -> int:
    return call.block_table.shape[1] * call.kv_cache.shape[1]


def check_slot_mapping(call: StoreTensors, options: StoreOptions) -> None:
    blocks, block_size = call.kv_cache.shape[:2]
    check_indices_below("slot_mapping", call.slot_mapping, blocks * block_size, "slots")
    slots, counts = call.slot_mapping[call.slot_mapping >= 0].unique(return_counts=True)
    if len(repeated := slots[counts > 1]):
        raise ValueError(f"slot_mapping sends several tokens to slot {repeated[0].item()}; expected one writer a slot")


def check_tables(call: DecodeTensors, options: DecodeOptions) -> None:
    blocks, block_size = call.kv_cache.shape[:2]
    check_indices_below("seq_lens", call.seq_lens, table_capacity(call) + 1, "lengths that block_table has room for")
    starts = torch.arange(call.block_table.shape[1], device=call.block_table.device) * block_size
    in_use = starts < call.seq_lens[:, None]
    check_indices_below("block_table", call.block_table.where(in_use, -1), blocks, "blocks")


def _check_cache(checks: TensorChecks, first: str, cache: Tensor, options: StoreOptions | DecodeOptions) -> SlotFormat:
    checks.require("kv_cache", cache, "blocks block_size Hk slot", [torch.uint8])
    slot = SlotFormat(checks.sizes["D"], options.key_bits, options.value_bits)
    if slot.head_size not in HEAD_SIZES:
        raise ValueError(f"{first} has head size {slot.head_size}; expected 64, 128 or 256")
    if options.key_packed_size != slot.values_at:
        raise ValueError(
            f"key_packed_size is {options.key_packed_size!r}; "
            f"expected {slot.values_at} for {slot.key_bits}-bit keys of size {slot.head_size}"
        )
    if cache.shape[3] < slot.size or 0 in cache.shape[1:]:
        raise ValueError(
            f"kv_cache has shape {list(cache.shape)}; expected [blocks, block_size >= 1, Hk >= 1, slot >= {slot.size}]"
        )
    check_last_stride("kv_cache", cache)
    if any(offset % 2 for offset in (cache.data_ptr(), *cache.stride()[:3])):
        raise ValueError(
            f"kv_cache has strides {list(cache.stride())} and offset {cache.storage_offset()}; "
            "expected every slot to start at an even address"
        )
    return slot
