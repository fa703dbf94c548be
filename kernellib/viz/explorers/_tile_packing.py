"""Packs a recording's tiles into a page, exactly and within a budget. templates/stepper_tiles.js unpacks them."""

import hashlib
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

# No tile is cut below this many elements.
_FEWEST = 16


@dataclass
class _Entry:
    # Axes along which the tile only repeats itself have been cut to one element.
    array: np.ndarray
    shape: tuple[int, ...]
    cost: int
    weight: float


class TilePacker:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._numbers: dict[tuple[object, ...], int] = {}

    def add(self, tile: np.ndarray, weight: float) -> int:
        """The tile's number. If some have to be cut, each keeps a share of the budget in proportion to its weight."""
        array = np.ascontiguousarray(tile, dtype=np.float32 if tile.dtype == np.float16 else None)
        key = (array.shape, array.dtype, hashlib.sha1(array.data, usedforsecurity=False).digest())
        if key not in self._numbers:
            for axis in range(array.ndim):
                first = array.take([0], axis)
                if (_bits(array) == _bits(first)).all():
                    array = first
            self._numbers[key] = len(self._entries)
            self._entries.append(_Entry(array, tile.shape, len(zlib.compress(_encode(array), 1)), weight))
        entry = self._entries[self._numbers[key]]
        entry.weight = max(entry.weight, weight)
        return self._numbers[key]

    def pack(self, budget_bytes: int) -> tuple[list[list[Any]], bytes]:
        """For each tile, its type, its shape, the shape of the corner that is kept, and the shape that is stored."""
        costs, weights = (np.array([getattr(it, name) for it in self._entries], float) for name in ("cost", "weight"))
        low, high = 0.0, float(costs.max(initial=0))
        for _ in range(30):
            middle = (low + high) / 2
            low, high = (middle, high) if np.minimum(costs, middle * weights).sum() <= budget_bytes else (low, middle)
        layouts, parts = [], []
        for entry in self._entries:
            array, cost = entry.array, float(entry.cost)
            while cost > high * entry.weight and array.size > _FEWEST:
                # Rows go before columns, so that what is left is still a band across the tile.
                axis = int(np.argmax([size * (1 if last else 8) * (size > 1) for size, last in _axes(array)]))
                array, cost = array.take(range(array.shape[axis] // 2), axis), cost / 2
            sizes = zip(entry.shape, entry.array.shape, array.shape, strict=True)
            kept = [whole if distinct == 1 else stored for whole, distinct, stored in sizes]
            layouts.append([array.dtype.name, entry.shape, kept, array.shape])
            parts.append(_encode(array))
        return layouts, b"".join(parts)


def _axes(array: np.ndarray) -> list[tuple[int, bool]]:
    return [(size, axis == array.ndim - 1) for axis, size in enumerate(array.shape)]


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")


def _encode(array: np.ndarray) -> bytes:
    """Integers become differences, and all first bytes come before all second bytes. Both help the compressor."""
    flat = _bits(np.ascontiguousarray(array)).ravel()
    if array.dtype.kind in "iu":
        flat = np.diff(flat, prepend=flat.dtype.type(0))
    return flat.view(np.uint8).reshape(-1, array.itemsize).T.tobytes()
