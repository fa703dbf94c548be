"""Works out a persistent kernel's schedule as tables, where it follows from the program and from known integers.

Such a kernel scans the lengths of a batch to find its block's share, and carries a position from request to request.
None of that has a closed form, but there are few programs and few requests, so every value can simply be computed.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kernellib.audit.analysis.execution import recurrences
from kernellib.audit.analysis.execution.recurrences import Recurrence, Solution
from kernellib.audit.analysis.execution.results import Value
from kernellib.audit.analysis.execution.state import State
from kernellib.audit.analysis.execution.trips import count_trips
from kernellib.audit.analysis.proof import points
from kernellib.audit.analysis.proof.evaluation import INT64_SAFE, Evaluator, distinct_threads, variables_in
from kernellib.audit.analysis.symbolic.contents import Contents, lookup
from kernellib.audit.analysis.symbolic.expression import (
    INVENTED,
    WRAP,
    ZERO,
    Atom,
    Expr,
    atoms_in,
    remembered,
    symbol,
    table,
)
from kernellib.audit.analysis.symbolic.logic import conjuncts, is_condition
from kernellib.audit.analysis.symbolic.rewrite import intended, machine, substitution

# Programs times iterations. Each is evaluated for all the threads of a block.
_MOST_POINTS = 1 << 14
_MOST_ITERATIONS = 512
_LARGEST_VALUE = 1 << 40


def _applies(state: State) -> bool:
    """Only a pipeline needs the exact values, and a table hides from the solver how a value came about."""
    return (
        state.slice.has_partial_barriers and state.constants.checks_shared_memory and state.constants.warps_may_diverge
    )


def _symbols_of(exprs: Sequence[Expr], but: Iterable[Atom] = ()) -> list[Atom] | None:
    """None unless the expressions are numbers that depend only on the thread and on a few symbols."""
    if any(it.uses & INVENTED for it in exprs) or any(it.op == "pointer" for it in atoms_in(exprs)):
        return None
    skipped = set(but)
    variables = [it for it in variables_in(exprs) if it not in skipped]
    is_small = all(it.op == "symbol" for it in variables) and points.n_points(variables) <= _MOST_POINTS
    return variables if is_small else None


def tabulated(state: State, value: Value) -> Value:
    """The same value as one table, if it can be computed and never wraps."""
    expr = value.expr
    if not _applies(state) or expr.is_per_thread or is_condition(expr) or (variables := _symbols_of([expr])) is None:
        return value
    evaluate, shape = Evaluator(points.grid(variables)), (points.n_points(variables), state.constants.n_threads)
    values = _exact(evaluate, expr, np.ones(shape, bool))
    return value if values is None else Value(_as_table(values, variables), None, (value,))


def most_passes(state: State, last_pass: Expr, path: Expr) -> int:
    """A bound on the last pass of a loop that `path` leads to. For a schedule it is far below the expression's own."""
    if not _applies(state) or last_pass.is_per_thread or _symbols_of([last_pass]) is None:
        return last_pass.high
    given = [intended(last_pass)]
    for part in conjuncts(path):
        given += [part] * (_symbols_of([*given, part]) is not None)
    evaluate = Evaluator(points.grid(variables_in(given)), distinct_threads(given))
    passes = evaluate(given[0])
    for part in given[1:]:
        passes = passes * (evaluate(machine(part)) | evaluate(intended(part)))
    return min(int(passes.max()), last_pass.high)


