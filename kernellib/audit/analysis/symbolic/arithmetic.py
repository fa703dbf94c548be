"""Products, quotients, minima and maxima. `divide` and `modulo` round down, as Python does."""

import math
import operator
from collections.abc import Iterator

from kernellib.audit.analysis.symbolic.expression import (
    ONE,
    ZERO,
    Atom,
    Expr,
    constant,
    linear,
    make,
    per_thread,
    trailing_zeros,
    without_pointers,
)
from kernellib.audit.analysis.symbolic.logic import CONDITIONS, less, nonnegative, select, two_valued

_SMALLEST_RECIPROCAL_SHIFT = 1 << 15
_FIRST_FEW = 16


def multiply(left: Expr, right: Expr) -> Expr:
    if right.is_constant:
        return left * right.constant
    if left.is_constant:
        return right * left.constant
    if left.is_per_thread and right.is_per_thread:
        return per_thread(operator.mul, left, right)
    for first, second in ((left, right), (right, left)):
        if choice := two_valued(first):
            return select(choice[0], second * choice[1], second * choice[2])
        if (atom := first.atom) is not None and atom.op == "div" and atom.args[1] is second:
            return atom.args[0] - modulo(*atom.args)
    (left_factor, left), (right_factor, right) = _primitive(left), _primitive(right)
    if left.terms[-1][0].order > right.terms[-1][0].order:
        left, right = right, left
    corners = [a * b for a in (left.low, left.high) for b in (right.low, right.high)]
    low = max(0, min(corners)) if left is right else min(corners)
    return make("mul", (left, right), low, max(corners), zeros=left.zeros + right.zeros) * (left_factor * right_factor)


def _primitive(expr: Expr) -> tuple[int, Expr]:
    factor = math.gcd(expr.constant, *[c for _, c in expr.terms]) * (1 if expr.terms[-1][1] > 0 else -1)
    return factor, _exact_quotient(expr, factor)


