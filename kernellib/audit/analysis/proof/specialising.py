"""Tighten the bounds of values that are equal in all threads, by trying every program and iteration once.

A tile swizzle divides by a group size that is itself computed, and a sequence's length is the difference of two table
entries. Linear reasoning sees through neither, but both take few enough values to try, and many accesses share them.
"""

import numpy as np

from kernellib.audit.analysis.proof.evaluation import VARIABLES, Evaluator, all_points, count_points, variables_in
from kernellib.audit.analysis.symbolic.expression import THREAD, WRAP, Atom, Expr, atoms_in, constant, make, remembered
from kernellib.audit.analysis.symbolic.logic import CONDITIONS, all_of, conjuncts
from kernellib.audit.analysis.symbolic.rewrite import Arguments, Rewrite, rebuild

# Each atom then takes a few MB and some 10 ms.
_MAX_POINTS = 1 << 21


def specialised(given: Expr, exprs: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """Expressions that equal these wherever `given` holds. Their bounds hold only there."""
    hard = [atom.expr for atom in atoms_in(exprs) if _is_hard(atom)]
    symbols = tuple(atom for atom in variables_in(hard) if atom.op == "symbol")
    if not symbols or count_points(symbols) > _MAX_POINTS:
        return exprs
    uniform = all_of(part for part in conjuncts(given) if not part.uses & (THREAD | WRAP))
    rewrite = remembered((symbols, uniform), lambda: _tightening(symbols, uniform))
    return tuple(map(rewrite, exprs))


def _is_hard(atom: Atom) -> bool:
    by_variable = atom.op in ("div", "mod") and not atom.args[1].is_constant
    return (by_variable or atom.op == "lookup") and not atom.uses & THREAD


def _tightening(symbols: tuple[Atom, ...], given: Expr) -> Rewrite:
    columns = all_points(symbols)
    for part in conjuncts(given):
        evaluator = Evaluator(columns)
        if all(evaluator.atom(atom) is not None for atom, _ in part.terms):
            holds = np.broadcast_to(evaluator(part).ravel() != 0, columns[symbols[0]].shape)
            columns = {atom: column[holds] for atom, column in columns.items()}
    evaluator, n_points = Evaluator(columns, compact=True), len(columns[symbols[0]])

    def replace(atom: Atom, args: Arguments) -> Expr:
        rebuilt = rebuild(atom, args)
        for inner, coefficient in rebuilt.terms if n_points and not rebuilt.uses & (THREAD | WRAP) else ():
            values = evaluator.atom(inner) if inner.op not in (*VARIABLES, "pointer", "pack") else None
            if values is not None:
                rebuilt += (_bounded(inner, int(values.min()), int(values.max())) - inner.expr) * coefficient
        return rebuilt

    return Rewrite(replace, lambda atom: bool(atom.args))


def _bounded(atom: Atom, low: int, high: int) -> Expr:
    if low == high:
        return constant(low)
    if atom.op in CONDITIONS:
        return atom.expr
    return make(atom.op, atom.args, low, high, atom.data, atom.uses, atom.zeros)
