"""Makes meta tensors pass for CUDA tensors.

The function mode swaps devices and answers questions about them. The dispatch mode below it sees each operator.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map, tree_map_only

from kernellib.audit.capture import patches, unknown
from kernellib.audit.capture.tensors import contents, dlpack, escapes, host_reads
from kernellib.audit.capture.torch import autocast, library, operators
from kernellib.audit.capture.torch.calls import CPU, GPU

CUDA = torch.device("cuda", 0)
Tensor = torch.Tensor


@contextmanager
def mocked() -> Iterator[None]:
    with torch._C._EnableTorchFunction(), Devices(), _Operators():
        yield


def install() -> None:
    """Modes belong to one thread, and torch drops them for the backward pass, so enter them again in both."""

    def backward(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # The compiler traces a backward pass without the mocks.
        is_mocked = any(isinstance(mode, _Operators) for mode in _get_current_dispatch_mode_stack())
        with Devices() if is_mocked else nullcontext():
            return real(*args, **kwargs)

    def start(real: Callable[..., Any], thread: threading.Thread) -> None:
        vars(thread)["run"] = mocked()(thread.run)
        real(thread)

    patches.wrap(torch.autograd, "_engine_run_backward", backward)
    patches.wrap(threading.Thread, "start", start)


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise `torch.compile` runs every function eagerly.
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports the compiler, which takes over a second.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            # A wrapper unwraps itself first, and comes back here with plain tensors. A `Parameter` is no wrapper.
            return NotImplemented
        with torch._C.DisableTorchFunction():
            if isinstance(func, torch._ops.HigherOrderOperator):
                return library.run_higher_order_operator(func, args, kwargs or {}, mocked)
            if func.namespace not in ("aten", "prims", "prim"):
                return library.run_custom_operator(func, args, kwargs or {}, mocked)
            if not _is_composite(func):
                return operators.run_operator(func, args, kwargs or {})
            with _Operators():
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs or {})


@functools.cache
def _is_composite(op: torch._ops.OpOverload) -> bool:
    """Autograd breaks up `reshape`, `to` and the like, but not in inference mode or inside a custom operator."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return (
        torch._C._dispatch_has_kernel(op.name()) and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")
    )


