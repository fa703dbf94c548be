"""The CUDA driver, for one card. It answers questions, and refuses all else, such as memory and launches."""

import ctypes
import re
import uuid
from collections.abc import Callable
from pathlib import Path

from kernellib.audit.capture import recording
from kernellib.audit.capture.card import attributes, shared_library
from kernellib.audit.capture.card.shared_library import as_int, put, put_text
from kernellib.audit.model.devices import Device

VERSION = 13_000
UUID = uuid.UUID(int=1)
_NO_DEVICE, _INVALID_DEVICE = 100, 101
_CONTEXT = 1
_LAUNCHES = ("cuLaunch", "cuGraphLaunch")
_REFUSAL = ctypes.create_string_buffer(b"the auditor's driver only answers questions about the card")
_REFUSAL_NAME = ctypes.create_string_buffer(b"CUDA_ERROR_NO_DEVICE")


def free_bytes(device: Device) -> int:
    """C cannot be given an unknown value, so an answer that only a real run could give leaves a note."""
    recording.current().note("NVML and the CUDA driver say that all of the card's memory is free.")
    return device.memory_gib << 30


def install(device: Device, folder: Path) -> None:
    by_name = {name: shared_library.callback(it) for names, it in _answers(device).items() for name in names.split()}
    refuse, refuse_a_launch = shared_library.callback(lambda: _NO_DEVICE), shared_library.callback(_refuse_a_launch)

    def find(symbol: str) -> object:
        # A suffix marks a newer signature, or one that uses each thread's own default stream.
        name = symbol.partition("_")[0]
        return by_name.get(name, refuse_a_launch if name.startswith(_LAUNCHES) else refuse)

    def look_up(symbol: int, out: int, version: int, flags: int, status: int) -> None:
        name = ctypes.string_at(symbol).decode()
        found = functions.get(f"{name}_v2" if name == "cuGetProcAddress" and as_int(version) >= 12_000 else name)
        put(out, "P", ctypes.cast(found or find(name), ctypes.c_void_p).value)  # type: ignore[arg-type]
        put(status, "i", 0)

    symbols = set(re.findall(r"\bcu[A-Z]\w+", attributes.header()))
    symbols |= {f"{name}_ptsz" for name in symbols if "Launch" in name or "Async" in name}
    functions = {symbol: find(symbol) for symbol in sorted(symbols)}
    functions["cuGetProcAddress_v2"] = shared_library.callback(look_up)
    functions["cuGetProcAddress"] = shared_library.callback(
        lambda symbol, out, version: look_up(symbol, out, version, 0, 0)
    )
    shared_library.load("libcuda.so.1", functions, folder)


def _answers(device: Device) -> dict[str, Callable[..., int | None]]:
    def capability(major: int, minor: int, card: int) -> None:
        put(major, "i", device.capability[0])
        put(minor, "i", device.capability[1])

    def memory(free: int, total: int) -> None:
        put(free, "N", free_bytes(device))
        put(total, "N", device.memory_gib << 30)

    return {
        "cuInit cuCtxSetCurrent cuCtxSynchronize cuStreamSynchronize cuDevicePrimaryCtxRelease": lambda: None,
        "cuDriverGetVersion": lambda out: put(out, "i", VERSION),
        "cuDeviceGetCount": lambda out: put(out, "i", 1),
        "cuDeviceGet": _by_index,
        "cuCtxGetDevice": lambda out: put(out, "i", 0),
        "cuCtxGetCurrent cuDevicePrimaryCtxRetain": lambda out: put(out, "P", _CONTEXT),
        "cuDeviceGetName": lambda out, room, card: put_text(out, room, device.name),
        "cuDeviceGetUuid": lambda out, card: put(out, "16s", UUID.bytes),
        "cuDeviceGetAttribute": attributes.getter(device),
        "cuDeviceComputeCapability": capability,
        "cuDeviceTotalMem": lambda out, card: put(out, "N", device.memory_gib << 30),
        "cuMemGetInfo": memory,
        "cuGetErrorName": lambda status, out: put(out, "P", ctypes.addressof(_REFUSAL_NAME)),
        "cuGetErrorString": lambda status, out: put(out, "P", ctypes.addressof(_REFUSAL)),
    }


def _by_index(out: int, index: int) -> int | None:
    put(out, "i", 0)
    return _INVALID_DEVICE if as_int(index) else None


def _refuse_a_launch() -> int:
    """The caller may ignore the status."""
    recording.current().gap("A kernel is launched through the CUDA driver here, and the auditor cannot see its code.")
    return _NO_DEVICE
