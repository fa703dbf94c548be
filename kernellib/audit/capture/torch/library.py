"""Follows custom operators into their CUDA implementations."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch._library.triton
from torch._C import DispatchKey
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._pytree import tree_leaves

from kernellib.audit.capture import patches, recording
from kernellib.audit.capture.tensors import contents, escapes
from kernellib.audit.capture.torch import precompiled
from kernellib.audit.model.operators import declaration_of

# The keys of an implementation that serves every device.
_GENERAL = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd")


def install() -> None:
    # Otherwise `wrap_triton` reaches the kernel through the compiler's own operator, which skips meta tensors.
    patches.replace(torch._library.triton, "wrap_triton_enabled_default", False)


def run_custom_operator(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], mocked: Callable[[], AbstractContextManager[None]]
) -> Any:
    """torch would run the operator's fake implementation for meta tensors, and its launches would go unseen."""
    leaves = tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    asks_for_device = any(isinstance(leaf, torch.device) and leaf.type != "cpu" for leaf in leaves)
    on_device, name = asks_for_device or any(map(contents.on_device, tensors)), op.name()
    backend = "CUDA" if on_device else "CPU"
    key = next((key for key in (backend, *_GENERAL) if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)), None)
    if f"{name.replace('::', '/')}/{key}" in torch.library._impls:
        with mocked():
            return op.redispatch(torch._C.DispatchKeySet(getattr(DispatchKey, backend)), *args, **kwargs)
    if on_device:
        if key is None and declaration_of(op._schema.name).stand_in is None:
            recording.current().stop(f"The operator {name} has no CUDA implementation.")
        return precompiled.pass_over(op, args, kwargs, mocked)
    return escapes.run_untracked(op, args, kwargs)


def run_higher_order_operator(
    op: HigherOrderOperator,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    mocked: Callable[[], AbstractContextManager[None]],
) -> Any:
    """Such as `torch.cond`, or a Triton launch in a graph that `torch.compile` runs without Inductor."""
    implementation = op.py_kernels.get(DispatchKey.CompositeExplicitAutograd)
    if implementation is None:
        recording.current().stop(f"The operator {op.name()} has no implementation for the auditor to follow.")
    with mocked():
        return implementation(*args, **kwargs)
