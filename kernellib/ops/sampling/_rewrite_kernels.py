"""The functions that return a whole row: one kernel finds each row's cut, and another writes what it keeps."""

import triton
import triton.language as tl

from kernellib.ops.sampling._cut import budget_of, exact_cut, rough_top_k_cut
from kernellib.ops.sampling._huge import sum_again_if_huge, weigh_safely
from kernellib.ops.sampling._rows import INFINITY, Row, load_summary, nothing, parameter, scale_of, top_k_of, weigh
from kernellib.ops.sampling._shortlist import cut_among, gather
from kernellib.ops.sampling._sweep import clear_list

# `cut_kernel` writes three floats for each row: the cut, the largest value, and the mass that is kept.
CUT_SIZE = tl.constexpr(3)
# The smallest normal fp32 number, whose reciprocal is finite.
LEAST_KEPT_MASS = tl.constexpr(2.0**-126)


@triton.jit(do_not_specialize=["temperature", "top_k", "top_p"])
def cut_kernel(
    values_ptr: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    summary_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    cuts_ptr: tl.tensor,
    strides: tl.tuple,
    vocabulary: tl.tensor,
    STRIDES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Each program finds the cut of one row, for top-k or for top-p."""
    index, n_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(vocabulary, SHAPE.block)
    scale = scale_of(parameter(temperature, index, STRIDES.temperature))
    maxima, top, masses = load_summary(summary_ptr + index * (2 * n_blocks), vocabulary, scale, SHAPE)
    lists_ptr += index * (n_blocks + SHAPE.shortlist)
    clear_list(lists_ptr, n_blocks, SHAPE)
    row = Row(values_ptr + index * strides[0], strides[1], vocabulary, lists_ptr, maxima, top, scale)
    masses = sum_again_if_huge(row, masses, 0.0, SHAPE.block, 1, SHAPE)
    k = top_k_of(top_k, index, vocabulary, STRIDES.top_k)
    budget = budget_of(tl.cast(parameter(top_p, index, STRIDES.top_p), tl.float32), 1.0)
    pivot, total = nothing(SHAPE), tl.sum(masses)
    if (top > pivot) & ((k < vocabulary) | (budget < total)):
        is_cut = False
        if k < vocabulary:
            pivot = rough_top_k_cut(row, k, SHAPE)
            if (2 * k <= SHAPE.shortlist) & (budget == INFINITY):
                _, values, is_cut = gather(row, pivot, SHAPE)
                if is_cut:
                    pivot, total = cut_among(row, values, k, 1.0, SHAPE)
        else:
            # Tokens this small add up to at most half of the mass that top-p drops, so none of them is kept.
            pivot = (total - budget) / 2 / vocabulary
        if not is_cut:
            pivot, total = exact_cut(row, pivot, k, budget, SHAPE)
    cuts_ptr += index * CUT_SIZE
    tl.store(cuts_ptr, pivot)
    tl.store(cuts_ptr + 1, top)
    tl.store(cuts_ptr + 2, total)


@triton.jit(do_not_specialize=["temperature"])
def rewrite_kernel(
    values_ptr: tl.tensor,
    temperature: tl.tensor,
    summary_ptr: tl.tensor,
    cuts_ptr: tl.tensor,
    output_ptr: tl.tensor,
    strides: tl.tuple,
    vocabulary: tl.tensor,
    TEMPERATURE_STRIDE: tl.constexpr,
    RESULT: tl.constexpr,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Each program writes `CHUNK` blocks of one row of the result."""
    n_blocks = tl.cdiv(vocabulary, SHAPE.block)
    n_chunks = tl.cdiv(n_blocks, CHUNK)
    row = (tl.program_id(0) // n_chunks).to(tl.int64)
    blocks = tl.program_id(0) % n_chunks * CHUNK + tl.arange(0, CHUNK)[:, None]
    tokens = blocks * SHAPE.block + tl.arange(0, SHAPE.block)[None, :]
    cuts_ptr += row * CUT_SIZE
    pivot, top, total = tl.load(cuts_ptr), tl.load(cuts_ptr + 1), tl.load(cuts_ptr + 2)
    wanted = tokens < vocabulary
    if RESULT != "softmax":
        # A block with nothing to keep is not read again.
        wanted &= tl.load(summary_ptr + row * (2 * n_blocks) + blocks, blocks < n_blocks, other=-INFINITY) > pivot
    values_ptr += row * strides[0]
    values = tl.load(values_ptr + tokens.to(tl.int64) * strides[1], wanted, other=-INFINITY).to(tl.float32)
    if RESULT == "softmax":
        scale = scale_of(parameter(temperature, row, TEMPERATURE_STRIDE))
        values = weigh(values, top, scale, SHAPE) * tl.where(total > 0, 1 / total, float("nan"))
    elif RESULT == "mask":
        values = tl.where(values > pivot, values, -INFINITY)
    else:
        weights = weigh_safely(values, top, 1.0, SHAPE)
        values = tl.where(values > pivot, weights * (1 / tl.maximum(total, LEAST_KEPT_MASS)), 0.0)
    tl.store(output_ptr + row * vocabulary + tokens, values, tokens < vocabulary)
