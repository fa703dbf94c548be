"""Solve a loop's variables as functions of its iteration counter, or else bound them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from kernellib.audit.analysis.execution.results import UNBOUNDED
from kernellib.audit.analysis.proof.cases import refute
from kernellib.audit.analysis.proof.evaluation import Evaluator
from kernellib.audit.analysis.proof.sampling import sample
from kernellib.audit.analysis.symbolic.arithmetic import divide, maximum, minimum, modulo, multiply
from kernellib.audit.analysis.symbolic.expression import THREAD, WRAP, ZERO, Atom, Expr, atoms_in, constant, remembered
from kernellib.audit.analysis.symbolic.logic import CONDITIONS, all_of, differs, is_zero, less, select
from kernellib.audit.analysis.symbolic.rewrite import Rewrite, intended, machine, rebuild, substitution
from kernellib.audit.analysis.symbolic.words import select_word

_MAX_CYCLE = 512
_PROOF_BUDGET = 40
_SAMPLE_POINTS = 24


@dataclass(frozen=True, eq=False)
class Recurrence:
    """A register that is `initial + drift` when a pass starts, and `following` when it ends."""

    register: str
    initial: Expr
    drift: Atom
    following: Expr

    @property
    def step(self) -> Expr:
        return self.following - self.initial - self.drift.expr


@dataclass
class Solution:
    """Each solved register at the start of pass `counter`."""

    forms: dict[Recurrence, Expr] = field(default_factory=dict)
    # Those that only hold what the pass before computed, as a prefetch does.
    lagging: set[Recurrence] = field(default_factory=set)
    unsolved: list[Recurrence] = field(default_factory=list)
    cycle_lengths: set[int] = field(default_factory=set)

    def substitution(self) -> Callable[[Expr], Expr]:
        return substitution({r.drift: form - r.initial for r, form in self.forms.items()})


def solve(recurrences: list[Recurrence], counter: Atom) -> Solution:
    solution = Solution(unsolved=list(recurrences))
    while True:
        known, open_bits = solution.substitution(), sum(r.drift.uses for r in solution.unsolved)
        solved = {}
        for recurrence in solution.unsolved:
            following = known(recurrence.following)
            if not following.uses & open_bits & ~recurrence.drift.uses:
                solved[recurrence] = _closed_form(recurrence, following, counter, solution)
        forms = {recurrence: form for recurrence, form in solved.items() if form is not None}
        if not forms:
            return solution
        solution.forms |= forms
        solution.unsolved = [recurrence for recurrence in solution.unsolved if recurrence not in forms]


def _closed_form(recurrence: Recurrence, following: Expr, counter: Atom, solution: Solution) -> Expr | None:
    """`following` depends on no other variable of the loop."""
    initial, drift, passes = recurrence.initial, recurrence.drift, counter.expr
    step = following - initial - drift.expr
    growth = step.coefficient(counter)
    if not (step - passes * growth).uses & (drift.uses | counter.uses):
        pairs = divide(multiply(passes, passes - 1), 2) if growth else ZERO
        return initial + multiply(passes, step - passes * growth) + pairs * growth
    if not following.uses & drift.uses:
        solution.lagging.add(recurrence)
        return lagged(initial, following, counter)
    if not following.uses & counter.uses and (cycle := _cycle(recurrence, following, counter)):
        solution.cycle_lengths.add(cycle[1])
        return cycle[0]
    return _periodic(recurrence, following, counter)


def lagged(initial: Expr, following: Expr, counter: Atom) -> Expr:
    """`initial` in the first pass, and afterwards what `following` was one pass earlier."""
    before = substitution({counter: counter.expr - 1})(following)
    if substitution({counter: ZERO})(before) is initial:
        return before
    return select_word(less(counter.expr, 1), initial, before)


def _cycle(recurrence: Recurrence, following: Expr, counter: Atom) -> tuple[Expr, int] | None:
    """The form and period of a counter that goes round in equal steps, as a pipeline's stage does."""
    values: list[int] = []
    current = recurrence.initial
    while current.is_constant and len(values) < _MAX_CYCLE:
        current = substitution({recurrence.drift: current - recurrence.initial})(following)
        if current.is_constant and current.constant in values:
            break
        values.append(current.constant)
    if not values or not current.is_constant or current.constant != values[0]:
        return None
    period, low = len(values), min(values)
    step, phase = (max(values) - low) // max(period - 1, 1), 1 + values.index(low)
    if values != [low + step * ((i - phase) % period) for i in range(1, period + 1)]:
        return None
    form = modulo(counter.expr - phase, period) * step + low
    if recurrence.initial.constant != values[-1]:
        form = select(less(counter.expr, 1), recurrence.initial, form)
    return form, period


def _periodic(recurrence: Recurrence, following: Expr, counter: Atom) -> Expr | None:
    """The form of a variable that takes equal steps, except once in each cycle, as in two loops flattened into one."""
    current, varying = recurrence.initial + recurrence.drift.expr, recurrence.drift.uses | counter.uses
    for atom in atoms_in([following]):
        if atom.op not in CONDITIONS or atom.uses != counter.uses or not (event := _once_a_cycle(atom, counter)):
            continue
        period, first, truth = event
        step, special = (assuming(atom, value)(following) for value in (1 - truth, truth))
        step -= current
        n_events = divide(counter.expr - 1 - first, period) + 1
        if step.uses & varying:
            continue
        steady = recurrence.initial + multiply(counter.expr, step)
        if not (special - current).uses & varying:
            return steady + multiply(n_events, special - current - step)
        if not special.uses & recurrence.drift.uses:
            last = (n_events - 1) * period + first
            since = substitution({counter: last})(special) + multiply(modulo(counter.expr - 1 - first, period), step)
            return select_word(less(n_events, 1), steady, since)
    return None


