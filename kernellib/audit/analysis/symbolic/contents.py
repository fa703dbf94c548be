"""Integers read from memory that the kernel has not changed. Equal addresses give the same atom."""

import math
from dataclasses import dataclass

import numpy as np

from kernellib.audit.analysis.symbolic.expression import INVENTED, Expr, constant, make, table, trailing_zeros


@dataclass(frozen=True, eq=False)
class Contents:
    """A storage whose elements are known."""

    name: str
    elements: np.ndarray

    def __str__(self) -> str:
        return self.name

    def at(self, index: np.ndarray) -> np.ndarray:
        """An index outside the storage reads the nearest element. That load is a fault or is masked."""
        return self.elements[np.clip(index, 0, len(self.elements) - 1).astype(np.int64)]

    def reachable(self, index: Expr) -> slice:
        """The positions that `index` may select, or more."""
        last = len(self.elements) - 1
        if not index.within(0, last):
            return slice(min(max(index.low, 0), last), min(max(index.high, 0), last) + 1)
        return slice(index.low, index.high + 1, math.gcd(*[c for _, c in index.terms]) or 1)

    def differences(self, index: Expr, distance: int) -> tuple[int, int]:
        """Bounds on `at(index + distance) - at(index)`."""
        n = len(self.elements)
        if abs(distance) >= n:
            spread = int(self.elements.max()) - int(self.elements.min())
            return -spread, spread
        inside = index.within(0, n - 1)
        positions = np.arange(n)[self.reachable(index)] if inside else np.arange(-abs(distance), n + abs(distance))
        exact = object if self.elements.itemsize == 8 else np.int64
        differences = self.at(positions + distance).astype(exact) - self.at(positions).astype(exact)
        return int(differences.min()), int(differences.max())


@dataclass(frozen=True, eq=False)
class Span:
    """A storage whose every element is `offset + step * n`, for some n in `low..high`. The atom stands for n."""

    name: str
    low: int
    high: int
    step: int
    offset: int
    # Whether every value in that range can really occur.
    attained: bool
    # Whether no two elements are equal.
    distinct: bool = False
    # The number of elements, if they may be added up.
    length: int = 0

    def __str__(self) -> str:
        return self.name


def lookup(contents: Contents, index: Expr) -> Expr:
    if index.is_per_thread:
        values = contents.at(np.array(index.thread_values(1), dtype=object)).tolist()
        return table(values)
    values = contents.elements[contents.reachable(index)]
    low, high = int(values.min()), int(values.max())
    if low == high:
        return constant(low)
    return make("lookup", (index,), low, high, contents, zeros=trailing_zeros(int(np.bitwise_or.reduce(values))))


def load(span: Span, index: Expr) -> Expr:
    """The n of the element at `index`."""
    if span.low == span.high:
        return constant(span.low)
    return make("load", (index,), span.low, span.high, span, 0 if span.attained else INVENTED)
