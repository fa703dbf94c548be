"""Solves the variables of a loop that go round a few values together, as a pipeline's stage and parity do."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kernellib.audit.analysis.execution import recurrences
from kernellib.audit.analysis.execution.recurrences import Recurrence, Solution
from kernellib.audit.analysis.execution.results import Value
from kernellib.audit.analysis.execution.trips import count_trips
from kernellib.audit.analysis.proof.evaluation import (
    Evaluator,
    all_points,
    count_points,
    distinct_threads,
    variables_in,
)
from kernellib.audit.analysis.symbolic.arithmetic import modulo
from kernellib.audit.analysis.symbolic.contents import Contents, lookup
from kernellib.audit.analysis.symbolic.expression import WRAP, ZERO, Atom, Expr, atoms_in, symbol
from kernellib.audit.analysis.symbolic.logic import less, select
from kernellib.audit.analysis.symbolic.rewrite import machine, substitution

_MOST_VALUES = 64
_MOST_STARTS = 1 << 13
_LONGEST_CYCLE = 96
_MOST_WIDENINGS = 10
_LARGEST_VALUE = 1 << 31


def narrowed(solution: Solution, run: Callable[[dict[str, Atom]], dict[str, Value]]) -> dict[str, Atom]:
    """Drifts with bounds that each iteration keeps, for the unsolved variables that have few values.

    An inner loop can be solved only if it starts from few values. So they start at their first ones, and are widened.
    A variable whose start is no constant, as when two warpgroups begin at different stages, gets its whole value.
    """
    starts = {it.register: it.initial for it in solution.unsolved if not it.initial.uses & WRAP}
    bounds = {name: (it.low, it.high) for name, it in starts.items() if it.high - it.low < _MOST_VALUES}
    origins = {name: it.constant if it.is_constant else 0 for name, it in starts.items()}
    for _ in range(_MOST_WIDENINGS):
        if not bounds:
            break
        drifts = {name: symbol(name, *(end - origins[name] for end in it)) for name, it in bounds.items()}
        ends = {name: _extremes(it.expr) for name, it in run(drifts).items() if name in bounds}
        wider = {name: (min(low, ends[name][0]), max(high, ends[name][1])) for name, (low, high) in bounds.items()}
        if wider == bounds:
            return drifts
        bounds = {name: (low, high) for name, (low, high) in wider.items() if high - low < _MOST_VALUES}
    return {}


def _extremes(expr: Expr) -> tuple[int, int]:
    """An expression's own bounds are too wide for a remainder that was computed as `x - x / n * n`."""
    variables = variables_in([expr])
    if expr.uses & WRAP or count_points(variables) > _MOST_STARTS:
        return expr.low, expr.high
    values = Evaluator(all_points(variables), distinct_threads([expr]))(expr)
    return int(values.min()), int(values.max())


def solve(solution: Solution, counter: Atom, repeats: Expr) -> None:
    """Adds their forms to the solution, as tables by the first values and the iteration, and those that then follow."""
    trips = count_trips(solution.substitution()(repeats), counter, sum(it.drift.uses for it in solution.unsolved))
    while _solve_a_group(solution, counter, trips.last_pass.high):
        known = solution.substitution()
        rest = {replace(it, following=known(it.following)): it for it in solution.unsolved}
        further = recurrences.solve(list(rest), counter)
        solution.forms |= {rest[it]: form for it, form in further.forms.items()}
        solution.lagging |= {rest[it] for it in further.lagging}
        solution.unsolved = [rest[it] for it in further.unsolved]


def _solve_a_group(solution: Solution, counter: Atom, last_pass: int) -> bool:
    known, by_drift = solution.substitution(), {it.drift: it for it in solution.unsolved}
    following = {it: known(it.following) for it in solution.unsolved}
    for recurrence in solution.unsolved:
        group = [recurrence]
        for member in group:
            needed = (by_drift[it] for it in atoms_in([following[member]]) if it in by_drift)
            group += [it for it in needed if it not in group]
        if (forms := _tabulated(group, [following[it] for it in group], counter, last_pass)) is not None:
            solution.forms |= dict(zip(group, forms, strict=True))
            solution.unsolved = [it for it in solution.unsolved if it not in group]
            return True
    return False


def _tabulated(group: list[Recurrence], following: list[Expr], counter: Atom, last_pass: int) -> list[Expr] | None:
    starts = [machine(it.initial) for it in group]
    if any(it.high - it.low >= _MOST_VALUES for it in starts):
        return None
    values = [symbol("value", -_LARGEST_VALUE, _LARGEST_VALUE - 1) for _ in group]
    # With its true bounds, the counter does not wrap.
    index = symbol("pass", 0, last_pass + _LONGEST_CYCLE)
    current = {it.drift: value.expr - it.initial for it, value in zip(group, values, strict=True)}
    following = [machine(it) for it in map(substitution({**current, counter: index.expr}), following)]
    varying = sum(it.uses for it in (*values, index))
    atoms = atoms_in(following, lambda atom: bool(atom.uses & varying))
    # What stays the same in all iterations, such as the length of an inner loop modulo the stages, is tabulated too.
    fixed = [it for it in atoms if not it.uses & varying]
    starts += [it.expr for it in fixed]
    is_closed = all(it in (*values, index) for it in variables_in(following) if it.uses & varying)
    if not is_closed or math.prod(it.high - it.low + 1 for it in starts) > _MOST_STARTS:
        return None
    period = math.lcm(*(it.args[1].high for it in atoms if it.op in ("mod", "div") and it.args[0].uses == index.uses))
    later = substitution({index: index.expr + period})
    if not 0 < period <= _LONGEST_CYCLE or any(later(it) is not it for it in following):
        return None
    combinations = np.array(list(itertools.product(*(range(it.low, it.high + 1) for it in starts)))).T
    # For each iteration, each variable's value in each combination.
    history, given = [combinations[: len(group)]], dict(zip(fixed, combinations[len(group) :], strict=True))
    while (lead := _first_equal(history, period)) is None:
        now = {**dict(zip(values, history[-1], strict=True)), index: np.array([len(history) - 1])}
        evaluate = Evaluator(given | now)
        history.append(np.stack([np.broadcast_to(evaluate(it).ravel(), history[0].shape[1]) for it in following]))
        if len(history) > _LONGEST_CYCLE or np.abs(history[-1]).max() >= _LARGEST_VALUE:
            return None
    length, row = len(history) - 1, ZERO
    for start in starts:
        row = row * (start.high - start.low + 1) + (start - start.low)
    place = select(less(counter.expr, lead), counter.expr, modulo(counter.expr - lead, length - lead) + lead)
    tables = np.stack(history[:-1], axis=-1).astype(np.int64)
    return [lookup(Contents("the stages", it.ravel()), row * length + place) for it in tables]


def _first_equal(history: list[np.ndarray], period: int) -> int | None:
    """The iteration that the latest one repeats."""
    last = len(history) - 1
    return next((at for at in range(last % period, last, period) if np.array_equal(history[at], history[last])), None)
