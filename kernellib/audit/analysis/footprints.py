"""Merges the instructions of one line of source into a footprint: the bytes that all their lanes touch together.

A tile is compiled to many instructions whose expressions differ only in their constants and tables. Sorted by address,
their lanes nearly always form a lattice, such as 64 rows of 16 vectors. Each axis of the lattice becomes a symbol, so
a footprint has no tables, and two of them can stand in one question to the solver.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.lattices import Lattice
from kernellib.audit.analysis.symbolic.expression import (
    FALSE,
    THREAD,
    ZERO,
    Atom,
    Expr,
    atoms_in,
    remembered,
    unknown,
)
from kernellib.audit.analysis.symbolic.logic import all_of, conjuncts, inequality
from kernellib.audit.analysis.symbolic.rewrite import rebuild_from_numbers

# The merge is recursive, and Python's stack holds no more than this.
_MAX_DEPTH = 150
_LARGEST_CONSTANT = 1 << 62
# One expression for each instruction that is being merged.
_Row = tuple[Expr, ...]


class TooComplexError(Exception):
    """An expression is nested too deeply, or has a constant too large, to be merged."""


@dataclass(frozen=True, eq=False)
class Member:
    """One instruction's part, in wrapping arithmetic. `offset` counts bytes from the start of the storage."""

    access: MemoryAccess
    offset: Expr
    nbytes: Expr
    live: Expr
    # Whatever else the caller needs to know of each lane, such as its thread.
    extras: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Footprint:
    """At each value of the lattice's digits, of the programs and of the loop counters, some lane has these values."""

    members: tuple[Member, ...]
    lattice: Lattice
    offset: Expr
    nbytes: Expr
    live: Expr
    extras: tuple[Expr, ...]
    # The lanes that are not always masked, each numbered `member * n_threads + thread`.
    _lanes: np.ndarray
    _n_threads: int

    @property
    def access(self) -> MemoryAccess:
        return self.members[0].access

    def lane_at(self, value_of: Callable[[Expr], int]) -> tuple[Member, int]:
        """An instruction and a thread whose lane lies at this point of the lattice."""
        member, thread = divmod(int(self._lanes[self.lattice.lane_at(value_of)]), self._n_threads)
        return self.members[member], thread


def footprints(members: Iterable[Member], n_threads: int) -> Iterator[Footprint]:
    """The caller passes the members of one line and one tensor. Those of different shapes give several footprints."""
    groups: dict[Hashable, list[Member]] = defaultdict(list)
    for member in (member for member in members if member.live is not FALSE):
        groups[tuple(map(_shape, (member.offset, member.nbytes, *member.extras)))].append(member)
    for group in groups.values():
        atoms = [set(atoms_in([member.offset])) for member in group]
        varying = set.union(*atoms) - set.intersection(*atoms)
        alike: dict[Hashable, list[tuple[Member, _Mask]]] = defaultdict(list)
        for member in group:
            mask = _Mask.of(member.live, varying)
            alike[tuple(map(_shape, mask.others))].append((member, mask))
        yield from filter(None, (_merged(parts, n_threads) for parts in alike.values()))


@dataclass(frozen=True)
class _Mask:
    threads: Expr
    # Each entry says that `key + value >= 0`, where only the value differs from lane to lane.
    bounds: dict[Expr, Expr]
    others: tuple[Expr, ...]

    @staticmethod
    def of(live: Expr, varying: set[Atom]) -> "_Mask":
        bounds, others = {}, []
        for literal in (literal for literal in conjuncts(live) if not literal.is_per_thread):
            common, own = (inequality(literal) or ZERO).split(lambda atom, _: atom.op != "table")
            is_plain = not common.uses & THREAD and common.within(-_LARGEST_CONSTANT, _LARGEST_CONSTANT)
            if common is ZERO or common in bounds or not is_plain or not varying.isdisjoint(atoms_in([common])):
                others.append(literal)
            else:
                bounds[common] = own
        threads = all_of(literal for literal in conjuncts(live) if literal.is_per_thread)
        return _Mask(threads, bounds, tuple(sorted(others, key=_shape)))


def _shape(expr: Expr) -> int:
    """A number that two expressions share if they differ only in their constants, tables and unknown values."""
    known: dict[Atom, tuple[int, int]] = remembered("shapes of atoms", dict)
    numbers: dict[Hashable, int] = remembered("shapes", dict)

    def of(inner: Expr) -> int:
        return numbers.setdefault(tuple((known[it][0], c) for it, c in _terms(inner)), len(numbers))

    for atom in atoms_in([expr], lambda atom: atom not in known):
        if atom not in known:
            depth = 1 + max((known[inner][1] for arg in atom.args for inner, _ in arg.terms), default=0)
            if depth > _MAX_DEPTH:
                raise TooComplexError
            data = (atom.low, atom.high) if atom.op == "unknown" else atom.data if atom.op != "table" else None
            known[atom] = numbers.setdefault((atom.op, data, *map(of, atom.args)), len(numbers)), depth
    return of(expr)


def _terms(expr: Expr) -> list[tuple[Atom, int]]:
    return [term for term in expr.terms if term[0].op != "table"]


