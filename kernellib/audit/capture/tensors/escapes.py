"""Every way in which a tensor's memory is handed to code that the auditor does not follow.

That code may write the memory at any later time, so its contents become unknown. There are two exceptions: a small CPU
tensor has real bytes, which are read again at each use, and an address may turn out to be for a recorded launch.
That code may also read the memory, so the bytes of a CPU tensor whose values are unknown are never handed out.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
import torch.utils.dlpack
from torch.utils._pytree import tree_leaves

from kernellib.audit.capture import bytecode, frames, patches, recording, unknown
from kernellib.audit.capture.recording import FOREIGN, Handover
from kernellib.audit.capture.tensors import contents, dlpack, host_reads, memory, written

_READABLE = "Values that only a real run could give are written to memory that Python can read directly."


def install() -> None:
    patches.wrap(torch.UntypedStorage, "data_ptr", _storage_address)
    for name in ("__getitem__", "tolist"):
        patches.wrap(torch.UntypedStorage, name, _read_storage)
    for name in ("__setitem__", "fill_", "copy_", "resize_", "_byteswap"):
        patches.wrap(torch.UntypedStorage, name, _write_storage)
    for module in (torch, torch.utils.dlpack):
        patches.wrap(module, "to_dlpack", to_dlpack)
    # Without this native shortcut, TVM-FFI and others ask for each tensor through `to_dlpack`.
    delattr(torch.Tensor, "__dlpack_c_exchange_api__")
    torch.serialization.register_package(0, _saved_location, _load_storage)


def export(tensor: torch.Tensor) -> None:
    """Other code can read and write this tensor's memory from now on."""
    with memory.unmocked():
        state = contents.state_of(tensor)
        if tensor.is_meta:
            state.is_exported = True
        else:
            host_reads.read(contents.whole(tensor))
            state.is_shared = True


def check_write(tensor: torch.Tensor) -> None:
    """torch has written this tensor, and a NumPy array may be looking at the same bytes."""
    if contents.is_shared(tensor):
        if host_reads.possible_values(tensor) is None:
            recording.current().gap(_READABLE)
        else:
            host_reads.read(tensor)


def data_ptr(real: Callable[[torch.Tensor], int], tensor: torch.Tensor) -> int:
    may_be_passed_on = _may_pass_an_address_on(_caller())
    with memory.unmocked():
        if not tensor.is_meta:
            if may_be_passed_on:
                export(tensor)
            return real(tensor)
        contents.state_of(tensor).n_addresses_out += may_be_passed_on
        return memory.hand_out(tensor)


def to_numpy(real: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    with memory.unmocked():
        # An array of a GPU tensor is a copy.
        is_copy = contents.on_device(tensor)
        if host_reads.possible_values(tensor) is None or (tensor.is_meta and not is_copy):
            contents.state_of(tensor).is_exported |= not is_copy
            dtype = real(torch.empty(0, dtype=tensor.dtype), *args, **kwargs).dtype
            return unknown.UnknownArray(tuple(tensor.shape), dtype)
        if is_copy:
            return real(host_reads.read(tensor).clone(), *args, **kwargs)
        host_reads.read(tensor)
        return real(tensor, *args, **kwargs)


def to_dlpack(real: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Of the takers of a GPU tensor, only CuTe DSL can be followed."""
    with memory.unmocked():
        if not contents.on_device(tensor):
            if tensor.is_meta:
                unknown.refuse()
            export(tensor)
            return real(tensor, *args, **kwargs)
        contents.state_of(tensor).has_capsule = True
    if "cutlass" not in sys.modules:
        recording.current().stop(FOREIGN)
    capsule, holder = dlpack.export(tensor)
    if frames.user_frame(*frames.folders("tvm_ffi")) is frames.user_frame(*frames.folders("cutlass", "tvm_ffi")):
        recording.current().handovers.append(Handover(frames.cute_dsl_caller(), weakref.ref(holder)))
    return capsule


def cuda_array_interface(real: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
    return recording.current().stop(FOREIGN) if contents.on_device(tensor) else real(tensor)


def call_on_bytes(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a function of torch that reaches a CPU tensor's bytes without calling an operator."""
    with memory.unmocked():
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, torch.Tensor) and not contents.on_device(tensor):
                export(tensor)
    return real(*args, **kwargs)


def run_untracked(op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For sparse operators and native ones on the CPU, whose results may share memory with their arguments."""
    for tensor in tree_leaves((args, kwargs)):
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
            export(tensor)
    return op(*args, **kwargs)


def _caller() -> FrameType:
    """The frame that called a tensor's method, past the modes that passed the call along."""
    frame = sys._getframe()
    while frame.f_back is not None and (
        frame.f_code.co_filename.startswith((frames.AUDITOR, torch.overrides.__file__, torch.storage.__file__))
        or frame.f_code is torch.utils._device.DeviceContext.__torch_function__.__code__
    ):
        frame = frame.f_back
    return frame


def _may_pass_an_address_on(caller: FrameType) -> bool:
    # Triton generates the function that reads a launch's arguments, so that has no file.
    owner = caller.f_back if caller.f_code.co_filename == "<string>" and caller.f_back else caller
    if frames.is_machinery(owner.f_code.co_filename) and not owner.f_code.co_filename.startswith(frames.AUDITOR):
        return False
    return not bytecode.result_is_only_tested(caller.f_code, caller.f_lasti)


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    with memory.unmocked():
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _storage_address(real: Callable[..., int], storage: torch.UntypedStorage) -> int:
    is_meta = storage.device.type == "meta"
    if _may_pass_an_address_on(_caller()):
        with memory.unmocked():
            if is_meta:
                contents.state_of(_bytes_of(storage)).n_addresses_out += 1
            else:
                export(_bytes_of(storage))
    return memory.storage_address(storage) if is_meta else real(storage)


def _read_storage(real: Callable[..., Any], storage: torch.UntypedStorage, *args: Any) -> Any:
    if storage.device.type == "meta":
        unknown.refuse()
    export(_bytes_of(storage))
    return real(storage, *args)


def _write_storage(real: Callable[..., Any], storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
    """These write bytes in a type of their own, or without an operator. Only exact CPU bytes stay known."""
    with memory.unmocked():
        involved = [_bytes_of(it) for it in (storage, *args) if isinstance(it, torch.UntypedStorage)]
        for it in involved:
            written.add(it, None)
        stays_exact = all(not it.is_meta and contents.known_of(it).exact for it in involved)
    result = real(storage, *args, **kwargs)
    if not stays_exact and real.__name__ != "copy_":
        with memory.unmocked():
            contents.state_of(_bytes_of(storage)).forget()
    return result


def _saved_location(storage: Any) -> str | None:
    """`torch.save` marks unknown CPU bytes as those of a meta tensor, so that they are still unknown once loaded."""
    if not isinstance(storage, torch.UntypedStorage):
        return None
    with memory.unmocked():
        return "meta" if host_reads.possible_values(_bytes_of(storage)) is None else None


def _load_storage(storage: Any, location: str) -> torch.UntypedStorage | None:
    if not location.startswith("cuda"):
        return None
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).cuda().untyped_storage()
