"""Compile the Hopper kernel for a call's layouts, and size its two launches."""

from typing import Any, NamedTuple

import cutlass
import torch
from torch import Tensor

from kernellib.ops._launch.cute_launch import Layout, compile_kernel, layout
from kernellib.ops._launch.operation import Plan
from kernellib.ops.paged_decode._cute import coverage
from kernellib.ops.paged_decode._cute.coverage import MAX_COUNT, Call, as_bytes
from kernellib.ops.paged_decode._cute.decode import PagedDecode
from kernellib.ops.paged_decode._cute.tiling import Tiling


class Settings(NamedTuple):
    query_tokens: int
    causal: bool
    window_left: int
    soft_cap: float
    scale: float
    value_scale: float
    lse_unit: float


def compile_for(call: Call, settings: Settings, tiling: Tiling) -> Plan:
    kind = "bf16" if call.keys.dtype == torch.bfloat16 else "f16"
    layouts = (
        layout(as_bytes(call.q), 1, vectors=True),
        layout(as_bytes(call.keys), 1),
        layout(as_bytes(call.values), 1),
        layout(call.table, call.table.ndim),
        layout(call.lengths, 1),
        layout(call.query_offsets, 1),
        *(_any_strides(scales, 1) for scales in (call.q_descale, call.k_descale, call.v_descale)),
        layout(call.sinks, 0),
        layout(call.out, 1, vectors=True),
        _any_strides(call.lse, 1),
        Layout(torch.float32, (None,), rows_packed=True, rows_aligned=True),
    )
    kernel = PagedDecode(tiling, kind, settings.causal or tiling.query_tokens == 1, settings.soft_cap > 0)
    return compile_kernel(kernel, layouts, (cutlass.Float32,) * 4 + (cutlass.Int32,) * 3)


def _any_strides(tensor: Tensor | None, free_sizes: int) -> Layout | None:
    """Which stride is 1 depends on the batch size here."""
    described = layout(tensor, free_sizes)
    return described and described._replace(rows_packed=False)


def plan_launch(call: Call, settings: Settings) -> tuple[Plan, int]:
    """A launch that takes the tensors of a `Call` and then fp32 scratch memory, and the least size of that."""
    tiling = coverage.tiling_of(call, settings.query_tokens)
    blocks = coverage.count_blocks(call, tiling)
    compiled = compile_for(call, settings, tiling)
    window = MAX_COUNT if settings.window_left < 0 else min(settings.window_left, MAX_COUNT)
    numbers = (settings.scale, settings.value_scale, settings.soft_cap, settings.lse_unit, window)
    sizes = (blocks, tiling.scratch.choose_log2_ways(blocks, len(call.lengths)))

    def run(q: Tensor, keys: Tensor, values: Tensor, *others: Any) -> None:
        compiled(as_bytes(q), as_bytes(keys), as_bytes(values), *others, *numbers, *sizes)

    return run, tiling.scratch.size(blocks, len(call.lengths))
