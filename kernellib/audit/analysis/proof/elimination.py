"""Fourier-Motzkin elimination with integer rounding, for all threads and enumerated points at once.

An inequality's constant is an array over them, so a mask such as `row + rows[thread] < n` bounds an address such as
`(row + rows[thread]) * stride + columns[thread]` exactly. Other operations enter by inequalities that they obey.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kernellib.audit.analysis.proof.evaluation import INT64_SAFE, Evaluator
from kernellib.audit.analysis.symbolic.arithmetic import divide
from kernellib.audit.analysis.symbolic.expression import Atom, Expr, remembered
from kernellib.audit.analysis.symbolic.logic import inequality, negate, nonnegative

# Beyond this the elimination gives up, which is sound: it then reports that the inequalities may hold.
_MAX_ROWS = 200
# Many rows over atoms with few values make thousands of sums, and trying every value is quicker.
_MANY_ROWS, _FEW_POINTS = 20, 512


@dataclass(slots=True)
class _Row:
    """`sum(coefficient * atom) + constant >= 0`. `size` bounds the constant's magnitude."""

    coefficients: dict[Atom, int]
    constant: Any
    size: int
    # A bit for each of the original inequalities that this one is a sum of.
    origins: int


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
            self._add(*self._row(self._pending.pop()), origin)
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

    def _row(self, slack: Expr) -> tuple[dict[Atom, int], Any, int]:
        coefficients: dict[Atom, int] = {}
        constant, size = slack.constant, abs(slack.constant)
        terms = list(slack.terms)
        while terms:
            atom, coefficient = terms.pop()
            if (values := self._evaluator.atom(atom)) is not None:
                constant, size = _combine(constant, size, 1, values, max(-atom.low, atom.high), coefficient)
                continue
            definition, laws = remembered(("relaxed", atom), partial(_relaxed, atom))
            if atom not in self.atoms:
                self._pending += [*laws, *self._neighbours(atom)]
                self.atoms[atom] = None
            if definition is None:
                coefficients[atom] = coefficients.get(atom, 0) + coefficient
            else:
                terms += [(inner, c * coefficient) for inner, c in definition.terms]
                constant, size = _combine(constant, size, 1, definition.constant, abs(definition.constant), coefficient)
        return {atom: c for atom, c in coefficients.items() if c}, constant, size

    def _neighbours(self, atom: Atom) -> Iterator[Expr]:
        """Bounds on the difference of two elements a fixed distance apart, such as a length from its two offsets."""
        for other in self.atoms if atom.op == "lookup" else ():
            if other.op == "lookup" and other.data is atom.data and (atom.args[0] - other.args[0]).is_constant:
                low, high = _differences(other, (atom.args[0] - other.args[0]).constant)
                yield from (atom.expr - other.expr - low, high - atom.expr + other.expr)

    def _add(self, coefficients: dict[Atom, int], constant: Any, size: int, origins: int) -> None:
        if not coefficients:
            if (holds := constant >= 0) is not True:
                self._alive = self._alive & holds
            return
        factor = math.gcd(*coefficients.values())
        if factor > 1:
            constant, size = _widened(constant, factor) // factor, size // factor + 1
            coefficients = {atom: c // factor for atom, c in coefficients.items()}
        key = frozenset(coefficients.items())
        if (other := self._rows.get(key)) is not None:
            size, origins = max(size, other.size), origins & other.origins
            if isinstance(constant, int) and isinstance(other.constant, int):
                constant = min(constant, other.constant)
            else:
                constant = np.minimum(_as_array(constant, size), _as_array(other.constant, size))
        self._rows[key] = _Row(coefficients, constant, size, origins)

    def survivors(self) -> Any:
        """False, or an array of False, wherever the conditions cannot hold."""
        while self._rows and (self._alive is True or np.any(self._alive)):
            if len(self._rows) > _MANY_ROWS and (has_solution := self._has_a_solution()) is not None:
                return self._alive & has_solution
            if len(self._rows) > _MAX_ROWS:
                break
            self._eliminate(self._cheapest())
        return self._alive

    def _has_a_solution(self) -> bool | None:
        """Tries every value of the atoms that are left. None if there are too many, or if the answer varies."""
        rows = self._rows.values()
        atoms = list({atom: None for row in rows for atom in row.coefficients})
        counts = [atom.high - atom.low + 1 for atom in atoms]
        if not 0 < math.prod(counts) <= _FEW_POINTS or len(atoms) > _FEW_POINTS.bit_length():
            return None
        plain = [row for row in rows if isinstance(row.constant, int)]
        matrix = [[row.coefficients.get(atom, 0) for atom in atoms] for row in plain]
        reach = sum(max(-atom.low, atom.high, 1) for atom in atoms)
        largest = (max(map(abs, line)) * reach + abs(row.constant) for line, row in zip(matrix, plain, strict=True))
        if max(largest, default=INT64_SAFE) >= INT64_SAFE:
            return None
        points = np.indices(counts).reshape(len(atoms), -1) + np.array([[atom.low] for atom in atoms])
        slacks = np.array(matrix) @ points + np.array([[row.constant] for row in plain])
        if not (slacks >= 0).all(axis=0).any():
            return False
        return True if len(plain) == len(rows) else None

    def _cheapest(self) -> Atom:
        """Elimination is exact over the integers if all the bounds on one side have coefficient 1."""
        columns: dict[Atom, list[int]] = defaultdict(list)
        for row in self._rows.values():
            for atom, coefficient in row.coefficients.items():
                columns[atom].append(coefficient)

        def cost(atom: Atom) -> tuple[int, int]:
            (column := columns[atom]).sort()
            n_uppers = bisect_left(column, 0)
            return max(min(-column[0], column[-1]), 1), n_uppers * (len(column) - n_uppers)

        return min(columns, key=cost)

    def _eliminate(self, atom: Atom) -> None:
        involved = [self._rows.pop(key) for key, row in list(self._rows.items()) if atom in row.coefficients]
        # The atom itself cancels in every sum, so it is taken out of each row once.
        uppers = [(-row.coefficients.pop(atom), row) for row in involved if row.coefficients[atom] < 0]
        lowers = [(row.coefficients.pop(atom), row) for row in involved if atom in row.coefficients]
        self._n_eliminated += 1
        most_origins = self._n_eliminated + 1
        for of_lower, lower in lowers:
            for of_upper, upper in uppers:
                origins = lower.origins | upper.origins
                # Chernikov's rule: a sum of more originals than this follows from the other sums.
                if origins.bit_count() > most_origins or len(self._rows) > _MAX_ROWS:
                    continue
                common = math.gcd(of_upper, of_lower)
                a, b = of_upper // common, of_lower // common
                sums = lower.coefficients.copy() if a == 1 else {it: a * c for it, c in lower.coefficients.items()}
                for other, c in upper.coefficients.items():
                    if total := sums.get(other, 0) + b * c:
                        sums[other] = total
                    else:
                        del sums[other]
                constant, size = _combine(lower.constant, lower.size, a, upper.constant, upper.size, b)
                if len(sums) < 2 or not _is_implied_by_bounds(sums, constant):
                    self._add(sums, constant, size, origins)


def _as_array(constant: Any, size: int) -> np.ndarray:
    return np.asarray(constant, np.int64 if size < INT64_SAFE else object)


def _widened(constant: Any, size: int) -> Any:
    return constant if size < INT64_SAFE or isinstance(constant, int) else constant.astype(object)


def _combine(first: Any, first_size: int, a: int, second: Any, second_size: int, b: int) -> tuple[Any, int]:
    """`a * first + b * second`, and a bound on its magnitude."""
    size = abs(a) * (first_size or 1) + abs(b) * (second_size or 1)
    if size >= INT64_SAFE:
        first, second = _widened(first, size), _widened(second, size)
    return (first if a == 1 else first * a) + (second if b == 1 else second * b), size


def _is_implied_by_bounds(coefficients: dict[Atom, int], constant: Any) -> bool:
    lowest = constant if isinstance(constant, int) else int(constant.min())
    for atom, c in coefficients.items():
        lowest += c * (atom.low if c > 0 else atom.high)
    return lowest >= 0


def _relaxed(atom: Atom) -> tuple[Expr | None, list[Expr]]:
    """Its definition, and the expressions that are never negative because of it."""
    return _definition(atom), [atom.expr - atom.low, atom.high - atom.expr, *_laws(atom)]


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
