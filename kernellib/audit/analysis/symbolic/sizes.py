"""Numbers that depend on the searched size, as expressions.

The size is an atom of its own kind. Every thread sees the same one, and unlike a symbol it is never a kernel's choice.
"""

from functools import reduce

from kernellib.audit.analysis.symbolic.arithmetic import divide, maximum, modulo, multiply
from kernellib.audit.analysis.symbolic.bitwise import bitwise
from kernellib.audit.analysis.symbolic.expression import ONE, ZERO, Atom, Expr, constant, make, remembered
from kernellib.audit.analysis.symbolic.logic import all_of, at_least, is_zero, negate, nonnegative
from kernellib.audit.model.ranges.launches import RangedLaunch
from kernellib.audit.model.ranges.parts import Condition
from kernellib.audit.model.ranges.polynomials import Factor, Polynomial
from kernellib.audit.model.ranges.varying import Varying


def declare(expr: Expr) -> Expr:
    """Only the first call in an expression pool counts. A part only shrinks, so its first range holds for good."""
    return remembered("size", lambda: expr)


def _any_of(sizes: range) -> Expr:
    """The atom is the size divided by its `data`, rounded down."""
    low, offset = divmod(sizes[0], sizes.step)
    return make("size", (), low, sizes[-1] // sizes.step, sizes.step) * sizes.step + offset


def size() -> Expr:
    def undeclared() -> Expr:
        raise LookupError("No size was declared in this expression pool.")

    return remembered("size", undeclared)


def as_expression(number: int | Varying) -> Expr:
    return _of_polynomial(number.polynomial) if isinstance(number, Varying) else constant(number)


def _of_polynomial(polynomial: Polynomial) -> Expr:
    terms = (reduce(multiply, map(_of_factor, monomial), ONE) * c for monomial, c in polynomial.terms)
    return sum(terms, ZERO)


def _of_factor(factor: Factor) -> Expr:
    if factor.op == "size":
        return size()
    left, right = map(_of_polynomial, factor.args)
    if factor.op == "or":
        return bitwise("or", left, right)
    return (divide if factor.op == "div" else modulo)(left, maximum(right, ONE))


def holds(condition: Condition) -> Expr:
    test = nonnegative if condition.relation in (">=", "<") else is_zero
    answer = test(_of_polynomial(condition.polynomial))
    return answer if condition.relation in (">=", "==") else negate(answer)


class SizeFacts(dict[Atom, Expr]):
    """An execution's facts, with what the part says of the size and what the size says of loaded values.

    Checks rebuild loads at other addresses, so those facts are made when they are asked for.
    """

    def __init__(self, launch: RangedLaunch) -> None:
        part, self._limits = launch.tracker.part, launch.value_limits
        atom = declare(_any_of(part.sizes)).terms[0][0]
        super().__init__({atom: all_of(map(holds, part.conditions))})

    def __contains__(self, atom: object) -> bool:
        is_limited = isinstance(atom, Atom) and atom.op == "load" and atom.data.name in self._limits
        return is_limited or super().__contains__(atom)

    def __missing__(self, load: Atom) -> Expr:
        low, high = map(as_expression, self._limits[load.data.name])
        value = load.expr * load.data.step + load.data.offset
        return all_of([at_least(value, low), at_least(high, value), self[size().terms[0][0]]])
