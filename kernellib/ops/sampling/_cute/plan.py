"""Compile the Hopper kernel for a call's layouts."""

from typing import Any

import torch
from cutlass import Float32, Int64

from kernellib.ops._launch.cute_launch import Layout, compile_kernel, layout
from kernellib.ops._launch.operation import Plan
from kernellib.ops.sampling._arguments import DrawOptions, DrawTensors
from kernellib.ops.sampling._cute.kernel import ClusterDraw
from kernellib.ops.sampling._cute.tiling import QUAD, Tiling

VALID_AT = DrawTensors._fields.index("valid")


def plan_draw(call: DrawTensors, options: DrawOptions) -> Plan:
    values = call.values
    vocabulary, (row_stride, token_stride) = values.shape[1], values.stride()
    starts = (values.data_ptr() // values.itemsize, row_stride, vocabulary)
    is_aligned = token_stride == 1 and all(start % QUAD == 0 for start in starts)
    kernel = ClusterDraw(Tiling.of(vocabulary, options.is_logits), options.order, options.batch_invariant, is_aligned)
    # Any stride serves for the 1-D tensors, so that a batch of one needs no kernel of its own.
    dtypes = [None if each is None else torch.uint8 if each.dtype == torch.bool else each.dtype for each in call[1:]]
    vectors = [dtype and Layout(dtype, (None,), rows_packed=False, rows_aligned=False) for dtype in dtypes]
    compiled = compile_kernel(kernel, (layout(values, 2), *vectors), (Float32, Int64, Float32, Float32, Int64, Int64))
    if call.valid is None:
        return compiled

    def run(*arguments: Any) -> None:
        compiled(*arguments[:VALID_AT], arguments[VALID_AT].view(torch.uint8), *arguments[VALID_AT + 1 :])

    return run
