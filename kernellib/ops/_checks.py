"""Argument checks that every family shares. Each error names the argument, its value, and what would work."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

HALF_TYPES = (torch.bfloat16, torch.float16)
FLOAT_TYPES = (*HALF_TYPES, torch.float32)
INDEX_TYPES = (torch.int32, torch.int64)
MAX_GRID_X = 2**31 - 1


def is_whole(value: object) -> bool:
    """Whether this is an integer. NumPy's integers are accepted, and booleans are not."""
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} is {'None' if value is None else f'a {type(value).__name__}'}; expected a tensor")


class TensorChecks:
    """Checks one call's tensors against each other. The first tensor to have a named dimension sets its size."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self._first: tuple[str, torch.device] | None = None

    def require(self, name: str, tensor: Any, dimensions: str, dtypes: Sequence[torch.dtype]) -> None:
        """`dimensions` names each one, as in "B T H K"."""
        check_is_tensor(name, tensor)
        self._first = self._first or (name, tensor.device)
        first_name, device = self._first
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}; expected {device}, where {first_name} is")
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} has dtype {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
        labels = dimensions.split()
        found = dict(zip(labels, tensor.shape, strict=False))
        if tensor.ndim != len(labels) or any(self.sizes.get(label, size) != size for label, size in found.items()):
            wanted = ", ".join(f"{label}={self.sizes[label]}" if label in self.sizes else label for label in labels)
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{wanted}]")
        self.sizes |= found

    def allow(self, name: str, tensor: Tensor | None, dimensions: str, dtypes: Sequence[torch.dtype]) -> None:
        if tensor is not None:
            self.require(name, tensor, dimensions, dtypes)


def check_last_stride(name: str, tensor: Tensor) -> None:
    if tensor.numel() and tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
        raise ValueError(f"{name} has strides {list(tensor.stride())}; expected a last stride of 1")


def check_writable(name: str, tensor: Tensor) -> None:
    """Refuse a view in which two elements may share memory, as after `expand`: writes to it would race."""
    if not tensor.numel():
        return
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            raise ValueError(
                f"{name} is written, but its elements overlap (shape {list(tensor.shape)}, strides "
                f"{list(tensor.stride())}); expected each stride to step over all the smaller ones"
            )
        span += (size - 1) * stride


def check_grid(name: str, programs: int) -> None:
    if programs > MAX_GRID_X:
        raise ValueError(f"{name} needs {programs:,} programs; a launch holds {MAX_GRID_X:,}, so split the batch")


def check_indices_below(name: str, indices: Tensor, end: int, unit: str) -> None:
    """This reads the tensor, so call it only under `kernellib.checked()`. Negative entries are padding, and pass."""
    past_end = (indices >= end).nonzero()
    if len(past_end):
        position = past_end[0].tolist()
        raise ValueError(
            f"{name}{position} is {indices[tuple(position)].item()}; "
            f"expected one of the {end} {unit}, or a negative number for padding"
        )
