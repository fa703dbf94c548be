"""Values that are too long to write out, and are known by their laws: a running sum, and where a bisection ends.

A proof uses the laws. A counterexample is replayed on real elements, which are added up or searched.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kernellib.audit.analysis.symbolic.expression import FUNCTION, INVENTED, TRUE, ZERO, Atom, Expr, make

# The sum up to `i + 1` is written as that up to `i` and one term, so that their difference simplifies to a length.
_NEAREST = 2


@dataclass(frozen=True, eq=False)
class RunningSum:
    """The terms before each position, added up. Before position 0 they count negatively."""

    name: str
    # The term at any position, whose bounds hold for all integers.
    position: Atom
    term: Expr
    term_at: Callable[[Expr], Expr]
    length: int
    # Whether a counterexample can be replayed: the terms are few enough, and none is merely bounded.
    attained: bool


@dataclass(frozen=True, eq=False)
class Bisection:
    """Halves the range between its first two arguments until they are neighbours, and gives the lower end.

    The lower end moves to the middle if the test holds there, and otherwise the upper end does.
    """

    # Takes a position and the other arguments.
    holds: Callable[[Expr, tuple[Expr, ...]], Expr]
    # Takes the two ends.
    middle: Callable[[Expr, Expr], Expr]
    attained: bool


def running_sum(sums: RunningSum, index: Expr) -> Expr:
    # Places that differ by a little must agree on one start. One that begins at 0 gives the tightest bounds.
    term, distance = sums.term, index.low if abs(index.low - index.constant) <= _NEAREST else index.constant
    if term.is_constant:
        return index * term.constant
    if 0 < abs(distance) <= _NEAREST:
        start = index - distance
        between = sum((sums.term_at(start + i) for i in range(min(distance, 0), max(distance, 0))), ZERO)
        return running_sum(sums, start) + (between if distance > 0 else -between)
    if index is ZERO:
        return ZERO
    corners = [count * size for count in (index.low, index.high) for size in (term.low, term.high)]
    return make("sum", (index,), min(corners), max(corners), sums, _uses(sums), term.zeros)


def bisected(bisection: Bisection, args: tuple[Expr, ...]) -> Expr:
    low, high = args[0].low, max(args[0].high, args[1].high - 1)
    if (args[1] - args[0]).low >= 2 and bisection.holds(args[0] + 1, args[2:]) is TRUE:
        low += 1
    return make("bisection", args, low, high, bisection, _uses(bisection))


def _uses(function: RunningSum | Bisection) -> int:
    return FUNCTION if function.attained else FUNCTION | INVENTED
