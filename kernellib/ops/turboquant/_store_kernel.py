"""Compress keys and values into the cache. A program takes a run of (token, head) rows and writes their whole slots."""

import triton
import triton.language as tl

from kernellib.ops._checks import check_grid
from kernellib.ops._launch.operation import Plan
from kernellib.ops._launch.triton_launch import bind
from kernellib.ops._packed import half_bits, store_with_gaps
from kernellib.ops.turboquant import _format
from kernellib.ops.turboquant._arguments import StoreTensors
from kernellib.ops.turboquant._format import SlotFormat

NORM_EPSILON = tl.constexpr(_format.NORM_EPSILON)
MIN_STEP = tl.constexpr(_format.MIN_STEP)
# The rotation is multiplied by this, so that the smaller of its two fp16 terms is not subnormal.
ROTATION_SCALE = tl.constexpr(256.0)
ROTATION_COLUMNS = 32


@triton.jit
def _store_codes(field_ptr: tl.tensor, codes: tl.tensor, live: tl.tensor, BITS: tl.constexpr) -> None:
    """Write each row of `codes` as a stream of bits, two bytes at a time."""
    ROWS: tl.constexpr = codes.shape[0]
    COUNT: tl.constexpr = codes.shape[1]
    PER_GROUP: tl.constexpr = 8 if BITS == 3 else 16 // BITS
    shifts = BITS * tl.arange(0, PER_GROUP)[None, None, :]
    groups = tl.sum(codes.to(tl.int32).reshape(ROWS, COUNT // PER_GROUP, PER_GROUP) << shifts, 2)
    if BITS == 3:
        first, second = groups.reshape(ROWS, COUNT // 16, 2).split()
        triples = field_ptr + 3 * tl.arange(0, COUNT // 16)[None, :]
        store_with_gaps(triples, first.to(tl.uint16), live)
        store_with_gaps(triples + 1, (first >> 16 | second << 8).to(tl.uint16), live)
        store_with_gaps(triples + 2, (second >> 8).to(tl.uint16), live)
    else:
        tl.store(field_ptr + tl.arange(0, COUNT // PER_GROUP)[None, :], groups.to(tl.uint16), live)


@triton.jit
def _store_coded_keys(
    slot_ptr: tl.tensor,
    key: tl.tensor,
    live: tl.tensor,
    rotation_ptr: tl.tensor,
    midpoints_ptr: tl.tensor,
    table_strides: tl.tuple,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    D: tl.constexpr = key.shape[1]
    norm = tl.sqrt_rn(tl.sum(key * key, 1))[:, None]
    tl.store(slot_ptr + D * BITS // 16, half_bits(norm).to(tl.uint16), live)
    # `lift` is the power of two that brings the norm near 2**14, where an fp16 or bf16 key is exact in fp16. The
    # rotation is the sum of two fp16 terms, `high` and `low`, so the tensor cores give a product with 22 good bits.
    exponent = tl.maximum(norm.to(tl.int32, bitcast=True) >> 23, 32)
    lift = ((2 * 127 + 14 - exponent) << 23).to(tl.float32, bitcast=True)
    lifted = (key * lift).to(tl.float16)
    to_unit = 1 / ((norm + NORM_EPSILON) * lift) / ROTATION_SCALE
    for first in range(0, D, COLUMNS):
        rows, columns = tl.arange(0, D).to(tl.int64), (first + tl.arange(0, COLUMNS)).to(tl.int64)
        rotation = tl.load(rotation_ptr + rows[:, None] * table_strides[0] + columns[None, :] * table_strides[1])
        high = (rotation * ROTATION_SCALE).to(tl.float16)
        low = (rotation * ROTATION_SCALE - high.to(tl.float32)).to(tl.float16)
        rotated = tl.dot(lifted, high, tl.dot(lifted, low)) * to_unit
        codes = tl.zeros_like(rotated)
        for edge in tl.static_range(2**BITS - 1):
            codes += tl.where(rotated >= tl.load(midpoints_ptr + tl.cast(edge, tl.int64) * table_strides[2]), 1.0, 0.0)
        _store_codes(slot_ptr + first * BITS // 16, codes, live, BITS)


@triton.jit(do_not_specialize=["n_tokens", "n_slots"])
def turboquant_store_kernel(
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    slot_mapping_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    midpoints_ptr: tl.tensor,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    cache_strides: tl.tuple,
    mapping_stride: tl.tensor,
    table_strides: tl.tuple,
    n_tokens: tl.tensor,
    n_slots: tl.tensor,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    D: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    VALUES_AT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = rows // KV_HEADS, rows % KV_HEADS
    dims = tl.arange(0, D).to(tl.int64)[None, :]
    in_batch = token < n_tokens
    key = tl.load(key_ptr + token * key_strides[0] + head * key_strides[1] + dims * key_strides[2], in_batch, 0.0)
    value_offsets = token * value_strides[0] + head * value_strides[1] + dims * value_strides[2]
    value = tl.load(value_ptr + value_offsets, in_batch, 0.0).to(tl.float32)
    slot = tl.load(slot_mapping_ptr + token * mapping_stride, in_batch, -1).to(tl.int64)
    live = (slot >= 0) & (slot < n_slots)
    slot_at = slot // BLOCK_SIZE * cache_strides[0] + slot % BLOCK_SIZE * cache_strides[1] + head * cache_strides[2]
    slot_ptr = (cache_ptr + slot_at).to(tl.pointer_type(tl.uint16))

    if KEY_BITS == 8:
        _store_codes(slot_ptr, key.to(tl.float32).to(tl.float8e4nv).to(tl.uint8, bitcast=True), live, 8)
    else:
        _store_coded_keys(
            slot_ptr, key.to(tl.float32), live, rotation_ptr, midpoints_ptr, table_strides, KEY_BITS, COLUMNS
        )

    TOP_CODE: tl.constexpr = 2**VALUE_BITS - 1
    minimum = tl.min(value, 1)[:, None]
    step = tl.maximum((tl.max(value, 1)[:, None] - minimum) / TOP_CODE, MIN_STEP)
    codes = tl.minimum(tl.maximum((value - minimum) / step + 0.5, 0.0), TOP_CODE)
    _store_codes(slot_ptr + VALUES_AT // 2, codes, live, VALUE_BITS)
    step += tl.sum(value * 0.0, 1)[:, None]  # min and max skip a NaN in the value. This passes it on.
    field = tl.arange(0, 2)[None, :]
    step_ptr = slot_ptr + (VALUES_AT // 2 + D * VALUE_BITS // 16)
    tl.store(step_ptr + field, half_bits(tl.where(field == 0, step, minimum)).to(tl.uint16), live)


def plan(call: StoreTensors, slot: SlotFormat) -> Plan:
    n_tokens, kv_heads, _ = call.key.shape
    blocks, block_size = call.kv_cache.shape[:2]
    # FP8 keys are bound by memory, and are faster in small programs: 346 us with 8 rows, and 380 us with 32 (H200,
    # 262,144 tokens). Coded keys need 64 rows for Hopper's wgmma instruction: 1.2 ms with 64 rows, and 3.2 ms with 32.
    rows, warps = (8, 1) if slot.key_fp8 else (64, 4 if slot.head_size <= 128 else 8)
    programs = triton.cdiv(n_tokens * kv_heads, rows)
    check_grid("key", programs)
    tables = [table for table in (call.rotation, call.midpoints) if table is not None]
    return bind(
        turboquant_store_kernel,
        call.key.device,
        (programs,),
        key_strides=call.key.stride(),
        value_strides=call.value.stride(),
        cache_strides=call.kv_cache.stride(),
        mapping_stride=call.slot_mapping.stride(0),
        table_strides=tuple(stride for table in tables for stride in table.stride()) or (0,),
        n_tokens=n_tokens,
        n_slots=blocks * block_size,
        KV_HEADS=kv_heads,
        BLOCK_SIZE=block_size,
        D=slot.head_size,
        KEY_BITS=slot.key_bits,
        VALUE_BITS=slot.value_bits,
        VALUES_AT=slot.values_at,
        ROWS=rows,
        COLUMNS=ROTATION_COLUMNS,
        num_warps=warps,
        num_stages=1,
    )
