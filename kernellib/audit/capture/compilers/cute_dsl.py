"""Makes CuTe DSL compile without a GPU, keep its PTX, and run its host functions against `cute_runtime`."""

import importlib
import os
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

from kernellib.audit.capture import frames, patches, recording
from kernellib.audit.capture.compilers.cute_runtime import Runtime, device_attribute
from kernellib.audit.model.devices import Device
from kernellib.audit.model.records import SourceLine

_DRIVER_VERSION = 13_000
_LARGEST_CLUSTER = 32


def install(device: Device, folder: Path) -> None:
    major, minor = device.capability
    folder.mkdir()
    os.environ.update(
        CUTE_DSL_ARCH=f"sm_{major}{minor}{'a' if major >= 9 else ''}",
        CUTE_DSL_KEEP="ptx",
        CUTE_DSL_LINEINFO="1",
        CUTE_DSL_DISABLE_FILE_CACHING="1",
        CUTE_DSL_DUMP_DIR=str(folder),
        CUTE_DSL_CACHE_DIR=str(folder),
        TVM_FFI_DISABLE_TORCH_C_DLPACK="1",
    )
    warnings.filterwarnings("ignore", message=".*Cache is disabled as user wants to generate")
    patches.after_import("cutlass", _Patches(device, folder).apply)


def _on_call() -> SourceLine:
    """A host function is running, so the tensors that TVM-FFI took at this line and still holds are its arguments."""
    site = frames.cute_dsl_caller()
    for handover in recording.current().handovers:
        handover.reached_cute_dsl |= handover.where == site and handover.holder() is not None
    return site


class _Patches:
    def __init__(self, device: Device, folder: Path) -> None:
        self.device, self.folder = device, folder
        # The names in the source of the kernels that were traced, with the latest last.
        self.kernel_names: list[str] = []

    def apply(self, cutlass: ModuleType) -> None:
        def module(name: str) -> Any:
            return importlib.import_module(f"cutlass.{name}")

        self.ir = module("_mlir.ir")
        compiler, executors = module("base_dsl.compiler").Compiler, module("cutlass_dsl.cuda_jit_executor")
        dsl, device = module("cutlass_dsl.cutlass"), self.device
        patches.wrap(compiler, "compile", self._compile)
        patches.wrap(compiler, "jit", self._jit)
        patches.wrap(dsl.CutlassBaseDSL, "_kernel_helper", self._trace)
        for owner, name, mock in (
            (executors.CudaDialectJitCompiledFunction, "num_devices", 1),
            (executors.CudaDialectJitModule, "unload", lambda jit_module: None),
            (dsl.cuda_helpers, "get_compute_capability_major_minor", lambda *index: device.capability),
            (dsl.cuda_helpers, "get_device_attribute", lambda number, *index: device_attribute(device, int(number))),
            (module("cute.runtime"), "load_module", _refuse_binary),
        ):
            patches.replace(owner, name, mock)
        # In 4.9 the function has moved here, and `cute.runtime` only imports it. 4.5.3 has no such module.
        patches.after_import("cutlass.runtime", self._patch_runtime)
        patches.after_import("cutlass.cutlass_dsl.tvm_ffi_provider", self._patch_tvm_ffi)
        patches.after_import("cutlass.utils.hardware_info", self._patch_hardware_info)

    def _redirected(self, module: Any) -> Any:
        """Redirects a copy, since a library may export the original to a cache that real runs read."""
        ptx = [file.read_text().rstrip("\0") for file in self.folder.glob("*.ptx")]
        runtime = Runtime(self.device, ptx, _on_call, tuple(self.kernel_names))
        return self.ir.Module.parse(runtime.redirect(str(module)), module.context)

    def _compile(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        for file in self.folder.glob("*.ptx"):
            file.unlink()
        return real(*args, **kwargs)

    def _jit(self, real: Any, compiler: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        return real(compiler, self._redirected(module), *args, **kwargs)

    def _trace(self, real: Any, dsl: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        self.kernel_names.append(function.__qualname__.rpartition("<locals>.")[2])
        return real(dsl, function, *args, **kwargs)

    def _patch_runtime(self, runtime: ModuleType) -> None:
        patches.replace(runtime, "load_module", _refuse_binary)

    def _patch_hardware_info(self, hardware_info: ModuleType) -> None:
        """The real one loads a kernel into the driver, to ask how many of its clusters fit."""
        device = self.device

        def initialise(info: Any, device_id: int = 0) -> None:
            if device_id != 0:
                raise ValueError(f"Device ID {device_id} is out of range for device count 1")
            info.device_id, info.device, info.context, info.driver_version = 0, 0, None, _DRIVER_VERSION

        def max_active_clusters(info: Any, cluster_size: int, stream: Any = None) -> int:
            if not 1 <= cluster_size <= _LARGEST_CLUSTER:
                raise ValueError(f"Cluster size must be between 1 and {_LARGEST_CLUSTER}, but it is {cluster_size}")
            return device.max_active_clusters(cluster_size)

        for name, mock in (
            ("__init__", initialise),
            ("get_max_active_clusters", max_active_clusters),
            ("get_l2_cache_size_in_bytes", lambda info: device.l2_cache_mib << 20),
            ("get_device_multiprocessor_count", lambda info: device.n_multiprocessors),
        ):
            patches.replace(hardware_info.HardwareInfo, name, mock)

    def _patch_tvm_ffi(self, provider: ModuleType) -> None:
        patches.wrap(provider.TVMFFIJitCompiledFunctionBase, "_create_tvm_ffi_function", self._create_for_tvm_ffi)

    def _create_for_tvm_ffi(self, real: Any, function: Any) -> Any:
        """A TVM-FFI function is built a second time, from the module that the compiled function keeps."""
        original, function.ir_module = function.ir_module, self._redirected(function.ir_module)
        try:
            return real(function)
        finally:
            function.ir_module = original


def _refuse_binary(*args: Any, **kwargs: Any) -> None:
    recording.current().stop(
        "A CuTe DSL kernel is loaded already compiled, without its PTX. Turn off that cache.", frames.cute_dsl_caller()
    )
