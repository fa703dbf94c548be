"""Shows that no two programs or iterations give some expressions the same values, by trying them all."""

from collections.abc import Sequence

import numpy as np

from kernellib.audit.analysis.proof.evaluation import Evaluator, all_points, count_points, variables_in
from kernellib.audit.analysis.symbolic.expression import Atom, Expr
from kernellib.audit.analysis.symbolic.logic import conjuncts

# Trying this many takes some 50 ms.
_MAX_POINTS = 1 << 21


def is_one_to_one(exprs: Sequence[Expr], symbols: Sequence[Atom], given: Expr) -> bool:
    """Where `given` holds. False if there are too many points."""
    *others, widest = sorted(symbols, key=lambda atom: atom.high - atom.low)
    room = _MAX_POINTS // count_points(others)
    if not room:
        return False
    end = min(widest.low + room, widest.high + 1)
    if end <= widest.high:
        # A loop over one request's tokens has a counter of any size, which only the loop's own test bounds.
        at_the_end = Evaluator(all_points(others, {widest: np.array([end])}))
        if all(at_the_end(it).any() for it in conjuncts(given) if _falls_with(it, widest)):
            return False
    evaluate = Evaluator(all_points(others, {widest: np.arange(widest.low, end)}))
    holds, *values = np.broadcast_arrays(*(evaluate(it).ravel() for it in (given, *exprs)))
    if any(column.dtype == object for column in values):
        return False
    rows = np.stack(values, axis=1)[holds != 0]
    return bool(np.diff(rows[np.lexsort(rows.T)], axis=0).any(axis=1).all())


def _falls_with(condition: Expr, symbol: Atom) -> bool:
    """Whether the condition, once it is false, stays so as the symbol grows."""
    if len(condition.terms) != 1 or condition.terms[0][0].op != "ge":
        return False
    ((comparison, sign),) = condition.terms
    slope = comparison.args[0].coefficient(symbol)
    return slope * sign < 0 and symbol not in variables_in([comparison.args[0] - symbol.expr * slope])
