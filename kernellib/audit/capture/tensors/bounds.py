"""How a range of integers passes through torch's operators.

A rule takes the operator's arguments, each tensor replaced by an `Operand`, and bounds its result. An operator without
a rule gives unknown values. A range stays tight (`attained`) only if each of its values can still occur.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Bounds:
    """`attained` and `ordered` mean what they do in `ValueRange`."""

    low: int
    high: int
    step: int = 1
    attained: bool = False
    ordered: bool = False
    # No two elements are equal, as in a permutation.
    distinct: bool = False

    @property
    def constant(self) -> bool:
        return self.low == self.high

    @property
    def spacing(self) -> int:
        return 0 if self.constant else self.step

    def loosened(self) -> "Bounds":
        return replace(self, attained=self.constant, ordered=False, distinct=False)

    def shuffled(self) -> "Bounds":
        return replace(self, ordered=False)


@dataclass(frozen=True)
class Operand:
    bounds: Bounds | None
    shape: tuple[int, ...]
    # Floating point and not known exactly, so that any element may be the largest.
    arbitrary: bool = False

    def length(self, dim: int | Sequence[int] | None) -> int:
        dims = [dim] if isinstance(dim, int) else dim
        return math.prod(self.shape[axis] for axis in dims) if dims and self.shape else math.prod(self.shape)


Result = Bounds | None
BOOLEAN = Bounds(0, 1)


def constant(value: int) -> Bounds:
    return Bounds(value, value, attained=True)


def _of(value: Any) -> Result:
    if isinstance(value, Operand):
        return value.bounds
    if isinstance(value, int):
        return constant(+value)
    if isinstance(value, float) and value.is_integer():
        return constant(int(value))
    return None


def hull(*parts: Result) -> Result:
    known = [part for part in parts if part is not None]
    if not known or len(known) < len(parts):
        return None
    low, high = min(part.low for part in known), max(part.high for part in known)
    step = math.gcd(*(part.spacing for part in known), *(part.low - low for part in known))
    return Bounds(low, high, step or 1, attained=low == high)


def _binary(rule: Callable[[Bounds, Bounds], Result]) -> Callable[..., Result]:
    def apply(left: Any, right: Any) -> Result:
        a, b = _of(left), _of(right)
        return None if a is None or b is None else rule(a, b)

    return apply


@_binary
def _plus(a: Bounds, b: Bounds) -> Bounds:
    if a.constant or b.constant:
        varying, shift = (b, a.low) if a.constant else (a, b.low)
        return replace(varying, low=varying.low + shift, high=varying.high + shift)
    return Bounds(a.low + b.low, a.high + b.high, math.gcd(a.step, b.step))


@_binary
def _times(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    if not (a.constant or b.constant):
        return Bounds(min(corners), max(corners))
    varying, factor = (b, a.low) if a.constant else (a, b.low)
    if factor == 0:
        return constant(0)
    return Bounds(
        min(corners), max(corners), varying.step * abs(factor), varying.attained, varying.ordered and factor > 0
    )


def _add(left: Any, right: Any, alpha: Any = 1) -> Result:
    return _plus(left, Operand(_times(right, alpha), ()))


def _subtract(left: Any, right: Any, alpha: Any = 1) -> Result:
    return _add(left, right, -alpha)


@_binary
def _floor_divide(a: Bounds, b: Bounds) -> Result:
    if b.low <= 0:
        return None
    corners = [x // y for x in (a.low, a.high) for y in (b.low, b.high)]
    return Bounds(min(corners), max(corners), attained=a.attained and b.constant and a.step <= b.low)


def _divide(left: Any, right: Any, rounding_mode: str | None = None) -> Result:
    return _floor_divide(left, right) if rounding_mode == "floor" or (rounding_mode and _never_negative(left)) else None


def _never_negative(value: Any) -> bool:
    bounds = _of(value)
    return bounds is not None and bounds.low >= 0


def _remainder(left: Any, right: Any) -> Result:
    a, b = _of(left), _of(right)
    if b is None or b.low <= 0:
        return None
    if a is not None and b.constant and a.low // b.low == a.high // b.low:
        return replace(a, low=a.low % b.low, high=a.high % b.low)
    every_residue = a is not None and a.attained and b.constant and a.step == 1 and a.high - a.low + 1 >= b.low
    return Bounds(0, b.high - 1, attained=every_residue)


def _shift(rule: Callable[..., Result]) -> Callable[..., Result]:
    return lambda value, bits: rule(value, 1 << bits) if isinstance(bits, int) and 0 <= bits < 64 else None


def _and(left: Any, right: Any) -> Result:
    a, b = _of(left), _of(right)
    if a is not None and b is not None and a.constant and b.constant:
        return constant(a.low & b.low)
    limits = [part.high for part in (a, b) if part is not None and part.low >= 0]
    return Bounds(0, min(limits)) if limits else None


@_binary
def _or(a: Bounds, b: Bounds) -> Result:
    return constant(a.low | b.low) if a.constant and b.constant else None


def _clamp(value: Any, min: Any = None, max: Any = None) -> Result:
    bounds = _of(value) or Bounds(-(2**63), 2**63 - 1)
    for limit, pick in ((min, _larger), (max, _smaller)):
        if limit is not None:
            edge = _of(limit)
            if edge is None:
                return None
            attained = bounds.attained and bounds.step == 1 and edge.constant
            bounds = Bounds(pick(bounds.low, edge.low), pick(bounds.high, edge.high), attained=attained)
    return bounds


_larger, _smaller = max, min


def _absolute(value: Operand) -> Result:
    bounds = value.bounds
    if bounds is None or bounds.low >= 0:
        return bounds
    return Bounds(max(0, -bounds.high), max(-bounds.low, bounds.high), attained=bounds.attained and bounds.step == 1)


def _order(compare: Callable[[int, int], bool]) -> Callable[..., Result]:
    def rule(a: Bounds, b: Bounds) -> Result:
        answers = {compare(a.low, b.high), compare(a.high, b.low)}
        return constant(int(answers.pop())) if len(answers) == 1 else BOOLEAN

    return _binary(rule)


def _equality(when_equal: bool) -> Callable[..., Result]:
    def rule(a: Bounds, b: Bounds) -> Result:
        if a.high < b.low or b.high < a.low:
            return constant(int(not when_equal))
        return constant(int(when_equal)) if a.constant and b.constant else BOOLEAN

    return _binary(rule)


def _truth(value: Operand, *_: Any, **__: Any) -> Result:
    return _equality(False)(value, 0) if value.length(None) else None


def _where(condition: Operand, yes: Any, no: Any) -> Result:
    if condition.bounds is not None and condition.bounds.constant:
        chosen = _of(yes if condition.bounds.low else no)
        return chosen and chosen.shuffled()
    return hull(_of(yes), _of(no))


def _same(value: Operand, *_: Any, **__: Any) -> Result:
    return value.bounds


def _moved(value: Operand, *_: Any, **__: Any) -> Result:
    return value.bounds and value.bounds.shuffled()


def _selected(value: Operand, *_: Any, **__: Any) -> Result:
    """Sorted or repeated elements depend on each other, so the range is no longer tight."""
    return value.bounds and value.bounds.loosened()


def _positions(value: Operand, dim: int | None) -> Bounds:
    return Bounds(0, max(value.length(dim) - 1, 0), attained=value.arbitrary)


def _sort(value: Operand, dim: int = -1, *_: Any, **__: Any) -> tuple[Result, Result]:
    drawn = value.bounds is not None and value.bounds.attained and not value.bounds.constant
    positions = Bounds(0, max(value.length(dim) - 1, 0), attained=value.arbitrary or drawn)
    return _selected(value), replace(positions, distinct=len(value.shape) == 1)


def _extreme(value: Operand, dim: Any = None, keepdim: bool = False) -> tuple[Result, Result]:
    return _selected(value), _positions(value, dim)


def _sum(value: Operand, dim: Any = None, *_: Any, **__: Any) -> Result:
    total = _times(value, value.length(dim))
    return total and value.bounds and Bounds(total.low, total.high, value.bounds.step, total.constant)


def _cumulative_sum(value: Operand, dim: int, **_: Any) -> Result:
    bounds, length = value.bounds, value.length(dim)
    if bounds is not None and bounds.constant and bounds.low > 0 and length == value.length(None):
        return Bounds(bounds.low, bounds.low * length, bounds.low, ordered=True)
    total = hull(bounds, _times(value, length))
    return total and Bounds(total.low, total.high)


def _arange(*limits: Any, **_: Any) -> Result:
    if not all(isinstance(limit, int) for limit in limits):
        return None
    # A `range` would need a size that stands for many as a plain number.
    first, end, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    count = -((first - end) // step)
    last = first + (count - 1) * step
    return Bounds(min(first, last), max(first, last), abs(step), ordered=step > 0) if count > 0 else None


def _uniform(*arguments: Any, **_: Any) -> Result:
    """`randint` and its relatives take `high`, or `low` and `high`, beside a size or a tensor."""
    limits = [argument for argument in arguments if isinstance(argument, int)]
    if not limits or arguments[-1] is None:
        return None
    return Bounds(limits[0] if len(limits) == 2 else 0, limits[-1] - 1, attained=True)


def _scattered(target: Operand, source: Any, accumulates: Any) -> Result:
    return None if accumulates else hull(_of(target), _of(source))


def _scatter_add(target: Operand, dim: int, index: Operand, source: Operand, alpha: Any = 1) -> Result:
    most = hull(constant(0), _times(source, index.length(None) * alpha))
    return most and _plus(target, Operand(Bounds(most.low, most.high), ()))


_RULES_BY_NAMES: dict[str, Callable[..., Any]] = {
    "zeros zeros_like new_zeros zero": lambda *_, **__: constant(0),
    "ones ones_like new_ones": lambda *_, **__: constant(1),
    "full full_like fill": lambda _, value, **__: (bounds := _of(value)) and bounds.loosened(),
    "new_full": lambda _, size, value, **__: _of(value),
    "scalar_tensor": lambda value, **_: _of(value),
    "arange": _arange,
    "randint randint_like random": _uniform,
    "randperm": lambda n, **_: Bounds(0, max(n - 1, 0), attained=True, distinct=True),
    "multinomial": lambda weights, *_, **__: _positions(weights, -1),
    "_to_copy clone lift_fresh_copy": _same,
    "copy": lambda _, source, *__: _of(source),
    "flip roll": _moved,
    "index index_select gather take masked_select repeat amax amin _unique2 unique_consecutive": _selected,
    "embedding cummax cummin median": _selected,
    "cat stack": lambda parts, *_: hull(*(part.bounds for part in parts if part.length(None))),
    "constant_pad_nd": lambda value, pad, fill=0: hull(value.bounds, _of(fill)),
    "tril triu": lambda value, *_: hull(value.bounds, constant(0)),
    "add": _add,
    "sub": _subtract,
    "rsub": lambda left, right, alpha=1: _subtract(right, left, alpha),
    "neg": lambda value: _times(value, -1),
    "abs": _absolute,
    "mul": _times,
    "floor_divide": _floor_divide,
    "div": _divide,
    "remainder": _remainder,
    "fmod": lambda left, right: _remainder(left, right) if _never_negative(left) else None,
    "__lshift__ __ilshift__ bitwise_left_shift": _shift(_times),
    "__rshift__ __irshift__ bitwise_right_shift": _shift(_floor_divide),
    "bitwise_and": _and,
    "bitwise_or": _or,
    "clamp clamp_min maximum": _clamp,
    "clamp_max minimum": lambda value, limit: _clamp(value, None, limit),
    "lt": _order(operator.lt),
    "le": _order(operator.le),
    "gt": _order(operator.gt),
    "ge": _order(operator.ge),
    "eq": _equality(True),
    "ne": _equality(False),
    "logical_not": lambda value: _equality(True)(value, 0),
    "all any": _truth,
    "where": _where,
    "masked_fill": lambda value, mask, fill: _where(mask, fill, value),
    "sum": _sum,
    "cumsum": _cumulative_sum,
    "max min": _extreme,
    "argmax argmin": lambda value, dim=None, *_: _positions(value, dim),
    "sort": _sort,
    "topk": lambda value, k, dim=-1, *_: (_selected(value), _positions(value, dim)),
    "nonzero": lambda value: Bounds(0, max(value.shape, default=1) - 1),
    "bincount histc": lambda value, *_, **__: Bounds(0, value.length(None)),
    "repeat_interleave": lambda repeats, **_: Bounds(0, max(repeats.length(None) - 1, 0)),
    "searchsorted": lambda edges, *_, **__: Bounds(0, edges.length(-1)),
    "bucketize": lambda _, edges, **__: Bounds(0, edges.length(-1)),
    "index_put": lambda target, indices, source, accumulate=False: _scattered(target, source, accumulate),
    "scatter index_copy index_fill": lambda target, dim, index, source, reduce=None: _scattered(target, source, reduce),
    "scatter_add index_add": _scatter_add,
}
RULES = {name: rule for names, rule in _RULES_BY_NAMES.items() for name in names.split()}
