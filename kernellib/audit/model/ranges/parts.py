"""The sizes at which the host code does what it did at one of them.

The case runs at one size, and each test of a number that depends on the size gets the answer that it has there. The
part then shrinks to the sizes that would give the same answer, so whatever is proved of the run holds for them all.
"""

import bisect
import itertools
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from kernellib.audit.model.ranges.polynomials import Polynomial, value_at, values_over

# A test is tried at this many sizes on each side of the run's own, to see whether it is a threshold or a remainder.
_NEIGHBOURS = 3
_SPREAD = 24


class NeedsOneSize(BaseException):
    """The run would hold for its own size alone. It is no `Exception`, so that a fallback path does not swallow it."""


class Condition(NamedTuple):
    """That `polynomial` compares so with 0."""

    polynomial: Polynomial
    relation: Literal[">=", "<", "==", "!="]

    def holds_at(self, size: int) -> bool:
        value = value_at(self.polynomial, size)
        return {">=": value >= 0, "<": value < 0, "==": value == 0, "!=": value != 0}[self.relation]

    def holds_over(self, sizes: range) -> bool:
        """False if the bounds do not show it."""
        low, high, step = values_over(self.polynomial, sizes)
        is_never_zero = low > 0 or high < 0 or (step > 0 and low % step != 0)
        return {">=": low >= 0, "<": high < 0, "==": low == high == 0, "!=": is_never_zero}[self.relation]


@dataclass(frozen=True)
class Part:
    """Those of `sizes` that meet every condition."""

    sizes: range
    conditions: tuple[Condition, ...] = ()

    def __contains__(self, size: int) -> bool:
        return size in self.sizes and all(condition.holds_at(size) for condition in self.conditions)


class Tracker:
    """Holds the part of one run, which is made at `size`."""

    def __init__(self, sizes: range, size: int) -> None:
        self.part, self.size = Part(sizes), size
        # Code may swallow the error, and then go on in a way that no real run does.
        self.refusal: NeedsOneSize | None = None

    def is_nonnegative(self, polynomial: Polynomial) -> bool:
        answer = value_at(polynomial, self.size) >= 0
        self._require(Condition(polynomial, ">=" if answer else "<"))
        return answer

    def is_zero(self, polynomial: Polynomial) -> bool:
        answer = value_at(polynomial, self.size) == 0
        self._require(Condition(polynomial, "==" if answer else "!="))
        return answer

    def _require(self, condition: Condition) -> None:
        if condition in self.part.conditions or condition.holds_over(self.part.sizes):
            return
        sizes = self._narrowed(condition)
        if len(sizes) == 1:
            self.refusal = NeedsOneSize()
            raise self.refusal
        # Only these conditions make the part right. Narrowing its range makes the bounds of later numbers tight.
        conditions = tuple(it for it in (*self.part.conditions, condition) if not it.holds_over(sizes))
        self.part = replace(self.part, sizes=sizes, conditions=conditions)

    def _narrowed(self, condition: Condition) -> range:
        """Any range will do that holds the run's size, but one that is too small costs further runs."""
        sizes = self.part.sizes
        here, last = sizes.index(self.size), len(sizes) - 1
        if (period := _period(condition, sizes)) is not None:
            return sizes[here % period :: period]
        near = range(here - _NEIGHBOURS, here + _NEIGHBOURS + 1)
        spread = (last * place // _SPREAD + shift for place in range(_SPREAD + 1) for shift in (0, 1))
        places = sorted({it for it in (*near, *spread) if 0 <= it <= last})
        holds = [condition.holds_at(sizes[place]) for place in places]
        if _has_remainder(condition.polynomial) or sum(answer for answer, _ in itertools.groupby(holds)) > 1:
            return sizes
        if all(holds):
            return sizes
        first = bisect.bisect_left(range(here + 1), True, key=lambda place: condition.holds_at(sizes[place]))
        end = bisect.bisect_left(range(last + 1), True, here, key=lambda place: not condition.holds_at(sizes[place]))
        return sizes[first:end]


def _period(condition: Condition, sizes: range) -> int | None:
    """For `(a * size + b) % c == r`, the number of steps from one size that meets it to the next."""
    varying = [monomial for monomial, _ in condition.polynomial.terms if monomial]
    if condition.relation != "==" or len(varying) != 1 or [factor.op for factor in varying[0]] != ["mod"]:
        return None
    dividend, divisor = varying[0][0].args
    is_linear = all([factor.op for factor in monomial] in ([], ["size"]) for monomial, _ in dividend.terms)
    if not is_linear or divisor.number is None:
        return None
    return divisor.number // math.gcd(divisor.number, values_over(dividend, sizes).step)


def _has_remainder(polynomial: Polynomial) -> bool:
    return any(factor.op == "mod" for monomial, _ in polynomial.terms for factor in monomial)
