"""The card's attributes, as the CUDA driver and the CUDA runtime give them. This module does not import torch."""

import ctypes
import functools
import re
from collections.abc import Callable
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

from kernellib.audit.capture.card import shared_library
from kernellib.audit.capture.card.shared_library import as_int, put
from kernellib.audit.model.devices import Device

_INVALID_VALUE = 1


def by_name(device: Device) -> dict[str, int]:
    """By their names in `CUdevice_attribute`."""
    major, minor = device.capability
    return {
        "COMPUTE_CAPABILITY_MAJOR": major,
        "COMPUTE_CAPABILITY_MINOR": minor,
        "MULTIPROCESSOR_COUNT": device.n_multiprocessors,
        "WARP_SIZE": 32,
        "MAX_THREADS_PER_BLOCK": 1024,
        "MAX_THREADS_PER_MULTIPROCESSOR": 2048 if minor == 0 and major < 12 else 1536,
        "MAX_BLOCK_DIM_X": 1024,
        "MAX_BLOCK_DIM_Y": 1024,
        "MAX_BLOCK_DIM_Z": 64,
        "MAX_GRID_DIM_X": 2**31 - 1,
        "MAX_GRID_DIM_Y": 65_535,
        "MAX_GRID_DIM_Z": 65_535,
        "MAX_REGISTERS_PER_BLOCK": 65_536,
        "MAX_REGISTERS_PER_MULTIPROCESSOR": 65_536,
        "MAX_SHARED_MEMORY_PER_BLOCK": 49_152,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": device.shared_memory_bytes,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": device.shared_memory_bytes + 1024,
        "RESERVED_SHARED_MEMORY_PER_BLOCK": 1024,
        "TOTAL_CONSTANT_MEMORY": 65_536,
        "L2_CACHE_SIZE": device.l2_cache_mib << 20,
        "INTEGRATED": 0,
        "UNIFIED_ADDRESSING": 1,
        "COOPERATIVE_LAUNCH": 1,
        "CLUSTER_LAUNCH": int(major >= 9),
        "TENSOR_MAP_ACCESS_SUPPORTED": int(major >= 9),
    }


@functools.cache
def header() -> str:
    """The text of cuda.h, which names the driver's functions and numbers its attributes."""
    return Path(find_nvidia_header_directory("cudart") or "", "cuda.h").read_text()


def getter(device: Device) -> Callable[[int, int, int], int | None]:
    """`cuDeviceGetAttribute`. The runtime's `cudaDeviceGetAttribute` has the same signature and the same numbers."""
    numbers = dict(re.findall(r"CU_DEVICE_ATTRIBUTE_(\w+) *= *(\d+)", header()))
    by_number = {int(numbers[name]): value for name, value in by_name(device).items()}

    def get(out: int, number: int, card: int) -> int | None:
        put(out, "i", by_number.get(as_int(number), 0))
        return None if as_int(number) in by_number else _INVALID_VALUE

    return get


def answer_for_the_runtime(device: Device, folder: Path) -> None:
    """Lets an extension's C++ ask the runtime, which itself finds no card.

    The linker takes the first library that has a symbol, so this must come before torch loads the real runtime.
    """
    functions = {"cudaDeviceGetAttribute": shared_library.callback(getter(device))}
    shared_library.load("libkernellib-attributes.so", functions, folder, ctypes.RTLD_GLOBAL)
