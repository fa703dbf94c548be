"""For top-p without top-k: draw a few tokens, and add up the mass above each, with many programs to a row.

On a flat row that sum reads every token, which is too slow for the one program that `draw_kernel` gives a row.
"""

import triton
import triton.language as tl

from kernellib.ops._launch.early import wait_for_previous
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
    weigh,
)

# Top-p 0.9 refuses at most one proposal in 10, so it refuses all four in at most one row in 10,000.
PROPOSALS = tl.constexpr(4)
# An output's proposals are rows of floats: the tokens, their values, and then the mass above them in each slice.
HEADER_ROWS = tl.constexpr(2)
MAX_SLICES = tl.constexpr(64)


@triton.jit(do_not_specialize=["temperature", "seed", "offset", "n_rows", "n_slices"])
def propose_kernel(
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    temperature: tl.tensor,
    seed_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    seed: tl.int64,
    offset: tl.int64,
    summary_ptr: tl.tensor,
    proposals_ptr: tl.tensor,
    strides: tl.tuple,
    n_rows: tl.int64,
    n_slices: tl.tensor,
    vocabulary: tl.tensor,
    STRIDES: tl.constexpr,
    SHAPE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """Each program draws an output's proposals, and adds up the mass above them in one slice of the row."""
    output, part = (tl.program_id(0) // n_slices).to(tl.int64), tl.program_id(0) % n_slices
    n_blocks = tl.cdiv(vocabulary, SHAPE.block)
    wait_for_previous(EARLY_LAUNCH)
    index = row_of(indices_ptr, output, STRIDES.indices)
    if (index >= 0) & (index < n_rows):
        seed = word_of(seed_ptr, seed, output, STRIDES.seed)
        offset = word_of(offset_ptr, offset, output, STRIDES.offset)
        scale = scale_of(parameter(temperature, index, STRIDES.temperature))
        summary_ptr += index * (2 * n_blocks)
        maxima, top, masses = load_summary(summary_ptr, vocabulary, scale, SHAPE)
        row = Row(values_ptr + index * strides[0], strides[1], vocabulary, None, maxima, top, scale)

        # Every slice draws the same tokens. `draw_kernel` counts its attempts up from 0, so these count down.
        numbers = tl.arange(0, PROPOSALS)
        first, second = uniforms((seed, offset, output), -1 - numbers[:, None])
        starts = pick(masses[None, :], first) * SHAPE.block
        columns = tl.arange(0, SHAPE.block)[None, :]
        values = load_tokens(row, starts[:, None] + columns, columns >= 0, SHAPE)
        column = pick(tl.where(values > nothing(SHAPE), weigh(values, top, scale, SHAPE), 0.0), second)
        proposed = tl.max(tl.where(columns == column[:, None], values, -INFINITY), 1)

        header_ptr = proposals_ptr + output * ((HEADER_ROWS + n_slices) * PROPOSALS) + numbers
        tl.store(header_ptr, (starts + column).to(tl.float32), part == 0)
        tl.store(header_ptr + PROPOSALS, proposed, part == 0)
        above = _mass_above(row, summary_ptr, proposed, part, n_slices, SHAPE)
        tl.store(header_ptr + (HEADER_ROWS + part) * PROPOSALS, above)


@triton.jit
def _mass_above(
    row: Row, maxima_ptr: tl.tensor, pivots: tl.tensor, part: tl.tensor, n_slices: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Return this slice's mass above each pivot. The slices take the row's tiles in turn."""
    TILE: tl.constexpr = SHAPE.depth * SHAPE.across
    n_blocks, lowest = tl.cdiv(row.vocabulary, SHAPE.block), tl.min(pivots)
    mass = tl.zeros([PROPOSALS, SHAPE.across * SHAPE.block], tl.float32)
    for first in tl.range(part * TILE, n_blocks, n_slices * TILE, num_stages=1):
        blocks = first + tl.arange(0, TILE)[:, None]
        # A block with nothing above any pivot is not read.
        is_needed = tl.load(maxima_ptr + blocks, blocks < n_blocks, other=-INFINITY) > lowest
        values = load_tokens(row, blocks * SHAPE.block + tl.arange(0, SHAPE.block)[None, :], is_needed, SHAPE)
        values = tl.reshape(values, [1, SHAPE.depth, SHAPE.across * SHAPE.block])
        mass += tl.sum(tl.where(values > pivots[:, None, None], weigh(values, row.top, row.scale, SHAPE), 0.0), 1)
    return tl.sum(mass, 1)


@triton.jit
def load_proposals(proposals_ptr: tl.tensor, output: tl.tensor, n_slices: tl.tensor) -> tl.tuple:
    """Return the proposed tokens, their values, and the mass above each, summed over the slices."""
    proposals_ptr += output * ((HEADER_ROWS + n_slices) * PROPOSALS) + tl.arange(0, PROPOSALS)
    parts = tl.arange(0, MAX_SLICES)[:, None]
    masses = tl.load(proposals_ptr[None, :] + (HEADER_ROWS + parts) * PROPOSALS, parts < n_slices, other=0.0)
    return tl.load(proposals_ptr), tl.load(proposals_ptr + PROPOSALS), tl.sum(masses, 0)


@triton.jit
def first_kept(proposals: tl.tuple, pivot: tl.tensor, budget: tl.tensor) -> tl.tensor:
    """Return the first proposal above `pivot` that has less mass than `budget` above it, or -1 if there is none."""
    tokens, values, masses = proposals
    # A token is below 2^22, so one float holds both the token and its place among the proposals exactly.
    TURN: tl.constexpr = 2**22
    turns = (tl.arange(0, PROPOSALS) * TURN).to(tl.float32)
    best = tl.min(tl.where((values > pivot) & (masses < budget), turns + tokens, INFINITY))
    return tl.where(best < PROPOSALS * TURN, best.to(tl.int32) & (TURN - 1), -1)
