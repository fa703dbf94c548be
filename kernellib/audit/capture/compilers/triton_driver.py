"""A Triton driver that records launches. Triton's own code still specialises and compiles each kernel."""

import math
import threading
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import CompiledKernel

from kernellib.audit.capture import launching, patches, recording, unknown
from kernellib.audit.capture.compilers import triton_autotune
from kernellib.audit.capture.compilers.triton_arguments import Arguments, run_with_unknown_floats
from kernellib.audit.capture.frames import launch_line
from kernellib.audit.capture.tensors import memory
from kernellib.audit.model.devices import Device
from kernellib.audit.model.ranges.varying import as_index
from kernellib.audit.model.records import Launch

_MOST_THREADS = 1024
# This pass moves arithmetic next to the loop that uses it and drops its line. It changes no value.
LLVM_FLAGS = ["disable-machine-sink"]
# The flags are global to LLVM, and autotune configurations are compiled in several threads.
_LLVM_LOCK = threading.Lock()
# Each compiled kernel's IR, by the hash that its launcher is given.
_TTIR: dict[str, str] = {}
_GLUON: set[str] = set()


def install(device: Device, cache: Path) -> None:
    # Nothing needs machine code. With the PTX in its place, the PTX comes back to the launcher as the "function".
    patches.replace(CUDABackend, "make_cubin", lambda backend, ptx, *options: ptx.encode())
    triton.runtime.driver.set_active(_Driver(device))
    # A knob that is set outranks the environment, which the case may change. A real run must never find these "cubins".
    triton.knobs.cache.dir = str(cache)
    triton.knobs.runtime.interpret = False
    warnings.filterwarnings("ignore", message="TRITON_DEFAULT_FP_FUSION")
    patches.wrap(CompiledKernel, "_init_handles", _keep_ttir)
    patches.wrap(llvm, "translate_to_asm", _keep_lines)
    patches.wrap(triton.JITFunction, "run", run_with_unknown_floats)
    patches.replace(triton.testing, "do_bench", _benchmark)


def _keep_ttir(load: Any, kernel: CompiledKernel) -> None:
    # Gluon starts from the next stage, which has the same integer operations.
    _TTIR[kernel.metadata.hash] = kernel.asm.get("ttir") or kernel.asm.get("ttgir", "")
    if "ttir" not in kernel.asm:
        _GLUON.add(kernel.metadata.hash)
    load(kernel)


def _keep_lines(
    translate: Any,
    source: str,
    triple: str,
    processor: str,
    features: str,
    flags: list[str],
    *rest: Any,
    **options: Any,
) -> str:
    with _LLVM_LOCK:
        return translate(source, triple, processor, features, [*flags, *LLVM_FLAGS], *rest, **options)


def _benchmark(
    fn: Any,
    warmup: Any = 25,
    rep: Any = 100,
    grad_to_none: Any = None,
    quantiles: Any = None,
    return_mode: str = "mean",
) -> Any:
    """Triton's own chooses its number of repeats from a time. The second call here sees what the first has written."""
    for _ in range(2):
        fn()
    times = [unknown.scalar(float) for _ in quantiles or [0.5]]
    return times if len(times) > 1 or (return_mode == "all" and not quantiles) else times[0]


def _module_of(kernel: Any) -> str:
    """Inductor gives each kernel that it generates a module of its own, and another at each compilation."""
    return "torch._inductor" if kernel.__module__.startswith("torch._inductor.") else kernel.__module__


class _Driver:
    def __init__(self, device: Device) -> None:
        properties = {
            "max_shared_mem": device.shared_memory_bytes,
            "max_num_regs": 65_536,
            "multiprocessor_count": device.n_multiprocessors,
            "warpSize": 32,
        }
        self.capability = device.capability
        self.launcher_cls = _Launcher
        self.utils = SimpleNamespace(
            get_device_properties=lambda index: properties,
            load_binary=lambda name, ptx, shared, index: (name, ptx.decode(), 32, 0, _MOST_THREADS),
            unload_module=lambda module: None,
        )

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 10 * self.capability[0] + self.capability[1], 32)

    def get_device_capability(self, index: int = 0) -> tuple[int, int]:
        return self.capability

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, index: int) -> None:
        """There is one card."""

    def get_current_stream(self, index: int = 0) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> Any:
        return triton.testing.do_bench

    def get_empty_cache_for_benchmark(self) -> None:
        """Nothing is timed."""

    def clear_cache(self, cache: None) -> None:
        """Nothing is timed."""


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self.source, self.metadata = source, metadata

    def __call__(self, x: int, y: int, z: int, stream: int, ptx: str, *rest: Any) -> None:
        # Before the kernel's arguments come two kinds of metadata and two hooks.
        values, metadata, tuning = rest[4:], self.metadata, triton_autotune.tuning_of(self.source.fn)
        if tuning is not None and tuning.compile_only:
            return
        grid = (as_index(x) * metadata.num_ctas, as_index(y), as_index(z))
        with memory.unmocked():
            arguments = Arguments(self.source, metadata, values, math.prod(grid))
            parameters, names = arguments.pack(ptx), tuple(arguments.names)
            block, cluster = (32 * metadata.num_warps, 1, 1), (metadata.num_ctas, 1, 1)
            name = recording.current().name_kernel(metadata.name, _module_of(self.source.fn))
            launch = Launch(name, ptx, grid, block, parameters, names, (), launch_line(), cluster, metadata.name)
            maps = tuple(arguments.tensor_maps)
            launch = replace(launch, tensor_maps=maps, shared_bytes=metadata.shared, launcher="triton")
            launch = replace(launch, constants=arguments.constants, ttir=_TTIR[metadata.hash])
            launch = replace(launch, compiler_manages_shared_memory=metadata.hash not in _GLUON)
            variant = f"{metadata.name} {metadata.num_warps} {arguments.variant}"
            effects = launching.submit(launch, arguments.tensors, variant, tuning.config if tuning else None)
            if tuning is None:
                memory.apply_writes(*effects)
            else:
                tuning.deferred_writes.append(effects)
