"""Find where a filter cuts a row, without sorting. A cut is a pivot: the tokens above it are kept."""

import triton
import triton.language as tl

from kernellib.ops.sampling._rows import INFINITY, Row, nothing, sweep

SIGN = tl.constexpr(-(2**31))
SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def to_key(values: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, with neighbours one apart. Both zeros give 0."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, SIGN - bits, bits)


@triton.jit
def from_key(keys: tl.tensor) -> tl.tensor:
    return tl.where(keys < 0, SIGN - keys, keys).to(tl.float32, bitcast=True)


@triton.jit
def just_below(value: tl.tensor) -> tl.tensor:
    return from_key(to_key(value) - 1)


@triton.jit
def halfway(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """As many floats lie on either side. It is above `low` only if some float is between the two."""
    low, high = to_key(low), to_key(high)
    return from_key((low & high) + ((low ^ high) >> 1))


@triton.jit
def budget_of(top_p: tl.tensor, total: tl.tensor) -> tl.tensor:
    """A token is kept while the mass above it is less than this. The likeliest always is."""
    return tl.where(top_p < 1, tl.maximum(top_p * total, SMALLEST_NORMAL), INFINITY)


@triton.jit
def min_p_cut(row: Row, min_p: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    share = tl.minimum(min_p, 1.0)
    least = row.top + tl.log2(share) / row.scale if SHAPE.is_logits else row.top * share
    least = tl.minimum(least, row.top)
    return tl.where((min_p > 0) & (least > nothing(SHAPE)), just_below(least), nothing(SHAPE))


@triton.jit
def rough_top_k_cut(row: Row, k: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """A pivot at or below the true cut, from registers alone: k blocks' maxima are k tokens."""
    pivot = nothing(SHAPE)
    is_live = row.maxima > pivot
    n_live = tl.sum(is_live.to(tl.float32))
    if n_live >= k:
        pivot, high = just_below(tl.min(tl.where(is_live, row.maxima, INFINITY))), row.top
        probe = halfway(pivot, high)
        # A few blocks to spare cost less than the steps that would rule them out.
        while (n_live > k * 1.125) & (probe > pivot):
            n_above = tl.sum((row.maxima > probe).to(tl.float32))
            if n_above >= k:
                pivot, n_live = probe, n_above
            else:
                high = probe
            probe = halfway(pivot, high)
    return pivot


@triton.jit
def exact_cut(row: Row, rough: tl.tensor, k: tl.tensor, budget: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """The cut, and the mass that it keeps. `rough` is a pivot that loses no kept token.

    Tokens up to `low` are out, and those from `high` are in. Each sweep halves the floats between them, and then moves
    that end on to the nearest token, so there are at most 33 sweeps, and about as many as it takes to halve the tokens.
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
