"""Choose a back end for a call, and size the Triton kernels for the card."""

import math
from typing import Any

import torch
from torch import Tensor

from kernellib.ops._checks import check_grid
from kernellib.ops._launch.operation import Operation, Plan, do_nothing
from kernellib.ops._launch.triton_launch import bind
from kernellib.ops.paged_decode import _plan
from kernellib.ops.paged_decode._block_table import arguments, reference
from kernellib.ops.paged_decode._block_table.arguments import TableOptions
from kernellib.ops.paged_decode._cute import coverage
from kernellib.ops.paged_decode._cute.coverage import Call, as_bytes
from kernellib.ops.paged_decode._page_table import MAX_TOKENS

# The host does not know the lengths, so even a large batch gets a few splits, in case one request is far the longest.
MIN_SPLITS, MAX_SPLITS = 4, 64
# A program's sums take up to 64 registers of each thread.
MIN_ROWS, MAX_SUMS = 16, 8192


def _plan_triton(call: Call, options: TableOptions) -> Plan:
    from kernellib.ops.paged_decode._block_table.kernel import block_table_kernel, merge_table_splits_kernel

    (total, heads, head_size), (n_pages, page_size, kv_heads, _) = call.q.shape, call.keys.shape
    device, batch, tokens = call.q.device, len(call.lengths), options.query_tokens
    rows = tokens * heads // kv_heads
    program_rows = min(max(1 << (rows - 1).bit_length(), MIN_ROWS), MAX_SUMS // head_size)
    wanted = _plan.count_workers(device, heads, kv_heads) // batch
    splits = min(max(wanted, MIN_SPLITS), MAX_SPLITS) if options.may_split else 1
    check_grid("q", batch * splits * tokens * heads)
    vectors, descales = (call.lengths, call.query_offsets, call.sinks), (call.q_descale, call.k_descale, call.v_descale)
    vector_strides = tuple(0 if vector is None else vector.stride(0) for vector in vectors)
    shared = {"total_queries": total, "n_splits": splits, "TOKENS": tokens, "D": head_size}
    attend = bind(
        block_table_kernel,
        device,
        (batch * splits * kv_heads * math.ceil(rows / program_rows),),
        query_strides=call.q.stride(),
        head_strides=(call.keys.stride(2), call.values.stride(2)),
        vector_strides=vector_strides,
        descale_strides=tuple((0, 0) if scales is None else scales.stride() for scales in descales),
        table_stride=call.table.stride(0),
        n_pages=n_pages,
        capacity=call.table.shape[1] * page_size,
        window=MAX_TOKENS if options.window_left < 0 else options.window_left,
        scale=options.scale,
        soft_cap=options.soft_cap or None,
        KEY_STRIDES=call.keys.stride()[:2],
        VALUE_STRIDES=call.values.stride()[:2],
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        CAUSAL=options.causal and tokens > 1,
        PAGE_SIZE=page_size,
        ROWS=program_rows,
        TILE=_plan.tile_tokens(head_size),
        **shared,
        num_warps=_plan.WARPS,
        num_stages=_plan.STAGES,
    )
    merge = bind(
        merge_table_splits_kernel,
        device,
        (batch * tokens * heads,),
        offsets_stride=vector_strides[1],
        output_strides=call.out.stride(),
        HEADS=heads,
        BLOCK=_plan.SLOTS_AT_ONCE,
        **shared,
        num_warps=2,
    )

    def run(*tensors: Any) -> None:
        q, keys, values, table, lengths, offsets, *scales, sinks, out, lse = tensors
        partial = q.new_empty(batch * tokens * heads * splits * (head_size + 1), dtype=torch.float32)
        attend(*map(as_bytes, (q, keys, values)), table, lengths, offsets, tuple(scales), sinks, partial)
        merge(offsets, partial, out, lse)

    return run


def _plan_hopper(call: Call, options: TableOptions) -> Plan:
    from kernellib.ops.paged_decode._cute import plan

    settings = (options.query_tokens, options.causal, options.window_left, options.soft_cap, options.scale)
    launch, scratch_size = plan.plan_launch(call, plan.Settings(*settings, value_scale=1.0, lse_unit=math.log(2)))

    def run(q: Tensor, *others: Any) -> None:
        launch(q, *others, q.new_empty(scratch_size, dtype=torch.float32))

    return run


def _plan_call(call: Call, options: TableOptions) -> Plan:
    arguments.check_table_call(call, options)
    is_empty = not (call.q.numel() and len(call.lengths))
    backend = coverage.choose(
        call.q.device, None if is_empty else coverage.obstacle(call, options.query_tokens, options.may_split)
    )
    if backend == "reference":
        return lambda *tensors: reference.decode_from_table(Call(*tensors), options)
    if is_empty:
        return do_nothing
    return _plan_hopper(call, options) if backend == "cute" else _plan_triton(call, options)


decode_table = Operation(
    "paged_decode_from_table", Call, TableOptions, ("out", "lse"), _plan_call, arguments.check_table_contents
)
