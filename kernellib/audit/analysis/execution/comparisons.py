"""Integer comparisons, with the unsigned forms that compilers use for range and divisibility tests."""

from kernellib.audit.analysis.execution.integers import as_number, view
from kernellib.audit.analysis.symbolic import logic
from kernellib.audit.analysis.symbolic.expression import Expr, trailing_zeros
from kernellib.audit.analysis.symbolic.words import Word, assume, cast, tested_for_divisibility


def compare(relation: str, a: Expr, b: Expr, word: Word) -> Expr | None:
    if relation in ("eq", "ne"):
        equal = logic.is_zero(_difference(as_number(a, word), as_number(b, word), word.bits))
        return equal if relation == "eq" else logic.negate(equal)
    relation = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(relation, relation)
    if relation not in ("lt", "le", "gt", "ge"):
        return None
    if relation in ("gt", "le"):
        a, b = b, a
    below = _below(a, b, word)
    return below if relation in ("lt", "gt") else logic.negate(below)


def _difference(a: Expr, b: Expr, bits: int) -> Expr:
    """Zero exactly when the two words are equal. Equality has no sign, so either may be signed or unsigned."""
    difference = a - b
    if difference.within(1 - (1 << bits), (1 << bits) - 1):
        return difference
    if all(operand.within(-1 << (bits - 1), (1 << bits) - 1) for operand in (a, b)):
        return cast(difference, Word(bits, signed=True))
    return view(difference, Word(bits, signed=True))


def _below(a: Expr, b: Expr, word: Word) -> Expr:
    signed = Word(word.bits, signed=True)
    if word.signed:
        return logic.less(view(a, word), view(b, word))
    if a.within(signed.low, signed.high) and b.within(0, signed.high):
        return logic.all_of([logic.nonnegative(a), logic.less(a, b)])
    if b.within(signed.low, signed.high) and a.within(0, signed.high):
        return logic.any_of([logic.less(b, 0), logic.less(a, b)])
    # `x % d == 0` compiles to a comparison of x times the inverse of d, which wraps by design.
    left, right = (_inverse_product(x, word) if _has_inverse(x, y) else view(x, word) for x, y in ((a, b), (b, a)))
    return logic.less(left, right)


def _inverse_product(product: Expr, word: Word) -> Expr:
    tested = tested_for_divisibility(product, word)
    assume("This comparison tests divisibility or a hash, so its operand may overflow.", tested or product, word)
    return cast(product, word)


def _has_inverse(product: Expr, bound: Expr) -> bool:
    return bound.is_constant and any(abs(c) >> trailing_zeros(c) >= 1 << 22 for _, c in product.terms)
