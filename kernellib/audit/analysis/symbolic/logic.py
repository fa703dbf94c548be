"""Comparisons, conjunctions and selection."""

import math
import operator
from collections.abc import Iterable

from kernellib.audit.analysis.symbolic.expression import (
    FALSE,
    TRUE,
    Atom,
    Expr,
    constant,
    linear,
    make,
    per_thread,
    without_pointers,
)

CONDITIONS = ("ge", "eq", "all")


def negate(condition: Expr) -> Expr:
    return condition.complement


def two_valued(expr: Expr) -> tuple[Expr, int, int] | None:
    """`(condition, value if it holds, value otherwise)`, if the expression is no more than that."""
    if len(expr.terms) == 1 and expr.terms[0][0].op in CONDITIONS:
        atom, coefficient = expr.terms[0]
        return atom.expr, expr.constant + coefficient, expr.constant
    return None


def nonnegative(expr: Expr) -> Expr:
    if expr.low >= 0:
        return TRUE
    if expr.high < 0:
        return FALSE
    expr = without_pointers(expr)
    if expr.is_per_thread:
        return per_thread(operator.ge, expr, FALSE)
    if choice := two_valued(expr):
        return choice[0] if choice[1] >= 0 else negate(choice[0])
    varying, fixed = expr.split(lambda atom, _: atom.op != "table")
    newest, coefficient = varying.terms[-1]
    if coefficient < 0:
        return negate(nonnegative(-1 - expr))
    factor = math.gcd(*[c for _, c in varying.terms])
    if factor > 1:
        reduced = linear(0, [(atom, c // factor) for atom, c in varying.terms])
        return nonnegative(reduced + per_thread(operator.floordiv, fixed, constant(factor)))
    if newest.op == "div" and coefficient == 1 and newest.args[1].is_constant:
        return nonnegative(newest.args[0] + (expr - newest.expr) * newest.args[1].constant)
    if newest.op == "or" and expr is newest.expr:
        return all_of(nonnegative(argument) for argument in newest.args)
    return make("ge", (expr,), 0, 1)


def at_least(left: Expr, right: Expr | int) -> Expr:
    return nonnegative(left - right)


def less(left: Expr, right: Expr | int) -> Expr:
    return negate(nonnegative(left - right))


def between(expr: Expr, low: int, high: int) -> Expr:
    return all_of([nonnegative(expr - low), nonnegative(high - expr)])


def is_zero(expr: Expr) -> Expr:
    if expr.low >= 0:
        return nonnegative(-expr)
    if expr.high <= 0:
        return nonnegative(expr)
    expr = without_pointers(expr)
    if expr.is_per_thread:
        return per_thread(operator.eq, expr, FALSE)
    if choice := two_valued(expr):
        return select(choice[0], constant(int(choice[1] == 0)), constant(int(choice[2] == 0)))
    factor = math.gcd(*[c for _, c in expr.terms]) * (1 if expr.terms[-1][1] > 0 else -1)
    if expr.constant % factor:
        return FALSE
    expr = linear(expr.constant // factor, [(atom, c // factor) for atom, c in expr.terms])
    if expr.atom is not None and expr.atom.op == "or":
        return all_of(is_zero(argument) for argument in expr.atom.args)
    return make("eq", (expr,), 0, 1)


def differs(left: Expr, right: Expr | int) -> Expr:
    return negate(is_zero(left - right))


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    if condition is TRUE:
        return ()
    atom = condition.atom
    return atom.args if atom is not None and atom.op == "all" else (condition,)


def all_of(conditions: Iterable[Expr]) -> Expr:
    threads = TRUE
    literals: dict[Expr, None] = {}
    for condition in conditions:
        for literal in conjuncts(condition):
            if literal.is_per_thread:
                threads = literal if threads is TRUE else per_thread(operator.and_, threads, literal)
            else:
                literals[literal] = None
    if threads is FALSE or not literals.keys().isdisjoint([literal.complement for literal in literals]):
        return FALSE
    if threads is not TRUE:
        literals[threads] = None
    if len(literals) <= 1:
        return next(iter(literals), TRUE)
    return make("all", tuple(sorted(literals, key=lambda literal: literal.terms[-1][0].order)), 0, 1)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return negate(all_of(negate(condition) for condition in conditions))


def choose_condition(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    """`select` for two conditions."""
    if chosen is otherwise:
        return chosen
    if chosen is TRUE or otherwise is TRUE:
        return any_of([condition, otherwise] if chosen is TRUE else [negate(condition), chosen])
    return any_of([all_of([condition, chosen]), all_of([negate(condition), otherwise])])


def is_condition(expr: Expr) -> bool:
    return expr.within(0, 1) and (expr.is_per_thread or two_valued(expr) is not None)


def _as_condition(expr: Expr, scale: int) -> Expr | None:
    """The condition c for which the expression is `scale * c`."""
    if expr.low not in (0, scale) or expr.high not in (0, scale) or len(expr.terms) > 1 or scale <= 0:
        return None
    if any(c % scale for _, c in expr.terms):
        return None
    reduced = linear(expr.constant // scale, [(atom, c // scale) for atom, c in expr.terms])
    return reduced if is_condition(reduced) else None


def select(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    if condition is TRUE or chosen is otherwise:
        return chosen
    if condition is FALSE:
        return otherwise
    difference = chosen - otherwise
    if difference.is_constant:
        return otherwise + condition * difference.constant
    if condition.is_per_thread and difference.is_per_thread:
        return otherwise + per_thread(operator.mul, condition, difference)
    scale = max(chosen.high, otherwise.high)
    if (first := _as_condition(chosen, scale)) and (second := _as_condition(otherwise, scale)):
        return choose_condition(condition, first, second) * scale
    if condition.constant == 1:
        condition, chosen, otherwise = negate(condition), otherwise, chosen
    common, chosen = chosen.split(lambda atom, c: (atom, c) in otherwise.terms)
    otherwise -= common
    chosen_low, chosen_high = _bounds_given(condition, chosen)
    other_low, other_high = _bounds_given(negate(condition), otherwise)
    low, high = min(chosen_low, other_low), max(chosen_high, other_high)
    zeros = min(chosen.zeros, otherwise.zeros)
    return common + make("select", (condition, chosen, otherwise), low, max(low, high), zeros=zeros)


def inequality(literal: Expr) -> Expr | None:
    """The expression that is at least 0 exactly when `literal` holds, if it is a comparison of that kind."""
    if len(literal.terms) != 1:
        return None
    atom: Atom = literal.terms[0][0]
    if atom.op != "ge":
        return None
    return atom.args[0] if literal is atom.expr else -1 - atom.args[0]


def _bounds_given(condition: Expr, expr: Expr) -> tuple[int, int]:
    low, high = expr.low, expr.high
    atom = expr.atom
    if atom is not None and atom.op in ("min", "max") and atom.args[1].is_constant:
        # A clamp on one side, inside a selection that clamps the other.
        pick = min if atom.op == "min" else max
        low, high = (pick(end, atom.args[1].constant) for end in _bounds_given(condition, atom.args[0]))
    if not expr.is_constant:
        for literal in conjuncts(condition):
            if (slack := inequality(literal)) is not None:
                low, high = max(low, (expr - slack).low), min(high, (expr + slack).high)
    return low, high
