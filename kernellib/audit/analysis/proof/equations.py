"""Decides a claim that two addresses are equal, by taking the equation apart.

Elimination cannot see that `4096 * row + column` names one row and one column. So an equation is split at a stride:
the terms below it must add up to one of a few multiples of it, and most of those the masks rule out. What is left is
small equations, such as `row == other row`, which are substituted away.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

from kernellib.audit.analysis.proof.cases import refute, simplify, without_choices
from kernellib.audit.analysis.proof.evaluation import variables_in
from kernellib.audit.analysis.proof.matching import have_no_match
from kernellib.audit.analysis.proof.one_to_one import is_one_to_one
from kernellib.audit.analysis.proof.replay import Replay
from kernellib.audit.analysis.proof.sampling import few_variables
from kernellib.audit.analysis.proof.solver import Answer, Solver
from kernellib.audit.analysis.symbolic.expression import FALSE, ZERO, Atom, Expr, atoms_in, linear, remembered
from kernellib.audit.analysis.symbolic.logic import all_of, any_of, between, conjuncts, differs, is_zero, negate
from kernellib.audit.analysis.symbolic.rewrite import Rewrite, substitution

_MAX_MULTIPLES = 7
_MAX_CASES = 200
_QUICK_CASES = 6
_MAX_CLAMPS = 16
# Each case of a larger claim takes a good part of a second, and z3 settles none of them.
_MAX_ATOMS = 400


@dataclass(frozen=True)
class Solution:
    """A counterexample, in which some symbols were replaced with expressions of the others."""

    replay: Replay
    replacements: tuple[Rewrite, ...]

    def translated(self, expr: Expr) -> Expr:
        for replacement in self.replacements:
            expr = replacement(expr)
        return expr

    def value(self, expr: Expr) -> int:
        return self.replay.machine(self.translated(expr))


@dataclass
class Outcome:
    solution: Solution | None = None
    # Set if some case has neither a proof nor a counterexample.
    unsettled: Answer | None = None
    # The names of each tensor, or pair of tensors, whose values the proof takes to be distinct.
    distinct: set[frozenset[str]] = field(default_factory=set)

    def assume_distinct(self, first: Atom, second: Atom) -> None:
        if first.data is not second.data or not first.data.distinct:
            self.distinct.add(frozenset((first.data.name, second.data.name)))

    @property
    def refuted(self) -> bool:
        return self.solution is None and self.unsettled is None


@dataclass(frozen=True)
class _Case:
    claim: Expr
    # Each of these is 0.
    equations: tuple[Expr, ...]
    replacements: tuple[Rewrite, ...] = ()

    @property
    def whole(self) -> Expr:
        return all_of([self.claim, *map(is_zero, self.equations)])

    def with_equations(self, old: Sequence[Expr], *new: Expr) -> "_Case":
        return replace(self, equations=(*new, *(it for it in self.equations if it not in old)))


def solve(
    claim: Expr, equations: Sequence[Expr], solver: Solver, counterparts: Mapping[Atom, Atom], *, quick: bool
) -> Outcome:
    """Whether the claim can hold with every equation 0. `counterparts` pairs the symbols of its two copies."""
    if len(atoms_in([claim, *equations])) > _MAX_ATOMS:
        whole = _Case(claim, tuple(equations)).whole
        return Outcome() if solver.refutes_quickly(whole) else Outcome(unsettled=Answer(timed_out=True))
    outcome, pending, n_cases = Outcome(), [_Case(claim, tuple(equations))], 0
    while pending and outcome.refuted:
        solver.check_time()
        case, n_cases = pending.pop(), n_cases + 1
        if case.whole is FALSE:
            continue
        simpler = _simpler(case, outcome, counterparts) if n_cases < _MAX_CASES else None
        if simpler is None and quick and not few_variables(case.whole):
            outcome.unsettled = Answer()
        elif simpler is None:
            _decide(case, solver, outcome)
        else:
            pending += simpler
    return outcome


def _simpler(case: _Case, outcome: Outcome, counterparts: Mapping[Atom, Atom]) -> list[_Case] | None:
    """Cases that together are equivalent to this one, or None if no rule applies."""
    if ZERO in case.equations:
        return [case.with_equations([ZERO])]
    for rule in (_substituted, _joined):
        if (simpler := rule(case)) is not None:
            return [simpler]
    for equation in case.equations:
        if (cases := _split(case, equation)) is not None:
            return cases
    for equation in case.equations:
        if (pair := _difference_of(equation, "load")) is not None:
            first, second = pair
            is_one_element = is_zero(first.args[0] - second.args[0]) if first.data is second.data else FALSE
            if not refute(all_of([case.whole, negate(is_one_element)]), _QUICK_CASES):
                outcome.assume_distinct(first, second)
            return [case.with_equations([equation], first.args[0] - second.args[0])] * (first.data is second.data)
    if refute(case.whole, _QUICK_CASES):
        return []
    simpler = _without_clamps(case) or _by_trying_every_program(case, counterparts)
    if simpler is None:
        return [] if not few_variables(case.whole) and have_no_match(case.equations, case.claim) else None
    return [simpler]


def _substituted(case: _Case) -> _Case | None:
    """Uses an equation that gives one symbol in terms of at most one other."""
    for equation in case.equations:
        if not equation.terms or len(equation.terms) > 2 or any(atom.op != "symbol" for atom, _ in equation.terms):
            continue
        atom, coefficient = equation.terms[-1]
        rest = equation - atom.expr * coefficient
        if all(number % coefficient == 0 for number in (rest.constant, *(c for _, c in rest.terms))):
            value = -_divided(rest, coefficient)
            put = remembered(("put", atom, value), lambda: substitution({atom: value}))  # noqa: B023
            claim = all_of([put(case.claim), between(value, atom.low, atom.high)])
            return _Case(claim, tuple(map(put, case.equations)), (*case.replacements, put))
    return None


def _joined(case: _Case) -> _Case | None:
    """Two numbers with the same quotient and the same remainder are equal."""
    for op in ("div", "mod"):
        for equation in case.equations:
            if (pair := _difference_of(equation, op)) is None or pair[0].args[1] is not pair[1].args[1]:
                continue
            for other in case.equations:
                rest = _difference_of(other, "mod" if op == "div" else "div")
                if rest is not None and {it.args for it in rest} == {it.args for it in pair}:
                    return case.with_equations([equation, other], pair[0].args[0] - pair[1].args[0])
    return None


def _without_clamps(case: _Case) -> _Case | None:
    """A loaded index is often clamped, and then used only where the clamp has changed nothing."""
    choices = (it for it in atoms_in(case.equations) if it.op in ("select", "min", "max"))
    clamps = {it for it in choices if _has_a_load(it.expr)}
    if not 0 < len(clamps) <= _MAX_CLAMPS:
        return None
    unclamped = without_choices(clamps, all_of(filter(_has_a_load, conjuncts(case.claim))), _QUICK_CASES)
    equations = tuple(map(unclamped, case.equations))
    return None if equations == case.equations else replace(case, equations=equations)


def _has_a_load(expr: Expr) -> bool:
    return any(atom.op == "load" for atom in atoms_in([expr]))


def _difference_of(equation: Expr, op: str) -> tuple[Atom, Atom] | None:
    if len(equation.terms) != 2 or equation.constant:
        return None
    (first, a), (second, b) = equation.terms
    if a != -b or not first.op == second.op == op:
        return None
    # A load's atom stands for a place in its range, so two ranges must be alike for the values to be equal.
    is_alike = op != "load" or (first.data.step, first.data.offset) == (second.data.step, second.data.offset)
    return (first, second) if is_alike else None


def _split(case: _Case, equation: Expr) -> list[_Case] | None:
    """Splits at the stride that leaves the fewest cases, and drops those that the masks rule out."""
    best: tuple[range, Expr, Expr] | None = None
    for stride in _strides(equation):
        above, below = equation.split(lambda atom, c: _step(atom, c) % stride == 0)  # noqa: B023
        multiples = range(-(-below.low // stride) * stride, below.high + 1, stride)
        n_multiples = below.high // stride + (-below.low) // stride + 1
        if n_multiples <= _MAX_MULTIPLES and (best is None or n_multiples < len(best[0])):
            best = multiples, above, below
    if best is None:
        return None
    multiples, above, below = best
    cases = [case.with_equations([equation], below - multiple, above + multiple) for multiple in multiples]
    # Nearly always the case in the middle is the real one, and a proof that it is impossible would be wasted.
    likely = min(multiples, key=lambda multiple: abs(2 * multiple - below.low - below.high), default=0)
    return [it for it, multiple in zip(cases, multiples, strict=True) if multiple == likely or not refute(it.whole, 1)]


def _strides(equation: Expr) -> Iterator[int]:
    """The common factors of the largest coefficients, which some smaller coefficient lacks."""
    sizes = sorted({_step(*term) for term in equation.terms}, reverse=True)
    overall = math.gcd(*sizes)
    yield from (it for it in dict.fromkeys(math.gcd(*sizes[:n]) for n in range(1, len(sizes))) if it != overall)


def _step(atom: Atom, coefficient: int) -> int:
    """The term is always a multiple of this."""
    return abs(coefficient) << min(atom.zeros, 63)


def _divided(expr: Expr, divisor: int) -> Expr:
    return linear(expr.constant // divisor, [(atom, c // divisor) for atom, c in expr.terms])


def _by_trying_every_program(case: _Case, counterparts: Mapping[Atom, Atom]) -> _Case | None:
    """Finds that equations of the form `f(x) == f(other x)` leave only `x == other x`, as with a tile swizzle."""
    renamed = substitution({atom: other.expr for atom, other in counterparts.items()})
    halves, others = {}, set(counterparts.values())
    for equation in case.equations:
        half = equation.split(
            lambda atom, _: all(it.op == "symbol" and it not in others for it in variables_in([atom.expr]))
        )[0]
        if half is not ZERO and equation is half - renamed(half):
            halves[equation] = half
    symbols = variables_in(halves.values())
    if not symbols:
        return None
    literals, exprs = conjuncts(case.claim), (*halves.values(), *(it.expr for it in symbols if it not in counterparts))
    in_both = all_of(it for it in literals if set(variables_in([it])) <= set(symbols) and renamed(it) in literals)
    if not remembered(("one to one", exprs, in_both), lambda: is_one_to_one(exprs, symbols, in_both)):
        return None
    return case.with_equations(list(halves), *(renamed(atom.expr) - atom.expr for atom in symbols))


def _decide(case: _Case, solver: Solver, outcome: Outcome) -> None:
    claim = simplify(case.whole)
    answer = solver.decide_with_equations(claim)
    if not (answer.refuted or answer.timed_out):
        pairs = list(combinations([atom for atom in atoms_in(case.equations) if atom.op == "load"], 2))
        if pairs:
            answer = solver.decide_with_equations(all_of([claim, *(_are_distinct(*pair) for pair in pairs)]))
            for pair in pairs:
                outcome.assume_distinct(*pair)
    if answer.witness is not None:
        outcome.solution = Solution(answer.witness, case.replacements)
    elif not answer.refuted:
        outcome.unsettled = answer


def _are_distinct(first: Atom, second: Atom) -> Expr:
    """That two loads find different values, unless they read the same element."""
    values = (atom.expr * atom.data.step + atom.data.offset for atom in (first, second))
    is_one_element = is_zero(first.args[0] - second.args[0]) if first.data is second.data else FALSE
    return any_of([differs(*values), is_one_element])