def _merged(parts: Sequence[tuple[Member, _Mask]], n_threads: int) -> Footprint | None:
    members, masks = zip(*parts, strict=True)
    offsets, sizes = (tuple(getattr(member, name) for member in members) for name in ("offset", "nbytes"))
    conditions = list(zip(*(mask.others for mask in masks), strict=True))
    extras = list(zip(*(member.extras for member in members), strict=True))
    bounds = {
        common: np.minimum(
            _column([mask.bounds.get(common, ZERO - common.low) for mask in masks], n_threads), -common.low
        )
        for common in dict.fromkeys(common for mask in masks for common in mask.bounds)
    }
    unmasked = _column([mask.threads for mask in masks], n_threads) != 0
    for common, column in bounds.items():
        unmasked &= column >= -common.high
    lanes = np.flatnonzero(unmasked)
    if not lanes.size:
        return None
    merger = _Merger(lanes, n_threads)
    merger.collect(offsets, places_lanes=True)
    for row in (sizes, *conditions, *extras):
        merger.collect(row, places_lanes=False)
    others = [*merger.columns.values(), *(column[lanes] for column in bounds.values())]
    lattice = Lattice([merger.columns[row] for row in merger.placing], others, len(lanes))
    offset = merger.build(offsets, lattice)
    live = [lattice.bound(common, column[lanes], offset) for common, column in bounds.items()]
    live += [merger.build(row, lattice) for row in conditions]
    built = tuple(merger.build(row, lattice) for row in extras)
    return Footprint(members, lattice, offset, merger.build(sizes, lattice), all_of(live), built, lanes, n_threads)


def _column(row: Sequence[Expr], n_threads: int) -> np.ndarray:
    """The constant and the table of each expression, as one value for each lane."""
    column = np.empty((len(row), n_threads), np.int64)
    for values, expr in zip(column, row, strict=True):
        own = expr.split(lambda atom, _: atom.op != "table")[1]
        if not own.within(-_LARGEST_CONSTANT, _LARGEST_CONSTANT):
            raise TooComplexError
        values[:] = own.constant
        for atom, coefficient in own.terms:
            values += coefficient * remembered(("column", atom), lambda: np.array(atom.data))  # noqa: B023
    return column.ravel()


class _Merger:
    """Walks the expressions of all the instructions together: once to find their columns, and once to rebuild them."""

    def __init__(self, lanes: np.ndarray, n_threads: int) -> None:
        self._lanes, self._n_threads = lanes, n_threads
        self.columns: dict[Hashable, np.ndarray] = {}
        # The keys of the columns that an address depends on.
        self.placing: list[Hashable] = []
        self._seen: set[_Row] = set()
        self._built: dict[Hashable, Expr] = {}

    def collect(self, row: _Row, *, places_lanes: bool) -> None:
        if row in self._seen:
            return
        self._seen.add(row)
        if len({expr.constant for expr in row}) > 1 or any(len(_terms(expr)) < len(expr.terms) for expr in row):
            self.columns[row] = _column(row, self._n_threads)[self._lanes]
            self.placing += [row] * places_lanes
        for atoms, _ in _varying(row):
            if atoms[0].op == "unknown" and len({atom.data for atom in atoms}) > 1:
                numbers: dict[Hashable, int] = remembered("origins", dict)
                origins = [numbers.setdefault(atom.data, len(numbers)) for atom in atoms]
                self.columns[atoms] = np.repeat(origins, self._n_threads)[self._lanes]
            for inner in zip(*(atom.args for atom in atoms), strict=True):
                self.collect(inner, places_lanes=places_lanes and atoms[0].op != "unknown")

    def build(self, row: _Row, lattice: Lattice) -> Expr:
        if row not in self._built:
            varying = _varying(row)
            replaced = {atoms[0] for atoms, _ in varying}
            total = row[0].split(lambda atom, _: atom.op != "table" and atom not in replaced)[0]
            total += lattice.fitted(self.columns[row]) if row in self.columns else row[0].constant
            for atoms, coefficient in varying:
                total += self._atom(atoms, lattice) * coefficient
            self._built[row] = total
        return self._built[row]

    def _atom(self, atoms: tuple[Atom, ...], lattice: Lattice) -> Expr:
        first = atoms[0]
        args = tuple(self.build(inner, lattice) for inner in zip(*(atom.args for atom in atoms), strict=True))
        if atoms not in self.columns:
            return rebuild_from_numbers(first, args)
        cause = first.data[0] if isinstance(first.data, tuple) else first.data
        return unknown((cause, "merged"), (*args, lattice.fitted(self.columns[atoms])), first.low, first.high)


def _varying(row: _Row) -> list[tuple[tuple[Atom, ...], int]]:
    """The terms whose atom is not the same in every lane, each with its atom in every instruction."""
    found = []
    for terms in zip(*map(_terms, row), strict=True):
        atoms = tuple(atom for atom, _ in terms)
        if atoms[0].uses & THREAD or any(atom is not atoms[0] for atom in atoms):
            found.append((atoms, terms[0][1]))
    return found
