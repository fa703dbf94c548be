"""Choose the decode kernel's load width, tile and splits, and chain it with the rotation and the merge."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from kernellib.ops._checks import check_grid
from kernellib.ops._launch.card import planned_card
from kernellib.ops._launch.operation import VECTOR_BYTES, Plan
from kernellib.ops._launch.triton_launch import bind
from kernellib.ops._merge_splits import plan_merge
from kernellib.ops.turboquant._arguments import DecodeOptions, DecodeTensors, table_capacity
from kernellib.ops.turboquant._decode_kernel import rotate_queries_kernel, turboquant_decode_kernel
from kernellib.ops.turboquant._format import SlotFormat

ROTATION_BLOCK = 16
# Each warp gets 16 tokens. With more, Triton passes the tile through shared memory two bytes at a time.
TILE, WARPS = 64, 4
# Four programs fit on an SM with this many registers. Larger tiles would spill, so they get no cap.
REGISTERS = 128
# Four rounds of programs even out requests of unequal length; eight cost 3% more (H200, 64 requests of 4k).
PROGRAMS_PER_SM = 16
# A shorter split would spend its time on reading the query and writing its output.
MIN_SPLIT = 128


def load_width(cache: Tensor) -> int:
    """The largest power of two, up to 16 bytes, on whose multiples the slots of every token start and end."""
    _, _, kv_heads, slot_bytes = cache.shape
    token_bytes = (kv_heads - 1) * cache.stride(2) + slot_bytes
    return math.gcd(VECTOR_BYTES, cache.data_ptr(), *cache.stride()[:2], token_bytes)


def plan(call: DecodeTensors, options: DecodeOptions, slot: SlotFormat) -> Plan:
    batch, heads, head_size = call.query.shape
    blocks, block_size, kv_heads, _ = call.kv_cache.shape
    device = call.query.device
    queries = 8 if heads // kv_heads <= 8 else 16
    width = load_width(call.kv_cache)
    programs_per_split = batch * kv_heads * triton.cdiv(heads // kv_heads, queries)
    card = planned_card(device)
    processors = card.multi_processor_count if card else 1
    n_splits = max(1, min(options.max_splits, processors * PROGRAMS_PER_SM // programs_per_split))
    check_grid("query", max(programs_per_split * n_splits, batch * heads))

    partial_shape = (batch, heads, n_splits, head_size + 1)
    partial = torch.empty(partial_shape, device="meta") if call.partial is None else call.partial
    rotate = None if call.rotation is None else plan_rotation(call.query, call.rotation)
    block_stride, token_stride, head_stride, _ = call.kv_cache.stride()
    attend = bind(
        turboquant_decode_kernel,
        device,
        (programs_per_split * n_splits,),
        query_strides=(heads * head_size, head_size, 1) if rotate else call.query.stride(),
        # The first two count in units of the width. The kernel multiplies it back in, so Triton sees the alignment.
        cache_strides=(block_stride // width, token_stride // width, head_stride),
        partial_strides=partial.stride(),
        table_stride=call.block_table.stride(0),
        page_stride=call.block_table.stride(1),
        length_stride=call.seq_lens.stride(0),
        centroid_stride=1 if call.centroids is None else call.centroids.stride(0),
        n_blocks=blocks,
        capacity=table_capacity(call),
        n_splits=n_splits,
        scale=options.scale,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        BLOCK_SIZE=block_size,
        D=head_size,
        KEY_BITS=slot.key_bits,
        VALUE_BITS=slot.value_bits,
        VALUES_AT=slot.values_at,
        NORM_CORRECTION=options.norm_correction,
        WIDTH=width,
        QUERIES=queries,
        TILE=TILE,
        MIN_SPLIT=MIN_SPLIT,
        num_stages=1,
        maxnreg=REGISTERS if head_size <= 128 and queries == 8 else None,
        num_warps=WARPS,
    )
    merge = plan_merge(partial, call.output, call.lse, n_splits)

    def run(*tensors: Any) -> None:
        query, cache, table, seq_lens, rotation, centroids, partial, output, lse = tensors
        if rotate:
            rotated = query.new_empty(query.shape, dtype=torch.float32)
            rotate(query, rotation, rotated)
            query = rotated
        if partial is None:
            partial = query.new_empty(partial_shape, dtype=torch.float32)
        attend(query, cache, table, seq_lens, centroids, partial)
        merge(partial, output, lse)

    return run


def plan_rotation(query: Tensor, rotation: Tensor) -> Plan:
    batch, heads, head_size = query.shape
    return bind(
        rotate_queries_kernel,
        query.device,
        (triton.cdiv(batch * heads, ROTATION_BLOCK), head_size // ROTATION_BLOCK),
        query_strides=query.stride(),
        rotation_strides=rotation.stride(),
        n_rows=batch * heads,
        HEADS=heads,
        D=head_size,
        BLOCK=ROTATION_BLOCK,
        num_warps=2,
    )
