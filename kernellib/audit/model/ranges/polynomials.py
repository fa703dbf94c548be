"""Functions of the size in a normal form, so that two ways of computing one stride are seen to be equal."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Literal, NamedTuple


class Factor(NamedTuple):
    """The size itself, or an operation that is no polynomial. A divisor is positive."""

    op: Literal["size", "div", "mod", "or"]
    args: tuple["Polynomial", ...] = ()


Monomial = tuple[Factor, ...]


class Polynomial(NamedTuple):
    """Its terms are sorted by degree, and no coefficient is 0."""

    terms: tuple[tuple[Monomial, int], ...]

    @property
    def number(self) -> int | None:
        """Its value, if it has no factor."""
        return None if any(monomial for monomial, _ in self.terms) else sum(c for _, c in self.terms)


class Values(NamedTuple):
    """Every value is among `low, low + step, ..., high`. The step of a single value is 0."""

    low: int
    high: int
    step: int


SIZE = Polynomial((((Factor("size"),), 1),))
_OPERATIONS: dict[str, Callable[[int, int], int]] = {"div": operator.floordiv, "mod": operator.mod, "or": operator.or_}


def constant(number: int) -> Polynomial:
    return _collected([((), number)])


def _collected(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    sums: Counter[Monomial] = Counter()
    for monomial, coefficient in terms:
        sums[tuple(sorted(monomial))] += coefficient
    return Polynomial(tuple(sorted((term for term in sums.items() if term[1]), key=lambda it: (len(it[0]), it[0]))))


def _factor(op: Literal["div", "mod", "or"], *args: Polynomial) -> Polynomial:
    return Polynomial((((Factor(op, args),), 1),))


def add(left: Polynomial, right: Polynomial) -> Polynomial:
    return _collected(left.terms + right.terms)


def subtract(left: Polynomial, right: Polynomial) -> Polynomial:
    return add(left, multiply(right, constant(-1)))


def multiply(left: Polynomial, right: Polynomial) -> Polynomial:
    return _collected((first + second, a * b) for first, a in left.terms for second, b in right.terms)


def divide(dividend: Polynomial, divisor: Polynomial) -> Polynomial:
    """Rounds down."""
    whole, rest = _long_division(dividend, divisor)
    if (number := divisor.number) is None:
        return add(whole, _factor("div", rest, divisor)) if rest.terms else whole
    if rest.number is not None:
        return add(whole, constant(rest.number // number))
    common = math.gcd(number, *(c for monomial, c in rest.terms if monomial))
    reduced = _collected((monomial, c // common) for monomial, c in rest.terms)
    return add(whole, _factor("div", reduced, constant(number // common)))


def modulo(dividend: Polynomial, divisor: Polynomial) -> Polynomial:
    rest = _long_division(dividend, divisor)[1]
    if rest.number is not None and divisor.number is not None:
        return constant(rest.number % divisor.number)
    return _factor("mod", rest, divisor) if rest.terms else rest


def bitwise_or(left: Polynomial, right: Polynomial) -> Polynomial:
    return _factor("or", left, right)


def _long_division(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """`whole` and `rest`, with `dividend = whole * divisor + rest`."""
    (leading, leading_coefficient), whole, rest = divisor.terms[-1], constant(0), dividend
    for monomial, _ in reversed(dividend.terms):
        times, inexact = divmod(dict(rest.terms).get(monomial, 0), leading_coefficient)
        if not inexact and Counter(leading) <= Counter(monomial):
            part = _collected([(tuple((Counter(monomial) - Counter(leading)).elements()), times)])
            whole, rest = add(whole, part), subtract(rest, multiply(part, divisor))
    # A remainder of more terms than the dividend had would only make the proofs harder.
    return (whole, rest) if len(rest.terms) <= len(dividend.terms) else (constant(0), dividend)


@lru_cache(maxsize=1 << 14)
def value_at(polynomial: Polynomial, size: int) -> int:
    def of(factor: Factor) -> int:
        if factor.op == "size":
            return size
        left, right = (value_at(it, size) for it in factor.args)
        # A divisor can be 0 only at a size that the run has already excluded.
        return _OPERATIONS[factor.op](left, right if factor.op == "or" else max(right, 1))

    return sum(c * math.prod(map(of, monomial)) for monomial, c in polynomial.terms)


@lru_cache(maxsize=1 << 14)
def values_over(polynomial: Polynomial, sizes: range) -> Values:
    """Bounds that hold at each of these sizes. They need not be tight."""
    low = high = step = 0
    for monomial, coefficient in polynomial.terms:
        term = Values(coefficient, coefficient, 0)
        for factor in monomial:
            term = _product(term, _values_of(factor, sizes))
        low, high, step = low + term.low, high + term.high, math.gcd(step, term.step)
    return Values(low, high, step)


def _product(a: Values, b: Values) -> Values:
    corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    return Values(min(corners), max(corners), math.gcd(a.step * b.low, b.step * a.low, a.step * b.step))


def _values_of(factor: Factor, sizes: range) -> Values:
    if factor.op == "size":
        return _between(sizes[0], sizes[-1], sizes.step)
    a, b = (values_over(it, sizes) for it in factor.args)
    if factor.op == "or":
        return _between(max(a.low, b.low, _shared_bits(a) | _shared_bits(b)), _all_ones(max(a.high, b.high)))
    b = _between(max(b.low, 1), max(b.high, 1))
    is_exact = not b.step and a.step % b.low == 0
    if factor.op == "div":
        corners = [x // y for x in (a.low, a.high) for y in (b.low, b.high)]
        return _between(min(corners), max(corners), a.step // b.low if is_exact else 1)
    if is_exact:
        return _between(a.low % b.low, a.low % b.low)
    if not b.step and a.low // b.low == a.high // b.low:
        return _between(a.low % b.low, a.high % b.low, a.step)
    return _between(0, b.high - 1)


def _between(low: int, high: int, step: int = 1) -> Values:
    return Values(low, high, step if low < high else 0)


def _shared_bits(values: Values) -> int:
    """The leading bits that all the values have. The operands of `or` are never negative."""
    low, high = max(values.low, 0), max(values.high, 0)
    return low & ~_all_ones(low ^ high)


def _all_ones(number: int) -> int:
    return (1 << max(number, 0).bit_length()) - 1