def _once_a_cycle(condition: Atom, counter: Atom) -> tuple[int, int, int] | None:
    """`(period, first, truth)`, if the condition has that truth value in exactly the passes `first + n * period`."""

    def find() -> tuple[int, int, int] | None:
        divisors = (atom.args[1].high for atom in atoms_in([condition.expr]) if atom.op == "mod")
        for period in (divisor for divisor in divisors if divisor <= _MAX_CYCLE):
            values = Evaluator({counter: np.arange(period)})(condition.expr).ravel().tolist()
            for truth in (truth for truth in (1, 0) if values.count(truth) == 1):
                expected = is_zero(modulo(counter.expr, period) - values.index(truth))
                if refute(differs(condition.expr, expected if truth else 1 - expected), _PROOF_BUDGET):
                    return period, values.index(truth), truth
        return None

    return remembered(("event", condition), find)


def assuming(condition: Atom, truth: int) -> Rewrite:
    return Rewrite(
        lambda atom, args: constant(truth) if atom is condition else rebuild(atom, args),
        lambda atom: atom.order >= condition.order,
    )


def varying_by_thread(unsolved: list[Recurrence], known: Callable[[Expr], Expr]) -> int:
    """The bits of `uses` that make a value differ between threads: the thread's own, and those of such variables."""
    bits = THREAD
    while found := [
        r for r in unsolved if (r.initial.uses | known(r.following).uses) & bits and not r.drift.uses & bits
    ]:
        bits |= sum(r.drift.uses for r in found)
    return bits


def bound(
    unsolved: list[Recurrence],
    known: Callable[[Expr], Expr],
    repeats: Expr,
    counter: Atom,
    invent: Callable[[Recurrence, int, int, int], Expr],
) -> dict[Recurrence, Expr]:
    """Over-approximate what has no closed form, as a running sum or by bounds that every pass preserves.

    `repeats` holds whenever another pass follows. A variable whose update may wrap is left unbounded.
    """
    forms, ladders = {}, {}
    numbers = [r.initial for r in unsolved if r.initial.high < 1 << 32]
    for recurrence in unsolved:
        step, initial, following = known(recurrence.step), recurrence.initial, known(recurrence.following)
        if step.within(-1 << 63, 1 << 63) and not step.uses & WRAP:
            drift = invent(recurrence, counter.high * min(step.low, 0), counter.high * max(step.high, 0), step.zeros)
            least, most = counter.expr * min(step.low, 0), counter.expr * max(step.high, 0)
            forms[recurrence] = initial + minimum(maximum(drift, least), most)
        elif any(atom.op == "pointer" for atom, _ in initial.terms) or initial.uses & WRAP:
            forms[recurrence] = initial + invent(recurrence, -UNBOUNDED, UNBOUNDED, 0)
        else:
            lows = {initial.low, 0, -1, following.low, -UNBOUNDED, *(number.low for number in numbers)}
            highs = {initial.high, following.high, (1 << 31) - 1, UNBOUNDED, *(number.high for number in numbers)}
            ladders[recurrence] = (
                sorted(low for low in lows if -UNBOUNDED <= low <= initial.low) or [-UNBOUNDED],
                sorted((high for high in highs if initial.high <= high <= UNBOUNDED), reverse=True) or [UNBOUNDED],
            )
    zeros = {r: min(r.initial.zeros, known(r.following).zeros) for r in ladders}
    while True:
        forms |= {r: invent(r, lows[-1], highs[-1], zeros[r]) for r, (lows, highs) in ladders.items()}
        assume = substitution({r.drift: form - r.initial for r, form in forms.items()})
        given = intended(assume(known(repeats)))
        weakened = [_weaken(assume(known(r.following)), given, *ladder) for r, ladder in ladders.items()]
        if any(weakened):
            continue
        wrapping = [r for r, ladder in ladders.items() if _may_wrap(assume(known(r.following)), given)]
        if not wrapping:
            return {r: select_word(less(counter.expr, 1), r.initial, form) for r, form in forms.items()}
        for recurrence in wrapping:
            del ladders[recurrence]
            forms[recurrence] = invent(recurrence, -UNBOUNDED, UNBOUNDED, 0)


def _weaken(following: Expr, given: Expr, lows: list[int], highs: list[int]) -> bool:
    """Drop the tightest bound on each side if a pass may break it."""
    value, weakened = intended(following), False
    for ladder, broken in ((lows, less(value, lows[-1])), (highs, less(constant(highs[-1]), value))):
        if len(ladder) > 1 and _is_possible(all_of([given, broken])):
            ladder.pop()
            weakened = True
    return weakened


def _may_wrap(following: Expr, given: Expr) -> bool:
    return _is_possible(all_of([given, differs(machine(following), intended(following))]))


def _is_possible(claim: Expr) -> bool:
    """An example takes a tenth of the time of a proof that fails."""
    return bool(sample(claim, _SAMPLE_POINTS)) or not refute(claim, _PROOF_BUDGET)
