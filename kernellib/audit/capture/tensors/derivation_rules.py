"""How the elements of an operator's result follow from those of its operands, in exact arithmetic.

A rule takes the result's shape and the operator's arguments, each tensor replaced by an `Elements`. It gives None for
a form that it does not cover.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kernellib.audit.capture.tensors import layouts
from kernellib.audit.capture.tensors.layouts import apply, at, coordinate, difference, number
from kernellib.audit.model.derivations import Derivation

Shape = tuple[int, ...]
Result = Derivation | None


@dataclass(frozen=True)
class Elements:
    values: Derivation
    shape: Shape
    low: int
    high: int
    is_mask: bool = False


Operand = Elements | int


def _low(operand: Operand) -> int:
    return operand.low if isinstance(operand, Elements) else operand


def _spread(operand: Operand, shape: Sequence[int]) -> Derivation:
    if isinstance(operand, Elements):
        return layouts.broadcast(operand.values, operand.shape, shape)
    return number(int(operand))


def _elementwise(rule: Callable[..., Result]) -> Callable[..., Result]:
    def spread(shape: Shape, *operands: Any, **options: Any) -> Result:
        return rule(*(None if it is None else _spread(it, shape) for it in operands), **options)

    return spread


def _not(value: Derivation) -> Derivation:
    return apply("eq", value)


def truth(value: Derivation) -> Derivation:
    return _not(_not(value))


def _at_least(left: Derivation, right: Derivation) -> Derivation:
    return apply("ge", difference(left, right))


def _divide(shape: Shape, left: Operand, right: Operand, rounding_mode: str | None = "floor") -> Result:
    rounds_down = rounding_mode == "floor" or (rounding_mode == "trunc" and _low(left) >= 0)
    return apply("div", _spread(left, shape), _spread(right, shape)) if rounds_down and _low(right) > 0 else None


def _remainder(shape: Shape, left: Operand, right: Operand) -> Result:
    return apply("mod", _spread(left, shape), _spread(right, shape)) if _low(right) > 0 else None


def _shift(op: Any) -> Callable[..., Result]:
    def rule(shape: Shape, value: Operand, bits: Operand) -> Result:
        return apply(op, _spread(value, shape), 1 << bits) if isinstance(bits, int) and 0 <= bits < 63 else None

    return rule


def _on_masks(rule: Callable[..., Result]) -> Callable[..., Result]:
    def apply_to_masks(shape: Shape, *operands: Operand) -> Result:
        are_masks = all(it.is_mask if isinstance(it, Elements) else isinstance(it, bool) for it in operands)
        return rule(shape, *operands) if are_masks else None

    return apply_to_masks


_both = _elementwise(lambda left, right: apply("select", left, truth(right), 0))
_either = _elementwise(lambda left, right: apply("select", left, 1, truth(right)))
_one_of = _elementwise(lambda left, right: apply("select", left, _not(right), truth(right)))


def _and(shape: Shape, left: Operand, right: Operand) -> Result:
    if type(right) is int and right >= 0 and (right + 1).bit_count() == 1:
        return _remainder(shape, left, right + 1)
    return _on_masks(_both)(shape, left, right)


def _clamp(shape: Shape, value: Operand, min: Operand | None = None, max: Operand | None = None) -> Result:
    result = _spread(value, shape)
    result = result if min is None else apply("max", result, _spread(min, shape))
    return result if max is None else apply("min", result, _spread(max, shape))


def _concatenate(shape: Shape, parts: Sequence[Elements], dim: int = 0) -> Result:
    sized = [(part.values, part.shape[dim]) for part in parts if math.prod(part.shape)]
    return layouts.concatenated(sized, shape, dim % len(shape))


def _stack(shape: Shape, parts: Sequence[Elements], dim: int = 0) -> Result:
    return layouts.concatenated([(part.values, 1) for part in parts], shape, dim % len(shape))


def _narrowed(values: Derivation, shape: Sequence[int], axis: int, start: int, size: int) -> Derivation:
    strides = layouts.dense_strides(shape)
    return layouts.viewed(values, start * strides[axis], [*shape[:axis], size, *shape[axis + 1 :]], strides)


def _pad(_: Shape, operand: Elements, pad: Sequence[int], value: int = 0) -> Result:
    """A negative width cuts elements off."""
    values, shape = operand.values, list(operand.shape)
    for axis, before, after in zip(reversed(range(len(shape))), pad[::2], pad[1::2], strict=False):
        n_kept = shape[axis] + min(before, 0) + min(after, 0)
        kept = _narrowed(values, shape, axis, max(-before, 0), n_kept)
        shape[axis] += before + after
        parts = [(number(int(value)), max(before, 0)), (kept, n_kept), (number(int(value)), max(after, 0))]
        values = layouts.concatenated(parts, shape, axis)
    return values


def _roll(shape: Shape, operand: Elements, shifts: Sequence[int], dims: Sequence[int] = ()) -> Result:
    values, sizes = operand.values, shape if dims else (math.prod(shape),)
    for shift, dim in zip(shifts, dims or (0,), strict=True):
        axis = dim % len(sizes)
        n_moved = shift % sizes[axis]
        runs = ((sizes[axis] - n_moved, n_moved), (0, sizes[axis] - n_moved))
        parts = [(_narrowed(values, sizes, axis, start, size), size) for start, size in runs if size]
        values = layouts.concatenated(parts, sizes, axis)
    return values


def _picked(operand: Elements, coordinates: Sequence[Derivation]) -> Derivation:
    index = number(0)
    for along, stride in zip(coordinates, layouts.dense_strides(operand.shape), strict=True):
        index = apply("add", apply("mul", along, stride), index)
    return at(operand.values, index)


def _coordinates(shape: Shape) -> list[Derivation]:
    return [coordinate(shape, axis) if size > 1 else number(0) for axis, size in enumerate(shape)]


def _flip(shape: Shape, operand: Elements, dims: Sequence[int]) -> Result:
    coordinates = _coordinates(shape)
    for dim in dims if shape else ():
        coordinates[dim] = difference(shape[dim] - 1, coordinates[dim])
    return _picked(operand, coordinates)


def _repeat(shape: Shape, operand: Elements, _: Sequence[int]) -> Result:
    own = _coordinates(shape)[len(shape) - len(operand.shape) :]
    return _picked(operand, [apply("mod", along, size) for along, size in zip(own, operand.shape, strict=True)])


def _gather(shape: Shape, operand: Elements, dim: int, index: Elements, sparse_grad: bool = False) -> Result:
    """An index outside the tensor stops torch's own kernel, so the rules that look up take only those inside."""
    if not shape or len(shape) != len(operand.shape) or not 0 <= index.low <= index.high < operand.shape[dim]:
        return None
    coordinates = _coordinates(shape)
    coordinates[dim] = index.values
    return _picked(operand, coordinates)


