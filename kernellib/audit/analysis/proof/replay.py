"""Follow one thread at one point, with one value for each address that it reads."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from kernellib.audit.analysis.proof.inputs import Inputs
from kernellib.audit.analysis.symbolic.expression import FUNCTION, TRUE, Atom, Expr, constant
from kernellib.audit.analysis.symbolic.functions import RunningSum
from kernellib.audit.analysis.symbolic.rewrite import Arguments, Rewrite, intended, machine, rebuild

# The values that follow from the integers in memory.
_READS = ("load", "sum", "bisection")


@dataclass(frozen=True)
class Point:
    thread: int
    values: Mapping[Atom, int]


def nearest_to_zero(atom: Atom) -> int:
    return min(max(0, atom.low), atom.high)


class Replay:
    def __init__(self, point: Point, inputs: Inputs | None = None) -> None:
        self.thread = point.thread
        self._values = point.values
        self._inputs = inputs or Inputs()
        self._exact = Rewrite(self._resolve_exact, lambda _: True)
        self._complete = Rewrite(self._resolve_any, lambda _: True)
        if inputs is None and any(atom.uses & FUNCTION for atom in point.values):
            self._choose_inputs()
        # The same address may be written another way in what is replayed later.
        for atom in sorted(point.values, key=lambda atom: atom.order):
            if atom.op in ("load", "size"):
                self._exact(atom.expr)

    def at(self, point: Point) -> "Replay":
        """Another thread, which finds the same values in memory."""
        return Replay(point, self._inputs)

    def _choose_inputs(self) -> None:
        """Look for elements that give the sums and the bisections the values which the point has for them."""
        wanted: dict[RunningSum, dict[int, int]] = defaultdict(dict)

        def resolve(atom: Atom, args: Arguments) -> Expr:
            if atom.op not in ("sum", "bisection"):
                return self._resolve_any(atom, args)
            if atom.op == "sum" and atom.data.attained and atom in self._values:
                wanted[atom.data][args[0].constant] = self._values[atom]
            return constant(self._values.get(atom, nearest_to_zero(atom)))

        as_in_the_point = Rewrite(resolve, lambda _: True)
        for atom in sorted(self._values, key=lambda atom: atom.order):
            as_in_the_point(atom.expr)
        for sums, totals in wanted.items():
            self._inputs.fill(sums, totals)

    def residue(self, claim: Expr) -> Expr:
        """What is left of the claim here: TRUE, FALSE, or a condition on the over-approximated values."""
        return self._exact(claim)

    def is_certain(self, expr: Expr) -> bool:
        """Whether the value is the same for every choice of the over-approximated values."""
        return self._exact(machine(expr)).is_constant

    def machine(self, expr: Expr) -> int:
        return self._complete(machine(expr)).constant

    def intended(self, expr: Expr) -> int:
        return self._complete(intended(expr)).constant

    def _resolve_exact(self, atom: Atom, args: Arguments) -> Expr:
        return rebuild(atom, args) if _is_approximate(atom) else self._resolve_any(atom, args)

    def _resolve_any(self, atom: Atom, args: Arguments) -> Expr:
        if atom.op == "table":
            return constant(atom.data[self.thread])
        if atom.op == "pointer":
            return constant(atom.low)
        value = self._values.get(atom, nearest_to_zero(atom))
        if atom.op in _READS and not all(argument.is_constant for argument in args):
            return rebuild(atom, args)
        if atom.op == "size":
            return constant(self._inputs.size(atom, value))
        if atom.op == "load":
            return constant(self._inputs.element(atom.data, args[0].constant, value))
        if atom.op == "sum" and atom.data.attained:
            return constant(self._inputs.sum_before(atom.data, args[0].constant))
        if atom.op == "bisection" and atom.data.attained:
            return self._bisect(atom, args)
        if atom.op in ("symbol", "unknown", *_READS):
            return constant(value)
        rebuilt = rebuild(atom, args)
        if atom.op == "pack" and all(part.is_constant for part in args):
            return constant(sum(part.constant % (1 << atom.data) << (i * atom.data) for i, part in enumerate(args)))
        return rebuilt

    def _bisect(self, atom: Atom, args: Arguments) -> Expr:
        low, high = args[:2]
        while (high - low).constant > 1:
            middle = atom.data.middle(low, high)
            low, high = (middle, high) if self._exact(atom.data.holds(middle, args[2:])) is TRUE else (low, middle)
        return low


def _is_approximate(atom: Atom) -> bool:
    return atom.op == "unknown" or (atom.op in _READS and not atom.data.attained)


def approximate_among(variables: list[Atom]) -> list[Atom]:
    return [atom for atom in variables if _is_approximate(atom)]
