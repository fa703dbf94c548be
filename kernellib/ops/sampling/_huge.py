"""Weights and sums for a row of probabilities that has a +inf, or whose sum could overflow.

The summary and the sweeps add up probabilities as they are, because even a branch that is never taken makes a sweep's
registers spill. Such a row's sums are replaced afterwards by a slow loop, which an ordinary row branches past.
"""

import triton
import triton.language as tl

from kernellib.ops.sampling._rows import INFINITY, Row, load_tokens, weigh

# A row has at most 2^22 tokens, so probabilities up to 2^100 cannot overflow an fp32 sum.
HUGE = tl.constexpr(2.0**100)
# Multiplying by a power of two is exact, and this one brings every finite float below HUGE.
SHRINKING_FACTOR = tl.constexpr(2.0**-32)


@triton.jit
def weigh_safely(values: tl.tensor, top: tl.tensor, scale: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Return weights whose sum is finite. Probabilities of +inf share all the mass, as logits of +inf do."""
    if not SHAPE.is_logits:
        factor = tl.where(top > HUGE, tl.where(top == INFINITY, 0.0, SHRINKING_FACTOR), 1.0)
        values = tl.where(values == INFINITY, 1.0, values * factor)
    return weigh(values, top, scale, SHAPE)


@triton.jit
def sum_again_if_huge(
    row: Row, masses: tl.tensor, pivot: tl.tensor, SPACING: tl.constexpr, STEP: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """Replace sums that may have overflowed. Sum i is of the tokens `i * SPACING + n * STEP` that are above `pivot`."""
    if not SHAPE.is_logits and row.top > HUGE:
        firsts = tl.arange(0, masses.shape[0]) * SPACING
        masses = tl.zeros_like(masses)
        for n in tl.range(0, SHAPE.blocks * SHAPE.block // masses.shape[0], num_stages=1):
            values = load_tokens(row, firsts + n * STEP, firsts >= 0, SHAPE)
            masses += tl.where(values > pivot, weigh_safely(values, row.top, row.scale, SHAPE), 0.0)
    return masses
