"""Integer arithmetic on a float's bits.

Compilers test `0 < x < inf` by adding to the bits of x and comparing them as unsigned. That sum is meant to wrap.
"""

from collections.abc import Hashable

from kernellib.audit.analysis.symbolic.expression import WRAP, Atom, Expr, remembered
from kernellib.audit.analysis.symbolic.rewrite import machine
from kernellib.audit.analysis.symbolic.words import Word, cast


def noted(expr: Expr) -> Expr:
    """Remember that this new unknown is a float."""
    _origins().update(atom.data for atom, _ in expr.terms if atom.op == "unknown")
    return expr


def compared(expr: Expr, word: Word) -> Expr:
    """An operand of a comparison. If it is made of floats and constants alone, it has only the machine's reading."""
    may_wrap = expr.uses & WRAP or not expr.within(word.lowest_intended, word.high)
    return cast(machine(expr), word) if may_wrap and _only_floats(expr) else expr


def _origins() -> set[Hashable]:
    return remembered("floats", set)


def _only_floats(expr: Expr) -> bool:
    seen: set[Atom] = set()
    pending = [expr]
    while pending:
        for atom, _ in pending.pop().terms:
            if atom not in seen:
                seen.add(atom)
                if atom.op in ("select", "wrap", "cast", "pack", "div", "mod", "and", "or", "xor"):
                    # What decides between two floats is no part of either.
                    pending += atom.args[atom.op == "select" :]
                elif atom.op != "unknown" or atom.data not in _origins():
                    return False
    return any(atom.op == "unknown" for atom in seen)
