"""An integer that depends on the searched size.

It is no subclass of `int`, so no code can read its value unnoticed. A comparison narrows the run's part to the sizes
that give the same answer, and turning it into an `int` narrows the part to those that give the same value.
"""

import operator
from collections.abc import Callable
from typing import Any, Self

from kernellib.audit.model.ranges import polynomials
from kernellib.audit.model.ranges.parts import Tracker
from kernellib.audit.model.ranges.polynomials import Polynomial, Values


class Varying:
    def __init__(self, polynomial: Polynomial, tracker: Tracker) -> None:
        self.polynomial, self.tracker = polynomial, tracker

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(size, int)` must hold as it does in a real run."""
        return int

    @property
    def values(self) -> Values:
        return polynomials.values_over(self.polynomial, self.tracker.part.sizes)

    @property
    def example(self) -> int:
        """Its value at the run's own size. Whatever is decided by it holds for that size alone."""
        return polynomials.value_at(self.polynomial, self.tracker.size)

    def _made(self, polynomial: Polynomial) -> Any:
        values = polynomials.values_over(polynomial, self.tracker.part.sizes)
        return values.low if values.low == values.high else type(self)(polynomial, self.tracker)

    def _with_other(self, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        """For an operand that is no integer."""
        return NotImplemented

    def __index__(self) -> int:
        self.tracker.is_zero(polynomials.subtract(self.polynomial, polynomials.constant(self.example)))
        return self.example

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return not self.tracker.is_zero(self.polynomial)

    def __format__(self, specification: str = "") -> str:
        return format(int(self), specification)

    __repr__ = __str__ = __format__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return int, (int(self),)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(int(self), name)

    def __pos__(self, *memo: Any) -> Self:
        return self

    __copy__ = __deepcopy__ = __ceil__ = __floor__ = __trunc__ = __pos__

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(int(self), digits)

    def __neg__(self) -> Any:
        return _multiply(self, -1)

    def __invert__(self) -> Any:
        return _subtract(-1, self)

    def __abs__(self) -> Any:
        return -self if _less(self, 0) else self

    def bit_length(self) -> int:
        magnitude, n_bits = abs(self), self.example.bit_length()
        # The answers are known. Asking narrows the part.
        _less(magnitude, 1 << n_bits), _less(magnitude, 1 << n_bits >> 1)
        return n_bits


def as_index(number: Any) -> int:
    """`operator.index`, except that a number which depends on the size stays so."""
    return number if isinstance(number, Varying) else operator.index(number)  # type: ignore[return-value]


def polynomial_of(number: Any) -> Polynomial:
    return number.polynomial if isinstance(number, Varying) else polynomials.constant(int(number))


def bounds_of(number: Any) -> Values:
    return number.values if isinstance(number, Varying) else Values(number, number, 0)


def _either(left: Any, right: Any) -> Varying:
    return left if isinstance(left, Varying) else right


def _exact(operation: Callable[[Polynomial, Polynomial], Polynomial]) -> Callable[[Any, Any], Any]:
    return lambda left, right: _either(left, right)._made(operation(polynomial_of(left), polynomial_of(right)))


_add, _subtract, _multiply = map(_exact, (polynomials.add, polynomials.subtract, polynomials.multiply))


def _difference(left: Any, right: Any) -> Polynomial:
    return polynomials.subtract(polynomial_of(left), polynomial_of(right))


def _less(left: Any, right: Any) -> bool:
    if not isinstance(varying := _either(left, right), Varying):
        return bool(left < right)
    return not varying.tracker.is_nonnegative(_difference(left, right))


def _equal(left: Any, right: Any) -> bool:
    return _either(left, right).tracker.is_zero(_difference(left, right))


def _divide(left: Any, right: Any) -> Any:
    if right == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    return -left // -right if right < 0 else _exact(polynomials.divide)(left, right)


def _modulo(left: Any, right: Any) -> Any:
    if right == 0:
        raise ZeroDivisionError("integer modulo by zero")
    return -(-left % -right) if right < 0 else _exact(polynomials.modulo)(left, right)


def _power(base: Any, exponent: Any) -> Any:
    if not isinstance(base, Varying) or isinstance(exponent, Varying) or exponent < 0:
        return int(base) ** int(exponent)
    return base * base ** (exponent - 1) if exponent else 1


def _and(left: Any, right: Any) -> Any:
    """Masks of the low bits, and of all but those, are the ones that host code uses."""
    value, mask = (left, right) if isinstance(left, Varying) else (right, left)
    if isinstance(mask, Varying):
        return int(value) & int(mask)
    if mask >= 0 and mask & (mask + 1) == 0:
        return value % (mask + 1)
    return value // -mask * -mask if mask < 0 and ~mask & -mask == 0 else int(value) & mask


def _or(left: Any, right: Any) -> Any:
    return int(left) | int(right) if left < 0 or right < 0 else _exact(polynomials.bitwise_or)(left, right)


_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": _add,
    "sub": _subtract,
    "mul": _multiply,
    "floordiv": _divide,
    "mod": _modulo,
    "divmod": lambda left, right: (left // right, left % right),
    "pow": _power,
    "lshift": lambda left, right: left * (1 << int(right)),
    "rshift": lambda left, right: left // (1 << int(right)),
    "and": _and,
    "or": _or,
    "xor": lambda left, right: int(left) ^ int(right),
}
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": _equal,
    "ne": lambda left, right: not _equal(left, right),
    "lt": _less,
    "gt": lambda left, right: _less(right, left),
    "le": lambda left, right: not _less(right, left),
    "ge": lambda left, right: not _less(left, right),
}


def _method(name: str, on_integers: Callable[[Any, Any], Any], *, reflected: bool) -> Callable[[Varying, Any], Any]:
    plain = divmod if name == "divmod" else getattr(operator, f"__{name}__")

    def method(self: Varying, other: Any) -> Any:
        operands = (other, self) if reflected else (self, other)
        is_integer = issubclass(type(other), int | Varying)
        return on_integers(*operands) if is_integer else self._with_other(plain, *operands)

    return method


for _name, _function in (_OPERATIONS | _COMPARISONS).items():
    setattr(Varying, f"__{_name}__", _method(_name, _function, reflected=False))
    if _name in _OPERATIONS:
        setattr(Varying, f"__r{_name}__", _method(_name, _function, reflected=True))
