"""Lets torch take a size that stands for a whole part of a range, as a `torch.SymInt`."""

import builtins
import math
import numbers
import operator
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, partialmethod
from typing import Any

import torch
import torch._prims_common
from torch._dispatch.python import enable_python_dispatcher

from kernellib.audit.capture import frames, patches, unknown
from kernellib.audit.capture.tensors import contents
from kernellib.audit.capture.varying import caches, conversions, lists
from kernellib.audit.model.ranges.parts import Tracker
from kernellib.audit.model.ranges.polynomials import SIZE
from kernellib.audit.model.ranges.varying import Varying

# Below this, a quotient of two integers as a float is a whole number only if it really is one.
_EXACT_IN_A_FLOAT = 2**53


@contextmanager
def varying_size(tracker: Tracker, redirections: conversions.Redirections) -> Iterator["Size"]:
    """Its patches cannot be removed, so the process must end afterwards."""
    patches.add(torch.SymInt, "__new__", staticmethod(_new_symbolic_integer))
    patches.replace(torch, "sym_sum", lambda *terms: sum(terms[0] if isinstance(terms[0], Sequence) else terms))
    patches.wrap(torch._prims_common, "type_to_dtype", lambda real, kind: real(int if kind is Size else kind))
    # The real `len` turns its result into an `int`.
    patches.wrap(builtins, "len", _length)
    caches.install()
    lists.install()
    conversions.install(redirections, {"int": _to_integer, "float": _to_float, "type": _type_of})
    # Most of torch's shape functions in C++ refuse a symbolic size, and this makes it use those in Python.
    with enable_python_dispatcher():
        yield Size(SIZE, tracker)


def _length(real: Callable[[Any], int], sized: Any) -> int:
    return sized.shape[0] if issubclass(type(sized), torch.Tensor) and sized.dim() else real(sized)


