"""NVML, for one card. A function that is not here is missing from the library, which pynvml reports as an error."""

import ctypes
from collections.abc import Callable
from pathlib import Path

from kernellib.audit.capture.card import driver, shared_library
from kernellib.audit.capture.card.shared_library import as_int, put, put_text
from kernellib.audit.model.devices import Device

_INVALID_ARGUMENT, _NOT_SUPPORTED, _NOT_FOUND = 2, 3, 6
_HANDLE = 1
_UUID = f"GPU-{driver.UUID}"
# The first release of the driver for CUDA 13.0.
_RELEASE = "580.65.06"
# NVML's numbers for Ampere, Ada, Hopper and Blackwell.
_ARCHITECTURES = {(8, 0): 7, (8, 6): 7, (8, 9): 8, (9, 0): 9, (10, 0): 10, (12, 0): 10}
# Every card lacks some of these, so their callers expect the refusal.
_UNSUPPORTED = """
    nvmlDeviceGetClockInfo nvmlDeviceGetMaxClockInfo nvmlDeviceGetMemoryBusWidth nvmlDeviceGetPowerUsage
    nvmlDeviceGetTemperature nvmlDeviceGetUtilizationRates nvmlDeviceGetNvLinkState nvmlDeviceGetNvLinkCapability
    nvmlDeviceGetP2PStatus nvmlDeviceGetGpuFabricInfo nvmlDeviceGetGpuFabricInfoV nvmlDeviceGetNumaNodeId
    nvmlDeviceGetCpuAffinity nvmlDeviceGetMemoryAffinity nvmlDeviceGetSerial nvmlDeviceGetMigMode
    nvmlSystemGetConfComputeState nvmlSystemGetConfComputeSettings
"""


def install(device: Device, folder: Path) -> None:
    def capability(handle: int, major: int, minor: int) -> None:
        put(major, "i", device.capability[0])
        put(minor, "i", device.capability[1])

    def memory(handle: int, out: int) -> None:
        put(out, "QQQ", device.memory_gib << 30, driver.free_bytes(device), 0)

    def memory_after_a_version(handle: int, out: int) -> None:
        put(out + 8, "QQQQ", device.memory_gib << 30, 0, driver.free_bytes(device), 0)

    answers: dict[str, Callable[..., int | None]] = {
        "nvmlInit nvmlInit_v2 nvmlInitWithFlags nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount nvmlDeviceGetCount_v2": lambda out: put(out, "I", 1),
        "nvmlDeviceGetHandleByIndex nvmlDeviceGetHandleByIndex_v2": _by_index,
        "nvmlDeviceGetHandleByUUID": _by_uuid,
        "nvmlDeviceGetIndex nvmlDeviceGetMinorNumber nvmlDeviceIsMigDeviceHandle": lambda handle, out: put(out, "I", 0),
        "nvmlDeviceGetName": lambda handle, out, room: put_text(out, room, device.name),
        "nvmlDeviceGetUUID": lambda handle, out, room: put_text(out, room, _UUID),
        "nvmlDeviceGetCudaComputeCapability": capability,
        "nvmlDeviceGetArchitecture": lambda handle, out: put(out, "I", _ARCHITECTURES[device.capability]),
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetMemoryInfo_v2": memory_after_a_version,
        "nvmlDeviceGetComputeRunningProcesses_v3": lambda handle, count, out: put(count, "I", 0),
        "nvmlSystemGetDriverVersion": lambda out, room: put_text(out, room, _RELEASE),
        "nvmlSystemGetCudaDriverVersion nvmlSystemGetCudaDriverVersion_v2": lambda out: put(out, "i", driver.VERSION),
        _UNSUPPORTED: lambda: _NOT_SUPPORTED,
    }
    functions = {name: shared_library.callback(it) for names, it in answers.items() for name in names.split()}
    shared_library.load("libnvidia-ml.so.1", functions, folder)


def _by_index(index: int, out: int) -> int | None:
    put(out, "P", _HANDLE)
    return _INVALID_ARGUMENT if as_int(index) else None


def _by_uuid(text: int, out: int) -> int | None:
    put(out, "P", _HANDLE)
    return None if ctypes.string_at(text).decode() == _UUID else _NOT_FOUND
