"""Finds the axes along which a tile's lanes lie, and writes a value that differs from lane to lane in their terms."""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

import numpy as np

from kernellib.audit.analysis.symbolic import contents
from kernellib.audit.analysis.symbolic.expression import ZERO, Atom, Expr, constant, remembered, symbol
from kernellib.audit.analysis.symbolic.logic import nonnegative


class Lattice:
    """Numbers some lanes by digits, the fastest first. A column has one value for each lane.

    The columns of `placing` are linear in the digits wherever they can be. Lanes that agree in those, but not in
    `others`, are told apart by one more digit. Lanes that agree in every column share a point.
    """

    def __init__(self, placing: Sequence[np.ndarray], others: Sequence[np.ndarray], n_lanes: int) -> None:
        rows = np.stack([*placing, *others, np.zeros(n_lanes, np.int64)], axis=1)
        order = np.lexsort(rows.T[::-1])
        order = order[_firsts(rows[order])]
        places = rows[order][:, : len(placing)]
        starts = _firsts(places)
        counts = np.diff(starts, append=len(order))
        copies = np.minimum(np.arange(counts.max()), counts[:, None] - 1)
        sizes = [size for size in (int(counts.max()), *_axes(places[starts])) if size > 1]
        # The lane at each point. Fortran's order makes the first digit the fastest.
        self._grid = order[starts[:, None] + copies].ravel().reshape(sizes, order="F")
        self.digits = tuple(_digit(axis, size) for axis, size in enumerate(sizes))

    def lane_at(self, value_of: Callable[[Expr], int]) -> int:
        return int(self._grid[tuple(value_of(digit.expr) for digit in self.digits)])

    def fitted(self, column: np.ndarray) -> Expr:
        """The column as an expression of the digits: linear in each one that allows it, and a lookup in the rest."""
        values, total = np.asarray(column[self._grid]), ZERO
        irregular: list[Atom] = []
        for digit in self.digits:
            axis = len(irregular)
            steps = np.diff(values, axis=axis)
            if steps.min() == steps.max():
                total, values = total + digit.expr * int(steps.min()), np.asarray(values.take(0, axis))
            else:
                irregular.append(digit)
        index, stride = ZERO, 1
        for digit in irregular:
            index, stride = index + digit.expr * stride, stride * (digit.high + 1)
        return total + lane_lookup(values.ravel(order="F"), index)

    def bound(self, common: Expr, column: np.ndarray, offset: Expr) -> Expr:
        """The condition `common + column >= 0`, as a linear one if it can be. The column is at most `-common.low`.

        The simplifier divides `64 * program + row < n` by 64, which turns the row into a staircase. This undoes that.
        """
        values = np.asarray(column[self._grid])
        axes = [axis for axis in range(values.ndim) if np.diff(values, axis=axis).any()]
        if len(axes) == 1:
            digit, stairs = (
                self.digits[axes[0]],
                np.moveaxis(values, axes[0], 0).reshape(values.shape[axes[0]], -1)[:, 0],
            )
            for scale, slope in _slopes(stairs, common, digit, offset):
                lowest = [scale * int(stair) - slope * place for place, stair in enumerate(stairs)]
                exact = [low for low, stair in zip(lowest, stairs, strict=True) if stair < -common.low]
                if max(lowest) < min(exact) + scale:
                    return nonnegative(common * scale + digit.expr * slope + max(lowest))
        return nonnegative(common + self.fitted(column))


def _firsts(rows: np.ndarray) -> np.ndarray:
    """Where each run of equal rows starts."""
    return np.flatnonzero(np.concatenate([[True], np.diff(rows, axis=0).any(axis=1)]))


def _axes(points: np.ndarray) -> Iterator[int]:
    """The size of each axis of these sorted points. If they form no lattice, the last axis takes what is left."""
    while len(points) > 1:
        steps = np.diff(points, axis=0)
        breaks = np.flatnonzero((steps != steps[0]).any(axis=1)) + 1
        size = math.gcd(len(points), *breaks.tolist())
        if size == 1:
            yield len(points)
            return
        yield size
        points = points[::size]


def _slopes(stairs: np.ndarray, common: Expr, digit: Atom, offset: Expr) -> Iterator[tuple[int, int]]:
    """Guesses at the `(scale, slope)` for which each stair is `(slope * digit + b) // scale`, the likeliest first."""
    jumps = np.diff(stairs)
    edges = np.flatnonzero(jumps)
    jump = int(jumps[np.abs(jumps).argmax()])
    sign = 1 if jump > 0 else -1
    for atom, coefficient in common.terms:
        if offset.coefficient(atom) and offset.coefficient(digit):
            ratio = abs(Fraction(offset.coefficient(digit) * coefficient, offset.coefficient(atom)))
            yield ratio.denominator, sign * ratio.numerator
    yield len(stairs), sign
    yield from ((int(run), jump) for run in np.unique(np.diff(edges)))
    yield 1, jump


def _digit(axis: int, size: int) -> Atom:
    """Tiles of one shape share their symbols, and so their questions to the solver."""
    return remembered(("digit", axis, size), lambda: symbol("digit", 0, size - 1))


def lane_lookup(values: np.ndarray, index: Expr) -> Expr:
    if index is ZERO:
        return constant(int(values[0]))
    table = remembered(("lanes", values.tobytes()), lambda: contents.Contents("the lanes", values))
    return contents.lookup(table, index)
