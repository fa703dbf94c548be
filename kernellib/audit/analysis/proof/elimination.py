"""Fourier-Motzkin elimination with integer rounding, for all threads and enumerated points at once.

An inequality's constant is an array over them, so a mask such as `row + rows[thread] < n` bounds an address such as
`(row + rows[thread]) * stride + columns[thread]` exactly. Other operations enter by inequalities that they obey.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernellib.audit.analysis.proof.evaluation import INT64_SAFE, Evaluator
from kernellib.audit.analysis.symbolic.arithmetic import divide
from kernellib.audit.analysis.symbolic.expression import Atom, Expr, remembered
from kernellib.audit.analysis.symbolic.logic import inequality, negate, nonnegative

# Beyond this the elimination gives up, which is sound: it then reports that the inequalities may hold.
_MAX_ROWS = 200


class _Row(NamedTuple):
    """`sum(coefficient * atom) + constant >= 0`. `size` bounds the constant's magnitude."""

    coefficients: dict[Atom, int]
    constant: Any
    size: int
    # A bit for each of the original inequalities that this one is a sum of.
    origins: int = 0


class Relaxation:
    """The linear consequences of some conditions."""

    def __init__(self, literals: Sequence[Expr], evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._rows: dict[frozenset[tuple[Atom, int]], _Row] = {}
        # Where the conditions may still hold: a bool, or an array over points and threads.
        self._alive: Any = True
        # Every atom that the inequalities speak of and the evaluator does not fix.
        self.atoms: dict[Atom, None] = {}
        self._pending = [slack for literal in literals for slack in self._slacks(literal, literals)]
        self._n_eliminated, origin = 0, 1
        while self._pending:
            self._add(self._row(self._pending.pop())._replace(origins=origin))
            origin <<= 1

    def _slacks(self, literal: Expr, literals: Sequence[Expr]) -> Iterator[Expr]:
        equal, unequal = literal.atom, negate(literal).atom
        if all(self._evaluator.atom(atom) is not None for atom, _ in literal.terms):
            yield literal - 1
        elif (slack := inequality(literal)) is not None:
            yield slack
        elif equal is not None and equal.op == "eq":
            yield from (equal.args[0], -equal.args[0])
        elif unequal is not None and unequal.op == "eq" and nonnegative(unequal.args[0]) in literals:
            yield unequal.args[0] - 1
        else:
            yield literal - 1

    def _row(self, slack: Expr) -> _Row:
        coefficients: dict[Atom, int] = {}
        row = _Row(coefficients, slack.constant, abs(slack.constant))
        terms = list(slack.terms)
        while terms:
            atom, coefficient = terms.pop()
            if (values := self._evaluator.atom(atom)) is not None:
                row = _Row(coefficients, *_combine(row, 1, _Row({}, values, max(-atom.low, atom.high)), coefficient))
                continue
            definition = _definition(atom)
            if atom not in self.atoms:
                self._pending += [atom.expr - atom.low, atom.high - atom.expr, *_laws(atom), *self._neighbours(atom)]
                self.atoms[atom] = None
            if definition is None:
                coefficients[atom] = coefficients.get(atom, 0) + coefficient
            else:
                terms += [(inner, c * coefficient) for inner, c in definition.terms]
                shift = _Row({}, definition.constant, abs(definition.constant))
                row = _Row(coefficients, *_combine(row, 1, shift, coefficient))
        return row._replace(coefficients={atom: c for atom, c in coefficients.items() if c})

    def _neighbours(self, atom: Atom) -> Iterator[Expr]:
        """Bounds on the difference of two elements a fixed distance apart, such as a length from its two offsets."""
        for other in self.atoms if atom.op == "lookup" else ():
            if other.op == "lookup" and other.data is atom.data and (atom.args[0] - other.args[0]).is_constant:
                low, high = _differences(other, (atom.args[0] - other.args[0]).constant)
                yield from (atom.expr - other.expr - low, high - atom.expr + other.expr)

    def _add(self, row: _Row) -> None:
        if not row.coefficients:
            self._alive = self._alive & (row.constant >= 0)
            return
        factor = math.gcd(*row.coefficients.values())
        if factor > 1:
            constant = _widened(row.constant, factor) // factor
            coefficients = {atom: c // factor for atom, c in row.coefficients.items()}
            row = _Row(coefficients, constant, row.size // factor + 1, row.origins)
        key = frozenset(row.coefficients.items())
        if (other := self._rows.get(key)) is not None:
            size = max(row.size, other.size)
            if isinstance(row.constant, int) and isinstance(other.constant, int):
                tighter = min(row.constant, other.constant)
            else:
                tighter = np.minimum(_as_array(row.constant, size), _as_array(other.constant, size))
            row = _Row(row.coefficients, tighter, size, row.origins & other.origins)
        self._rows[key] = row

    def survivors(self) -> Any:
        """False, or an array of False, wherever the conditions cannot hold."""
        while self._rows and len(self._rows) <= _MAX_ROWS and np.any(self._alive):
            self._eliminate(self._cheapest())
        return self._alive

    def _cheapest(self) -> Atom:
        """Elimination is exact over the integers if all the bounds on one side have coefficient 1."""
        sides: dict[Atom, list[list[int]]] = {}
        for row in self._rows.values():
            for atom, coefficient in row.coefficients.items():
                sides.setdefault(atom, [[], []])[coefficient > 0].append(abs(coefficient))

        def cost(atom: Atom) -> tuple[int, int]:
            upper, lower = sides[atom]
            return min(max(upper, default=1), max(lower, default=1)), len(upper) * len(lower)

        return min(sides, key=cost)

    def _eliminate(self, atom: Atom) -> None:
        involved = [self._rows.pop(key) for key, row in list(self._rows.items()) if atom in row.coefficients]
        uppers = [row for row in involved if row.coefficients[atom] < 0]
        self._n_eliminated += 1
        for lower in (row for row in involved if row.coefficients[atom] > 0):
            for upper in uppers:
                origins = lower.origins | upper.origins
                # Chernikov's rule: a sum of more originals than this follows from the other sums.
                if origins.bit_count() > self._n_eliminated + 1 or len(self._rows) > _MAX_ROWS:
                    continue
                a, b = -upper.coefficients[atom], lower.coefficients[atom]
                common = math.gcd(a, b)
                a, b = a // common, b // common
                sums = {other: a * c for other, c in lower.coefficients.items()}
                for other, c in upper.coefficients.items():
                    sums[other] = sums.get(other, 0) + b * c
                row = _Row({other: c for other, c in sums.items() if c}, *_combine(lower, a, upper, b), origins)
                if len(row.coefficients) < 2 or not _is_implied_by_bounds(row):
                    self._add(row)


def _as_array(constant: Any, size: int) -> np.ndarray:
    return np.asarray(constant, np.int64 if size < INT64_SAFE else object)


def _widened(constant: Any, size: int) -> Any:
    return constant if size < INT64_SAFE or isinstance(constant, int) else constant.astype(object)


def _combine(first: _Row, a: int, second: _Row, b: int) -> tuple[Any, int]:
    size = abs(a) * max(first.size, 1) + abs(b) * max(second.size, 1)
    return _widened(first.constant, size) * a + _widened(second.constant, size) * b, size


def _is_implied_by_bounds(row: _Row) -> bool:
    lowest = sum(c * (atom.low if c > 0 else atom.high) for atom, c in row.coefficients.items())
    return lowest + (row.constant if isinstance(row.constant, int) else int(row.constant.min())) >= 0


def _definition(atom: Atom) -> Expr | None:
    """A remainder in terms of its quotient."""
    if atom.op == "mod" and atom.args[1].is_constant:
        return atom.args[0] - divide(*atom.args) * atom.args[1].constant
    if atom.op == "cast":
        modulus = 1 << atom.data.bits
        return atom.args[0] - divide(atom.args[0] - atom.data.low, modulus) * modulus
    return None


def _laws(atom: Atom) -> list[Expr]:
    """Expressions that are never negative."""
    if len(atom.args) != 2:
        return []
    result, (x, y) = atom.expr, atom.args
    if atom.op == "div" and (y.is_constant or x.low >= 0):
        return [x - result * max(y.low, 1), (result + 1) * y.high - 1 - x]
    if atom.op == "mod" and not y.is_constant:
        return [y - 1 - result, *([x - result] if x.low >= 0 else [])]
    if atom.op in ("min", "max"):
        return [x - result, y - result] if atom.op == "min" else [result - x, result - y]
    if atom.op == "mul":
        # McCormick's envelope: (x - a) * (y - b) has a known sign at each corner (a, b).
        corners = ((x.low, y.low, 1), (x.high, y.high, 1), (x.low, y.high, -1), (x.high, y.low, -1))
        return [(result - x * b - y * a + a * b) * sign for a, b, sign in corners]
    if atom.op == "and":
        return [operand - result for operand in (x, y) if operand.low >= 0]
    if atom.op in ("or", "xor"):
        pairs = [(a, b) for a, b in ((x, y), (y, x)) if b.low >= 0]
        return [law for a, b in pairs for law in (a + b - result, result - a + (b if atom.op == "xor" else 0))]
    return []


def _differences(lookup: Atom, distance: int) -> tuple[int, int]:
    """Bounds on how much the element `distance` further on exceeds this one."""
    return remembered((lookup, distance), lambda: lookup.data.differences(lookup.args[0], distance))
