"""Turns two kinds of sets of integers into boxes: a linear form under linear bounds, and a list of numbers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernellib.audit.model.regions import MOST_BOXES, TooManyBoxesError

Axes = tuple[tuple[int, int], ...]
# The least and the greatest value of each variable.
Ranges = tuple[tuple[int, int], ...]


class Bound(NamedTuple):
    """The condition `constant + sum(coefficient * variable) >= 0`."""

    coefficients: tuple[int, ...]
    constant: int

    def extremes(self, ranges: Ranges) -> tuple[int, int]:
        ends = [(c * low, c * high) for c, (low, high) in zip(self.coefficients, ranges, strict=True) if c]
        return self.constant + sum(map(min, ends)), self.constant + sum(map(max, ends))


def images(strides: Sequence[int], ranges: Ranges, bounds: Sequence[Bound]) -> list[tuple[int, Axes]]:
    """The values of `sum(stride * variable)` where the bounds hold, as starts with their `(stride, size)` pairs.

    `64 * program + lane < n` holds for every lane of the first programs, and leaves one program to be taken alone.
    """
    found, pending, n_cases = [], [(ranges, list(bounds))], 0
    while pending:
        ranges, open_bounds = pending.pop()
        extremes = [bound.extremes(ranges) for bound in open_bounds]
        if any(high < 0 for _, high in extremes):
            continue
        open_bounds = [bound for bound, (low, _) in zip(open_bounds, extremes, strict=True) if low < 0]
        if open_bounds:
            place, parts = _best_value(strides, ranges, open_bounds) or _cut(ranges, open_bounds)
            if (n_cases := n_cases + len(parts)) > MOST_BOXES:
                raise TooManyBoxesError
            pending += [((*ranges[:place], part, *ranges[place + 1 :]), open_bounds) for part in parts]
        else:
            axes = tuple((stride, high - low + 1) for stride, (low, high) in zip(strides, ranges, strict=True))
            found.append((sum(stride * low for stride, (low, _) in zip(strides, ranges, strict=True)), axes))
    return found


def _best_value(strides: Sequence[int], ranges: Ranges, bounds: list[Bound]) -> tuple[int, Ranges] | None:
    """A variable that moves no address need only take the value that suits every bound best, if there is one."""
    for place, (low, high) in enumerate(ranges):
        signs = {bound.coefficients[place] > 0 for bound in bounds if bound.coefficients[place]}
        if not strides[place] and low < high and len(signs) == 1:
            return place, ((high, high) if signs.pop() else (low, low),)
    return None


def _cut(ranges: Ranges, bounds: list[Bound]) -> tuple[int, Ranges]:
    """Cuts one variable's range into the part in which a bound always holds, and the values at which it may."""
    choices = []
    for bound in bounds:
        least, most = bound.extremes(ranges)
        for place, (coefficient, (low, high)) in enumerate(zip(bound.coefficients, ranges, strict=True)):
            if coefficient and low < high:
                # Both are counted from the end of the range at which the bound is furthest from holding.
                sure = min(-(least // abs(coefficient)), high - low + 1)
                possible = max(high - low - most // abs(coefficient), 0)
                choices.append((sure - possible, -abs(coefficient), place, coefficient > 0, possible, sure))
    n_single, _, place, rises, possible, sure = min(choices)
    if n_single > MOST_BOXES:
        raise TooManyBoxesError
    low, high = ranges[place]
    parts = [(it, it) for it in range(possible, sure)] + [(sure, high - low)] * (sure <= high - low)
    return place, tuple((low + a, low + b) if rises else (high - b, high - a) for a, b in parts)


def progressions(numbers: np.ndarray) -> Iterator[tuple[int, Axes]]:
    """The numbers as starts with their `(stride, size)` pairs."""
    pending: list[tuple[np.ndarray, Axes]] = [(np.unique(numbers), ())]
    for _ in range(MOST_BOXES):
        if not pending:
            return
        starts, axes = pending.pop()
        if len(starts) == 1:
            yield int(starts[0]), axes
            continue
        steps = np.diff(starts)
        stride = int(steps.min())
        firsts = np.flatnonzero(np.concatenate([[True], steps != stride]))
        sizes = np.diff(firsts, append=len(starts))
        pending += [(starts[firsts[sizes == size]], (*axes, (stride, size))) for size in np.unique(sizes).tolist()]
    raise TooManyBoxesError
