"""Builds derivations that move elements about: views, concatenations, writes to a part, and running sums.

Positions count the elements of a view in row-major order. Runs of consecutive elements stay `joined` and `shift`,
since a running sum can be taken through those, and so keeps the exact number of lengths that it has added.
"""

import math
from collections.abc import Sequence

import numpy as np

from kernellib.audit.model.derivations import Derivation, Operation, draws_in

POSITION = Derivation("position")


def number(value: int) -> Derivation:
    return Derivation("number", data=value)


def listed(values: np.ndarray) -> Derivation:
    values = values.astype("<i8").ravel()
    first, steps = int(values[0]), np.diff(values)
    if not steps.any():
        return number(first)
    if (steps == steps[0]).all() and first + int(steps[0]) * len(steps) == int(values[-1]):
        return apply("add", apply("mul", POSITION, int(steps[0])), first)
    return Derivation("listed", data=values.tobytes())


def apply(op: Operation, *operands: Derivation | int) -> Derivation:
    args = tuple(number(it) if isinstance(it, int) else it for it in operands)
    if (op, args[-1]) in (("add", number(0)), ("mul", number(1)), ("div", number(1))):
        return args[0]
    varying = [it for it in args if it.op != "number"]
    if varying and all(it.op == "joined" and it.data == varying[0].data for it in varying):
        first, second = (apply(op, *(it.args[side] if it.op == "joined" else it for it in args)) for side in (0, 1))
        return joined(first, varying[0].data, second)
    return Derivation(op, args)


def joined(first: Derivation, n_first: int, second: Derivation) -> Derivation:
    return Derivation("joined", (trimmed(first, n_first), second), n_first) if n_first else second


def trimmed(values: Derivation, length: int) -> Derivation:
    """The same in the first `length` positions."""
    if values.op != "joined":
        return values
    first, second = values.args
    return (
        trimmed(first, length)
        if length <= values.data
        else joined(first, values.data, trimmed(second, length - values.data))
    )


def shifted(values: Derivation, distance: int) -> Derivation:
    """The distance must not be negative."""
    if distance == 0 or values.op == "number":
        return values
    if values.op == "shift":
        return shifted(values.args[0], values.data + distance)
    if values.op != "joined":
        return Derivation("shift", (values,), distance)
    first, second = values.args
    if distance >= values.data:
        return shifted(second, distance - values.data)
    return joined(shifted(first, distance), values.data - distance, second)


def at(values: Derivation, index: Derivation) -> Derivation:
    return values if index == POSITION or values.op == "number" else Derivation("at", (values, index))


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def coordinate(shape: Sequence[int], axis: int) -> Derivation:
    index = apply("div", POSITION, math.prod(shape[axis + 1 :]))
    return apply("mod", index, shape[axis]) if math.prod(shape[:axis]) > 1 else index


def place(shape: Sequence[int], strides: Sequence[int]) -> Derivation:
    """How far each element of a view lies from its first."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size > 1:
            continues = axes and axes[-1][1] == size * stride
            axes.append((axes.pop()[0] * size if continues else size, stride))
    sizes, total = [size for size, _ in axes], number(0)
    for axis, (_, stride) in enumerate(axes):
        if stride:
            total = apply("add", apply("mul", coordinate(sizes, axis), stride), total)
    return total


def viewed(values: Derivation, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Derivation:
    reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return at(trimmed(shifted(values, offset), reach), place(shape, strides))


def broadcast(values: Derivation, shape: Sequence[int], wanted: Sequence[int]) -> Derivation:
    strides = [stride * (size > 1) for size, stride in zip(shape, dense_strides(shape), strict=True)]
    return viewed(values, 0, wanted, [0] * (len(wanted) - len(shape)) + strides)


def permuted(values: Derivation, shape: Sequence[int], order: Sequence[int]) -> Derivation:
    strides = dense_strides(shape)
    return viewed(values, 0, [shape[axis] for axis in order], [strides[axis] for axis in order])


def concatenated(parts: Sequence[tuple[Derivation, int]], shape: Sequence[int], axis: int) -> Derivation:
    """Each part comes with its size along the axis. `shape` is that of the result."""
    others = [other for other in range(len(shape)) if other != axis]
    rest, result = math.prod(shape[other] for other in others), None
    for values, size in reversed([part for part in parts if part[1]]):
        values = permuted(values, [*shape[:axis], size, *shape[axis + 1 :]], [axis, *others])
        result = values if result is None else joined(values, size * rest, result)
    assert result is not None
    moved = [shape[axis], *(shape[other] for other in others)]
    return permuted(result, moved, [*range(1, axis + 1), 0, *range(axis + 1, len(shape))])


def overwritten(
    old: Derivation, length: int, new: Derivation, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> Derivation:
    """A storage of `length` elements, after `new` was written to a view whose elements do not overlap."""
    if place(shape, strides) == POSITION or math.prod(shape) == 1:
        end = offset + math.prod(shape)
        return joined(old, offset, joined(new, end - offset, shifted(old, end)) if end < length else new)
    rest, index = apply("add", POSITION, -offset), number(0)
    inside = apply("ge", rest)
    for stride, size, weight in sorted(zip(strides, shape, dense_strides(shape), strict=True), reverse=True):
        if size > 1:
            steps, rest = apply("div", rest, stride), apply("mod", rest, stride)
            inside = apply("select", apply("ge", apply("add", steps, -size)), 0, inside)
            index = apply("add", apply("mul", steps, weight), index)
    if math.prod(shape) == length:
        return at(new, index)
    return apply("select", apply("select", inside, apply("eq", rest), 0), at(new, index), old)


def sum_before(values: Derivation, length: int) -> Derivation:
    """At each position up to `length`, the sum of the values before it."""
    if values.op == "number":
        return apply("mul", POSITION, values)
    if values.op == "add":
        return apply("add", *(sum_before(argument, length) for argument in values.args))
    if values.op == "mul" and values.args[1].op == "number":
        return apply("mul", sum_before(values.args[0], length), values.args[1])
    if values.op == "shift":
        sums = sum_before(values.args[0], length + values.data)
        return difference(shifted(sums, values.data), at(sums, number(values.data)))
    if values.op == "joined" and values.data < length:
        first, second = sum_before(values.args[0], values.data), sum_before(values.args[1], length - values.data)
        return joined(first, values.data, apply("add", second, at(first, number(values.data))))
    # Sums of a part of a draw and of all of it are then one function.
    return Derivation("sum", (values,), max([length, *(draw.length for draw in draws_in([values]))]))


def difference(left: Derivation | int, right: Derivation | int) -> Derivation:
    return apply("add", left, -right if isinstance(right, int) else apply("mul", right, -1))
