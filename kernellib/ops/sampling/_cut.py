"""Find where a filter cuts a row, without sorting. A cut is a value, and the tokens above it are kept."""

import triton
import triton.language as tl

from kernellib.ops.sampling._rows import INFINITY, Row, nothing
from kernellib.ops.sampling._sweep import sweep

SIGN = tl.constexpr(-(2**31))
SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def to_key(values: tl.tensor) -> tl.tensor:
    """Map floats to integers in the same order, so that neighbouring floats are one apart. Both zeros give 0."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, SIGN - bits, bits)


@triton.jit
def from_key(keys: tl.tensor) -> tl.tensor:
    return tl.where(keys < 0, SIGN - keys, keys).to(tl.float32, bitcast=True)


@triton.jit
def just_below(value: tl.tensor) -> tl.tensor:
    """Return the next smaller float, so that `x > just_below(value)` means `x >= value`."""
    return from_key(to_key(value) - 1)


@triton.jit
def halfway(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Return the middle one of the floats from `low` to `high`. It is `low` when no float lies between them."""
    low, high = to_key(low), to_key(high)
    # This is (low + high) // 2, written so that the sum cannot overflow.
    return from_key((low & high) + ((low ^ high) >> 1))


@triton.jit
def budget_of(top_p: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Top-p keeps a token if the mass above it is less than this. It is positive, so the likeliest token is kept."""
    return tl.where(top_p < 1, tl.maximum(top_p * total, SMALLEST_NORMAL), INFINITY)


@triton.jit
def min_p_cut(row: Row, min_p: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Return the cut of min-p, which depends on the row's largest value alone."""
    share = tl.minimum(min_p, 1.0)
    least = row.top + tl.log2(share) / row.scale if SHAPE.is_logits else row.top * share
    least = tl.minimum(least, row.top)
    return tl.where((min_p > 0) & (least > nothing(SHAPE)), just_below(least), nothing(SHAPE))


@triton.jit
def rough_top_k_cut(row: Row, k: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Return a pivot at or below the cut of top-k, without reading a token.

    Each block's maximum is a token, so a pivot with k maxima above it has at least k tokens above it.
    """
    pivot = nothing(SHAPE)
    is_needed = row.maxima > pivot
    n_needed = tl.sum(is_needed.to(tl.float32))
    if n_needed >= k:
        pivot, high = just_below(tl.min(tl.where(is_needed, row.maxima, INFINITY))), row.top
        probe = halfway(pivot, high)
        # Reading an eighth more blocks than necessary costs less than the steps that would rule them out.
        while (n_needed > k * 1.125) & (probe > pivot):
            n_above = tl.sum((row.maxima > probe).to(tl.float32))
            if n_above >= k:
                pivot, n_needed = probe, n_above
            else:
                high = probe
            probe = halfway(pivot, high)
    return pivot


@triton.jit
def exact_cut(row: Row, rough: tl.tensor, k: tl.tensor, budget: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Return the cut, and the mass that it keeps. Every kept token must be above the pivot `rough`.

    Tokens up to `low` are dropped, and tokens from `high` up are kept. Each sweep halves the floats between the two, so
    there are at most 33 sweeps. There are usually far fewer, because an end that moves goes on to the nearest token.
    """
    low, high = rough, row.top
    probe, kept_mass, is_open = low, 0.0, True
    while is_open:
        columns, count, above, below = sweep(row, probe, SHAPE)
        mass = tl.sum(columns)
        if (count >= k) | (mass >= budget) | (probe == low):
            low, kept_mass = just_below(above), mass
        if (count <= k) & (mass < budget):
            high = below
        probe = halfway(low, high)
        is_open = probe > low
    return low, kept_mass