def _exact_quotient(expr: Expr, divisor: int) -> Expr:
    return linear(expr.constant // divisor, [(atom, c // divisor) for atom, c in expr.terms])


def divide(dividend: Expr, divisor: Expr | int) -> Expr:
    """The divisor must be positive."""
    dividend = without_pointers(dividend)
    if isinstance(divisor, int):
        divisor = constant(divisor)
    if dividend.is_per_thread and divisor.is_per_thread:
        return per_thread(operator.floordiv, dividend, divisor)
    if divisor.is_constant:
        return _divide_by_constant(dividend, divisor.constant)
    corners = [a // b for a in (dividend.low, dividend.high) for b in (max(divisor.low, 1), divisor.high)]
    if min(corners) == max(corners):
        return constant(corners[0])
    return make("div", (dividend, divisor), min(corners), max(corners))


def _divide_by_constant(dividend: Expr, divisor: int) -> Expr:
    low, high = dividend.low // divisor, dividend.high // divisor
    if low == high:
        return constant(low)
    if choice := two_valued(dividend):
        return select(choice[0], constant(choice[1] // divisor), constant(choice[2] // divisor))
    if (quotient := _undo_reciprocal_by_thread(dividend, divisor)) is not None:
        return quotient
    if high - low == 1 and divisor >= _SMALLEST_RECIPROCAL_SHIFT and divisor.bit_count() == 1:
        return nonnegative(dividend - high * divisor) + low
    whole, rest = dividend.split(lambda _, c: c % divisor == 0)
    if whole is not ZERO:
        return _exact_quotient(whole, divisor) + divide(rest, divisor)
    if not 0 <= dividend.constant < divisor:
        carried = dividend.constant // divisor
        return divide(dividend - carried * divisor, divisor) + carried
    for varying, fixed in (
        dividend.split(lambda atom, _: atom.op != "table"),
        dividend.split(lambda atom, _: atom.op not in CONDITIONS),
    ):
        factor = math.gcd(divisor, *[c for _, c in varying.terms])
        if factor > 1 and len(fixed.terms) <= 1:
            return divide(_exact_quotient(varying, factor) + divide(fixed, factor), divisor // factor)
    for atom, coefficient in reversed(dividend.terms):
        if coefficient == 1 and atom.op == "div" and atom.args[1].is_constant:
            inner = atom.args[1].constant
            return divide(atom.args[0] + (dividend - atom.expr) * inner, inner * divisor)
    if (quotient := _undo_reciprocal(dividend, divisor)) is not None:
        return quotient
    newest = dividend.terms[-1][0]
    if dividend is newest.expr and newest.op == "or" and divisor.bit_count() == 1:
        # The test that compilers put before a 64-bit division: do both operands fit in 32 bits?
        for small, other in (newest.args, newest.args[::-1]):
            if small.within(0, divisor - 1):
                return divide(other, divisor)
    return make("div", (dividend, constant(divisor)), low, high)


def _undo_reciprocal(dividend: Expr, divisor: int) -> Expr | None:
    """Compilers divide by d with a multiplication by about 2^k / d and a shift. Get the division back.

    For any fraction p/d, floor((m*y + c) / D) = floor((p*y + floor(((m*d - D*p)*y + c*d) / D)) / d).
    With the right fraction the inner term is a constant, or the sign of y.
    """
    multiplier = math.gcd(*[c for _, c in dividend.terms])
    if divisor < _SMALLEST_RECIPROCAL_SHIFT or divisor.bit_count() != 1 or multiplier == 1:
        return None
    operand = _exact_quotient(dividend - dividend.constant, multiplier)
    spread = min(operand.high - operand.low, 1 << (31 if divisor < 1 << 60 else 63))
    word_value = operand
    if (atom := operand.atom) is not None and atom.op == "wrap":
        # The reciprocal is exact only within the word. What was meant beyond it is still a division.
        word_value = minimum(maximum(operand, constant(atom.data.low)), constant(atom.data.high))
        spread = min(spread, 1 << (atom.data.bits - 1))
    for numerator, denominator in _convergents(multiplier, divisor):
        error = multiplier * denominator - divisor * numerator
        if abs(error) * spread <= divisor:
            if numerator == 0 or numerator * denominator >= multiplier:
                return None
            correction = divide(word_value * error + dividend.constant * denominator, divisor)
            scaled = operand * numerator + correction
            if correction.high - correction.low <= 1 or denominator == 1:
                return divide(scaled, denominator)
            # `divide` would fold the correction back in.
            return make("div", (scaled, constant(denominator)), scaled.low // denominator, scaled.high // denominator)
    return None


def _undo_reciprocal_by_thread(dividend: Expr, divisor: int) -> Expr | None:
    """The same where c differs by thread, and shares no factor with m. That is what is left of `(block + lane) / d`.

    The inner term grows or falls with y. If it is the same for all but y's first few values, it depends on the thread
    alone from there on, and those few can be compared one by one.
    """
    common, own = dividend.split(lambda atom, _: atom.op != "table")
    multiplier = math.gcd(*[c for _, c in common.terms])
    if divisor.bit_count() != 1 or min(divisor, multiplier) < _SMALLEST_RECIPROCAL_SHIFT or not own.terms:
        return None
    operand = _exact_quotient(common, multiplier)
    for numerator, denominator in _convergents(multiplier, divisor):
        error = multiplier * denominator - divisor * numerator
        # Over a short range a rough fraction would do too, but only the compiler's own cancels against its remainder.
        if abs(error) * max(operand.high - operand.low, _SMALLEST_RECIPROCAL_SHIFT) <= divisor:
            break
    # A fraction without an error is an ordinary shift, which the other rules simplify further.
    if not error or not 0 < numerator * denominator < min(multiplier, _SMALLEST_RECIPROCAL_SHIFT):
        return None
    inner = divide(own * denominator + error * operand.high, divisor)
    for value in range(operand.low, operand.low + _FIRST_FEW):
        if divide(own * denominator + error * value, divisor) is inner:
            return divide(operand * numerator + inner, denominator)
        if divide(own + multiplier * value, divisor) is not divide(inner + numerator * value, denominator):
            break
    return None


def _convergents(numerator: int, denominator: int) -> Iterator[tuple[int, int]]:
    """Ever closer fractions to numerator / denominator."""
    before, last = (0, 1), (1, 0)
    while denominator:
        whole, rest = divmod(numerator, denominator)
        numerator, denominator = denominator, rest
        before, last = last, (whole * last[0] + before[0], whole * last[1] + before[1])
        yield last


def modulo(dividend: Expr, divisor: Expr | int) -> Expr:
    """The divisor must be positive."""
    dividend = without_pointers(dividend)
    if isinstance(divisor, int):
        divisor = constant(divisor)
    if dividend.is_per_thread and divisor.is_per_thread:
        return per_thread(operator.mod, dividend, divisor)
    if divisor.is_constant:
        return _modulo_constant(dividend, divisor.constant)
    if dividend.within(0, divisor.low - 1):
        return dividend
    high = min(divisor.high - 1, dividend.high) if dividend.low >= 0 else divisor.high - 1
    return make("mod", (dividend, divisor), 0, high)


def _modulo_constant(dividend: Expr, divisor: int) -> Expr:
    period = dividend.low // divisor
    if period == dividend.high // divisor:
        return dividend - period * divisor
    if choice := two_valued(dividend):
        return select(choice[0], constant(choice[1] % divisor), constant(choice[2] % divisor))
    whole, rest = dividend.split(lambda atom, c: (c << atom.zeros) % divisor == 0)
    if whole is not ZERO:
        return modulo(rest, divisor)
    for atom, coefficient in dividend.terms:
        if (modulus := _modulus(atom)) and modulus * coefficient % divisor == 0:
            return modulo(dividend + (atom.args[0] - atom.expr) * coefficient, divisor)
    varying, fixed = dividend.split(lambda atom, _: atom.op != "table")
    factor = math.gcd(divisor, *[c for _, c in varying.terms])
    if factor > 1:
        reduced = _exact_quotient(varying, factor) + divide(fixed, factor)
        return modulo(reduced, divisor // factor) * factor + modulo(fixed, factor)
    dividend -= dividend.constant // divisor * divisor
    zeros = min(dividend.zeros, trailing_zeros(divisor))
    return make("mod", (dividend, constant(divisor)), 0, divisor - (1 << zeros), zeros=zeros)


def _modulus(atom: Atom) -> int:
    """The atom is congruent to its first argument modulo this number, or it is 0."""
    if atom.op in ("wrap", "cast"):
        return 1 << atom.data.bits
    return atom.args[1].constant if atom.op == "mod" and atom.args[1].is_constant else 0


def truncating_divide(dividend: Expr, divisor: Expr) -> Expr:
    """Round towards zero. The result for a divisor of 0 is left to the caller."""
    if divisor.low < 0:
        quotient = truncating_divide(dividend, absolute(divisor))
        return select(nonnegative(divisor), quotient, -quotient)
    divisor = maximum(divisor, ONE)
    if divisor.is_constant:
        return divide(dividend + less(dividend, 0) * (divisor.constant - 1), divisor)
    return select(nonnegative(dividend), divide(dividend, divisor), -divide(-dividend, divisor))


def truncating_remainder(dividend: Expr, divisor: Expr) -> Expr:
    """It has the sign of the dividend. The result for a divisor of 0 is left to the caller."""
    divisor = maximum(absolute(divisor), ONE)
    return select(nonnegative(dividend), modulo(dividend, divisor), -modulo(-dividend, divisor))


def minimum(left: Expr, right: Expr) -> Expr:
    difference = left - right
    if difference.high <= 0:
        return left
    if difference.low >= 0:
        return right
    if difference.is_per_thread:
        return right + per_thread(min, difference, ZERO)
    low, high = min(left.low, right.low), min(left.high, right.high)
    return make("min", (left, right), low, high, zeros=min(left.zeros, right.zeros))


def maximum(left: Expr, right: Expr) -> Expr:
    difference = left - right
    if difference.low >= 0:
        return left
    if difference.high <= 0:
        return right
    if difference.is_per_thread:
        return right + per_thread(max, difference, ZERO)
    low, high = max(left.low, right.low), max(left.high, right.high)
    return make("max", (left, right), low, high, zeros=min(left.zeros, right.zeros))


def absolute(expr: Expr) -> Expr:
    return maximum(maximum(expr, -expr), ZERO)


def power_of_two(exponent: Expr) -> Expr:
    """The exponent must be small and not negative."""
    if exponent.is_per_thread:
        return per_thread(operator.lshift, ONE, exponent)
    if choice := two_valued(exponent):
        return select(choice[0], constant(1 << choice[1]), constant(1 << choice[2]))
    return make("pow2", (exponent,), 1 << exponent.low, 1 << exponent.high)
