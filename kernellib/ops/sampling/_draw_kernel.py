"""Draw a token from a summarised row. While a filter refuses it, draw again among the likelier tokens."""

from typing import NamedTuple

import triton
import triton.language as tl

from kernellib.ops._launch.early import wait_for_previous
from kernellib.ops.sampling._cut import budget_of, exact_cut, min_p_cut, rough_top_k_cut
from kernellib.ops.sampling._huge import HUGE, sum_again_if_huge, weigh_safely
from kernellib.ops.sampling._propose_kernel import first_kept, load_proposals
from kernellib.ops.sampling._random import pick, uniforms, word_of
from kernellib.ops.sampling._rows import (
    INFINITY,
    Row,
    load_summary,
    load_tokens,
    nothing,
    parameter,
    row_of,
    scale_of,
    top_k_of,
)
from kernellib.ops.sampling._shortlist import cut_among, draw_among, gather
from kernellib.ops.sampling._sweep import clear_list, sweep


class Filters(NamedTuple):
    """One row's filters. A `top_k` of the vocabulary's size, a `top_p` of 1 and a `min_p` of 0 keep every token."""

    top_k: tl.tensor
    top_p: tl.tensor
    min_p: tl.tensor
    is_greedy: tl.tensor


@triton.jit
def pick_token(
    row: Row, tokens: tl.tensor, wanted: tl.tensor, pivot: tl.tensor, uniform: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """Draw one of the `tokens` that are above `pivot`. Return its place among them, and its value."""
    values = load_tokens(row, tokens, wanted, SHAPE)
    place = pick(tl.where(values > pivot, weigh_safely(values, row.top, row.scale, SHAPE), 0.0), uniform)
    return place, tl.max(tl.where(tl.arange(0, tokens.shape[0]) == place, values, -INFINITY))


@triton.jit
def draw(
    row: Row,
    masses: tl.tensor,
    pivot: tl.tensor,
    k: tl.tensor,
    budget: tl.tensor,
    is_greedy: tl.tensor,
    stream: tl.tuple,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Draw among the tokens above `pivot` that have fewer than `k` tokens, and less mass than `budget`, above them."""
    # The first draw picks a block by its mass, and then a token in it. A greedy draw takes the first with any weight.
    attempt = tl.zeros([], tl.int32)
    first, second = uniforms(stream, attempt)
    start = pick(tl.where(row.maxima > pivot, masses, 0.0), tl.where(is_greedy, 0.0, first)) * SHAPE.block
    in_block = start + tl.arange(0, SHAPE.block)
    column, value = pick_token(row, in_block, in_block >= 0, nothing(SHAPE), tl.where(is_greedy, 0.0, second), SHAPE)
    token, pivot = tl.where(is_greedy | (value > pivot), start + column, -1), tl.maximum(pivot, value)
    is_kept = is_greedy | ((token >= 0) & (k == row.vocabulary) & (budget == INFINITY))
    while not is_kept:
        # The pivot is now the token's value, so one sweep both tests the token and prepares the next draw.
        columns, count, _, _ = sweep(row, pivot, SHAPE)
        fits = tl.sum(columns) < budget
        is_kept = (token >= 0) & (count < k) & fits
        if not is_kept:
            # Pick a column by its mass above the pivot, and then a block within that column.
            attempt += 1
            first, second = uniforms(stream, attempt)
            column = pick(columns, first)
            tokens = tl.arange(0, SHAPE.blocks) * SHAPE.block + column
            block, pivot = pick_token(row, tokens, row.maxima > pivot, pivot, second, SHAPE)
            token, is_kept = block * SHAPE.block + column, (count <= k) & fits
    return token


@triton.jit
def draw_filtered(
    row: Row,
    masses: tl.tensor,
    total: tl.tensor,
    filters: Filters,
    proposals: tl.tuple,
    stream: tl.tuple,
    ORDER: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Draw a token that every filter keeps. It comes from the shortlist, from the proposals, or else from `draw`."""
    k, top_p, min_p, is_greedy = filters
    token, pivot, min_p_pivot, is_drawn = -1, nothing(SHAPE), min_p_cut(row, min_p, SHAPE), False
    is_cut_first = k < row.vocabulary
    if is_cut_first:
        pivot = rough_top_k_cut(row, k, SHAPE)
    if ORDER == "min_p_first":
        pivot, is_cut_first = tl.maximum(pivot, min_p_pivot), is_cut_first | (min_p > 0)
    # Only this case needs the exact cut, because top-p is then a share of the mass that the earlier filters keep.
    if ORDER != "joint" and is_cut_first & (top_p < 1):
        if 2 * k <= SHAPE.shortlist:
            tokens, values, is_drawn = gather(row, pivot, SHAPE)
            uniform, _ = uniforms(stream, tl.zeros([], tl.int32))
            cut, _ = cut_among(row, values, k, top_p, SHAPE)
            token = draw_among(row, tokens, values, tl.maximum(cut, min_p_pivot), uniform, SHAPE)
        if not is_drawn:
            pivot, total = exact_cut(row, pivot, k, INFINITY, SHAPE)
    budget = budget_of(top_p, total if ORDER != "joint" or SHAPE.is_logits else 1.0)
    pivot = tl.maximum(pivot, min_p_pivot)
    if proposals is not None:
        # The proposals were drawn from the summary's masses, which may have overflowed in a row of huge probabilities.
        is_ignored = is_greedy if SHAPE.is_logits else row.top > HUGE
        token = tl.where(is_ignored, -1, first_kept(proposals, pivot, budget))
        is_drawn = token >= 0
    if not is_drawn:
        token = draw(row, masses, pivot, k, budget, is_greedy, stream, SHAPE)
    return token


@triton.jit(
    do_not_specialize=["temperature", "top_k", "top_p", "min_p", "seed", "offset", "n_rows", "n_outputs", "n_slices"]
)
def draw_kernel(
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    seed_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    seed: tl.int64,
    offset: tl.int64,
    summary_ptr: tl.tensor,
    proposals_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    valid_ptr: tl.tensor,
    strides: tl.tuple,
    n_rows: tl.int64,
    n_outputs: tl.tensor,
    n_slices: tl.tensor,
    vocabulary: tl.tensor,
    STRIDES: tl.constexpr,
    ORDER: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
    PROGRAM_EACH: tl.constexpr,
    SHAPE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """Each program draws one output's token, or several in turn if there are more outputs than programs."""
    program, n_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(vocabulary, SHAPE.block)
    wait_for_previous(EARLY_LAUNCH)
    lists_ptr += program * (n_blocks + SHAPE.shortlist)
    clear_list(lists_ptr, n_blocks, SHAPE)
    # With a program for each output, the loop is compiled away. A real loop needs some 70 more registers, which spill.
    for step in range(1 if PROGRAM_EACH else (n_outputs - 1 - tl.program_id(0)) // tl.num_programs(0) + 1):
        output = program + step * tl.num_programs(0).to(tl.int64)
        index, token = row_of(indices_ptr, output, STRIDES.indices), -1
        if (index >= 0) & (index < n_rows):
            proposals = None if proposals_ptr is None else load_proposals(proposals_ptr, output, n_slices)
            row_temperature = tl.cast(parameter(temperature, index, STRIDES.temperature), tl.float32)
            scale = scale_of(row_temperature)
            maxima, top, masses = load_summary(summary_ptr + index * (2 * n_blocks), vocabulary, scale, SHAPE)
            row = Row(
                values_ptr + index * strides[0],
                strides[1],
                vocabulary,
                lists_ptr,
                maxima,
                top,
                scale,
            )
            masses = sum_again_if_huge(row, masses, 0.0, SHAPE.block, 1, SHAPE)
            is_greedy = not (row_temperature > 0)
            filters = Filters(
                tl.where(is_greedy, vocabulary, top_k_of(top_k, index, vocabulary, STRIDES.top_k)),
                tl.cast(parameter(top_p, index, STRIDES.top_p), tl.float32),
                tl.cast(parameter(min_p, index, STRIDES.min_p), tl.float32),
                is_greedy,
            )
            stream = (
                word_of(seed_ptr, seed, output, STRIDES.seed),
                word_of(offset_ptr, offset, output, STRIDES.offset),
                tl.zeros_like(output) if BATCH_INVARIANT else output,
            )
            total = tl.sum(masses)
            if total > 0:
                token = draw_filtered(row, masses, total, filters, proposals, stream, ORDER, SHAPE)
        tl.store(tokens_ptr + output, tl.maximum(token, 0))
        if valid_ptr is not None:
            tl.store(valid_ptr + output, token >= 0)
