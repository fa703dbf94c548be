"""Makes a second copy of an execution's expressions, so that one question can speak of two threads."""

from collections.abc import Collection

import numpy as np

from kernellib.audit.analysis.execution.results import PureFunction
from kernellib.audit.analysis.lattices import lane_lookup
from kernellib.audit.analysis.symbolic.expression import THREAD, Atom, Expr, remembered, symbol, unknown
from kernellib.audit.analysis.symbolic.rewrite import Arguments, Rewrite, rebuild, rebuild_from_numbers

_OTHER_PROGRAM = "in the other program"


def counterpart(original: Atom) -> Atom:
    """The symbol that stands for `original` in the second copy."""
    return remembered(("counterpart", original), lambda: symbol("other", original.low, original.high))


def second_copy(shared: Collection[Atom], *, same_program: bool) -> Rewrite:
    """Replaces every symbol but the `shared` ones. In another program, an unknown value is another value too."""

    def replace(atom: Atom, args: Arguments) -> Expr:
        if atom.op == "symbol":
            return atom.expr if atom in shared else counterpart(atom).expr
        if atom.op == "unknown" and not same_program and not isinstance(atom.data, PureFunction):
            return unknown((*_as_tuple(atom.data), _OTHER_PROGRAM), args, atom.low, atom.high)
        return rebuild(atom, args)

    return remembered(("second copy", frozenset(shared), same_program), lambda: Rewrite(replace, lambda _: True))


def have_one_origin(first: Atom, second: Atom) -> bool:
    """Whether two unknown values, one of each copy, come from the same instruction or are the same function."""
    return second.data in (first.data, (*_as_tuple(first.data), _OTHER_PROGRAM))


def _as_tuple(origin: object) -> tuple[object, ...]:
    return origin if isinstance(origin, tuple) else (origin,)


def in_thread(thread: Expr) -> Rewrite:
    """Replaces every table with its entry for `thread`."""

    def replace(atom: Atom, args: Arguments) -> Expr:
        if atom.op == "table":
            is_linear = atom.data == tuple(range(len(atom.data)))
            return thread if is_linear else lane_lookup(np.array(atom.data), thread)
        return rebuild_from_numbers(atom, args)

    return remembered(("in thread", thread), lambda: Rewrite(replace, lambda atom: bool(atom.uses & THREAD)))