def _to_integer(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and issubclass(type(args[0]), torch.Tensor) and args[0].dtype in contents.INTEGERS:
        args = (args[0].item(),)
    return math.trunc(args[0]) if [*map(type, args)] in ([Size], [_Quotient]) else int(*args, **kwargs)


def _to_float(*args: Any) -> Any:
    if [*map(type, args)] == [Size]:
        return _Quotient(args[0], 1)
    return args[0] if [*map(type, args)] == [_Quotient] else float(*args)


def _type_of(*args: Any, **kwargs: Any) -> Any:
    is_from_the_size = [*map(type, args)] in ([Size], [_Quotient], [unknown.Unknown])
    return args[0].__class__ if is_from_the_size else type(*args, **kwargs)


def _new_symbolic_integer(cls: type, *args: Any) -> Any:
    """C++ returns a size to Python by calling `SymInt(node)`."""
    if cls is torch.SymInt and args and isinstance(args[0], _Node):
        return args[0].value
    return object.__new__(cls)


class Size(Varying, torch.SymInt):
    def __init__(self, *args: Any) -> None:
        # Python calls this once more, with the node, on what `_new_symbolic_integer` returns.
        if len(args) == 2:
            super().__init__(*args)

    @property
    def node(self) -> "_Node":  # type: ignore[override]
        return _Node(self)

    def __hash__(self) -> int:
        """A table in the user's code may have an entry for one size. Those of torch and Triton only save work."""
        caller: Any = sys._getframe(1)
        while caller.f_code.co_filename == "<string>":
            caller = caller.f_back
        return hash(self.polynomial) if frames.is_machinery(caller.f_code.co_filename) else super().__hash__()

    def _with_other(self, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        other = right if left is self else left
        if type(other) is float and other.is_integer() and function in _COMPARISONS:
            return function(*(int(it) if it is other else it for it in (left, right)))
        if type(other) is float and function not in _COMPARISONS:
            return unknown.scalar(float)
        if isinstance(other, numbers.Number) and not unknown.is_among(other):
            return function(*(int(it) if it is self else it for it in (left, right)))
        return NotImplemented

    def __truediv__(self, divisor: Any) -> Any:
        return _Quotient(self, divisor) if _is_integer(divisor) else self._with_other(operator.truediv, self, divisor)

    def __rtruediv__(self, other: Any) -> Any:
        return _Quotient(other, self) if _is_integer(other) else self._with_other(operator.truediv, other, self)

    def __sym_max__(self, other: Any) -> Any:
        return max(self, other)

    def __sym_min__(self, other: Any) -> Any:
        return min(self, other)

    def __sym_float__(self) -> Any:
        return _Quotient(self, 1)


_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def _is_integer(number: Any) -> bool:
    return issubclass(type(number), int | Varying)


class _Quotient(unknown.Unknown):
    """A float such as a scale, which a kernel takes as unknown. Rounding it or comparing it with a number is exact."""

    def __init__(self, dividend: Any, divisor: Any) -> None:
        if divisor == 0:
            raise ZeroDivisionError("division by zero")
        if max(abs(dividend), abs(divisor)) >= _EXACT_IN_A_FLOAT:
            unknown.refuse()
        super().__init__(float)
        self._dividend, self._divisor = dividend, divisor

    def __truediv__(self, divisor: Any) -> Any:
        """Only an integer is exact as a float, so a second division gives an unknown one."""
        is_exact = type(self._divisor) is int and self._divisor == 1 and _is_integer(divisor)
        return _Quotient(self._dividend, divisor) if is_exact else super().__truediv__(divisor)  # type: ignore[misc]

    def _compare(self, comparison: Callable[[Any, Any], Any], other: Any) -> Any:
        """Dividing by a positive number keeps the order, so the answer changes at two dividends at most."""
        divisor = self._divisor
        is_plain = type(other) in (int, float) and type(divisor) is int and divisor > 0
        if not is_plain or not abs(other * divisor) < _EXACT_IN_A_FLOAT:
            return getattr(super(), f"__{comparison.__name__}__")(other)
        dividends = range(-2 * _EXACT_IN_A_FLOAT, 2 * _EXACT_IN_A_FLOAT)
        equal, above = (
            dividends[find(dividends, other, key=lambda it: it / divisor)] for find in (bisect_left, bisect_right)
        )
        return comparison(-1 if self._dividend < equal else int(self._dividend >= above), 0)

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(partial(partialmethod, _compare), _COMPARISONS)
    __hash__ = unknown.refuse

    def __floor__(self) -> Any:
        return self._dividend // self._divisor

    def __ceil__(self) -> Any:
        return -(-self._dividend // self._divisor)

    def __trunc__(self) -> Any:
        return math.ceil(self) if (self._dividend < 0) != (self._divisor < 0) else math.floor(self)


class _Node:
    """What torch's C++ calls for arithmetic on a size. It answers comparisons at once, so no truth is symbolic."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def is_int(self) -> bool:
        return type(self.value) is not bool

    def is_bool(self) -> bool:
        return type(self.value) is bool

    def is_float(self) -> bool:
        return False

    is_nested_int = is_float

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        return None if isinstance(self.value, Varying) else self.value

    def guard_int(self, *place: Any) -> int:
        return int(self.value)

    def guard_bool(self, *place: Any) -> bool:
        return bool(self.value)

    int_ = guard_int
    bool_ = expect_true = guard_size_oblivious = guard_or_false = guard_or_true = statically_known_true = guard_bool

    def wrap_int(self, value: Any) -> "_Node":
        return _Node(value)

    wrap_bool = wrap_int

    def clone(self) -> "_Node":
        return self

    def neg(self) -> "_Node":
        return _Node(-self.value)

    def sym_not(self) -> "_Node":
        return _Node(not self.value)

    def sym_ite(self, chosen: "_Node", otherwise: "_Node") -> "_Node":
        return chosen if self.value else otherwise

    def __getattr__(self, name: str) -> Callable[["_Node"], "_Node"]:
        if name not in _BINARY:
            raise AttributeError(f"torch asks a size that stands for a range for {name}, which it does not have.")
        return lambda other: _Node(_BINARY[name](self.value, other.value))

    def str(self) -> str:
        return format(self.value)


_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")},
    **{comparison.__name__: comparison for comparison in _COMPARISONS},
    "int_floordiv": operator.floordiv,
    "sym_min": min,
    "sym_max": max,
    "sym_and": operator.and_,
    "sym_or": operator.or_,
}
