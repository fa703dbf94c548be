"""`and`, `or` and `xor` on two's-complement integers of unlimited width, as arithmetic wherever that is exact."""

import functools
import operator
from collections.abc import Callable
from typing import Literal

from kernellib.audit.analysis.symbolic.arithmetic import divide, modulo
from kernellib.audit.analysis.symbolic.expression import (
    SCRAMBLED,
    WRAP,
    ZERO,
    Expr,
    constant,
    make,
    per_thread,
    trailing_zeros,
    without_pointers,
)
from kernellib.audit.analysis.symbolic.logic import all_of, any_of, is_condition, select, two_valued

BitOp = Literal["and", "or", "xor"]
OPERATORS: dict[str, Callable[[int, int], int]] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
# A mask with more runs of ones than this picks bits for a hash, not fields of an index.
_MAX_RUNS = 4


def bitwise(op: BitOp, left: Expr, right: Expr) -> Expr:
    if left.is_per_thread and right.is_per_thread:
        return per_thread(OPERATORS[op], left, right)
    if left is right:
        return ZERO if op == "xor" else left
    if op != "xor" and is_condition(left) and is_condition(right):
        return all_of([left, right]) if op == "and" else any_of([left, right])
    for first, second in ((left, right), (right, left)):
        if choice := two_valued(second):
            return select(choice[0], bitwise(op, first, constant(choice[1])), bitwise(op, first, constant(choice[2])))
    if _possible_bits(left) & _possible_bits(right) == 0:
        return ZERO if op == "and" else left + right
    for first, second in ((left, right), (right, left)):
        if (simpler := _with_narrow_operand(op, first, second)) is not None:
            return simpler
    numbers = without_pointers(left), without_pointers(right)
    # Code tests the alignment of two pointers at once with `(a | b) % 16`.
    return _opaque(op, left, right) if numbers == (left, right) else bitwise(op, *numbers)


def _with_narrow_operand(op: BitOp, wide: Expr, narrow: Expr) -> Expr | None:
    if narrow.is_constant and narrow.constant == -1:
        return {"and": wide, "or": narrow, "xor": -1 - wide}[op]
    if op == "xor" and narrow.high < 0:
        return -1 - bitwise(op, wide, -1 - narrow)
    if narrow.low >= 0:
        width = narrow.high.bit_length()
        untouched, rest = wide.split(lambda atom, c: trailing_zeros(c) + atom.zeros >= width)
        if untouched is not ZERO:
            return bitwise(op, rest, narrow) + (ZERO if op == "and" else untouched)
    if op == "or" and narrow.is_per_thread and narrow.low > 0:
        # Compilers write `(x & ~63) + 56 + row` as `x | 56 | row`, since the ones cover what x has there.
        cleared = _masked(wide, ~functools.reduce(operator.and_, narrow.thread_values(1)))
        if cleared is not None and _possible_bits(cleared) & _possible_bits(narrow) == 0 and not wide.uses & WRAP:
            return cleared + narrow
    if op == "and" and narrow.is_constant:
        return _masked(wide, narrow.constant)
    return None


def _masked(expr: Expr, mask: int) -> Expr | None:
    if (mask ^ (mask << 1)).bit_count() > 2 * _MAX_RUNS:
        return None
    if mask < 0 and without_pointers(expr) is not expr:
        return expr - bitwise("and", without_pointers(expr), constant(~mask))
    total = ZERO
    while mask:
        start = trailing_zeros(mask)
        shifted = divide(expr, 1 << start)
        if mask >> start == -1:
            return total + shifted * (1 << start)
        length = trailing_zeros(~(mask >> start))
        total += modulo(shifted, 1 << length) * (1 << start)
        mask &= -1 << (start + length)
    return total


def _possible_bits(expr: Expr) -> int:
    """A mask of the bits that are set in some value. It is negative if the value can be."""
    if expr.is_constant:
        return expr.constant
    if expr.is_per_thread:
        return functools.reduce(operator.or_, expr.thread_values(0))
    coarse = (-1 if expr.low < 0 else (1 << expr.high.bit_length()) - 1) & (-1 << expr.zeros)
    varying, fixed = expr.split(lambda atom, _: atom.op != "table")
    parts = [fixed, *(atom.expr * c for atom, c in varying.terms)]
    if len(parts) == 2 and fixed is ZERO:
        return coarse
    union = 0
    for part in parts:
        bits = _possible_bits(part)
        if bits & union:
            return coarse
        union |= bits
    return union & coarse


def _opaque(op: BitOp, left: Expr, right: Expr) -> Expr:
    width = max(value.bit_length() if value >= 0 else (~value).bit_length() for value in _ends(left, right))
    low, high = (0 if min(left.low, right.low) >= 0 else -1 << width), (1 << width) - 1
    if op == "and":
        if highs := [operand.high for operand in (left, right) if operand.low >= 0]:
            low, high = 0, min(highs)
        return make(op, (left, right), low, high, zeros=max(left.zeros, right.zeros))
    for first, second in ((left, right), (right, left)):
        if second.low >= 0:
            low, high = max(low, first.low - (second.high if op == "xor" else 0)), min(high, first.high + second.high)
    uses = SCRAMBLED if op == "xor" and mixes_words(left, right) else 0
    return make(op, (left, right), low, high, uses=uses, zeros=min(left.zeros, right.zeros))


def _ends(left: Expr, right: Expr) -> tuple[int, ...]:
    return left.low, left.high, right.low, right.high


def mixes_words(left: Expr, right: Expr) -> bool:
    """Whether an xor of the two is hashing. A swizzle flips only a few low bits, and a negation flips all or none."""
    return not any(operand.within(-4096, 4095) for operand in (left, right))
