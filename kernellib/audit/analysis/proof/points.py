"""Sorts programs and iterations into the classes that some expressions cannot tell apart."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from kernellib.audit.analysis.proof.evaluation import INT64_SAFE, Evaluator
from kernellib.audit.analysis.symbolic.arithmetic import divide, maximum, minimum, modulo
from kernellib.audit.analysis.symbolic.contents import Contents, lookup
from kernellib.audit.analysis.symbolic.expression import Atom, Expr, atoms_in, constant, linear

_MOST_CELLS = 1 << 18


def telling_parts(exprs: Iterable[Expr], inner: int) -> list[Expr]:
    """Expressions without the `uses` bits in `inner`. Wherever these agree, the given ones are the same functions."""
    listed = list(exprs)

    def is_inner(atom: Atom) -> bool:
        return bool(atom.uses & inner)

    def split(expr: Expr) -> tuple[Expr, Expr]:
        return expr.split(lambda atom, _: is_inner(atom))

    parts = [split(expr)[1] for expr in listed]
    for atom in filter(is_inner, atoms_in(listed, is_inner)):
        for place, (rest, outer) in enumerate(map(split, atom.args)):
            parts.append(outer if outer.is_constant else _as_far_as_it_matters(atom, place, outer, rest))
    return [part for part in dict.fromkeys(parts) if not part.is_constant]


def _as_far_as_it_matters(atom: Atom, place: int, outer: Expr, rest: Expr) -> Expr:
    """The atom's argument is `outer + rest`. A mask, say, is the same for all the tiles that are not at the edge."""
    other = atom.args[-1 - place]
    if atom.op == "lookup":
        return _first_equal_row(atom.data, outer, rest)
    if atom.op == "ge":
        step = math.gcd(*(c for _, c in rest.terms))
        steps = linear(0, [(it, c // step) for it, c in rest.terms])
        return minimum(maximum(divide(outer, step), constant(-steps.high - 1)), constant(-steps.low))
    if atom.op == "eq":
        return minimum(maximum(outer, constant(-rest.high - 1)), constant(1 - rest.low))
    if atom.op == "mod" and other.is_constant:
        return modulo(outer, other)
    if atom.op == "min" and other.is_constant:
        return minimum(outer, other - rest.low)
    return maximum(outer, other - rest.high) if atom.op == "max" and other.is_constant else outer


def _first_equal_row(contents: Contents, outer: Expr, rest: Expr) -> Expr:
    """A schedule has a row for each program, and most of them are equal."""
    step = math.gcd(*(c for _, c in outer.terms))
    starts, inside = range(outer.low, outer.high + 1, step), range(rest.low, rest.high + 1)
    if max(outer.high - outer.low, rest.high - rest.low) > _MOST_CELLS or len(starts) * len(inside) > _MOST_CELLS:
        return outer
    rows: dict[bytes, int] = {}
    kinds = [rows.setdefault(row.tobytes(), len(rows)) for row in contents.at(np.add.outer(starts, inside))]
    return lookup(Contents(contents.name, np.array(kinds)), divide(outer - outer.low, step))


def grid(variables: Sequence[Atom], most: int | None = None) -> dict[Atom, np.ndarray]:
    """A column for each variable, of which the last runs fastest. With `most`, each keeps that many of its values."""
    axes = [
        np.arange(it.low, it.high + 1)
        if most is None or it.high - it.low < most
        else np.concatenate([np.arange(most // 2) + it.low, it.high - np.arange(most // 2)[::-1]])
        for it in variables
    ]
    return {it: column.ravel() for it, column in zip(variables, np.meshgrid(*axes, indexing="ij"), strict=True)}


def n_points(variables: Iterable[Atom]) -> int:
    return math.prod(it.high - it.low + 1 for it in variables)


def classes(parts: Sequence[Expr], columns: Mapping[Atom, np.ndarray], size: int) -> tuple[np.ndarray, np.ndarray]:
    """The first of the `size` points in each class, and each point's class."""
    evaluate, codes, n_codes = Evaluator(columns), np.zeros(size, np.int64), 1
    for part in parts:
        values = evaluate(part).ravel()
        low, span = int(values.min()), int(values.max()) - int(values.min()) + 1
        if span > size:
            values, low, span = np.unique(values, return_inverse=True)[1], 0, size
        if n_codes * span >= INT64_SAFE:
            codes, n_codes = np.unique(codes, return_inverse=True)[1], size
        if span > 1:
            codes, n_codes = codes * span + (values - low).astype(np.int64), n_codes * span
    _, firsts, inverse = np.unique(codes, return_index=True, return_inverse=True)
    return firsts, inverse
