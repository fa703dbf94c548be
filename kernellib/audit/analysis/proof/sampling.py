"""Look for points at which a condition holds, by trying corners and random points, or all of them."""

import random
import time
from collections.abc import Iterator, Mapping

import numpy as np

from kernellib.audit.analysis.proof.cases import survivors
from kernellib.audit.analysis.proof.evaluation import (
    VARIABLES,
    Evaluator,
    count_points,
    distinct_threads,
    dtype_for,
    variables_in,
)
from kernellib.audit.analysis.proof.replay import Point, approximate_among, nearest_to_zero
from kernellib.audit.analysis.symbolic.expression import Atom, Expr, atoms_in

Columns = dict[Atom, np.ndarray]
_CANDIDATES = 6
_PROBES = 64
# A cell is one thread at one point. The largest enumeration takes about a second.
_CELLS_PER_CHUNK = 1 << 17
_MAX_CELLS = 1 << 24
_FEW_CELLS = 1 << 21
_CASES_PER_CHUNK = 48
_NONLINEAR = ("lookup", "mul", "div", "mod", "pow2", "and", "or", "xor", "cast", "pack")


def _random_values(atom: Atom, n_points: int, generator: random.Random) -> np.ndarray:
    """Faults gather at the ends of ranges, so most values are there. The first two are the ends themselves."""
    low, high = atom.low, atom.high
    choices = (low, low, high, high, high, max(low, high - 1), min(high, low + 1), nearest_to_zero(atom))
    values = [high, low]
    while len(values) < n_points:
        pick = generator.randrange(len(choices) + 4)
        span = high - low if pick % 2 else min(high - low, 1 << generator.randrange((high - low).bit_length() + 1))
        values.append(choices[pick] if pick < len(choices) else low + generator.randint(0, span))
    return np.array(values, dtype_for(atom))


def sample(claim: Expr, n_points: int, pinned: Mapping[Atom, int] | None = None) -> list[Point]:
    """Some points at which the claim holds. Those that depend least on over-approximated values are preferred."""
    generator, variables, threads = random.Random(0), variables_in([claim]), distinct_threads([claim])
    columns = {atom: _random_values(atom, n_points, generator) for atom in variables}
    columns |= {atom: np.full(n_points, value, dtype_for(atom)) for atom, value in (pinned or {}).items()}
    holds = _holds(claim, columns, threads, n_points)
    score = holds.astype(int)
    if (doubtful := approximate_among(variables)) and holds.any():
        for pick in (nearest_to_zero, lambda atom: atom.low, lambda atom: atom.high):
            others: Columns = {atom: np.array([pick(atom)], dtype_for(atom)) for atom in doubtful}
            score += holds & _holds(claim, columns | others, threads, n_points)
    best = score.max(axis=1)
    rows = np.flatnonzero(best == max(best.max(), 1))[: _CANDIDATES if best.max() > 3 or not doubtful else 1]
    return [
        Point(int(threads[score[row].argmax()]), {atom: int(column[row]) for atom, column in columns.items()})
        for row in rows
    ]


def _holds(claim: Expr, columns: Mapping[Atom, np.ndarray], threads: np.ndarray, n_points: int) -> np.ndarray:
    return np.broadcast_to(Evaluator(columns, threads)(claim) != 0, (n_points, len(threads)))


def earliest(claim: Expr, point: Point) -> Point:
    """Move each variable in turn towards 0 while the claim holds, so that a report shows where the trouble starts."""
    values, thread, threads = dict(point.values), point.thread, distinct_threads([claim])
    doubtful = approximate_among(list(values))
    for atom in (atom for atom in variables_in([claim]) if atom not in doubtful):
        near = nearest_to_zero(atom)
        while True:
            distance = values[atom] - near
            probes = list(dict.fromkeys(near + distance * i // _PROBES for i in range(_PROBES + 1)))
            columns: Columns = {other: np.array([value], dtype_for(other)) for other, value in values.items()}
            holds = _holds(claim, columns | {atom: np.array(probes, dtype_for(atom))}, threads, len(probes))
            first = int(holds.any(axis=1).argmax())
            if not holds[first].any():
                break
            values[atom], thread = probes[first], int(threads[holds[first].argmax()])
            if first == 0 or abs(distance) <= _PROBES:
                break
            near = probes[first - 1]
    return Point(thread, values)


def enumerations(claim: Expr) -> Iterator[list[Atom]]:
    """Growing sets of variables whose values can all be tried. Those that elimination handles badly come first."""
    atoms = atoms_in([claim], lambda atom: atom.op not in VARIABLES)
    room = _MAX_CELLS // len(distinct_threads([claim]))
    chosen: list[Atom] = []
    for roots in (
        [atom.expr for atom in atoms if atom.op == "lookup"],
        [atom.expr for atom in atoms if atom.op in _NONLINEAR],
        [claim],
    ):
        before = len(chosen)
        for atom in sorted(variables_in(roots), key=_n_values):
            if atom not in chosen and _n_values(atom) <= room:
                chosen.append(atom)
                room //= _n_values(atom)
        if len(chosen) > before:
            yield list(chosen)


def few_variables(claim: Expr) -> list[Atom] | None:
    """All the claim's variables, if trying every value is quicker than reasoning."""
    variables = variables_in([claim])
    n_cells = count_points(variables) * len(distinct_threads([claim]))
    return variables if variables and n_cells <= _FEW_CELLS else None


def _n_values(atom: Atom) -> int:
    return atom.high - atom.low + 1


def enumerate_values(claim: Expr, variables: list[Atom], deadline: float) -> dict[Atom, int] | None:
    """None if the claim is refuted for all values of the variables. Otherwise values for which it is not."""
    threads, total = distinct_threads([claim]), count_points(variables)
    chunk = max(1, _CELLS_PER_CHUNK // len(threads))
    for start in range(0, total, chunk):
        if time.monotonic() > deadline:
            raise TimeoutError
        positions = np.arange(start, min(start + chunk, total))
        digits = np.unravel_index(positions, [_n_values(atom) for atom in variables])
        columns: Columns = {
            atom: digit.astype(dtype_for(atom)) + atom.low for atom, digit in zip(variables, digits, strict=True)
        }
        alive = survivors(claim, Evaluator(columns, threads), _CASES_PER_CHUNK, deadline)
        if np.any(alive):
            row = np.broadcast_to(alive, (len(positions), len(threads))).any(axis=1).argmax()
            return {atom: int(column[row]) for atom, column in columns.items()}
    return None
