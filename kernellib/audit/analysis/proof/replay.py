"""Follow one thread at one point, with one value for each address that it reads."""

from collections.abc import Mapping
from dataclasses import dataclass

from kernellib.audit.analysis.symbolic.contents import Span
from kernellib.audit.analysis.symbolic.expression import Atom, Expr, constant
from kernellib.audit.analysis.symbolic.rewrite import Arguments, Rewrite, intended, machine, rebuild


@dataclass(frozen=True)
class Point:
    thread: int
    values: Mapping[Atom, int]


def nearest_to_zero(atom: Atom) -> int:
    return min(max(0, atom.low), atom.high)


class Replay:
    def __init__(self, point: Point) -> None:
        self.thread = point.thread
        self._values = point.values
        self._memory: dict[tuple[Span, Expr], int] = {}
        self._exact = Rewrite(self._resolve_exact, lambda _: True)
        self._complete = Rewrite(self._resolve_any, lambda _: True)
        # The same address may be written another way in what is replayed later.
        for atom in sorted(point.values, key=lambda atom: atom.order):
            if atom.op == "load":
                self._exact(atom.expr)

    def at(self, point: Point) -> "Replay":
        """Another thread, which finds the same values in memory."""
        other = Replay(point)
        other._memory = self._memory
        return other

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
        if atom.op == "load":
            if not args[0].is_constant:
                return rebuild(atom, args)
            return constant(self._memory.setdefault((atom.data, args[0]), value))
        if atom.op in ("symbol", "unknown"):
            return constant(value)
        rebuilt = rebuild(atom, args)
        if atom.op == "pack" and all(part.is_constant for part in args):
            return constant(sum(part.constant % (1 << atom.data) << (i * atom.data) for i, part in enumerate(args)))
        return rebuilt


def _is_approximate(atom: Atom) -> bool:
    return atom.op == "unknown" or (atom.op == "load" and not atom.data.attained)


def approximate_among(variables: list[Atom]) -> list[Atom]:
    return [atom for atom in variables if _is_approximate(atom)]
