"""Builds a tensor from a list with a varying size, as in `torch.tensor([0, n])` or `torch.tensor([n] * batch)`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernellib.audit.capture import patches
from kernellib.audit.model.ranges.varying import Varying, polynomial_of


def install() -> None:
    for name in ("tensor", "as_tensor"):
        patches.wrap(torch, name, _from_list)


def _from_list(real: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Equal steps make a range, which the auditor can keep for any size. Other lists need plain numbers."""
    data: Sequence[Any] = args[0] if len(args) == 1 and type(args[0]) in (list, tuple) else ()
    is_varying = any(isinstance(it, Varying) for it in data) and all(isinstance(it, int) for it in data)
    is_on_device = is_varying and torch.device(kwargs.get("device") or "cpu").type != "cpu"
    if not is_on_device or kwargs.keys() - {"device", "dtype"}:
        return real(*args, **kwargs)
    step = data[1] - data[0] if len(data) > 1 else 0
    if any(polynomial_of(it) != polynomial_of(data[0] + place * step) for place, it in enumerate(data)):
        return real(*args, **kwargs)
    steps = torch.arange(len(data), device=kwargs["device"]) * step
    return (steps + data[0]).to(kwargs.get("dtype") or torch.int64)
