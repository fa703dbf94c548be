"""At which index does an offset stop fitting its integer type? Plain arithmetic, for any strided layout."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

__all__ = ["Limit", "index_limit", "wrap"]


@dataclass(frozen=True)
class Limit:
    # The first index along the axis that has any element whose offset does not fit.
    first_failing: int
    # The same, counting only the offset at which the index starts.
    first_failing_start: int
    # The coordinates, on every axis, of the first element that fails.
    element: tuple[int, ...]
    # The size of the smallest tensor that has index `first_failing`, in units of 10**9 bytes.
    gigabytes: float
    # The last element of index i has the offset `i * stride + reach`, which has to fit `index_type`.
    stride: int
    reach: int
    itemsize: int
    index_type: str


def index_limit(
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
    *,
    itemsize: int,
    index_type: object = "int32",
    axis: int = 0,
) -> Limit | None:
    """Let `axis` grow, whatever its size in `shape`, until an offset overflows. None if that never happens.

    Strides count elements, stay fixed, and are packed by default. For a kernel that computes byte offsets,
    pass strides in bytes and `itemsize=1`. `index_type` is a name such as "int32", or a torch or Triton type.
    """
    shape = _counts("shape", shape)
    packed = strides is None
    strides = [math.prod(shape[n + 1 :]) for n in range(len(shape))] if strides is None else _counts("strides", strides)
    if len(strides) != len(shape):
        raise ValueError(f"strides is {strides}; expected one for each of the {len(shape)} dimensions of the shape")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis is {axis}; expected one of the {len(shape)} dimensions of the shape")
    if itemsize < 1:
        raise ValueError(f"itemsize is {itemsize}; expected the bytes in an element, at least 1")
    axis %= len(shape)
    if packed and math.prod(shape[:axis]) > 1:
        raise ValueError(
            f"the strides before axis {axis} of a packed tensor grow with it; put that axis first in the shape, "
            "which gives the size at which the tensor overflows, or pass strides that stay fixed"
        )
    largest = _value_range(index_type)[-1]
    others = [n for n in range(len(shape)) if n != axis]
    if any(shape[n] == 0 for n in others):
        return None
    reach = sum((shape[n] - 1) * strides[n] for n in others)
    if strides[axis] == 0:
        if reach > largest:
            raise ValueError(f"axis {axis} has stride 0, and the other axes overflow by themselves; choose one of them")
        return None

    first_failing = _steps_to_pass(largest - reach, strides[axis])
    element = {axis: first_failing}
    room, later_reach = largest - first_failing * strides[axis], reach
    for n in others:
        later_reach -= (shape[n] - 1) * strides[n]
        element[n] = _steps_to_pass(room - later_reach, strides[n])
        room -= element[n] * strides[n]
    elements = first_failing * strides[axis] + max(strides[axis], reach + 1)
    return Limit(
        first_failing=first_failing,
        first_failing_start=_steps_to_pass(largest, strides[axis]),
        element=tuple(element[n] for n in range(len(shape))),
        gigabytes=elements * itemsize / 1e9,
        stride=strides[axis],
        reach=reach,
        itemsize=itemsize,
        index_type=str(index_type).removeprefix("torch."),
    )


def wrap(value: int, index_type: object = "int32") -> int:
    """What a register of that type holds in place of `value`."""
    values = _value_range(index_type)
    return (operator.index(value) - values.start) % (values.stop - values.start) + values.start


def _steps_to_pass(room: int, stride: int) -> int:
    return 0 if room < 0 else room // stride + 1


def _value_range(index_type: object) -> range:
    match = re.fullmatch(r"(?:torch\.)?(u?)int(8|16|32|64)", str(index_type))
    if not match:
        raise ValueError(f"index_type is {index_type!r}; expected int8, int16, int32, int64 or an unsigned one")
    bits = int(match[2])
    return range(2**bits) if match[1] else range(-(2 ** (bits - 1)), 2 ** (bits - 1))


def _counts(name: str, values: Sequence[int]) -> list[int]:
    counts = [operator.index(value) for value in values]
    if any(count < 0 for count in counts):
        raise ValueError(f"{name} is {counts}; expected no negative number")
    return counts
