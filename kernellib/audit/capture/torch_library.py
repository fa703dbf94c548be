"""Follows custom operators into their CUDA implementations, and owns up to `torch.compile`."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch._library.triton
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from kernellib.audit.capture import recording, shadows

_KEYS_THAT_SERVE_CUDA = ("CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def install() -> None:
    vars(torch)["compile"] = _compile
    # Otherwise `wrap_triton` reaches the kernel through the compiler's own operator, which skips meta tensors.
    torch._library.triton.wrap_triton_enabled_default = False


def run_custom_operator(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], disguised: Callable[[], AbstractContextManager[None]]
) -> Any:
    """torch would run the operator's fake implementation for meta tensors, and its launches would go unseen."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if not any(map(shadows.on_device, tensors)):
        with disguised():
            return op.redispatch(
                torch._C.DispatchKeySet(DispatchKey.CPU if tensors else DispatchKey.BackendSelect), *args, **kwargs
            )
    name = op.name()
    key = next(
        (key for key in _KEYS_THAT_SERVE_CUDA if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)), None
    )
    if f"{name.replace('::', '/')}/{key}" not in torch.library._impls:
        recording.current().stop(f"The operator {name} has no CUDA implementation in Python for the auditor to follow.")
    with disguised():
        return op.redispatch(torch._C.DispatchKeySet(DispatchKey.CUDA), *args, **kwargs)


def _compile(model: Any = None, **options: Any) -> Any:
    """Run eagerly, so that the case's own kernels are still audited."""
    if model is None:
        return _compile

    def own_up(*_: Any) -> None:
        reason = "torch.compile would generate kernels here, which the auditor cannot see."
        recording.current().gap(reason, covered="the kernels that the same code launches without torch.compile")

    if isinstance(model, torch.nn.Module):
        model.register_forward_pre_hook(own_up)
        return model

    @functools.wraps(model)
    def eager(*args: Any, **kwargs: Any) -> Any:
        own_up()
        return model(*args, **kwargs)

    return model if options.get("disable") else eager