def _index_select(shape: Shape, operand: Elements, dim: int, index: Elements) -> Result:
    if not shape:
        return None
    along = at(index.values, _coordinates(shape)[dim])
    return _gather(shape, operand, dim, Elements(along, shape, index.low, index.high))


def _index(shape: Shape, operand: Elements, indices: Sequence[Elements | None]) -> Result:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if not axes or axes != list(range(axes[0], axes[-1] + 1)):
        return None
    own, end = _coordinates(shape), len(shape) - (len(operand.shape) - 1 - axes[-1])
    picked = []
    for index, size in zip(indices, operand.shape, strict=False):
        if index is not None:
            if index.is_mask or not -size <= index.low <= index.high < size:
                return None
            along = layouts.broadcast(index.values, (*index.shape, *[1] * (len(shape) - end)), shape)
            picked.append(apply("mod", along, size) if index.low < 0 else along)
    return _picked(operand, [*own[: axes[0]], *picked, *own[end:]])


def _index_put(
    shape: Shape, target: Elements, indices: Sequence[Elements | None], source: Elements, accumulate: bool = False
) -> Result:
    """One value, stored under a mask or at a few known places."""
    index = indices[0]
    if accumulate or len(indices) > 1 or index is None or math.prod(source.shape) != 1:
        return None
    if index.is_mask:
        chosen = layouts.broadcast(index.values, (*index.shape, *[1] * (len(shape) - len(index.shape))), shape)
    elif math.prod(index.shape) <= _MOST_PLACES and -shape[0] <= index.low <= index.high < shape[0]:
        chosen = number(0)
        for entry in range(math.prod(index.shape)):
            row = apply("mod", at(index.values, number(entry)), shape[0])
            chosen = apply("select", difference(_coordinates(shape)[0], row), chosen, 1)
    else:
        return None
    return apply("select", chosen, at(source.values, number(0)), target.values)


_MOST_PLACES = 8


