"""The few CUDA runtime calls that a compiled CuTe DSL host function makes, answered in Python.

The grid and the parameters are computed by that function, so it runs, with its calls to CUDA redirected here.
"""

import ctypes
import importlib
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kernellib.audit.capture import launching, recording
from kernellib.audit.capture.tensors import memory
from kernellib.audit.model.devices import Device
from kernellib.audit.model.records import Launch, SourceLine
from kernellib.audit.ptx import parse

_DECLARATION = re.compile(r"llvm\.func @(_cu\w+|cuda_dialect_(?:init|unload)_library_once)\(([^)]*)\)( -> i32)?[^\n]*")
_TYPES = {"!llvm.ptr": ctypes.c_void_p, "i32": ctypes.c_int32, "i64": ctypes.c_int64}
_DO_NOTHING = ("_cudaSetDevice", "_cudaFuncSetAttribute", "_cudaKernelSetAttributeForDevice")
Triple = ctypes.c_uint32 * 3
# Native code holds their addresses for as long as the process lives.
_callbacks: list[Any] = []


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int32), ("padding", ctypes.c_int32), ("value", ctypes.c_uint32 * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", Triple),
        ("block", Triple),
        ("shared_bytes", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("n_attributes", ctypes.c_uint32),
    )


class Runtime:
    """Serves one compiled module. `on_call` gives the user's line, and `names` has those of the kernels traced."""

    def __init__(
        self, device: Device, ptx: list[str], on_call: Callable[[], SourceLine], names: tuple[str, ...]
    ) -> None:
        self._device, self._ptx, self._on_call, self._names = device, ptx, on_call, names
        # A kernel's handle is its place here, counted from 1.
        self._symbols: list[str] = []

    def redirect(self, module: str) -> str:
        """The module's LLVM-dialect text, with a body for each CUDA function that it declares."""
        return _DECLARATION.sub(self._define, module)

    def _define(self, declaration: re.Match[str]) -> str:
        name, types = declaration[1], [kind for kind in declaration[2].split(", ") if kind]
        values = [f"%arg{place}" for place in range(len(types))]
        head = f"llvm.func internal @{name}({', '.join(map('{}: {}'.format, values, types))})"
        if not declaration[3]:
            # The unloading runs from a destructor, where Python may not be called.
            return f"{head} {{ llvm.return }}"
        callback = ctypes.CFUNCTYPE(ctypes.c_int32, *(_TYPES[kind] for kind in types))(
            lambda *args: self._call(name, args)
        )
        _callbacks.append(callback)
        return f"""{head} -> i32 {{
            %address = llvm.mlir.constant({ctypes.cast(callback, ctypes.c_void_p).value} : i64) : i64
            %callback = llvm.inttoptr %address : i64 to !llvm.ptr
            %status = llvm.call %callback({", ".join(values)}) : !llvm.ptr, ({", ".join(types)}) -> i32
            llvm.return %status : i32
        }}"""

    def _call(self, name: str, args: tuple[Any, ...]) -> int:
        site = self._on_call()
        try:
            self._answer(name, args, site)
        except Exception as error:
            # Nothing can be raised through native code, and ctypes would only print it.
            recording.current().gap(f"A CuTe DSL host function could not be followed through {name}: {error!r}", site)
        return 0

    def _answer(self, name: str, args: tuple[Any, ...], site: SourceLine) -> None:
        match name:
            case "_cudaLaunchKernelEx":
                config = _Config.from_address(args[0])
                wanted = _driver().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
                clusters = [it.value[:3] for it in config.attributes[: config.n_attributes] if it.id == wanted]
                sizes = [*config.grid, *config.block, *(clusters or [(1, 1, 1)])[0], config.shared_bytes]
                self._launch(args[1], sizes, args[2], site)
            case "_cudaLaunchKernel":
                self._launch(args[0], [*args[1:7], 1, 1, 1, args[8]], args[7], site)
            case "_cudaLibraryLoadData":
                ctypes.c_void_p.from_address(args[0]).value = 1
            case "_cudaLibraryGetKernel":
                self._symbols.append(ctypes.string_at(args[2]).decode())
                ctypes.c_void_p.from_address(args[0]).value = len(self._symbols)
            case "cuda_dialect_init_library_once":
                if not self._symbols:
                    library = ctypes.byref(ctypes.c_void_p())
                    ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(args[1])(library)
                    ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32)(args[2])(library, 0)
            case "_cudaGetDevice" | "_cuKernelGetAttribute":
                ctypes.c_int32.from_address(args[0]).value = 0
            case "_cudaDeviceGetAttribute":
                ctypes.c_int32.from_address(args[0]).value = device_attribute(self._device, args[1])
            case _ if name not in _DO_NOTHING:
                raise NotImplementedError(name)

    def _launch(self, handle: int, sizes: list[int], pointers: int, site: SourceLine) -> None:
        symbol = self._symbols[handle - 1]
        ptx = next((text for text in self._ptx if f".entry {symbol}(" in text), None)
        if ptx is None:
            raise LookupError("the compiler kept no PTX")
        entry = parse(ptx).entry(symbol)
        widths = [parameter.nbytes for parameter in entry.parameters]
        parameters = tuple(map(ctypes.string_at, (ctypes.c_void_p * len(widths)).from_address(pointers or 0), widths))
        names = tuple(f"parameter {place}" for place in range(len(widths)))
        grid, block, cluster = ((sizes[at], sizes[at + 1], sizes[at + 2]) for at in (0, 3, 6))
        launch = Launch(
            _source_name(symbol, self._names), ptx, grid, block, parameters, names, (), site, cluster, symbol
        )
        launch = replace(launch, shared_bytes=sizes[9], cluster=entry.required("reqnctapercluster") or cluster)
        with memory.unmocked():
            memory.apply_writes(*launching.submit(launch, [], f"{symbol} {block}"))


def _source_name(symbol: str, names: tuple[str, ...]) -> str:
    """A symbol has any prefix that the user set, the function's name, and then the types of its arguments."""

    def likeness(name: str) -> tuple[int, bool]:
        owner, _, function = name.rpartition(".")
        return len(function), owner.replace("_", "") in symbol.replace("_", "") and bool(owner)

    found = (name for name in reversed(names) if f"cutlass_{name.rpartition('.')[2]}" in symbol)
    return max(found, key=likeness, default=symbol)


def _driver() -> Any:
    """Only CuTe DSL cases need these names, and by then it has imported them."""
    return importlib.import_module("cuda.bindings.driver")


def device_attribute(device: Device, attribute: int) -> int:
    """`cudaDeviceAttr` and `CUdevice_attribute` have the same numbers."""
    answers = {
        "MULTIPROCESSOR_COUNT": device.n_multiprocessors,
        "L2_CACHE_SIZE": device.l2_cache_mib << 20,
        "COMPUTE_CAPABILITY_MAJOR": device.capability[0],
        "COMPUTE_CAPABILITY_MINOR": device.capability[1],
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": device.shared_memory_bytes + 1024,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": device.shared_memory_bytes,
    }
    return answers[_driver().CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")]
