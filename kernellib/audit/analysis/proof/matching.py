"""Refutes equations between two groups of symbols by listing each group's values apart, and matching the lists.

Two irregular tiles of 10,000 places each have too many pairs to try, but few of those pairs share an address.
"""

from collections.abc import Sequence

import numpy as np

from kernellib.audit.analysis.proof.evaluation import Evaluator, all_points, count_points, variables_in
from kernellib.audit.analysis.symbolic.expression import THREAD, Atom, Expr
from kernellib.audit.analysis.symbolic.logic import all_of, conjuncts

# With these limits an attempt takes less than a tenth of a second.
_MAX_POINTS = 1 << 15
_MAX_MATCHES = 1 << 19


def have_no_match(equations: Sequence[Expr], claim: Expr) -> bool:
    """True only if the claim holds nowhere with every equation 0. What has other variables than symbols is left out."""
    known = [it for it in equations if not it.uses & THREAD and all(atom.op == "symbol" for atom in variables_in([it]))]
    left, right = _two_groups(known)
    if not right or max(count_points(left), count_points(right)) > _MAX_POINTS:
        return False
    halves = [it.split(lambda atom, _: not left.isdisjoint(variables_in([atom.expr]))) for it in known]
    points = all_points(left), all_points(right)
    rows = _rows([it for it, _ in halves], points[0]), _rows([-it for _, it in halves], points[1])
    if any(it.dtype == object for it in rows) or (matches := _equal_rows(*rows)) is None:
        return False
    pairs = {
        atom: column[chosen] for side, chosen in zip(points, matches, strict=True) for atom, column in side.items()
    }
    given = all_of(it for it in conjuncts(claim) if not it.uses & THREAD and set(variables_in([it])) <= left | right)
    return not len(matches[0]) or not Evaluator(pairs)(given).any()


def _two_groups(equations: Sequence[Expr]) -> tuple[set[Atom], set[Atom]]:
    """Of about equal numbers of points. The symbols of one term stay together."""
    linked: list[set[Atom]] = []
    for symbols in (set(variables_in([atom.expr])) for it in equations for atom, _ in it.terms):
        linked = [*(it for it in linked if not it & symbols), symbols.union(*(it for it in linked if it & symbols))]
    groups: tuple[set[Atom], set[Atom]] = set(), set()
    for symbols in sorted(linked, key=count_points, reverse=True):
        min(groups, key=lambda it: (count_points(it), len(it))).update(symbols)
    return groups


def _rows(exprs: Sequence[Expr], points: dict[Atom, np.ndarray]) -> np.ndarray:
    evaluate, shape = Evaluator(points), (count_points(points), 1)
    return np.hstack([np.broadcast_to(evaluate(it), shape) for it in exprs])


def _equal_rows(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The numbers of each two rows that are equal, or None if there are too many."""
    classes = np.unique(np.vstack([left, right]), axis=0, return_inverse=True)[1].ravel()
    of_left, of_right = classes[: len(left)], classes[len(left) :]
    order = of_right.argsort()
    firsts, ends = (of_right[order].searchsorted(of_left, side) for side in ("left", "right"))
    counts = ends - firsts
    if counts.sum() > _MAX_MATCHES:
        return None
    in_left = np.arange(len(left)).repeat(counts)
    return in_left, order[np.arange(len(in_left)) + (ends - counts.cumsum())[in_left]]
