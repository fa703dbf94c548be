"""Tells whether a call's tensors have the shapes, strides, dtypes and devices of those that a plan was made for."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor


class Guard(Protocol):
    def check(self, *tensors: Tensor) -> bool: ...


class PythonGuard:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._layouts = _layouts(tensors)

    def check(self, *tensors: Tensor) -> bool:
        return _layouts(tensors) == self._layouts


def _layouts(tensors: Sequence[Tensor]) -> list[tuple[object, ...]]:
    return [(type(it), it.shape, it.stride(), it.dtype, it.device, it.requires_grad) for it in tensors]


def guard_layouts(tensors: Sequence[Tensor]) -> Guard:
    """torch.compile's guard compares in C++, five times faster than Python. But it is private, and may change."""
    sizes: list[Any] = [list(tensor.shape) for tensor in tensors]
    strides: list[Any] = [list(tensor.stride()) for tensor in tensors]
    try:
        guard: Any = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        )
        if guard.check(*tensors):
            return guard
    except (AttributeError, TypeError):
        pass
    return PythonGuard(tensors)
