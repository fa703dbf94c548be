"""Simple top-k samplers for the lower rungs. They take contiguous fp32 probabilities whose rows sum to 1."""

import triton
import triton.language as tl

from kernellib.ops.sampling._cut import halfway
from kernellib.ops.sampling._random import pick, uniforms

TILE = tl.constexpr(8192)
BLOCK = tl.constexpr(256)
BLOCKS_A_PROGRAM = tl.constexpr(16)
# Each row has its own random numbers, so one seed is enough to check and time the kernels.
SEED = tl.constexpr(7)


@triton.jit
def read_row(row_ptr: tl.tensor, vocabulary: tl.tensor, pivot: tl.tensor) -> tl.tuple:
    """Read the whole row. Return the mass above `pivot` in each column of a tile, and the number of tokens above it."""
    columns, counts = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for first in range(0, vocabulary, TILE):
        tokens = first + tl.arange(0, TILE)
        values = tl.load(row_ptr + tokens, tokens < vocabulary, other=0.0)
        columns += tl.where(values > pivot, values, 0.0)
        counts += (values > pivot).to(tl.float32)
    return columns, tl.sum(counts)


@triton.jit
def draw_above(
    row_ptr: tl.tensor,
    vocabulary: tl.tensor,
    pivot: tl.tensor,
    columns: tl.tensor,
    attempt: tl.tensor,
    TILES: tl.constexpr,
) -> tl.tensor:
    """Draw a token above `pivot`: first a column, and then one of that column's tokens."""
    first, second = uniforms((tl.full([], SEED, tl.int64), tl.zeros([], tl.int64), tl.program_id(0)), attempt)
    column = pick(columns, first)
    tokens = tl.arange(0, TILES) * TILE + column
    values = tl.load(row_ptr + tokens, tokens < vocabulary, other=0.0)
    return pick(tl.where(values > pivot, values, 0.0), second) * TILE + column


@triton.jit
def search_kernel(
    probs_ptr: tl.tensor, tokens_ptr: tl.tensor, vocabulary: tl.tensor, k: tl.tensor, TILES: tl.constexpr
) -> None:
    row_ptr = probs_ptr + tl.program_id(0).to(tl.int64) * vocabulary
    pivot, attempt = tl.zeros([], tl.float32), tl.zeros([], tl.int32)
    high = tl.full([], 1.0, tl.float32)
    while halfway(pivot, high) > pivot:
        probe = halfway(pivot, high)
        columns, count = read_row(row_ptr, vocabulary, probe)
        pivot, high = tl.where(count >= k, probe, pivot), tl.where(count >= k, high, probe)
    columns, count = read_row(row_ptr, vocabulary, pivot)
    token = draw_above(row_ptr, vocabulary, pivot, columns, attempt, TILES)
    tl.store(tokens_ptr + tl.program_id(0), token)


@triton.jit
def reject_kernel(
    probs_ptr: tl.tensor, tokens_ptr: tl.tensor, vocabulary: tl.tensor, k: tl.tensor, TILES: tl.constexpr
) -> None:
    row_ptr = probs_ptr + tl.program_id(0).to(tl.int64) * vocabulary
    pivot, attempt = tl.zeros([], tl.float32), tl.zeros([], tl.int32)
    columns, count = read_row(row_ptr, vocabulary, pivot)
    token = tl.zeros([], tl.int32)
    while (attempt == 0) | (count >= k):
        token = draw_above(row_ptr, vocabulary, pivot, columns, attempt, TILES)
        pivot, attempt = tl.load(row_ptr + token, token < vocabulary, other=1.0), attempt + 1
        columns, count = read_row(row_ptr, vocabulary, pivot)
    tl.store(tokens_ptr + tl.program_id(0), token)


@triton.jit
def maxima_kernel(probs_ptr: tl.tensor, maxima_ptr: tl.tensor, vocabulary: tl.tensor, BLOCKS: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * BLOCKS_A_PROGRAM + tl.arange(0, BLOCKS_A_PROGRAM)
    tokens = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(probs_ptr + row * vocabulary + tokens, tokens < vocabulary, other=0.0)
    tl.store(maxima_ptr + row * BLOCKS + blocks, tl.max(values, 1))


@triton.jit
def head_start_kernel(
    probs_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    vocabulary: tl.tensor,
    k: tl.tensor,
    TILES: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row_ptr = probs_ptr + tl.program_id(0).to(tl.int64) * vocabulary
    pivot, attempt = tl.zeros([], tl.float32), tl.zeros([], tl.int32)
    blocks = tl.arange(0, BLOCKS)
    maxima = tl.load(maxima_ptr + tl.program_id(0).to(tl.int64) * BLOCKS + blocks, blocks * BLOCK < vocabulary, other=0)
    high = tl.full([], 1.0, tl.float32)
    while halfway(pivot, high) > pivot:
        probe = halfway(pivot, high)
        is_enough = tl.sum((maxima > probe).to(tl.float32)) >= k
        pivot, high = tl.where(is_enough, probe, pivot), tl.where(is_enough, high, probe)
    columns, count = read_row(row_ptr, vocabulary, pivot)
    token = tl.zeros([], tl.int32)
    while (attempt == 0) | (count >= k):
        token = draw_above(row_ptr, vocabulary, pivot, columns, attempt, TILES)
        pivot, attempt = tl.load(row_ptr + token, token < vocabulary, other=1.0), attempt + 1
        columns, count = read_row(row_ptr, vocabulary, pivot)
    tl.store(tokens_ptr + tl.program_id(0), token)
