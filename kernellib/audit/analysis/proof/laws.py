"""What is true of the running sums and the bisections in a claim, as conditions to add to it."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

from kernellib.audit.analysis.proof.evaluation import variables_in
from kernellib.audit.analysis.symbolic.arithmetic import maximum
from kernellib.audit.analysis.symbolic.expression import FUNCTION, ZERO, Atom, Expr, atoms_in, remembered
from kernellib.audit.analysis.symbolic.functions import RunningSum
from kernellib.audit.analysis.symbolic.logic import all_of, any_of, at_least, negate, nonnegative

# The laws relate each two places of a sum. With more places, each is related only to the start.
_MOST_PLACES = 12
# How far from a place of a sum its terms are looked for.
_NEARBY = 3


def with_laws(claim: Expr) -> Expr:
    """An equivalent claim."""
    return remembered(("laws", claim), lambda: _with_laws(claim)) if claim.uses & FUNCTION else claim


def _with_laws(claim: Expr) -> Expr:
    claim = all_of([claim, *(law for it in atoms_in([claim]) if it.op == "bisection" for law in _of_bisection(it))])
    atoms = atoms_in([claim])
    loads = {atom for atom in atoms if atom.op == "load"}
    by_function: dict[RunningSum, list[Atom]] = defaultdict(list)
    for atom in (it for it in atoms if it.op == "sum"):
        by_function[atom.data].append(atom)
    return all_of([claim, *(law for sums, found in by_function.items() for law in _of_sums(sums, found, loads))])


def _of_bisection(atom: Atom) -> Iterator[Expr]:
    """The test holds at the result and fails just after it, except at the ends, which are never tested."""
    found, (low, high), others = atom.expr, atom.args[:2], atom.args[2:]
    yield at_least(found, low)
    yield at_least(maximum(low, high - 1), found)
    yield any_of([at_least(low, found), atom.data.holds(found, others)])
    yield any_of([at_least(found + 1, high), negate(atom.data.holds(found + 1, others))])


def _of_sums(sums: RunningSum, atoms: list[Atom], loads: set[Atom]) -> Iterator[Expr]:
    """Between two places, a sum grows by at least the smallest term and at most the largest for each step."""
    groups = [_places_near(sums, atom.args[0], atom.expr, loads) for atom in atoms]
    start = _places_near(sums, ZERO, ZERO, loads)
    pairs = combinations([start, *groups], 2) if len(groups) <= _MOST_PLACES else ((start, it) for it in groups)
    low, high = sums.term.low, sums.term.high
    for first, second in pairs:
        for index, value in first:
            for other_index, other_value in second:
                steps, growth = other_index - index, other_value - value
                slack = maximum(steps, ZERO) * (high - low)
                yield nonnegative(growth - steps * high + slack)
                yield nonnegative(steps * low + slack - growth)


def _places_near(sums: RunningSum, index: Expr, value: Expr, loads: set[Atom]) -> list[tuple[Expr, Expr]]:
    """This place with its sum, and those that the terms which the claim speaks of lead to."""
    places = [(index, value)]
    for direction in (1, -1):
        terms = [sums.term_at(index + (n if direction > 0 else -1 - n)) for n in range(_NEARBY)]
        while terms and loads.isdisjoint(variables_in([terms[-1]])):
            terms.pop()
        places += [(index + n * direction, value + sum(terms[:n], ZERO) * direction) for n in range(1, len(terms) + 1)]
    return places
