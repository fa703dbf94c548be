"""Evaluate expressions at many points at once, exactly. Rows are points and columns are threads."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from kernellib.audit.analysis.symbolic.contents import Span
from kernellib.audit.analysis.symbolic.expression import Atom, Expr, atoms_in, remembered

VARIABLES = ("symbol", "size", "load", "unknown", "sum", "bisection")
# Below this, int64 is exact. Above it, arrays hold Python's own integers.
INT64_SAFE = 1 << 62

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "pointer": lambda atom: np.array([[atom.low]]),
    "lookup": lambda atom, index: atom.data.at(index),
    "ge": lambda _, x: x >= 0,
    "eq": lambda _, x: x == 0,
    "all": lambda _, *conditions: functools.reduce(np.multiply, conditions),
    "select": lambda _, condition, a, b: np.where(condition != 0, a, b),
    "mul": lambda _, a, b: a * b,
    # A divisor can be 0 only at points where the result is not used.
    "div": lambda _, a, b: a // np.maximum(b, 1),
    "mod": lambda _, a, b: a % np.maximum(b, 1),
    "min": lambda _, a, b: np.minimum(a, b),
    "max": lambda _, a, b: np.maximum(a, b),
    "pow2": lambda _, x: 1 << x,
    "and": lambda _, a, b: a & b,
    "or": lambda _, a, b: a | b,
    "xor": lambda _, a, b: a ^ b,
    "cast": lambda atom, x: (x - atom.data.low) % (1 << atom.data.bits) + atom.data.low,
    "pack": lambda atom, *parts: sum(part % (1 << atom.data) << (i * atom.data) for i, part in enumerate(parts)),
}


def dtype_for(*ranges: Atom | Expr | Span) -> type:
    return np.int64 if all(r.low > -INT64_SAFE and r.high < INT64_SAFE for r in ranges) else object


def _smallest_dtype(atom: Atom) -> np.dtype:
    return np.min_scalar_type(min(atom.low, -atom.high - 1))


def variables_in(exprs: Iterable[Expr]) -> list[Atom]:
    """The atoms to which a point gives values. Those in a load's address are left out, since its value is free."""
    return [atom for atom in atoms_in(exprs, lambda atom: atom.op not in VARIABLES) if atom.op in VARIABLES]


def count_points(variables: Iterable[Atom]) -> int:
    return math.prod(atom.high - atom.low + 1 for atom in variables)


def all_points(variables: Iterable[Atom], narrowed: Mapping[Atom, np.ndarray] | None = None) -> dict[Atom, np.ndarray]:
    """A column for each variable, with every combination of their values. `narrowed` adds some with given values."""
    axes = {atom: np.arange(atom.low, atom.high + 1) for atom in variables} | dict(narrowed or {})
    return {atom: grid.ravel() for atom, grid in zip(axes, np.meshgrid(*axes.values()), strict=True)}


def distinct_threads(exprs: Iterable[Expr]) -> np.ndarray:
    """The first thread of each group that the expressions cannot tell apart."""
    tables = [atom.data for atom in atoms_in(exprs, lambda atom: atom.op not in VARIABLES) if atom.op == "table"]
    firsts: dict[tuple[int, ...], int] = {}
    for thread, column in enumerate(zip(*tables, strict=True)):
        firsts.setdefault(column, thread)
    return np.array(list(firsts.values()) or [0])


class Evaluator:
    """For expressions without `wrap` atoms: take `machine` or `intended` first."""

    def __init__(
        self, points: Mapping[Atom, np.ndarray], threads: np.ndarray | None = None, *, compact: bool = False
    ) -> None:
        """`points` has a column for each variable that is fixed. With no `threads`, all are evaluated.

        With `compact`, `atom` gives arrays of the smallest type that holds them, which arithmetic would overflow.
        """
        self._storage: Callable[[Atom], Any] = _smallest_dtype if compact else dtype_for
        self._threads = slice(None) if threads is None else threads
        self._has_points = bool(points)
        self._values: dict[Atom, np.ndarray | None] = {a: values.reshape(-1, 1) for a, values in points.items()}

    def __call__(self, expr: Expr) -> np.ndarray:
        for atom, _ in expr.terms:
            if self._evaluated(atom) is None:
                raise KeyError(atom.op)
        values = self._sum(expr)
        return values.copy() if expr.atom is not None else values

    def fix(self, variable: Atom, values: np.ndarray) -> None:
        """Gives a variable a value for each point and thread, before anything that has it is evaluated."""
        self._values[variable] = values

    def atom(self, atom: Atom) -> np.ndarray | None:
        """None if it depends on a variable that is not fixed."""
        return self._evaluated(atom) if self._has_points or atom.op == "table" else None

    def _evaluated(self, atom: Atom) -> np.ndarray | None:
        if atom in self._values:
            return self._values[atom]
        for inner in atoms_in([atom.expr], lambda a: a not in self._values and a.op not in VARIABLES):
            if inner not in self._values:
                self._values[inner] = self._compute(inner)
        return self._values[atom]

    def _compute(self, atom: Atom) -> np.ndarray | None:
        if atom.op == "table":
            return remembered(("array", atom), lambda: np.array([atom.data], dtype_for(atom)))[:, self._threads]
        if atom.op in VARIABLES or any(self._values[a] is None for arg in atom.args for a, _ in arg.terms):
            return None
        working = dtype_for(atom, *atom.args)
        args: list[np.ndarray] = [self._sum(argument).astype(working, copy=False) for argument in atom.args]
        values = np.asarray(_OPERATIONS[atom.op](atom, *args))
        return values.astype(self._storage(atom), copy=False)

    def _sum(self, expr: Expr) -> np.ndarray:
        size = abs(expr.constant) + sum(abs(c) * max(-atom.low, atom.high, 1) for atom, c in expr.terms)
        working = np.int64 if size < INT64_SAFE else object
        # An array may have millions of entries, so it is not multiplied by 1 or added to 0.
        total = np.array([[expr.constant]], working) if expr.constant or not expr.terms else None
        for atom, coefficient in expr.terms:
            values = self._values[atom]
            assert values is not None
            term = values.astype(working, copy=False)
            term = term if coefficient == 1 else term * coefficient
            total = term if total is None else total + term
        assert total is not None
        return total