def _sums_of_rows(operand: Elements, axes: Sequence[int]) -> tuple[Derivation, list[int], int]:
    """The running sum with these axes moved to the end, the order of the axes then, and the length of a row."""
    order = [*(axis for axis in range(len(operand.shape)) if axis not in axes), *axes]
    values = layouts.permuted(operand.values, operand.shape, order)
    return layouts.sum_before(values, math.prod(operand.shape)), order, math.prod(operand.shape[it] for it in axes)


def _cumulative_sum(shape: Shape, operand: Elements, dim: int, dtype: Any = None) -> Result:
    sums, order, width = _sums_of_rows(operand, [dim % len(shape)] if shape else [])
    result = layouts.shifted(sums, 1)
    if width < math.prod(shape):
        result = difference(result, at(sums, apply("mul", apply("div", layouts.POSITION, width), width)))
    return layouts.permuted(result, [shape[axis] for axis in order], [order.index(it) for it in range(len(shape))])


def _sum(shape: Shape, operand: Elements, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Result:
    n_axes = len(operand.shape)
    sums, _, width = _sums_of_rows(operand, sorted(it % n_axes for it in dim) if dim and n_axes else range(n_axes))
    start = apply("mul", layouts.POSITION, width) if math.prod(shape) > 1 else number(0)
    return difference(at(sums, apply("add", start, width)), at(sums, start))


def _subtract(left: Derivation, right: Derivation, scale: Derivation | None = None, alpha: int = 1) -> Result:
    return difference(left, apply("mul", right, scale or alpha))


# The result of these may not fit its type.
ARITHMETIC: dict[str, Callable[..., Result]] = {
    "add": _elementwise(
        lambda left, right, scale=None, alpha=1: apply("add", left, apply("mul", right, scale or alpha))
    ),
    "sub": _elementwise(_subtract),
    "rsub": _elementwise(lambda left, right, *scale, **alpha: _subtract(right, left, *scale, **alpha)),
    "neg": _elementwise(lambda value: apply("mul", value, -1)),
    "abs": _elementwise(lambda value: apply("max", value, apply("mul", value, -1))),
    "mul": _elementwise(lambda left, right: apply("mul", left, right)),
    **dict.fromkeys(("__lshift__", "__ilshift__", "bitwise_left_shift"), _shift("mul")),
    "sum": _sum,
    "cumsum": _cumulative_sum,
}
# These give their operand as the result's type.
CASTS: dict[str, Callable[..., Result]] = {
    **dict.fromkeys(("_to_copy", "clone", "lift_fresh_copy"), lambda shape, value, **_: value.values),
    **dict.fromkeys(("copy", "fill"), lambda shape, _, source, *__: _spread(source, shape)),
}
_BY_NAMES: dict[str, Callable[..., Result]] = {
    "floor_divide": _divide,
    "div": lambda shape, left, right, rounding_mode=None: _divide(shape, left, right, rounding_mode),
    "remainder": _remainder,
    "fmod": lambda shape, left, right: _remainder(shape, left, right) if _low(left) >= 0 else None,
    "__rshift__ __irshift__ bitwise_right_shift": _shift("div"),
    "clamp clamp_min maximum": _clamp,
    "clamp_max minimum": lambda shape, value, limit: _clamp(shape, value, None, limit),
    "ge": _elementwise(_at_least),
    "le": _elementwise(lambda left, right: _at_least(right, left)),
    "lt": _elementwise(lambda left, right: _not(_at_least(left, right))),
    "gt": _elementwise(lambda left, right: _not(_at_least(right, left))),
    "eq": _elementwise(lambda left, right: _not(difference(left, right))),
    "ne": _elementwise(lambda left, right: truth(difference(left, right))),
    "logical_not": _elementwise(_not),
    "logical_and": _both,
    "logical_or": _either,
    "logical_xor": _one_of,
    "bitwise_not": _on_masks(_elementwise(_not)),
    "bitwise_and": _and,
    "bitwise_or": _on_masks(_either),
    "bitwise_xor": _on_masks(_one_of),
    "where": _elementwise(lambda mask, yes, no: apply("select", mask, yes, no)),
    "masked_fill": _elementwise(lambda value, mask, fill: apply("select", mask, fill, value)),
    "cat": _concatenate,
    "stack": _stack,
    "constant_pad_nd": _pad,
    "roll": _roll,
    "flip": _flip,
    "repeat": _repeat,
    "gather": _gather,
    "index_select": _index_select,
    "index": _index,
    "index_put": _index_put,
}
RULES = ARITHMETIC | CASTS | {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}
