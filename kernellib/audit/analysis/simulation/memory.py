"""Bytes of which some may be unknown, and the lanes that read and write them."""

from typing import NamedTuple

import numpy as np

from kernellib.audit.analysis.simulation.arithmetic import as_type, dtype_of
from kernellib.audit.ptx.syntax import Type

_COMBINATIONS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}
_COMBINATIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


class CannotSimulateError(Exception):
    pass


class Lanes(NamedTuple):
    """Each array has an element for each thread, or one for them all."""

    values: np.ndarray
    unknown: np.ndarray

    def of(self, chosen: np.ndarray) -> "Lanes":
        return Lanes(*(np.broadcast_to(it, len(chosen)) if len(it) == 1 else it[chosen] for it in self))


NEVER, ALWAYS = np.zeros(1, bool), np.ones(1, bool)
UNKNOWN = Lanes(np.zeros(1, np.uint64), ALWAYS)


class Memory:
    def __init__(self, nbytes: int, contents: bytes | None = None) -> None:
        self.nbytes = nbytes
        # A whole number of the widest words, so that it can be viewed as any.
        self.data, self.unknown = np.zeros(nbytes + -nbytes % 8, np.uint8), np.ones(nbytes + -nbytes % 8, np.uint8)
        self.is_written = np.zeros_like(self.data)
        # The kinds of atomics so far. Those of one kind give the same result in any order.
        self.atomics: set[tuple[str | None, Type]] = set()
        if contents is not None:
            self.data[: len(contents)], self.unknown[: len(contents)] = np.frombuffer(contents, np.uint8), 0

    def _places(self, offsets: np.ndarray, type_: Type) -> np.ndarray:
        size = type_.bits // 8
        if offsets.size and (offsets.min() < 0 or offsets.max() + size > self.nbytes or (offsets & size - 1).any()):
            raise CannotSimulateError
        return offsets // size

    def load(self, offsets: np.ndarray, type_: Type) -> Lanes:
        places, dtype = self._places(offsets, type_), dtype_of(type_)
        return Lanes(self.data.view(dtype)[places], self.unknown.view(dtype)[places] != 0)

    def store(self, offsets: np.ndarray, type_: Type, stored: Lanes) -> None:
        places, dtype = self._places(offsets, type_), dtype_of(Type("u", type_.bits))
        ones = ~np.zeros(1, dtype)
        self.data.view(dtype)[places] = stored.values.astype(dtype)
        self.unknown.view(dtype)[places] = ones * stored.unknown
        self.is_written.view(dtype)[places] = ones

    def update(self, offsets: np.ndarray, type_: Type, operation: str | None, operand: Lanes) -> Lanes:
        """An atomic operation, lane after lane. Gives the old values, of which only an addition's are known."""
        before, places = self.load(offsets, type_), self._places(offsets, type_)
        self.atomics.add((operation, type_))
        if operation not in _COMBINATIONS or type_.kind == "f":
            self.store(offsets, type_, UNKNOWN)
            return Lanes(before.values, ALWAYS)
        values = as_type(np.ascontiguousarray(operand.values), type_)
        _COMBINATIONS[operation].at(self.data.view(dtype_of(type_)), places, values)
        self.store(offsets, type_, self.load(offsets, type_))
        self.store(offsets[operand.unknown | before.unknown], type_, UNKNOWN)
        if operation != "add":
            return Lanes(before.values, ALWAYS)
        order = np.argsort(places, kind="stable")
        earlier = np.cumsum(values[order], dtype=values.dtype) - values[order]
        before.values[order] += earlier - earlier[np.searchsorted(places[order], places[order])]
        return Lanes(before.values, self.load(offsets, type_).unknown)
