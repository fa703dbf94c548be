"""Refute a condition by elimination, splitting into cases where it branches."""

import math
import operator
import time
from collections.abc import Collection
from typing import Any

import numpy as np

from kernellib.audit.analysis.proof.elimination import Relaxation
from kernellib.audit.analysis.proof.evaluation import Evaluator
from kernellib.audit.analysis.symbolic.expression import FALSE, TRUE, Atom, Expr, constant, per_thread
from kernellib.audit.analysis.symbolic.logic import (
    CONDITIONS,
    all_of,
    at_least,
    between,
    conjuncts,
    inequality,
    negate,
    nonnegative,
)
from kernellib.audit.analysis.symbolic.rewrite import Arguments, Rewrite, rebuild

_MAX_PROPAGATIONS = 4


def refute(claim: Expr, budget: int, deadline: float = math.inf) -> bool:
    """True only if the claim holds nowhere. At most `budget` cases are tried."""
    return not np.any(survivors(claim, Evaluator({}), budget, deadline))


def survivors(claim: Expr, evaluator: Evaluator, budget: int, deadline: float = math.inf) -> Any:
    """An array over the evaluator's points and threads. It is all False only if the claim holds at none of them."""
    cases: list[tuple[Expr, Any]] = [(claim, True)]
    while cases:
        case, alive = cases.pop()
        case = simplify(case)
        if case is FALSE:
            continue
        literals = conjuncts(case)
        relaxation = Relaxation(literals, evaluator)
        alive = alive & relaxation.survivors()
        if not np.any(alive):
            continue
        budget -= 1
        condition = _next_split(relaxation, literals) if budget > 0 and time.monotonic() < deadline else None
        if condition is None:
            return alive
        cases += [(all_of([case, condition]), alive), (all_of([case, negate(condition)]), alive)]
    return False


def simplify(claim: Expr) -> Expr:
    """An equivalent claim, in which each conjunct has been simplified with the others."""
    for _ in range(_MAX_PROPAGATIONS):
        literals = conjuncts(claim)
        known = _Knowledge(literals)
        rewrite = Rewrite(known.resolve, lambda atom: bool(atom.args) or atom in known.pinned)  # noqa: B023
        simpler = all_of(literal if literal in known.pins else _inside(literal, rewrite) for literal in literals)
        if simpler is claim:
            break
        claim = simpler
    return claim


def without_choices(choices: Collection[Atom], given: Expr, budget: int) -> Rewrite:
    """Replaces each of these selects, minima and maxima by its one possible side, if it has one where `given` holds."""

    def replace(atom: Atom, args: Arguments) -> Expr:
        if atom in choices and (branch := _branch(atom, args)) is not None:
            for side, opposite in zip(args[-2:], (negate(branch), branch), strict=True):
                if refute(all_of([given, opposite]), budget):
                    return side
        return rebuild(atom, args)

    return Rewrite(replace, lambda atom: bool(atom.args))


def _inside(literal: Expr, rewrite: Rewrite) -> Expr:
    """Rewrite a conjunct's arguments, but not the conjunct itself, which is among what is known."""
    if literal.is_per_thread:
        return literal
    atom = literal.terms[0][0]
    rebuilt = rebuild(atom, tuple(map(rewrite, atom.args)))
    return rebuilt if literal is atom.expr else negate(rebuilt)


class _Knowledge:
    def __init__(self, literals: tuple[Expr, ...]) -> None:
        self._literals = set(literals)
        self._threads = next((literal for literal in literals if literal.is_per_thread), TRUE)
        # Symbols that one conjunct confines to one end of their range, and those conjuncts.
        self.pinned: dict[Atom, Expr] = {}
        self.pins: set[Expr] = set()
        for literal in literals:
            slack = inequality(literal)
            if slack is not None and slack.high == 0 and len(slack.terms) == 1 and slack.terms[0][0].op == "symbol":
                symbol, coefficient = slack.terms[0]
                self.pinned[symbol] = constant(symbol.high if coefficient > 0 else symbol.low)
                self.pins.add(literal)

    def truth(self, condition: Expr) -> bool | None:
        if self._implies(condition):
            return True
        return False if self._implies(negate(condition)) else None

    def _implies(self, condition: Expr) -> bool:
        return condition in self._literals or all(
            per_thread(operator.le, self._threads, part) is TRUE if part.is_per_thread else part in self._literals
            for part in conjuncts(condition)
        )

    def resolve(self, atom: Atom, args: Arguments) -> Expr:
        if atom in self.pinned:
            return self.pinned[atom]
        if atom.op == "all":
            args = tuple(arg if (truth := self.truth(arg)) is None else constant(int(truth)) for arg in args)
        if atom.op in CONDITIONS:
            condition = rebuild(atom, args)
            truth = self.truth(atom.expr) if condition is atom.expr else self.truth(condition)
            return condition if truth is None else constant(int(truth))
        branch = _branch(atom, args)
        truth = None if branch is None else self.truth(branch)
        if truth is None or (atom.op == "cast" and not truth):
            return rebuild(atom, args)
        return args[0] if atom.op == "cast" else args[(atom.op == "select") + (not truth)]


def _branch(atom: Atom, args: Arguments) -> Expr | None:
    """The condition under which the atom is its first choice."""
    if atom.op == "select":
        return args[0]
    if atom.op in ("min", "max"):
        return at_least(args[0], args[1]) if atom.op == "max" else at_least(args[1], args[0])
    return between(args[0], atom.data.low, atom.data.high) if atom.op == "cast" else None


def _next_split(relaxation: Relaxation, literals: tuple[Expr, ...]) -> Expr | None:
    """A condition that is still open. The newest atoms come first: they are nearest to what is being asked."""
    known = _Knowledge(literals)
    for atom in sorted(relaxation.atoms, key=lambda atom: -atom.order):
        candidates = [_branch(atom, atom.args)]
        if atom.op in CONDITIONS:
            candidates = [atom.expr, *(atom.args if atom.op == "all" else ())]
        if atom.op == "eq":
            candidates.append(nonnegative(atom.args[0]))
        for condition in candidates:
            if condition is not None and known.truth(condition) is None:
                return condition
    return None
