"""Turns what capture knows of a tensor's elements into expressions."""

from collections.abc import Callable, Sequence

import numpy as np

from kernellib.audit.analysis.symbolic import arithmetic, logic
from kernellib.audit.analysis.symbolic.contents import Contents, Span, load, lookup
from kernellib.audit.analysis.symbolic.expression import (
    INVENTED,
    ONE,
    ZERO,
    Expr,
    atoms_in,
    constant,
    remembered,
    symbol,
)
from kernellib.audit.analysis.symbolic.functions import RunningSum, running_sum
from kernellib.audit.analysis.symbolic.rewrite import substitution
from kernellib.audit.model.derivations import Derivation, Draw, draws_in
from kernellib.audit.model.records import TensorArgument

# Replaying a sum of this many terms takes some 20 ms.
_MOST_REPLAYED_TERMS = 1 << 18
_ANY_POSITION = 1 << 100
# Each edge of the padding takes some 40 of these, and all of them a tenth of a second.
_MOST_PIECES = 2048

_OPERATIONS: dict[str, Callable[..., Expr]] = {
    "add": Expr.__add__,
    "mul": arithmetic.multiply,
    # Outside its tensor, a divisor need not be positive.
    "div": lambda left, right: arithmetic.divide(left, arithmetic.maximum(right, ONE)),
    "mod": lambda left, right: arithmetic.modulo(left, arithmetic.maximum(right, ONE)),
    "min": arithmetic.minimum,
    "max": arithmetic.maximum,
    "ge": logic.nonnegative,
    "eq": logic.is_zero,
    "select": lambda test, chosen, otherwise: logic.select(logic.differs(test, 0), chosen, otherwise),
}


class Elements:
    """The elements of a launch's derived tensors. A position outside a tensor gives a value of no meaning."""

    def __init__(self, tensors: Sequence[TensorArgument], listed: Callable[[Contents, Expr], Expr] = lookup) -> None:
        self._tensors, self._listed = [it for it in tensors if it.storage.derivation is not None], listed

    def at(self, values: Derivation, index: Expr) -> Expr:
        if values.op in _OPERATIONS:
            return _OPERATIONS[values.op](*(self.at(argument, index) for argument in values.args))
        if values.op == "joined":
            return self._joined(values, index)
        if values.op in ("at", "shift"):
            return self.at(values.args[0], self.at(values.args[1], index) if values.op == "at" else index + values.data)
        if values.op == "sum":
            return running_sum(remembered(values, lambda: self._running_sum(values)), index)
        if values.op == "draw":
            span = remembered(values.data, lambda: self._span(values.data))
            return load(span, index) * span.step + span.offset
        if values.op == "listed":
            contents = remembered(values, lambda: Contents("a list", np.frombuffer(values.data, "<i8")))
            return self._listed(contents, index)
        return index if values.op == "position" else constant(values.data)

    def _joined(self, values: Derivation, index: Expr) -> Expr:
        (first, second), n_first = values.args, values.data
        # The 0 before a running sum is its own value one place earlier.
        if n_first == 1 and self.at(first, ZERO) is self.at(second, constant(-1)):
            return self.at(second, index - 1)
        return logic.select(logic.less(index, n_first), self.at(first, index), self.at(second, index - n_first))

    def _name(self, draw: Draw) -> str:
        """A report knows only the launch's tensors."""
        users = [it for it in self._tensors if it.storage.derivation and draw in draws_in([it.storage.derivation])]
        itself = (it.name for it in users if it.storage.derivation == Derivation("draw", data=draw))
        return next(itself, f"what {users[0].name if users else 'a count'} was computed from")

    def _span(self, draw: Draw) -> Span:
        low, offset = divmod(draw.low, draw.step)
        high = (draw.high - offset) // draw.step
        return Span(self._name(draw), low, high, draw.step, offset, draw.attained, draw.distinct, draw.length)

    def _running_sum(self, values: Derivation) -> RunningSum:
        (terms,), length = values.args, values.data
        draws = draws_in([terms])
        name, longest = self._name(draws[0]) if draws else "a list", max((it.length for it in draws), default=0)
        return sums_of(name, lambda index: self.at(terms, index), length, longest)


def settled(values: Derivation) -> int | None:
    """The first element, if it is the same for all the draws, as the number of labels that are no padding may be."""
    value = Elements(()).at(values, ZERO)
    total = value.constant
    for atom, coefficient in value.terms:
        if atom.op != "sum" or not atom.args[0].is_constant or atom.args[0].constant < 0:
            return None
        if (part := _settled_sum(atom.data, atom.args[0].constant)) is None:
            return None
        total += coefficient * part
    return total


def bounds_of(values: Derivation, length: int) -> tuple[int, int]:
    """These bound the first `length` elements. Terms cancel here, as in the differences of a running sum."""
    value = Elements(()).at(values, symbol("position", 0, length - 1).expr if length > 1 else ZERO)
    return value.low, value.high


def _settled_sum(sums: RunningSum, length: int) -> int | None:
    """Halves the positions until the bounds show that the term is constant on each piece."""
    total, pending = 0, [range(length)]
    for _ in range(_MOST_PIECES):
        piece = pending.pop()
        term = sums.term_at(symbol("position", piece[0], piece[-1]).expr if len(piece) > 1 else constant(piece[0]))
        if term.low == term.high:
            total += term.low * len(piece)
        elif len(piece) == 1:
            return None
        else:
            pending += [piece[len(piece) // 2 :], piece[: len(piece) // 2]]
        if not pending:
            return total
    return None


def sums_of(name: str, element: Callable[[Expr], Expr], length: int, longest_read: int) -> RunningSum:
    """The running sum of `length` elements, which come from storages of at most `longest_read`."""
    position = symbol("position", -_ANY_POSITION, _ANY_POSITION)
    term, inside = element(position.expr), element(symbol("position", 0, length - 1).expr)
    if not term.within(inside.low, inside.high):
        term = element(arithmetic.minimum(arithmetic.maximum(position.expr, ZERO), constant(length - 1)))
    is_short = max(length, longest_read) <= _MOST_REPLAYED_TERMS
    attained = is_short and not term.uses & INVENTED and all(atom.op != "pointer" for atom in atoms_in([term]))

    def term_at(index: Expr) -> Expr:
        return remembered((position, index), lambda: substitution({position: index})(term))

    return RunningSum(name, position, term, term_at, length, attained)
