"""Decide a condition, with the cheapest method that settles it."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kernellib.audit.analysis.proof import sampling, smt
from kernellib.audit.analysis.proof.abstraction import weaker_forms
from kernellib.audit.analysis.proof.cases import refute, simplify
from kernellib.audit.analysis.proof.evaluation import variables_in
from kernellib.audit.analysis.proof.laws import with_laws
from kernellib.audit.analysis.proof.replay import Point, Replay, approximate_among, nearest_to_zero
from kernellib.audit.analysis.symbolic.expression import FALSE, FUNCTION, Atom, Expr, atoms_in
from kernellib.audit.analysis.symbolic.logic import all_of, at_least, is_zero, negate

_QUICK_CASES = 6
_THOROUGH_CASES = 150
_SAMPLE_POINTS = 96
_CONFIRMATION_POINTS = 12
# z3's time limit for one question, so that a hard one leaves time for the others.
_SMT_SECONDS = 4.0
_RETRY_SECONDS = 0.5
_EQUATION_SECONDS = 4.0


@dataclass(frozen=True)
class Answer:
    """A condition is refuted, or a counterexample to the proof makes it true, or neither is known."""

    refuted: bool = False
    witness: Replay | None = None
    # The over-approximated values on which the condition depends, if only they keep it from being refuted.
    doubts: tuple[Atom, ...] = ()
    timed_out: bool = False


REFUTED = Answer(refuted=True)


def is_unbounded(atom: Atom) -> bool:
    """Whether it may be any 32-bit value. A counterexample would have to hold for all of them, so none is sought."""
    return atom.high - atom.low >= (1 << 32) - 1


def _confirms(replay: Replay, claim: Expr) -> bool:
    """Whether the claim holds at this point for every choice of the over-approximated values."""
    opposite = negate(replay.residue(claim))
    return opposite is FALSE or (not sampling.sample(opposite, _CONFIRMATION_POINTS) and refute(opposite, _QUICK_CASES))


class Solver:
    def __init__(self, facts: Mapping[Atom, Expr], deadline: float) -> None:
        self._facts, self._deadline = facts, deadline
        self._answers: dict[Expr, Answer] = {}
        self._quick_proofs: dict[Expr, bool] = {}
        self._weaker_proofs: dict[Expr, bool] = {}

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError

    def refutes_quickly(self, claim: Expr) -> bool:
        if claim not in self._quick_proofs:
            self.check_time()
            self._quick_proofs[claim] = (
                claim is FALSE
                or any(map(self._refutes_weaker_form, weaker_forms(claim)))
                or refute(self._with_facts(claim), _QUICK_CASES)
            )
        return self._quick_proofs[claim]

    def _refutes_weaker_form(self, form: Expr) -> bool:
        """The accesses of one loop share most of their conditions, so most forms have been seen before."""
        if form not in self._weaker_proofs:
            self._weaker_proofs[form] = refute(form, _QUICK_CASES)
        return self._weaker_proofs[form]

    def glance(self, claim: Expr) -> Answer:
        """Like `decide`, but gives up where that would start to take time."""
        return REFUTED if self.refutes_quickly(claim) else self.hunt(claim)

    def hunt(self, claim: Expr) -> Answer:
        """Try a few points, and attempt no proof."""
        return self._first_confirmed(claim, sampling.sample(self._with_facts(claim), _SAMPLE_POINTS))

    def decide_with_equations(self, claim: Expr) -> Answer:
        """Few points meet an equation, and case splits seldom help, so z3 goes first and the rest get a time limit."""
        deadline, self._deadline = self._deadline, min(self._deadline, time.monotonic() + _EQUATION_SECONDS)
        try:
            return self.decide(claim, z3_first=True)
        except TimeoutError:
            return self._answers.setdefault(claim, Answer(timed_out=True))
        finally:
            self._deadline = deadline

    def decide(self, claim: Expr, *, z3_first: bool = False) -> Answer:
        if claim not in self._answers:
            self.check_time()
            self._answers[claim] = self._decide(claim, z3_first)
        return self._answers[claim]

    def refutes(self, claim: Expr) -> bool:
        """Like `decide`, for callers that have no use for a counterexample."""
        if self.refutes_quickly(claim):
            return True
        return not sampling.sample(self._with_facts(claim), _SAMPLE_POINTS) and self.decide(claim).refuted

    def _decide(self, claim: Expr, z3_first: bool) -> Answer:
        answer = self.glance(claim)
        if answer.refuted or answer.witness:
            return answer
        full = simplify(self._with_facts(claim))
        if answer.doubts:
            return self._retry_with_simple_values(claim, full, answer)
        everything = sampling.few_variables(full)
        if everything is None and (z3_first or claim.uses & FUNCTION):
            result = self._ask_z3(full, _RETRY_SECONDS)
            answer = self._first_confirmed(claim, [result] if isinstance(result, Point) else [])
            if result == "refuted" or answer.witness:
                return answer if answer.witness else REFUTED
        if everything is None and refute(full, _THOROUGH_CASES, self._deadline):
            return REFUTED
        for variables in [everything] if everything else sampling.enumerations(full):
            pinned = sampling.enumerate_values(full, variables, self._deadline)
            if pinned is None:
                return REFUTED
            answer = self._first_confirmed(claim, sampling.sample(full, _SAMPLE_POINTS, pinned))
            if answer.witness or answer.doubts:
                return answer
        result = self._ask_z3(full, _SMT_SECONDS)
        if isinstance(result, Point):
            answer = self._first_confirmed(claim, [result])
            return self._retry_with_simple_values(claim, full, answer) if answer.doubts else answer
        return REFUTED if result == "refuted" else Answer(timed_out=True)

    def _retry_with_simple_values(self, claim: Expr, full: Expr, doubtful: Answer) -> Answer:
        """Some inputs are known only by range, and no proof exists.

        Fix each at one simple value, find a counterexample, then check it over the whole range.
        """
        if any(map(is_unbounded, doubtful.doubts)):
            return doubtful
        plain = all_of([full, *(is_zero(atom.expr - nearest_to_zero(atom)) for atom in doubtful.doubts)])
        result = "refuted" if self.refutes_quickly(plain) else self._ask_z3(plain, _RETRY_SECONDS)
        answer = self._first_confirmed(claim, [result] if isinstance(result, Point) else [])
        return answer if answer.witness else doubtful

    def _ask_z3(self, claim: Expr, seconds: float) -> Point | str:
        self.check_time()
        result = smt.solve(claim, min(seconds, self._deadline - time.monotonic()))
        if result == "unknown":
            self.check_time()
        return result

    def _with_facts(self, claim: Expr) -> Expr:
        facts = [self._facts[atom] for atom in atoms_in([claim]) if atom in self._facts] if self._facts else []
        return with_laws(all_of([claim, *facts]) if facts else claim)

    def _first_confirmed(self, claim: Expr, points: Iterable[Point]) -> Answer:
        doubts: tuple[Atom, ...] = ()
        for point in points:
            replay = Replay(point)
            if _confirms(replay, claim):
                lawful = with_laws(claim)
                point = Point(point.thread, {atom: replay.machine(atom.expr) for atom in variables_in([lawful])})
                earlier = Replay(sampling.earliest(lawful, point))
                return Answer(witness=earlier if _confirms(earlier, claim) else replay)
            if replay.machine(claim):
                doubts = tuple(approximate_among(variables_in([claim])))
                if any(map(is_unbounded, doubts)):
                    break
        return Answer(doubts=doubts)

    def upper_bound(self, expr: Expr, given: Expr) -> int:
        """A number that `expr` does not exceed where `given` holds: the least that a quick proof shows."""
        low, high = expr.low, expr.high
        probe = high
        while low < high:
            self.check_time()
            if self.refutes_quickly(all_of([given, at_least(expr, probe)])):
                high = probe - 1
            else:
                low = probe
            probe = (low + high + 1) // 2
        return high
