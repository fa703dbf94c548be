"""Finds the bytes that a footprint touches over all programs and iterations, as strided boxes.

An offset is nearly always linear in its symbols, and a mask is a few linear bounds. What is not linear is removed
first: a quotient and its remainder become two symbols, a choice becomes two cases, and the symbols of anything else,
such as a lookup in a table of sequence starts, are tried value by value.
"""

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from kernellib.audit.analysis.coverage.integer_sets import Bound, images, progressions
from kernellib.audit.analysis.proof.evaluation import VARIABLES, Evaluator, count_points, variables_in
from kernellib.audit.analysis.symbolic.expression import (
    FALSE,
    ONE,
    TRUE,
    Atom,
    Expr,
    atoms_in,
    remembered,
    symbol,
)
from kernellib.audit.analysis.symbolic.logic import all_of, at_least, conjuncts, inequality, less, negate
from kernellib.audit.analysis.symbolic.rewrite import Rewrite, rebuild, substitution
from kernellib.audit.model import regions
from kernellib.audit.model.regions import MOST_BOXES, StridedBox, TooManyBoxesError, Touched

# Up to this many points, trying them all is quicker than splitting into cases. The larger number takes some 0.2 s.
_FEW_POINTS, _MOST_POINTS = 1 << 12, 1 << 21
_MOST_CASES = 128


def touched(offset: Expr, nbytes: Expr, live: Expr, end: int, fixed: Collection[Atom] = ()) -> Touched:
    """The bytes below `end` that are surely touched, and those that may be.

    Neither loaded data nor the `fixed` symbols can be chosen, so a byte is sure only if they play no part.
    """

    def is_free(expr: Expr) -> bool:
        return all(atom.op == "symbol" and atom not in fixed for atom in variables_in([expr]))

    length = nbytes.constant
    if not nbytes.is_constant:
        byte = symbol("byte", 0, max(nbytes.high - 1, 0)).expr
        offset, live, length = offset + byte, all_of([live, less(byte, nbytes)]), 1
    for atom in variables_in([offset]):
        if atom.op == "load" and atom.data.distinct and is_free(atom.args[0]):
            offset, live = _without_permutation(offset, live, atom)
    known = all_of(filter(is_free, conjuncts(live)))
    bounded = _with_ranges(offset, [atom for atom, _ in offset.terms if not is_free(atom.expr)])
    try:
        boxes, is_exact = _boxes(bounded, length, known), known is live and bounded is offset
    except TooManyBoxesError:
        boxes, is_exact = _roughly(bounded, length), False
    boxes = [part for box in boxes for part in regions.clipped(box, 0, end)]
    return Touched(regions.at_most(boxes) if is_exact else (), regions.at_least(boxes))


def _without_permutation(offset: Expr, live: Expr, load: Atom) -> tuple[Expr, Expr]:
    """If as many distinct values are loaded as their range has, the load may as well be a symbol."""
    (index,), value = load.args, symbol("permuted", load.low, load.high).expr
    own, put = set(variables_in([index])), _replacing(load, value)
    on_index = [part for part in conjuncts(live) if own.issuperset(variables_in([part]))]
    rest = put(offset), put(all_of(part for part in conjuncts(live) if part not in on_index))
    if not own.isdisjoint(atoms_in(rest)):
        return offset, live
    places = touched(index, ONE, all_of(on_index), index.high + 1).surely
    return rest if places == regions.span(0, load.high - load.low + 1) else (offset, live)


