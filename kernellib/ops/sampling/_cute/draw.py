"""Draw a token that every filter keeps. While a filter refuses a token, draw again among the likelier ones."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, const_expr

from kernellib.ops._hopper import ptx
from kernellib.ops.sampling._cute.numbers import from_key, to_key
from kernellib.ops.sampling._cute.row import INFINITY, Row, weigh
from kernellib.ops.sampling._cute.tally import tally_above
from kernellib.ops.sampling._cute.tiling import Tiling
from kernellib.ops.sampling._cute.top_k import Bracket, Outline, empty_outline, most_mass_above, narrow

SMALLEST_NORMAL = 2.0**-126


class Filters(NamedTuple):
    """A `top_k` of 0, a `top_p` of 1 and a `min_p` of 0 keep every token."""

    top_k: Int32
    top_p: Float32
    min_p: Float32


@cute.jit
def draw(tiling: cutlass.Constexpr, order: cutlass.Constexpr, row: Row, filters: Filters, guess: Float32) -> Int32:
    k, top_p, min_p = filters
    low, high, n_above = Float32(tiling.nothing), Float32(tiling.nothing), Int32(0)
    outline = empty_outline()
    if k > 0:
        guess = ptx.select((guess > low) & (guess < row.top), guess, low)
        # A few tokens too many cost less than another histogram, since a draw seldom lands on one of them.
        low, high, n_above = narrow(tiling, row, k, Bracket(guess, row.top, Int32(0)), (k >> 3) + 2, outline)
    floor = ptx.largest(low, min_p_cut(tiling, row, min_p))

    # Top-p is a share of the mass above `base`, so the first tally starts there.
    base = floor
    if const_expr(order == "top_k_first"):
        base = ptx.select(top_p < 1, low, floor)
    elif const_expr(order == "joint" and tiling.is_logits):
        base = ptx.select(top_p < 1, Float32(tiling.nothing), floor)
    total, count, token, value = tally_above(tiling, row, base)
    doubt = Float32(0.0)
    if const_expr(order != "joint"):
        # That mass includes the spare tokens, none of which weighs more than `high`.
        doubt = ptx.select(low < high, ptx.largest(count - Float32(k), 0.0) * weigh(tiling, row, high), doubt)
    elif const_expr(not tiling.is_logits):
        total = Float32(1.0)
    least_budget, most_budget = budget_of(top_p, total - doubt), budget_of(top_p, total)

    is_kept = needs_no_test(tiling, row, outline, value, ptx.largest(high, floor), least_budget)
    while not is_kept:
        # One tally both tests the token, and draws the next among those above it.
        mass, count, next_token, next_value = tally_above(tiling, row, ptx.largest(value, floor))
        is_kept = (value > floor) & ((count < Float32(k)) | (k == 0)) & (mass < most_budget)
        if const_expr(order != "joint" and tiling.has_top_k):  # noqa: SIM102 (this test is made at compile time)
            if is_kept & (mass >= least_budget):
                # Only now does the exact cut matter. The two budgets differ by a few tokens, so that is rare.
                cut = narrow(tiling, row, k, Bracket(low, high, n_above), Int32(0), outline).low
                most_budget = budget_of(top_p, tally_above(tiling, row, ptx.largest(cut, base)).mass)
                least_budget, is_kept = most_budget, mass < most_budget
        if not is_kept:
            token, value = next_token, next_value
            is_kept = needs_no_test(tiling, row, outline, value, ptx.largest(high, floor), least_budget)
    return token


def needs_no_test(
    tiling: Tiling, row: Row, outline: Outline, value: Float32, sure_above: Float32, budget: Float32
) -> Boolean:
    """Top-k and min-p keep every token above `sure_above`."""
    fits = budget == INFINITY
    if tiling.has_top_k:
        fits |= most_mass_above(tiling, row, outline, value) < budget
    return (value == row.top) | ((value > sure_above) & fits)


def budget_of(top_p: Float32, total: Float32) -> Float32:
    """Top-p keeps a token if the mass above it is less than this."""
    return ptx.select(top_p < 1, ptx.largest(top_p * total, SMALLEST_NORMAL), Float32(INFINITY))


def min_p_cut(tiling: Tiling, row: Row, min_p: Float32) -> Float32:
    """Min-p keeps the tokens above this."""
    share = ptx.smallest(min_p, 1.0)
    least = row.top + ptx.log2(share, subnormal=True) / row.scale if tiling.is_logits else row.top * share
    least = ptx.smallest(least, row.top)
    return ptx.select((min_p > 0) & (least > tiling.nothing), from_key(to_key(least) - 1), Float32(tiling.nothing))
