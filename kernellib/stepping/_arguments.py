"""Turns a launch's arguments into the values that a compiled kernel would get."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, _get_np_dtype, interpreter_semantic
from triton.runtime.jit import TensorWrapper, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from kernellib.stepping._host import Host
from kernellib.stepping.access import Tensor
from kernellib.stepping.errors import SteppingError


@dataclass(frozen=True, eq=False)
class Region:
    """A tensor in this process's memory. The addresses count bytes, and each range excludes its end."""

    tensor: Tensor
    address: int
    storage_range: tuple[int, int]
    view_range: tuple[int, int]
    # Holding the storage keeps those addresses valid.
    storage: torch.UntypedStorage

    @classmethod
    def of(cls, name: str, view: torch.Tensor) -> "Region":
        storage, itemsize, first = view.untyped_storage(), view.itemsize, -int(view.storage_offset())
        start, dtype = storage.data_ptr(), str(view.dtype).removeprefix("torch.")
        end = first + storage.nbytes() // itemsize
        address = start - first * itemsize
        reach = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        view_range = (address, address + reach * itemsize * bool(view.numel()))
        tensor = Tensor(name, tuple(view.shape), view.stride(), dtype, itemsize, first, end)
        return cls(tensor, address, (start, start + storage.nbytes()), view_range, storage)

    def offsets(self, addresses: np.ndarray) -> np.ndarray:
        return (addresses.astype(np.int64) - self.address) // self.tensor.itemsize


class Arguments:
    def __init__(self, kernel: Any, given: dict[str, Any], host: Host) -> None:
        self._host = host
        self.regions: list[Region] = []
        self.values = {
            parameter.name: _constant(given[parameter.name])
            if parameter.is_constexpr
            else self._convert(parameter.name, given[parameter.name], parameter.annotation_type)
            for parameter in kernel.params
        }

    def _convert(self, name: str, value: Any, annotation: str = "") -> Any:
        if isinstance(value, bool | int | float):
            dtype = tl.str_to_ty(annotation or _scalar_type(value), None)
            if dtype.is_floating():
                return tl.tensor(TensorHandle(np.array([value], dtype=np.float64), tl.float64), tl.float64).to(dtype)
            return tl.tensor(TensorHandle(np.array([value]).astype(_get_np_dtype(dtype)), dtype), dtype)
        if isinstance(value, torch.Tensor | TensorWrapper):
            view = self._host.on_cpu(value.base if isinstance(value, TensorWrapper) else value)
            if view.device.type != "cpu":
                raise SteppingError(f"{name} is on the {view.device.type} device, so it has no values to compute with.")
            region = Region.of(name, view)
            self.regions.append(region)
            dtype = tl.str_to_ty(mangle_type(value), None)
            handle = TensorHandle(np.array([region.address], dtype=np.uint64), dtype)
            handle.origin = region
            return tl.tensor(handle, dtype)
        if isinstance(value, TensorDescriptor):
            return interpreter_semantic.make_tensor_descriptor(
                self._convert(name, value.base),
                [self._convert(name, size) for size in value.shape],
                [*(self._convert(name, stride, "i64") for stride in value.strides[:-1]), tl.constexpr(1)],
                [tl.constexpr(size) for size in value.block_shape],
                value.padding,
            )
        if isinstance(value, tuple):
            if fields := getattr(value, "_fields", None):
                return type(value)(*(self._convert(f"{name}.{it}", getattr(value, it)) for it in fields))
            return tuple(self._convert(f"{name}[{place}]", each) for place, each in enumerate(value))
        return _constant(value)


def _constant(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _scalar_type(value: float) -> str:
    if isinstance(value, bool):
        return "u1"
    if isinstance(value, float):
        return "fp32"
    return "i32" if -(2**31) <= value < 2**31 else "i64" if value < 2**63 else "u64"