def _with_ranges(offset: Expr, atoms: Sequence[Atom]) -> Expr:
    """Each of these terms may take any value in its range."""
    for atom in atoms:
        step = 1 << min(atom.zeros, 30)
        anything = symbol("any", atom.low // step, atom.high // step).expr * step
        offset += (anything - atom.expr) * offset.coefficient(atom)
    return offset


def _roughly(offset: Expr, length: int) -> list[StridedBox]:
    try:
        return _boxes(_with_ranges(offset, [atom for atom, _ in offset.terms if atom.op != "symbol"]), length, TRUE)
    except TooManyBoxesError:
        return list(regions.span(offset.low, offset.high + length))


def _boxes(offset: Expr, length: int, live: Expr) -> list[StridedBox]:
    found: list[StridedBox] = []
    pending = [(offset, live)]
    for n_cases in range(2 * _MOST_CASES):
        if not pending:
            return found
        offset, live = pending.pop()
        if live is FALSE:
            continue
        offset, live = without_quotients(offset, live)
        forms = [offset, *(inequality(literal) or literal for literal in conjuncts(live))]
        hard = [atom.expr for form in forms for atom, _ in form.terms if atom.op != "symbol"]
        tried = variables_in(hard)
        n_points = count_points(tried)
        if n_points > _FEW_POINTS and n_cases + len(pending) < _MOST_CASES and (cases := _cases(offset, live, hard)):
            pending += cases
            continue
        if n_points > _MOST_POINTS:
            break
        for box in _by_trying(offset, length, live, tried):
            found.append(box)
            if len(found) > MOST_BOXES:
                raise TooManyBoxesError
    raise TooManyBoxesError


def without_quotients(offset: Expr, live: Expr, fixed: Collection[Atom] = ()) -> tuple[Expr, Expr]:
    """Writes a symbol that is divided by a constant as `period * quotient + remainder`, in two new symbols."""
    while (found := _divided_symbol([offset, live], fixed)) is not None:
        atom, period = found
        value = remembered(("quotient and remainder", found), lambda: _in_two_digits(atom, period))  # noqa: B023
        put = substitution({atom: value})
        offset, live = put(offset), all_of([put(live), less(value, atom.high + 1)])
    return offset, live


def _in_two_digits(atom: Atom, period: int) -> Expr:
    return symbol("quotient", 0, atom.high // period).expr * period + symbol("remainder", 0, period - 1).expr


def _divided_symbol(exprs: Sequence[Expr], fixed: Collection[Atom]) -> tuple[Atom, int] | None:
    for atom in atoms_in(exprs, lambda atom: atom.op not in VARIABLES):
        if atom.op in ("div", "mod") and atom.args[1].is_constant:
            for inner, coefficient in atom.args[0].terms:
                period = atom.args[1].constant // math.gcd(atom.args[1].constant, coefficient)
                if inner.op == "symbol" and inner not in fixed and inner.low == 0 and 1 < period <= inner.high:
                    return inner, period
    return None


def _cases(offset: Expr, live: Expr, hard: list[Expr]) -> list[tuple[Expr, Expr]]:
    """Splits at a choice whose condition is linear."""
    for atom in atoms_in(hard):
        if choices := _choices(atom):
            cases = []
            for condition, value in choices:
                put = _replacing(atom, value)
                cases.append((put(offset), all_of([put(live), condition])))
            return cases
    return []


def _replacing(old: Atom, new: Expr) -> Rewrite:
    return Rewrite(lambda atom, args: new if atom is old else rebuild(atom, args), lambda atom: atom.order >= old.order)


def _choices(atom: Atom) -> list[tuple[Expr, Expr]]:
    """Each value that the atom may have, after the condition for it."""
    if any(inner.op != "symbol" for argument in atom.args for inner, _ in argument.terms):
        return []
    if atom.op == "ge":
        return [(atom.expr, TRUE), (negate(atom.expr), FALSE)]
    if atom.op == "eq":
        above, below = at_least(atom.args[0], 1), less(atom.args[0], 0)
        return [(all_of([negate(above), negate(below)]), TRUE), (above, FALSE), (below, FALSE)]
    if atom.op in ("min", "max"):
        first, second = atom.args
        is_first = at_least(first, second) if atom.op == "max" else at_least(second, first)
        return [(is_first, first), (negate(is_first), second)]
    return []


def _by_trying(offset: Expr, length: int, live: Expr, tried: list[Atom]) -> Iterator[StridedBox]:
    """The values of the `tried` symbols that leave the same bounds on the others share one set of boxes."""
    slacks = [inequality(literal) or literal - 1 for literal in conjuncts(live)]
    parts = [form.split(lambda atom, _: atom.op == "symbol" and atom not in tried) for form in (offset, *slacks)]
    symbols = variables_in(varying for varying, _ in parts)
    strides, *coefficients = (tuple(varying.coefficient(atom) for atom in symbols) for varying, _ in parts)
    ranges = tuple((atom.low, atom.high) for atom in symbols)
    for constants, starts in _groups(parts, tried):
        shapes = images(strides, ranges, [Bound(*it) for it in zip(coefficients, constants, strict=True)])
        for start, outer in progressions(starts) if shapes else ():
            for first, axes in shapes:
                yield from regions.strided(start + first, length, (*axes, *outer))


def _groups(parts: list[tuple[Expr, Expr]], tried: list[Atom]) -> Iterator[tuple[list[int], np.ndarray]]:
    """The constants of the bounds, and the offsets that go with them."""
    if all(rest.is_constant for _, rest in parts):
        yield [rest.constant for _, rest in parts[1:]], np.array([parts[0][1].constant])
        return
    # Each symbol has an axis of its own, so an operation on few symbols takes few points.
    grids = np.meshgrid(*(np.arange(atom.low, atom.high + 1) for atom in tried), sparse=True)
    evaluate = Evaluator({})
    for atom, grid in zip(tried, grids, strict=True):
        evaluate.fix(atom, np.atleast_2d(grid))
    starts, *columns = (evaluate(rest) for _, rest in parts)
    if any(column.dtype == object for column in (starts, *columns)):
        raise TooManyBoxesError
    holds = np.ones(np.broadcast_shapes(*(it.shape for it in (starts, *columns))), bool)
    for place, (varying, _) in enumerate(parts[1:]):
        holds &= columns[place] >= -varying.high
        column = np.minimum(columns[place], min(-varying.low, int(columns[place].max())))
        # The points that fail the bound are dropped, so they need not make its column differ.
        columns[place] = np.maximum(column, min(max(-varying.high, int(column.min())), int(column.max())))
    differing = [it for it in columns if it.min() < it.max()]
    keys = [np.broadcast_to(it, holds.shape)[holds] for it in (starts, *differing)]
    if not len(keys[0]):
        return
    order = np.lexsort(keys)
    starts, is_first = keys[0][order], np.arange(len(order)) == 0
    for key in keys[1:]:
        is_first[1:] |= np.diff(key[order]) != 0
    firsts = np.flatnonzero(is_first)
    if len(firsts) > MOST_BOXES:
        raise TooManyBoxesError
    places = np.unravel_index(np.flatnonzero(holds)[order[firsts]], holds.shape)
    constants = [np.broadcast_to(it, holds.shape)[places].tolist() for it in columns]
    for number, group in enumerate(np.split(starts, firsts[1:])):
        yield [it[number] for it in constants], group
