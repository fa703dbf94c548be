"""Hands a meta tensor to another library as a DLPack capsule on cuda:0, at its mock address."""

import ctypes
from typing import Any

import torch

from kernellib.audit.capture.tensors import memory

CUDA = 2
_to_dlpack = torch._C._to_dlpack
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


def export(tensor: torch.Tensor) -> tuple[Any, torch.UntypedStorage]:
    """The capsule, and an object that lives as long as the taker holds the tensor.

    torch builds the capsule around a CPU tensor of one element, and so takes care of its type and its release.
    """
    with memory.unmocked():
        shape, strides = ((ctypes.c_int64 * tensor.dim())(*numbers) for numbers in (tensor.shape, tensor.stride()))
        carrier = torch.empty(1, dtype=tensor.dtype)
        vars(carrier.untyped_storage())["kept_alive"] = (tensor, shape, strides)
        capsule = _to_dlpack(carrier)
        described = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        described.data, described.device_type, described.device_id = memory.hand_out(tensor), CUDA, 0
        described.ndim, described.shape, described.strides = tensor.dim(), shape, strides
        return capsule, carrier.untyped_storage()
