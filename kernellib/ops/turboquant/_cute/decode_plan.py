"""Choose the shape of the Hopper decode kernel, and compile it for a call's layouts."""

from dataclasses import replace
from typing import Any

import cutlass
import torch

from kernellib.ops._launch.cute_launch import Layout, compile_kernel, layout
from kernellib.ops._launch.operation import Plan
from kernellib.ops.turboquant._arguments import DecodeOptions, DecodeTensors
from kernellib.ops.turboquant._cute.decode import TurboQuantDecode
from kernellib.ops.turboquant._cute.tiling import QUERIES, Tiling
from kernellib.ops.turboquant._format import SlotFormat

SHARED_BYTES = 227 * 1024
# A larger ring only delays the first stage.
RING_BYTES, MAX_STAGES = 110 * 1024, 4


def choose_kernel(call: DecodeTensors, options: DecodeOptions, slot: SlotFormat) -> TurboQuantDecode:
    """This depends on the model and the page size alone, so that no batch or length needs another compilation."""
    _, page_tokens, kv_heads, _ = call.kv_cache.shape
    group = call.query.shape[1] // kv_heads
    # A second octet of queries in the warp saves unpacking the codes again: 65 us against 78 with 64/4 heads (H200).
    octets = 2 if group > QUERIES and slot.head_size <= 128 else 1
    # On an H200, 16 computing warps hide more latency: 79 us against 85 with 32/8 heads at 64 x 4k. With few heads, the
    # quicker start and end of 8 count for more: 18.8 against 19.8 with 8/1. Sums for 256 dimensions need the registers
    # of 8.
    if octets * slot.head_size == 256:
        warps, registers = 8, (40, 232)
    elif slot.head_size == 128 and kv_heads <= 2:
        warps, registers = 8, None
    else:
        warps, registers = 16, (32, 112)
    tiling = Tiling(slot, kv_heads, group, page_tokens, warps, octets, tiles=1)
    # Two tiles at a time hide more latency with two octets: 57 us against 66 with 64/4 heads. With heads of 64 they
    # spare the loop's own instructions, but the stage must not have more runs than a warp has lanes.
    if (octets, slot.head_size) == (2, 128) or ((octets, slot.head_size) == (1, 64) and tiling.run_rows % 2 == 0):
        tiling = replace(tiling, tiles=2)
    stages = min(MAX_STAGES, RING_BYTES // (tiling.stage_rows * tiling.row_bytes))
    kernel = TurboQuantDecode(tiling, stages, options.norm_correction and not slot.key_fp8, registers)
    while kernel.shared_bytes > SHARED_BYTES:
        kernel = replace(kernel, stages=kernel.stages - 1)
    return kernel


def compile_for(call: DecodeTensors, kernel: TurboQuantDecode) -> Plan:
    layouts = (
        layout(call.query, 1, vectors=True),
        layout(call.kv_cache, 1),
        layout(call.block_table, 2),
        layout(call.seq_lens, 1),
        layout(call.rotation, 0, vectors=True),
        layout(call.centroids, 0),
        layout(call.output, 1, vectors=True),
        layout(call.lse, 1),
        Layout(torch.float32, (None, *call.query.shape[1:]), rows_packed=True, rows_aligned=True),
        Layout(torch.float32, (None,), rows_packed=True, rows_aligned=True),
    )
    return compile_kernel(kernel, layouts, (cutlass.Float32, cutlass.Int32, cutlass.Int32))


def plan(call: DecodeTensors, options: DecodeOptions, slot: SlotFormat) -> Plan:
    kernel = choose_kernel(call, options, slot)
    processors = torch.cuda.get_device_properties(call.query.device).multi_processor_count
    blocks = max(1, processors // kernel.tiling.teams)
    scratch, batch = kernel.tiling.scratch, len(call.query)
    shapes = (call.query.shape, scratch.size(blocks, batch))
    compiled, numbers = compile_for(call, kernel), (options.scale, blocks, scratch.choose_log2_ways(blocks, batch))

    def run(*tensors: Any) -> None:
        query, cache, table, lengths, rotation, centroids, _, output, lse = tensors
        buffers = [query.new_empty(shape, dtype=torch.float32) for shape in shapes]
        compiled(query, cache, table, lengths, rotation, centroids, output, lse, *buffers, *numbers)

    return run
