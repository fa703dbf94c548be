"""What the cases share. No address depends on a float's value, so floats stay uninitialised."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def data(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda")


def leaf(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """An input or a weight that gets a gradient."""
    return data(*shape, dtype=dtype).requires_grad_()


def indices(end: int, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """Stands for every value below `end`."""
    return torch.randint(end, shape, dtype=dtype, device="cuda")


def integers(*values: int) -> torch.Tensor:
    """Exact lengths or offsets."""
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def backward(result: Any) -> None:
    """Run the backward pass from every output that has one."""
    outputs = [output for output in tree_leaves(result) if isinstance(output, torch.Tensor) and output.requires_grad]
    # Wrappers read a loss's gradient, to skip a kernel if it is 1. Under gradient accumulation it is not.
    gradients = [torch.empty_like(output) if output.dim() else torch.full_like(output, 0.5) for output in outputs]
    torch.autograd.backward(outputs, gradients)
