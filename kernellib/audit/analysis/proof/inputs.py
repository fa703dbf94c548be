"""The integers in memory during one replay. Where they are added up, every one of them gets a value."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from kernellib.audit.analysis.proof.evaluation import Evaluator, dtype_for
from kernellib.audit.analysis.symbolic.contents import Span
from kernellib.audit.analysis.symbolic.expression import Atom, atoms_in
from kernellib.audit.analysis.symbolic.functions import RunningSum

# A sum near an end may be written as one beyond it, less the terms between. Farther out, it is part of no tensor.
_MARGIN = 16


class Inputs:
    def __init__(self) -> None:
        self._chosen: dict[tuple[Span, int], int] = {}
        self._sizes: dict[Atom, int] = {}
        self._arrays: dict[Span, np.ndarray] = {}
        self._sums: dict[RunningSum, np.ndarray] = {}

    def element(self, span: Span, index: int, wanted: int) -> int:
        """The first to ask for an element chooses its value."""
        if span in self._arrays and -_MARGIN <= index < span.length + _MARGIN:
            return int(self._arrays[span][index + _MARGIN])
        return self._chosen.setdefault((span, index), wanted)

    def size(self, atom: Atom, wanted: int) -> int:
        return self._sizes.setdefault(atom, wanted)

    def sum_before(self, sums: RunningSum, index: int) -> int:
        return int(self._at(self.fill(sums, {}), np.array(index, object)))

    def fill(self, sums: RunningSum, wanted: Mapping[int, int]) -> np.ndarray:
        """Choose the elements that are still open, so that the sums at some places come out as wanted if they can."""
        if sums not in self._sums:
            positions = np.arange(-_MARGIN, sums.length + _MARGIN)
            spans = {it.data for it in atoms_in([sums.term]) if it.op == "load"} - self._arrays.keys()
            for inner in (it.data for it in atoms_in([sums.term]) if it.op == "sum"):
                self.fill(inner, {})
            spans -= self._arrays.keys()
            levels = self._levels(sums, positions, spans, wanted) if spans else np.zeros(len(positions), object)
            self._settle(sums, positions, spans, levels)
            totals = np.cumsum([0, *self._terms(sums, positions, set(), levels).tolist()], dtype=object)
            self._sums[sums] = totals - totals[_MARGIN]
        return self._sums[sums]

    def _levels(
        self, sums: RunningSum, positions: np.ndarray, spans: set[Span], wanted: Mapping[int, int]
    ) -> np.ndarray:
        """For each term, how far above the bottom of their ranges its open elements lie."""
        top = max(span.high - span.low for span in spans)
        at_bottom, at_top = (self._terms(sums, positions, spans, np.array([it], object)) for it in (0, top))
        levels = np.where(at_top < at_bottom, 1, 0).astype(object) * top
        least, gains = np.minimum(at_bottom, at_top), abs(at_top - at_bottom)
        places = sorted((it + _MARGIN, total) for it, total in {**wanted, 0: 0}.items() if abs(it) < len(positions))
        for (start, before), (end, after) in pairwise(it for it in places if 0 <= it[0] <= len(positions)):
            missing = after - before - sum(least[start:end].tolist())
            reached = np.cumsum(gains[start:end], dtype=object)
            n_whole = int(np.count_nonzero(reached <= missing))
            levels[start : start + n_whole] = top - levels[start : start + n_whole]
            if (last := start + n_whole) < end:
                goal = int(least[last]) + missing - (reached[n_whole - 1] if n_whole else 0)
                levels[last] = self._level_for(sums, positions[last : last + 1], spans, goal, levels[last], top)
        return levels

    def _level_for(
        self, sums: RunningSum, position: np.ndarray, spans: set[Span], goal: int, start: int, top: int
    ) -> int:
        """The level nearest to `start` at which one term reaches the goal, if it grows on the way to the other end."""
        near, far = start, top - start
        while near != far:
            middle = near + (1 if far > near else -1) * (abs(far - near) // 2)
            if self._terms(sums, position, spans, np.array([middle], object))[0] >= goal:
                far = middle
            else:
                near = middle + (1 if far > near else -1)
        return near

    def _settle(self, sums: RunningSum, positions: np.ndarray, spans: set[Span], levels: np.ndarray) -> None:
        columns = self._columns(sums, positions, spans, levels)
        for span in spans:
            array: np.ndarray = np.full(span.length + 2 * _MARGIN, span.low, dtype_for(span))
            for atom in (it for it in columns if it.op == "load" and it.data is span):
                indices, values = np.broadcast_arrays(Evaluator(columns)(atom.args[0]).ravel(), columns[atom])
                array[np.clip(indices + _MARGIN, 0, len(array) - 1).astype(np.int64)] = values
            for (other, index), value in self._chosen.items():
                if other is span and 0 <= index + _MARGIN < len(array):
                    array[index + _MARGIN] = value
            self._arrays[span] = array

    def _terms(self, sums: RunningSum, positions: np.ndarray, spans: set[Span], levels: np.ndarray) -> np.ndarray:
        values = Evaluator(self._columns(sums, positions, spans, levels))(sums.term).ravel()
        return np.broadcast_to(values, positions.shape)

    def _columns(
        self, sums: RunningSum, positions: np.ndarray, spans: set[Span], levels: np.ndarray
    ) -> dict[Atom, np.ndarray]:
        """The values that the terms at these positions load. Those of the open `spans` follow the levels."""
        columns = {sums.position: positions}
        for atom in (it for it in atoms_in([sums.term]) if it.op in ("load", "sum")):
            indices = np.broadcast_to(Evaluator(columns)(atom.args[0]).ravel(), positions.shape)
            if atom.op == "sum" or atom.data not in spans:
                values = self._at((self._sums if atom.op == "sum" else self._arrays)[atom.data], indices)
            else:
                values = np.broadcast_to(np.minimum(levels + atom.low, atom.high), positions.shape).copy()
                for (span, index), value in self._chosen.items():
                    if span is atom.data:
                        values[indices == index] = value
            columns[atom] = values.astype(dtype_for(atom))
        return columns

    @staticmethod
    def _at(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return array[np.asarray(np.clip(indices + _MARGIN, 0, len(array) - 1)).astype(np.int64)]
