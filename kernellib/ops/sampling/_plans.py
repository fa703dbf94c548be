"""Divide a row into blocks, and chain the summary with the kernel that draws, or with the two that rewrite."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from kernellib.ops._checks import check_grid
from kernellib.ops._launch.early import launch_early
from kernellib.ops._launch.operation import VECTOR_BYTES, Plan, do_nothing
from kernellib.ops._launch.triton_launch import bind
from kernellib.ops.sampling._arguments import DrawOptions, DrawTensors, RewriteOptions, RewriteTensors, values_name
from kernellib.ops.sampling._draw_kernel import draw_kernel
from kernellib.ops.sampling._propose_kernel import HEADER_ROWS, MAX_SLICES, PROPOSALS, propose_kernel
from kernellib.ops.sampling._rewrite_kernels import CUT_SIZE, cut_kernel, rewrite_kernel
from kernellib.ops.sampling._rows import Shape
from kernellib.ops.sampling._summary_kernel import summarise_kernel

MIN_BLOCK, MAX_BLOCKS = 128, 1024
CACHE_LINE_BYTES = 128
# The tokens for each program of the kernels that stream whole rows: 32 for each thread of four warps.
CHUNK_TOKENS = 4096
# One tile of a sweep holds all the blocks that a top-k of 50 needs.
SWEEP_TOKENS, SWEEP_WARPS = 16_384, 8
# With this many registers a thread, two programs share an SM, so 256 rows run at once on Hopper's 132 SMs.
SWEEP_REGISTERS = 128
SLICE_TOKENS, SLICE_WARPS = 8192, 4
# This many programs fill Hopper's 132 SMs. Each further program would only repeat the draw of the proposals.
PROPOSING_PROGRAMS = 528
# A top-k of 50 leaves 60 to 130 tokens above the rough pivot, on a real model's logits.
SHORTLIST = 256


class Strides(NamedTuple):
    """The strides of the 1-D arguments. None marks a Python number, and 0 a tensor with one value for all."""

    temperature: int | None
    top_k: int | None
    top_p: int | None
    min_p: int | None
    indices: int | None = None
    seed: int | None = None
    offset: int | None = None


def shape_of(values: Tensor, is_logits: bool, tile_tokens: int = SWEEP_TOKENS, warps: int = SWEEP_WARPS) -> Shape:
    padded = max(MIN_BLOCK, triton.next_power_of_2(values.shape[1]))
    block = max(MIN_BLOCK, padded // MAX_BLOCKS)
    tile, warps = min(padded, tile_tokens) // block, max(1, min(padded, tile_tokens) * warps // tile_tokens)
    across = max(1, min(tile, warps * 32 * VECTOR_BYTES // (block * values.itemsize)))
    return Shape(is_logits, block, padded // block, across, tile // across, warps, min(SHORTLIST, padded // 16))


def plan_draw(call: DrawTensors, options: DrawOptions) -> Plan:
    shape = shape_of(call.values, options.is_logits)
    rows, outputs, list_size = len(call.values), len(call.tokens), _list_size(call.values, shape)
    # Each program needs a list. With many draws from few rows, this keeps the lists to half of the input.
    programs = max(1, min(outputs, call.values.nbytes // (2 * list_size * torch.int32.itemsize)))
    words = [0 if each is None or len(each) == 1 else each.stride(0) for each in (call.seed, call.offset)]
    fixed = {
        "n_rows": rows,
        "STRIDES": Strides(*map(_stride, call[1:6]), *words),
        **launch_early(call.values.device),
    }
    summarise = _plan_summary(call, shape, spreads_nan=False)
    slices, propose = _plan_proposals(call, options, fixed)
    draw = bind(
        draw_kernel,
        call.values.device,
        (programs,),
        n_outputs=outputs,
        n_slices=slices,
        ORDER=options.order,
        BATCH_INVARIANT=options.batch_invariant,
        PROGRAM_EACH=programs == outputs,
        **fixed,
        **_sweep_arguments(call.values, shape),
    )

    def run(*arguments: Any) -> None:
        values, *_, indices, seeds, offsets, tokens, valid = arguments[:10]
        filters, stream = _tensors_or_numbers(arguments[1:5], arguments[10:14]), (seeds, offsets, *arguments[14:])
        summary = summarise(values, filters[0])
        proposals = propose(values, indices, filters[0], *stream, summary)
        lists = values.new_empty((programs, list_size), dtype=torch.int32)
        draw(values, indices, *filters, *stream, summary, proposals, lists, tokens, valid)

    return run


def _plan_proposals(call: DrawTensors, options: DrawOptions, fixed: dict[str, Any]) -> tuple[int, Plan]:
    """Return the number of slices in a row, and a launcher that returns the proposals.

    There are no proposals if they would take more than a quarter of the input's memory. So they depend on the batch,
    and a batch-invariant call has none.
    """
    shape, outputs = shape_of(call.values, options.is_logits, SLICE_TOKENS, SLICE_WARPS), len(call.tokens)
    tiles = triton.cdiv(call.values.shape[1], shape.depth * shape.across * shape.block)
    slices = max(1, min(tiles, MAX_SLICES.value, PROPOSING_PROGRAMS // outputs))
    size = (outputs, HEADER_ROWS.value + slices, PROPOSALS.value)
    is_wanted = options.has_top_p and not (options.has_top_k or options.batch_invariant)
    if not is_wanted or math.prod(size) * torch.float32.itemsize > call.values.nbytes // 4:
        return 0, do_nothing
    arguments = fixed | _sweep_arguments(call.values, shape)
    launch = bind(propose_kernel, call.values.device, (outputs * slices,), n_slices=slices, **arguments)

    def propose(values: Tensor, *others: Any) -> Tensor:
        proposals = values.new_empty(size, dtype=torch.float32)
        launch(values, *others, proposals)
        return proposals

    return slices, propose


def plan_rewrite(call: RewriteTensors, options: RewriteOptions) -> Plan:
    shape = shape_of(call.values, options.is_logits)
    rows, list_size = len(call.values), _list_size(call.values, shape)
    summarise = _plan_summary(call, shape, spreads_nan=options.result == "softmax")
    strides = Strides(*map(_stride, call[1:5]))
    find_cuts = bind(cut_kernel, call.values.device, (rows,), STRIDES=strides, **_sweep_arguments(call.values, shape))
    rewrite = _bind_to_chunks(rewrite_kernel, call, shape, RESULT=options.result)

    def run(*arguments: Any) -> None:
        values, output = arguments[0], arguments[5]
        temperature, top_k, top_p, _ = _tensors_or_numbers(arguments[1:5], arguments[6:10])
        summary = summarise(values, temperature)
        lists = values.new_empty((rows, list_size), dtype=torch.int32)
        cuts = summary.new_empty((rows, CUT_SIZE.value))
        find_cuts(values, temperature, top_k, top_p, summary, lists, cuts)
        rewrite(values, temperature, summary, cuts, output)

    return run


def _plan_summary(call: DrawTensors | RewriteTensors, shape: Shape, spreads_nan: bool) -> Any:
    rows, vocabulary = call.values.shape
    size = (rows, 2, triton.cdiv(vocabulary, shape.block))
    line = CACHE_LINE_BYTES // call.values.itemsize
    # The summary lets the next kernel start early, but does not itself overlap the caller's previous kernel.
    early = launch_early(call.values.device) | {"launch_pdl": False}
    launch = _bind_to_chunks(summarise_kernel, call, shape, SPREADS_NAN=spreads_nan, LINE=line, **early)

    def summarise(values: Tensor, temperature: Tensor | float) -> Tensor:
        summary = values.new_empty(size, dtype=torch.float32)
        if rows:
            launch(values, temperature, summary)
        return summary

    return summarise


def _bind_to_chunks(kernel: Any, call: DrawTensors | RewriteTensors, shape: Shape, **fixed: object) -> Plan:
    rows, vocabulary = call.values.shape
    chunk = min(shape.blocks, CHUNK_TOKENS // shape.block)
    programs = rows * triton.cdiv(vocabulary, chunk * shape.block)
    check_grid(values_name(shape.is_logits), programs)
    return bind(
        kernel,
        call.values.device,
        (programs,),
        strides=call.values.stride(),
        vocabulary=vocabulary,
        TEMPERATURE_STRIDE=_stride(call.temperature),
        SHAPE=shape,
        CHUNK=chunk,
        num_warps=4,
        **fixed,
    )


def _sweep_arguments(values: Tensor, shape: Shape) -> dict[str, Any]:
    sizes = {"strides": values.stride(), "vocabulary": values.shape[1], "SHAPE": shape}
    return sizes | {"num_warps": shape.warps, "num_stages": 1, "maxnreg": SWEEP_REGISTERS}


def _list_size(values: Tensor, shape: Shape) -> int:
    """Room for each block's number, and for a shortlist."""
    return triton.cdiv(values.shape[1], shape.block) + shape.shortlist


def _stride(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.stride(0)


def _tensors_or_numbers(tensors: tuple[Any, ...], numbers: tuple[Any, ...]) -> list[Any]:
    return [number if tensor is None else tensor for tensor, number in zip(tensors, numbers, strict=True)]