class Devices(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = _name_of(func)
        if name == "_parse_to" or func is torch.device:
            return func(*_named_device(args), **kwargs)
        if name == "_has_compatible_shallow_copy_type":
            return True
        if kwargs.get("device") is None and func in torch.utils._device._device_constructors():
            default = torch.utils._device.CURRENT_DEVICE
            kwargs |= {} if default is None else {"device": default}
        if kwargs.get("device") is not None:
            kwargs["device"] = _mock_device(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if name in _CONSTRUCTORS and func in (getattr(torch, name, None), Tensor.new_tensor):
            return _from_data(func, args, kwargs)
        if name in ("allclose", "equal"):
            return host_reads.compare(func, *args, **kwargs)
        if name in _REACH_BYTES:
            return escapes.call_on_bytes(func, *args, **kwargs)
        if args and isinstance(args[0], Tensor) and args[0].layout == torch.strided:
            if name in _METHODS and not isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
                return _METHODS[name](func, *args, **kwargs)
            if name in _ANSWERS and args[0].is_meta:
                return _ANSWERS[name](args[0])
        if torch.is_autocast_enabled("cuda"):
            return autocast.call(func, name, args, kwargs)
        return func(*args, **kwargs)


def _name_of(func: Any) -> str:
    """The name of a function, or of the attribute that it reads."""
    if func.__name__ != "__get__":
        return str(func.__name__)
    return str(getattr(func.__self__, "fget", func.__self__).__name__)


def _mock_device(device: Any) -> torch.device:
    device = CUDA if isinstance(device, int) else torch.device(device)
    return GPU if device.type in ("cuda", "meta") else device


def _named_device(args: Sequence[Any]) -> Sequence[Any]:
    """A bare index means the machine's accelerator, and torch knows of none."""
    return (CUDA, *args[1:]) if args and type(args[0]) is int else args


def _place(tensor: Tensor) -> torch.device:
    return GPU if contents.on_device(tensor) else CPU


def _move(tensor: Tensor, device: torch.device | None, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    options.pop("non_blocking", None)
    if options.get("memory_format") is None:
        options.pop("memory_format", None)
    if device is None or device == _place(tensor):
        return tensor.to(dtype or tensor.dtype, **options)
    options["copy"] = True
    return tensor.to(device, dtype or tensor.dtype, **options)


def _to(func: Any, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    other = args[0] if args else kwargs.get("tensor", kwargs.get("other"))
    if isinstance(other, Tensor):
        return _move(tensor, _place(other), other.dtype, copy=copy)
    device, dtype, _, memory_format = torch._C._nn._parse_to(*_named_device(args[:3]), **kwargs)
    return _move(
        tensor, device and _mock_device(device), dtype, memory_format=memory_format, copy=copy or args[3:] == (True,)
    )


def _type(func: Any, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        name = torch.empty(0, dtype=tensor.dtype, device=CPU).type()
        return name.replace("torch.", "torch.cuda.") if contents.on_device(tensor) else name
    if isinstance(dtype, torch.dtype):
        return tensor.to(dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    return _move(tensor, GPU if ".cuda." in name else CPU, getattr(torch, name.rpartition(".")[2]).dtype)


def _from_data(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """torch drops the data when it builds a meta tensor from a list, so build on the CPU and then move."""
    if func is Tensor.new_tensor:
        kwargs = {"device": _place(args[0]), "dtype": args[0].dtype} | kwargs
        func, args = torch.tensor, args[1:]
    data, *rest = args or (kwargs.pop("data", kwargs.pop("obj", None)),)
    device, requires_grad = kwargs.pop("device", None), kwargs.pop("requires_grad", False)
    if isinstance(data, Tensor):
        copies = func is torch.tensor
        tensor = _move(data.detach() if copies else data, device, rest[0] if rest else kwargs.get("dtype"), copy=copies)
    elif host_reads.has_unknown_values(data):
        tensor = _move(torch.empty_like(func(tree_map(_zeros_for, data), *rest, **kwargs, device=CPU)), device)
    else:
        data = tree_map_only(Tensor, host_reads.read, data) if isinstance(data, list | tuple) else data
        tensor = _move(func(data, *rest, **kwargs, device=CPU), device)
    return tensor.requires_grad_() if requires_grad else tensor


def _zeros_for(value: Any) -> Any:
    """Data of the same shape and type, from which torch can work out those of the new tensor."""
    if isinstance(value, Tensor):
        return torch.zeros(value.shape, dtype=value.dtype, device=CPU)
    if isinstance(value, unknown.UnknownList):
        return [_zeros_for(item) for item in value]
    return value.zeros() if isinstance(value, unknown.Unknown) else value


def _index(func: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
    """Build the tensors for lists and numbers here: torch would build them on the meta device, without their data."""
    value = tuple(it.as_tensor() if isinstance(it, unknown.Unknown) else it for it in value)
    if not tensor.is_meta:
        return func(tensor, index, *value)

    def build(part: Any) -> Any:
        is_list = isinstance(part, list | range) and len(part) and all(isinstance(item, int) for item in part)
        return torch.tensor(part, device=CPU) if is_list else part

    index = tuple(map(build, index)) if isinstance(index, tuple) else build(index)
    value = tuple(torch.tensor(v, dtype=tensor.dtype, device=CPU) if isinstance(v, int | float) else v for v in value)
    return func(tensor, index, *value)


def _split(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch would read a tensor of places straight from its memory."""
    args, kwargs = tree_map_only(Tensor, lambda places: host_reads.read(places).clone(), (args, kwargs))
    return func(tensor, *args, **kwargs)


def _set_data(func: Any, tensor: Tensor, *args: Any) -> Any:
    """torch refuses `parameter.data = parameter.data.cuda()` between a CPU and a meta tensor."""
    if func.__self__.__name__ == "data" and tensor.is_meta != args[0].is_meta:
        replacement = args[0].detach().as_subclass(type(tensor)).requires_grad_(tensor.requires_grad)
        vars(replacement).update(vars(tensor))
        return torch.utils.swap_tensors(tensor, replacement)
    return func(tensor, *args)


# These read or write a CPU tensor's memory in C++, without calling an operator on it.
_REACH_BYTES = {"apply_", "map_", "map2_", "_pack_padded_sequence", "_pad_packed_sequence"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_METHODS: dict[str, Callable[..., Any]] = {
    "to": _to,
    "cuda": lambda func, tensor, *args, **kwargs: _move(tensor, GPU, memory_format=kwargs.get("memory_format")),
    "cpu": lambda func, tensor, **kwargs: _move(tensor, CPU, **kwargs),
    "type": _type,
    "type_as": lambda func, tensor, other: _move(tensor, _place(other), other.dtype),
    "pin_memory": lambda func, tensor, *args, **kwargs: tensor.clone(),
    "item": lambda func, tensor: host_reads.item(tensor),
    "tolist": lambda func, tensor: host_reads.to_list(tensor),
    "__bool__": lambda func, tensor: host_reads.truth(tensor),
    "is_nonzero": lambda func, tensor: host_reads.truth(tensor),
    "__repr__": lambda func, tensor, **options: host_reads.to_text(tensor),
    "__format__": lambda func, tensor, specification: host_reads.to_text(tensor, specification),
    "tensor_split": _split,
    "data_ptr": escapes.data_ptr,
    "numpy": escapes.to_numpy,
    "__array__": lambda func, tensor, *args, **kwargs: np.asarray(escapes.to_numpy(func, tensor, *args, **kwargs)),
    "__getitem__": _index,
    "__setitem__": _index,
    "__set__": _set_data,
    "__dlpack__": escapes.to_dlpack,
    "__dlpack_device__": lambda func, tensor: (dlpack.CUDA, 0) if contents.on_device(tensor) else func(tensor),
    "__cuda_array_interface__": escapes.cuda_array_interface,
}
_ANSWERS: dict[str, Callable[[Tensor], Any]] = {
    "device": lambda tensor: CUDA if contents.on_device(tensor) else CPU,
    "is_cuda": contents.on_device,
    "is_cpu": lambda tensor: not contents.on_device(tensor),
    "is_meta": lambda tensor: False,
    "get_device": lambda tensor: 0 if contents.on_device(tensor) else -1,
}
