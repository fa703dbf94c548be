"""Device helpers that describe one row: its parameters, its summary, and the weights of its tokens."""

from typing import NamedTuple

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
# Temperatures are clamped to this range, so that `(logit - top) * scale` is never zero times infinity.
COLDEST, HOTTEST = tl.constexpr(1e-30), tl.constexpr(1e30)


class Shape(NamedTuple):
    """The compile-time choices for one vocabulary and dtype."""

    is_logits: bool
    block: int  # The tokens in a block. The summary has one maximum and one mass for each block.
    blocks: int  # The blocks in a row, rounded up to a power of two.
    across: int  # A sweep's tile has `depth * across` blocks. The threads cover `across` of them side by side,
    depth: int  # and each thread holds its columns `depth` times over.
    warps: int
    shortlist: int  # The most tokens that are sorted in registers.


class Row(NamedTuple):
    """What a program knows about its row."""

    ptr: tl.tensor
    stride: tl.tensor
    vocabulary: tl.tensor
    list_ptr: tl.tensor  # Scratch memory, with room for the number of every block and then for a shortlist.
    maxima: tl.tensor  # The largest value of each block.
    top: tl.tensor  # The largest value of the row.
    scale: tl.tensor  # log2(e) / temperature.


@triton.jit
def parameter(value: tl.tensor, row: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Return a row's parameter. `value` is a pointer if it has a stride, and otherwise one number for all rows."""
    if STRIDE is not None:
        value = tl.load(value + row * STRIDE)
    return value


@triton.jit
def row_of(indices_ptr: tl.tensor, output: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Return the row that an output draws from. Without `indices`, output i draws from row i."""
    if indices_ptr is not None:
        output = tl.load(indices_ptr + output * STRIDE).to(tl.int64)
    return output


@triton.jit
def top_k_of(top_k: tl.tensor, row: tl.tensor, vocabulary: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Return a row's k as a float. When top-k is off, k is the size of the vocabulary."""
    k = tl.cast(parameter(top_k, row, STRIDE), tl.int64)
    return tl.where((k > 0) & (k < vocabulary), k, vocabulary).to(tl.float32)


@triton.jit
def scale_of(temperature: tl.tensor) -> tl.tensor:
    """Return the scale for which exp2(x * scale) is exp(x / temperature)."""
    temperature = tl.cast(temperature, tl.float32)
    return LOG2_E / tl.where(temperature > COLDEST, tl.minimum(temperature, HOTTEST), COLDEST)


@triton.jit
def nothing(SHAPE: tl.constexpr) -> tl.tensor:
    """Only a value above this can be drawn. A NaN fails every comparison, so it is never drawn either."""
    return tl.full([], -INFINITY if SHAPE.is_logits else 0.0, tl.float32)


@triton.jit
def weigh(values: tl.tensor, top: tl.tensor, scale: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Return weights in proportion to the probabilities. A logit equal to `top` weighs 1, even if both are +inf."""
    if SHAPE.is_logits:
        values = tl.exp2(tl.where(values == top, 0.0, (values - top) * scale))
    return values


@triton.jit
def load_tokens(row: Row, tokens: tl.tensor, wanted: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Load the wanted tokens' values. Every other lane gets a value that cannot be drawn."""
    wanted &= tokens < row.vocabulary
    other: tl.constexpr = -INFINITY if SHAPE.is_logits else 0.0
    return tl.load(row.ptr + tokens.to(tl.int64) * row.stride, wanted, other=other).to(tl.float32)


@triton.jit
def load_summary(summary_ptr: tl.tensor, vocabulary: tl.tensor, scale: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Return each block's largest value, the row's largest value, and each block's mass."""
    # The hint spreads the blocks over the threads one at a time, as the scattered store in `list_blocks` needs them.
    # Without it, that store's pointers would be exchanged through shared memory.
    blocks, n_blocks = tl.max_contiguous(tl.arange(0, SHAPE.blocks), 1), tl.cdiv(vocabulary, SHAPE.block)
    maxima = tl.load(summary_ptr + blocks, blocks < n_blocks, other=nothing(SHAPE))
    masses = tl.load(summary_ptr + n_blocks + blocks, blocks < n_blocks, other=0.0)
    top = tl.max(maxima)
    if SHAPE.is_logits:
        # Each block was weighed against its own maximum. From here on, all are weighed against the row's.
        masses *= weigh(maxima, top, scale, SHAPE)
    return maxima, top, masses
