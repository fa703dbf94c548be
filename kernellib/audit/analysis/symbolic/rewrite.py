"""Rebuild expressions with some atoms replaced, simplifying on the way."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import cast

from kernellib.audit.analysis.symbolic import arithmetic, contents, functions, logic, sizes, words
from kernellib.audit.analysis.symbolic.bitwise import bitwise
from kernellib.audit.analysis.symbolic.expression import (
    ONE,
    THREAD,
    WRAP,
    ZERO,
    Atom,
    Expr,
    Op,
    atoms_in,
    linear,
    remembered,
    table,
    unknown,
)

Arguments = tuple[Expr, ...]

_BUILDERS: dict[str, Callable[[Atom, Arguments], Expr]] = {
    "unknown": lambda atom, args: unknown(atom.data, args, atom.low, atom.high),
    "size": lambda atom, _: arithmetic.divide(sizes.size(), atom.data),
    "load": lambda atom, args: contents.load(atom.data, *args),
    "lookup": lambda atom, args: contents.lookup(atom.data, *args),
    "sum": lambda atom, args: functions.running_sum(atom.data, *args),
    "bisection": lambda atom, args: functions.bisected(atom.data, args),
    "ge": lambda _, args: logic.nonnegative(*args),
    "eq": lambda _, args: logic.is_zero(*args),
    "all": lambda _, args: logic.all_of(args),
    "select": lambda _, args: words.select_word(*args),
    "mul": lambda _, args: arithmetic.multiply(*args),
    "div": lambda _, args: arithmetic.divide(args[0], arithmetic.maximum(args[1], ONE)),
    "mod": lambda _, args: arithmetic.modulo(args[0], arithmetic.maximum(args[1], ONE)),
    "min": lambda _, args: arithmetic.minimum(*args),
    "max": lambda _, args: arithmetic.maximum(*args),
    "pow2": lambda _, args: arithmetic.power_of_two(arithmetic.maximum(args[0], ZERO)),
    "and": lambda _, args: bitwise("and", *args),
    "or": lambda _, args: bitwise("or", *args),
    "xor": lambda _, args: bitwise("xor", *args),
    "wrap": lambda atom, args: words.wrap(args[0], atom.data),
    "cast": lambda atom, args: words.cast(args[0], atom.data),
    "pack": lambda atom, args: words.pack(args, atom.data),
}


def rebuild(atom: Atom, args: Arguments) -> Expr:
    return atom.expr if args == atom.args else _BUILDERS[atom.op](atom, args)


def built(op: Op, data: object, args: Arguments) -> Expr:
    """An operation on these arguments, with no bounds but those that follow from theirs. It is no unknown value."""
    return _BUILDERS[op](cast(Atom, SimpleNamespace(data=data)), args)


def rebuild_from_numbers(atom: Atom, args: Arguments) -> Expr:
    """Like `rebuild`, where a condition among the arguments may have become some other expression that is 0 or 1."""
    n_conditions = {"all": len(args), "select": 1}.get(atom.op, 0)
    return rebuild(atom, (*(logic.nonnegative(arg - 1) for arg in args[:n_conditions]), *args[n_conditions:]))


class Rewrite:
    """Calls `replace(atom, rewritten arguments)` from the leaves up, once for each atom that `concerns` it."""

    def __init__(self, replace: Callable[[Atom, Arguments], Expr], concerns: Callable[[Atom], bool]) -> None:
        self._replace = replace
        self._concerns = concerns
        self._done: dict[Atom, Expr] = {}

    def __call__(self, expr: Expr) -> Expr:
        if not expr.terms:
            return expr
        # Not recursive: an unrolled loop nests atoms deeper than Python's stack allows.
        for atom in atoms_in([expr], self._is_pending):
            if self._is_pending(atom):
                self._done[atom] = self._replace(atom, tuple([self._combine(argument) for argument in atom.args]))
        return self._combine(expr)

    def _is_pending(self, atom: Atom) -> bool:
        return atom not in self._done and self._concerns(atom)

    def _combine(self, expr: Expr) -> Expr:
        done = self._done
        if not [atom for atom, _ in expr.terms if done.get(atom, atom.expr) is not atom.expr]:
            return expr
        constant, terms = expr.constant, []
        for atom, coefficient in expr.terms:
            replacement = done.get(atom, atom.expr)
            constant += coefficient * replacement.constant
            terms += [(inner, coefficient * c) for inner, c in replacement.terms]
        return linear(constant, terms)


def substitution(values: Mapping[Atom, Expr]) -> Rewrite:
    """Replace symbols."""
    bits = 0
    for symbol in values:
        bits |= symbol.uses
    return Rewrite(
        lambda atom, args: values[atom] if atom in values else rebuild(atom, args), lambda atom: bool(atom.uses & bits)
    )


def from_threads(sources: Sequence[int]) -> Rewrite:
    """Give thread t the value that thread `sources[t]` has."""

    def replace(atom: Atom, args: Arguments) -> Expr:
        return table([atom.data[source] for source in sources]) if atom.op == "table" else rebuild(atom, args)

    return remembered(("threads", *sources), lambda: Rewrite(replace, lambda atom: bool(atom.uses & THREAD)))


def with_casts(is_intended: Callable[[Atom], bool]) -> Rewrite:
    """Turn the chosen wraps into casts, whose loss of bits is no overflow."""

    def replace(atom: Atom, args: Arguments) -> Expr:
        return words.cast(args[0], atom.data) if atom.op == "wrap" and is_intended(atom) else rebuild(atom, args)

    return Rewrite(replace, lambda atom: bool(atom.uses & WRAP))


def _with_wraps_as(expr: Expr, read: Callable[[Expr, words.Word], Expr]) -> Expr:
    def replace(atom: Atom, args: Arguments) -> Expr:
        return read(args[0], atom.data) if atom.op == "wrap" else rebuild(atom, args)

    if not expr.uses & WRAP:
        return expr
    return remembered(read, lambda: Rewrite(replace, lambda atom: bool(atom.uses & WRAP)))(expr)


def machine(expr: Expr) -> Expr:
    """What the GPU computes."""
    return _with_wraps_as(expr, words.cast)


def intended(expr: Expr) -> Expr:
    """What it would compute if no word overflowed."""
    return _with_wraps_as(expr, words.intended_reading)