def solve(state: State, solution: Solution, counter: Atom, repeats: Expr, path: Expr) -> None:
    """Adds the forms of the variables that can be stepped through, and of those that then follow."""
    if not _applies(state) or not solution.unsolved:
        return
    known = solution.substitution()
    trips = count_trips(known(repeats), counter, sum(it.drift.uses for it in solution.unsolved))
    if not trips.exact or (last := most_passes(state, trips.last_pass, path)) >= _MOST_ITERATIONS:
        return
    index = symbol("pass", 0, last)
    values = {it: symbol("value", -_LARGEST_VALUE, _LARGEST_VALUE) for it in solution.unsolved}
    put = substitution({counter: index.expr, **{it.drift: value.expr - it.initial for it, value in values.items()}})
    following = {it: put(known(it.following)) for it in solution.unsolved}
    # Each variable that is dropped makes those that read it unknown.
    while dropped := [
        it
        for it, end in following.items()
        if _symbols_of([end, it.initial], [index, *(values[each] for each in following)]) is None
    ]:
        following = {it: end for it, end in following.items() if it not in dropped}
    forms = _stepped(state, following, values, index, intended(trips.last_pass)) if following else {}
    if not forms:
        return
    solution.forms |= {it: substitution({index: counter.expr})(form) for it, form in forms.items()}
    known = solution.substitution()
    rest = {replace(it, following=known(it.following)): it for it in solution.unsolved if it not in forms}
    further = recurrences.solve(list(rest), counter)
    solution.forms |= {rest[it]: form for it, form in further.forms.items()}
    solution.lagging |= {rest[it] for it in further.lagging}
    solution.unsolved = [rest[it] for it in further.unsolved]


def _stepped(
    state: State, following: Mapping[Recurrence, Expr], values: Mapping[Recurrence, Atom], index: Atom, last_pass: Expr
) -> dict[Recurrence, Expr]:
    exprs = [*following.values(), *(it.initial for it in following), last_pass]
    variables = _symbols_of(exprs, [index, *(values[it] for it in following)])
    if variables is None or points.n_points([*variables, index]) > _MOST_POINTS:
        return {}
    columns, n_threads = points.grid(variables), state.constants.n_threads
    shape, outside = (points.n_points(variables), n_threads), Evaluator(columns)
    n_further = np.broadcast_to(outside(last_pass), shape)
    now = [_exact(outside, it.initial, np.ones(shape, bool)) for it in following]
    history = []
    for number in range(index.high + 1):
        state.check_time()
        current = [it for it in now if it is not None and np.abs(it).max() <= _LARGEST_VALUE]
        if len(current) < len(now):
            return {}
        history.append(current)
        evaluate = Evaluator(columns | {index: np.array([number])})
        for recurrence, array in zip(following, current, strict=True):
            evaluate.fix(values[recurrence], array)
        # A variable keeps its value once the loop has ended.
        goes_on = n_further > number
        ends = (_exact(evaluate, it, goes_on) for it in following.values())
        now = [None if end is None else np.where(goes_on, end, start) for end, start in zip(ends, current, strict=True)]
    tables = (np.stack(steps, axis=1).reshape(-1, n_threads) for steps in zip(*history, strict=True))
    return {it: _as_table(steps, [*variables, index]) for it, steps in zip(following, tables, strict=True)}


def _exact(evaluate: Evaluator, expr: Expr, matters: np.ndarray) -> np.ndarray | None:
    """A row for each point and a column for each thread. None if the value has wrapped somewhere that matters."""
    values = np.broadcast_to(evaluate(machine(expr)), matters.shape)
    has_wrapped = expr.uses & WRAP and ((values != evaluate(intended(expr))) & matters).any()
    return None if has_wrapped or np.abs(values).max() >= INT64_SAFE else values.astype(np.int64)


def _as_table(values: np.ndarray, variables: Sequence[Atom]) -> Expr:
    """Its index has only the variables that make a difference, and the thread only if that does."""
    kinds: dict[bytes, int] = {}
    of_thread = [kinds.setdefault(column.tobytes(), len(kinds)) for column in values.T]
    values = values[:, [of_thread.index(kind) for kind in range(len(kinds))]]
    values, row = values.reshape(*(it.high - it.low + 1 for it in variables), len(kinds)), ZERO
    for axis, variable in enumerate(variables):
        if (values == (first := values.take([0], axis))).all():
            values = first
        else:
            row = row * values.shape[axis] + (variable.expr - variable.low)
    # Equal tables are one object, so that the warps of two branches are seen to follow one schedule.
    contents = remembered(("schedule", values.tobytes()), lambda: Contents("the schedule", values.ravel()))
    return lookup(contents, row * len(kinds) + table(of_thread))
