"""Makes CuTe DSL compile without a GPU, keep its PTX, and run its host functions against `cute_runtime`."""

import importlib
import os
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.utils.dlpack

from kernellib.audit.capture import dlpack, frames, memory, recording, shadows
from kernellib.audit.capture.cute_runtime import Runtime, device_attribute
from kernellib.audit.capture.import_hook import after_import
from kernellib.audit.devices import Device
from kernellib.audit.records import SourceLine

FOREIGN = "A tensor is handed to another GPU library, whose launches the auditor cannot see."
_OWN_PACKAGES = ("cutlass", "tvm_ffi")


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
    # Without its native shortcut, TVM-FFI asks for each tensor through `to_dlpack`.
    for shortcut in {"__dlpack_c_exchange_api__", "__c_dlpack_exchange_api__"} & set(vars(torch.Tensor)):
        delattr(torch.Tensor, shortcut)
    vars(torch.utils.dlpack)["to_dlpack"] = vars(torch)["to_dlpack"] = hand_over
    after_import("cutlass", _Patches(device, folder).apply)


def hand_over(tensor: torch.Tensor) -> Any:
    """A DLPack capsule. Unless CuTe DSL turns out to be the taker, the verdict cannot be clean."""
    with memory.undisguised():
        if not shadows.on_device(tensor):
            return torch._C._to_dlpack(tensor)
    if "cutlass" not in sys.modules:
        recording.current().stop(FOREIGN)
    if frames.user_frame(*frames.folders("tvm_ffi")) is frames.user_frame(*frames.folders(*_OWN_PACKAGES)):
        # TVM-FFI may be calling anything. If it is a CuTe DSL function, that takes this back.
        recording.current().gap(FOREIGN, _caller())
    return dlpack.export(tensor)


def _caller() -> SourceLine:
    return frames.user_line(*frames.folders(*_OWN_PACKAGES))


def _on_call() -> SourceLine:
    site, run = _caller(), recording.current()
    run.gaps[:] = [gap for gap in run.gaps if (gap.reason, gap.file, gap.line) != (FOREIGN, site.file, site.line)]
    return site


class _Patches:
    def __init__(self, device: Device, folder: Path) -> None:
        self.device, self.folder = device, folder
        # By the start of their symbols.
        self.kernel_names: dict[str, str] = {}

    def apply(self, cutlass: ModuleType) -> None:
        def module(name: str) -> Any:
            return importlib.import_module(f"cutlass.{name}")

        self.ir = module("_mlir.ir")
        self._patch_compiler(module("base_dsl.compiler").Compiler)
        self._patch_names(module("cutlass_dsl.cutlass").CutlassBaseDSL)
        executors = module("cutlass_dsl.cuda_jit_executor")
        executors.CudaDialectJitCompiledFunction.num_devices = 1
        executors.CudaDialectJitModule.unload = lambda jit_module: None
        helpers = module("cutlass_dsl.cutlass").cuda_helpers
        helpers.get_compute_capability_major_minor = lambda *index: self.device.capability
        helpers.get_device_attribute = lambda attribute, *index: device_attribute(self.device, int(attribute))
        module("cute.runtime").load_module = _refuse_binary
        after_import("cutlass.cutlass_dsl.tvm_ffi_provider", self._patch_tvm_ffi)

    def _redirected(self, module: Any) -> Any:
        """A copy, since a library may export the original to a cache that real runs read."""
        ptx = [file.read_text().rstrip("\0") for file in self.folder.glob("*.ptx")]
        runtime = Runtime(self.device, ptx, _on_call, dict(self.kernel_names))
        return self.ir.Module.parse(runtime.redirect(str(module)), module.context)

    def _patch_compiler(self, compiler: Any) -> None:
        real_compile, real_jit = compiler.compile, compiler.jit

        def compile_afresh(*args: Any, **kwargs: Any) -> Any:
            for file in self.folder.glob("*.ptx"):
                file.unlink()
            return real_compile(*args, **kwargs)

        compiler.compile = compile_afresh
        compiler.jit = lambda it, module, *args, **kwargs: real_jit(it, self._redirected(module), *args, **kwargs)

    def _patch_names(self, dsl: Any) -> None:
        real_trace = dsl._kernel_helper

        def trace(it: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
            self.kernel_names[f"kernel_cutlass_{function.__name__}"] = function.__qualname__.rpartition("<locals>.")[2]
            return real_trace(it, function, *args, **kwargs)

        dsl._kernel_helper = trace

    def _patch_tvm_ffi(self, provider: ModuleType) -> None:
        """A TVM-FFI function is built a second time, from the module that the compiled function keeps."""
        base = provider.TVMFFIJitCompiledFunctionBase
        real_create = base._create_tvm_ffi_function

        def create(function: Any) -> Any:
            original, function.ir_module = function.ir_module, self._redirected(function.ir_module)
            try:
                return real_create(function)
            finally:
                function.ir_module = original

        base._create_tvm_ffi_function = create


def _refuse_binary(*args: Any, **kwargs: Any) -> None:
    recording.current().stop(
        "A CuTe DSL kernel is loaded already compiled, without its PTX. Turn off that cache.", _caller()
    )
