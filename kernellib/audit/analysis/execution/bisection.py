"""Recognises a loop that halves a range, by proving that it does, and gives the place where it ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernellib.audit.analysis.execution.recurrences import Recurrence, assuming
from kernellib.audit.analysis.proof.evaluation import variables_in
from kernellib.audit.analysis.proof.solver import Solver
from kernellib.audit.analysis.symbolic.expression import (
    INVENTED,
    THREAD,
    WRAP,
    Atom,
    Expr,
    atoms_in,
    symbol,
)
from kernellib.audit.analysis.symbolic.functions import Bisection, bisected
from kernellib.audit.analysis.symbolic.logic import CONDITIONS, all_of, at_least, differs, less, negate
from kernellib.audit.analysis.symbolic.rewrite import Rewrite, rebuild_from_numbers, substitution

# A larger range comes from a value that is not followed.
_LONGEST = 1 << 62
_MOST_TESTS = 4


@dataclass(frozen=True)
class Halving:
    """The test has held at `lower`, and failed at `upper - shift`, or else those have not moved.

    At least one place lies between the two whenever a pass starts, and none does when the loop ends.
    """

    lower: Recurrence
    upper: Recurrence
    shift: int
    # The value of `lower` at the end.
    result: Expr

    def at_the_end(self, following: Expr, ends: tuple[Expr, Expr]) -> Expr | None:
        """A value of the last pass, if it lies a fixed distance from one of the `ends` that this pass leaves."""
        for end, final in zip(ends, (self.result, self.result + 1 + self.shift), strict=True):
            if (following - end).is_constant:
                return final + (following - end)
        return None


def recognise(
    variables: Sequence[Recurrence], repeats: Expr, path: Expr, counter: Atom, solver: Solver
) -> Halving | None:
    """`repeats` holds if another pass follows, and `path` if the first one starts."""
    if len(variables) != 2 or any(
        it.initial.uses & WRAP or (it.following.uses | repeats.uses) & counter.uses for it in variables
    ):
        return None
    own = sum(it.drift.uses for it in variables)
    tests = [it for it in atoms_in([variables[0].following]) if it.op in CONDITIONS and it.uses & own]
    for lower, upper in (variables, variables[::-1]):
        for test in tests[::-1][:_MOST_TESTS]:
            for truth in (1, 0):
                if (found := _as_halving(lower, upper, test, truth, repeats, path, solver)) is not None:
                    return found
    return None


def _as_halving(
    lower: Recurrence, upper: Recurrence, test: Atom, truth: int, repeats: Expr, path: Expr, solver: Solver
) -> Halving | None:
    """The lower end must move if the test has this truth value, and the upper end otherwise."""
    holds, fails = assuming(test, truth), assuming(test, 1 - truth)
    stay = ((fails, lower), (holds, upper))
    if any(given(it.following) is not it.initial + it.drift.expr for given, it in stay):
        return None
    first, last = lower.initial.low, upper.initial.high
    if not -_LONGEST < first <= last < _LONGEST:
        return None
    low, high = symbol("lower", first, last), symbol("upper", first, last)
    bounded = substitution({lower.drift: low.expr - lower.initial, upper.drift: high.expr - upper.initial})
    middle = bounded(holds(lower.following))
    shift = bounded(fails(upper.following)) - middle
    passes, repeats = bounded(test.expr if truth else negate(test.expr)), bounded(repeats)
    if not shift.is_constant or (middle.uses | repeats.uses) & WRAP or passes.uses & WRAP:
        return None
    if not {low, high}.issuperset(variables_in([middle])) or middle.uses & THREAD:
        return None
    top = high.expr - shift
    is_open = at_least(top - low.expr, 2)
    place = symbol("middle", first + 1, max(first + 1, last - shift.constant - 1))
    at_place = substitution({low: place.expr - 1, high: place.expr + 1 + shift})(passes)
    goes_on = at_least(bounded(upper.following) - shift - bounded(lower.following), 2)
    ways_to_differ = (
        all_of([path, less(upper.initial - shift - lower.initial, 2)]),
        all_of([is_open, negate(all_of([less(low.expr, middle), less(middle, top)]))]),
        all_of([is_open, differs(passes, substitution({place: middle})(at_place))]),
        all_of([is_open, differs(repeats, goes_on)]),
    )
    if not all(map(solver.refutes, ways_to_differ)):
        return None
    holds_at, parameters = as_function(at_place, place)

    def middle_of(bottom: Expr, end: Expr) -> Expr:
        return substitution({low: bottom, high: end + shift})(middle)

    is_approximate = any(it.uses & place.uses and it.uses & INVENTED for it in variables_in([at_place]))
    function = Bisection(holds_at, middle_of, attained=not is_approximate)
    arguments = (lower.initial, upper.initial - shift, *parameters)
    return Halving(lower, upper, shift.constant, bisected(function, arguments))


def as_function(test: Expr, place: Atom) -> tuple[Callable[[Expr, tuple[Expr, ...]], Expr], tuple[Expr, ...]]:
    """The test as a function of the place and of the values that do not depend on it, and those values."""
    atoms = atoms_in([test], lambda atom: bool(atom.uses & place.uses))
    others = {it: symbol("parameter", it.low, it.high) for it in atoms if not it.uses & place.uses}
    rewrite = Rewrite(
        lambda atom, args: others[atom].expr if atom in others else rebuild_from_numbers(atom, args),
        lambda atom: atom in atoms,
    )
    template = rewrite(test)

    def holds_at(position: Expr, values: tuple[Expr, ...]) -> Expr:
        return substitution({place: position, **dict(zip(others.values(), values, strict=True))})(template)

    return holds_at, tuple(atom.expr for atom in others)
