"""The forms of a loop's variable that adds up loaded values, or that keeps the last iteration to pass a test."""

from collections.abc import Callable, Sequence

from kernellib.audit.analysis.execution.bisection import as_function
from kernellib.audit.analysis.execution.recurrences import Recurrence, assuming
from kernellib.audit.analysis.symbolic.arithmetic import maximum
from kernellib.audit.analysis.symbolic.derived import sums_of
from kernellib.audit.analysis.symbolic.expression import INVENTED, THREAD, WRAP, ZERO, Atom, Expr, atoms_in, constant
from kernellib.audit.analysis.symbolic.functions import Bisection, bisected, running_sum
from kernellib.audit.analysis.symbolic.logic import CONDITIONS, less, negate, select
from kernellib.audit.analysis.symbolic.rewrite import substitution

# A replay tries the iterations one by one.
_MOST_SCANNED = 1 << 12


def solve(unsolved: Sequence[Recurrence], known: Callable[[Expr], Expr], counter: Atom) -> dict[Recurrence, Expr]:
    """`known` gives an expression in terms of the counter, whose bounds are the loop's own."""
    forms, drifts = {}, sum(it.drift.uses for it in unsolved)
    for it in unsolved:
        following = known(it.following)
        if following.uses & drifts & ~it.drift.uses:
            continue
        if (total := _summed(following - it.initial - it.drift.expr, counter)) is not None:
            forms[it] = it.initial + total
        elif (form := _last_match(it, following, counter)) is not None:
            forms[it] = form
    return forms


def _summed(step: Expr, counter: Atom) -> Expr | None:
    """The steps before this iteration, added up, if each is a function of the iteration and of random integers."""
    atoms = atoms_in([step])
    spans = [it.data for it in atoms if it.op == "load"]
    if not spans or step.uses & (THREAD | WRAP | INVENTED) or not all(span.length for span in spans):
        return None
    if any(it.op in ("symbol", "size", "sum", "bisection", "pointer") and it is not counter for it in atoms):
        return None
    longest = max(span.length for span in spans)
    sums = sums_of(spans[0].name, lambda index: substitution({counter: index})(step), counter.high + 1, longest)
    return running_sum(sums, counter.expr)


def _last_match(variable: Recurrence, following: Expr, counter: Atom) -> Expr | None:
    """The form of `if test(i): variable = value(i)`.

    A search down from the latest iteration finds the same one, and that is a bisection whose middle is at the top.
    """
    initial, drift = variable.initial, variable.drift
    tests = [it for it in atoms_in([following]) if it.op in CONDITIONS and it.uses & counter.uses]
    if following.uses & (WRAP | INVENTED) or counter.high > _MOST_SCANNED:
        return None
    for test, truth in ((it, truth) for it in tests[-1:] for truth in (1, 0)):
        value, kept = (assuming(test, it)(following) for it in (truth, 1 - truth))
        if kept is initial + drift.expr and not (value.uses | test.uses) & drift.uses:
            holds, arguments = as_function(test.expr if truth else negate(test.expr), counter)
            search = Bisection(holds, lambda _, high: high - 1, attained=True)
            found = bisected(search, (constant(-1), counter.expr, *arguments))
            return select(less(found, 0), initial, substitution({counter: maximum(found, ZERO)})(value))
    return None
