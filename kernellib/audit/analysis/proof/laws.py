"""What is true of the running sums and the bisections in a claim, as conditions to add to it."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

from kernellib.audit.analysis.proof.evaluation import variables_in
from kernellib.audit.analysis.symbolic.arithmetic import maximum
from kernellib.audit.analysis.symbolic.expression import FUNCTION, ZERO, Atom, Expr, atoms_in, remembered
from kernellib.audit.analysis.symbolic.functions import RunningSum, running_sum
from kernellib.audit.analysis.symbolic.logic import all_of, any_of, at_least, negate, nonnegative

# The laws relate each two places of a sum. With more places, each is related only to the start.
_MOST_PLACES = 12
# How far from a place of a sum its terms are looked for.
_NEARBY = 3
# Each of two threads has a start and a length, so a question about a race has four places at most.
_MOST_OTHER_TERMS = 4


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
    if len(groups) <= _MOST_OTHER_TERMS:
        others = _other_terms(sums, [index for group in groups for index, _ in group], loads)
        groups += [_places_near(sums, index, running_sum(sums, index), loads) for index in others[:_MOST_OTHER_TERMS]]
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


def _other_terms(sums: RunningSum, places: list[Expr], loads: set[Atom]) -> list[Expr]:
    """The places of the claim's terms that are written in a way which does not show them to lie beside its sums."""
    own = [it for it in variables_in([sums.term]) if it.op == "load" and (it.args[0] - sums.position.expr).is_constant]
    ordered = sorted(loads, key=lambda it: it.order)
    found = (it.args[0] - term.args[0].constant for it in ordered for term in own if it.data is term.data)
    return [it for it in dict.fromkeys(found) if not any((it - place).is_constant for place in [ZERO, *places])]


def _places_near(sums: RunningSum, index: Expr, value: Expr, loads: set[Atom]) -> list[tuple[Expr, Expr]]:
    """This place with its sum, and those that the terms which the claim speaks of lead to."""
    places = [(index, value)]
    for direction in (1, -1):
        terms = [sums.term_at(index + (n if direction > 0 else -1 - n)) for n in range(_NEARBY)]
        while terms and loads.isdisjoint(variables_in([terms[-1]])):
            terms.pop()
        places += [(index + n * direction, value + sum(terms[:n], ZERO) * direction) for n in range(1, len(terms) + 1)]
    return places
