"""Decide a condition, with the cheapest method that settles it."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kernellib.audit.analysis.proof import sampling, smt
from kernellib.audit.analysis.proof.cases import refute, simplify
from kernellib.audit.analysis.proof.evaluation import variables_in
from kernellib.audit.analysis.proof.replay import Point, Replay, invented, plainest
from kernellib.audit.analysis.symbolic.expression import FALSE, Atom, Expr, atoms_in
from kernellib.audit.analysis.symbolic.logic import all_of, at_least, is_zero, negate

_QUICK_CASES = 6
_THOROUGH_CASES = 150
_SAMPLE_POINTS = 96
_ESCAPE_POINTS = 12
# One hard question must leave time for the others.
_SMT_SECONDS = 4.0
_HUNT_SECONDS = 0.5


@dataclass(frozen=True)
class Answer:
    """Refuted, or confirmed by `witness`, or neither. `doubts` are the bounded values that it would need to be true."""

    refuted: bool = False
    witness: Replay | None = None
    doubts: tuple[Atom, ...] = ()


REFUTED = Answer(refuted=True)


def is_unbounded(atom: Atom) -> bool:
    """Next to nothing holds for every value of a whole word, so a witness that must is not worth a search."""
    return atom.high - atom.low >= (1 << 32) - 1


def _confirms(replay: Replay, claim: Expr) -> bool:
    """Whether the claim holds at this point whatever the values that are only bounded turn out to be."""
    escape = negate(replay.residue(claim))
    return escape is FALSE or (not sampling.sample(escape, _ESCAPE_POINTS) and refute(escape, _QUICK_CASES))


class Solver:
    def __init__(self, facts: Mapping[Atom, Expr], deadline: float) -> None:
        self._facts, self._deadline = facts, deadline
        self._answers: dict[Expr, Answer] = {}
        self._quick_proofs: dict[Expr, bool] = {}

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError

    def refutes_quickly(self, claim: Expr) -> bool:
        if claim not in self._quick_proofs:
            self.check_time()
            self._quick_proofs[claim] = claim is FALSE or refute(self._with_facts(claim), _QUICK_CASES)
        return self._quick_proofs[claim]

    def glance(self, claim: Expr) -> Answer:
        """Like `decide`, but gives up where that would start to take time."""
        return REFUTED if self.refutes_quickly(claim) else self.hunt(claim)

    def hunt(self, claim: Expr) -> Answer:
        """Only look for a witness, at a few points."""
        return self._judge(claim, sampling.sample(self._with_facts(claim), _SAMPLE_POINTS))

    def decide(self, claim: Expr) -> Answer:
        if claim not in self._answers:
            self.check_time()
            self._answers[claim] = self._decide(claim)
        return self._answers[claim]

    def refutes(self, claim: Expr) -> bool:
        """For when a witness would be of no use."""
        if self.refutes_quickly(claim):
            return True
        return not sampling.sample(self._with_facts(claim), _SAMPLE_POINTS) and self.decide(claim).refuted

    def _decide(self, claim: Expr) -> Answer:
        answer = self.glance(claim)
        if answer.refuted or answer.witness:
            return answer
        full = simplify(self._with_facts(claim))
        if answer.doubts:
            return self._without_doubts(claim, full, answer)
        everything = sampling.few_variables(full)
        if everything is None and refute(full, _THOROUGH_CASES, self._deadline):
            return REFUTED
        for variables in [everything] if everything else sampling.enumerations(full):
            pinned = sampling.enumerate_values(full, variables, self._deadline)
            if pinned is None:
                return REFUTED
            answer = self._judge(claim, sampling.sample(full, _SAMPLE_POINTS, pinned))
            if answer.witness or answer.doubts:
                return answer
        result = self._ask_z3(full, _SMT_SECONDS)
        if isinstance(result, Point):
            answer = self._judge(claim, [result])
            return self._without_doubts(claim, full, answer) if answer.doubts else answer
        return REFUTED if result == "refuted" else Answer()

    def _without_doubts(self, claim: Expr, full: Expr, doubtful: Answer) -> Answer:
        """No proof can exist. A witness that holds for every bounded value must also hold for the plainest."""
        if any(map(is_unbounded, doubtful.doubts)):
            return doubtful
        plain = all_of([full, *(is_zero(atom.expr - plainest(atom)) for atom in doubtful.doubts)])
        result = "refuted" if self.refutes_quickly(plain) else self._ask_z3(plain, _HUNT_SECONDS)
        answer = self._judge(claim, [result] if isinstance(result, Point) else [])
        return answer if answer.witness else doubtful

    def _ask_z3(self, claim: Expr, seconds: float) -> Point | str:
        self.check_time()
        result = smt.solve(claim, min(seconds, self._deadline - time.monotonic()))
        if result == "unknown":
            self.check_time()
        return result

    def _with_facts(self, claim: Expr) -> Expr:
        if not self._facts:
            return claim
        return all_of([claim, *(self._facts[atom] for atom in atoms_in([claim]) if atom in self._facts)])

    def _judge(self, claim: Expr, points: Iterable[Point]) -> Answer:
        doubts: tuple[Atom, ...] = ()
        for point in points:
            replay = Replay(point)
            if _confirms(replay, claim):
                point = Point(point.thread, {atom: replay.machine(atom.expr) for atom in variables_in([claim])})
                earlier = Replay(sampling.earliest(claim, point))
                return Answer(witness=earlier if _confirms(earlier, claim) else replay)
            if replay.machine(claim):
                doubts = tuple(invented(variables_in([claim])))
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
