"""Records a launch of a CUDA C++ or PTX kernel: its arguments are laid out as a C compiler would."""

import ctypes
import functools
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kernellib.audit.capture import frames, launching, recording, unknown
from kernellib.audit.capture.compilers.native import Dimensions, NativeKernel
from kernellib.audit.capture.tensors import contents, memory
from kernellib.audit.capture.tensors.names import prefer_variables
from kernellib.audit.model import cells
from kernellib.audit.model.ranges.launches import VaryingParameter
from kernellib.audit.model.ranges.varying import Varying, as_index
from kernellib.audit.model.records import Launch
from kernellib.audit.ptx import PtxError, parse
from kernellib.audit.ptx.symbols import demangled

_FLOATS = {2: np.float16, 4: np.float32, 8: np.float64}
_WORDS = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_uint64}
# The text behind each file name that `_file_for` has given.
_texts: dict[str, str] = {}


def launch(
    kernel: NativeKernel, grid: Dimensions, block: Dimensions, arguments: Sequence[Any], shared_bytes: int
) -> None:
    most = torch.cuda.get_device_properties().shared_memory_per_block_optin  # type: ignore[attr-defined]
    if not 0 <= (shared_bytes := operator.index(shared_bytes)) <= most:
        raise ValueError(f"shared_bytes is {shared_bytes:,}, but a block on this card can have 0 to {most:,} bytes")
    file, ptx = kernel.file or _file_for(kernel), kernel.text
    texts: Sequence[str] = ()
    if kernel.language == "cu":
        # Loading NVRTC would slow every other audit.
        from kernellib.audit.capture.compilers import nvrtc

        ptx, symbol, texts = nvrtc.compile_to_ptx(
            kernel.text, file, kernel.name, kernel.options, torch.cuda.get_device_capability()
        )
    else:
        ptx = ptx if re.search(r"\.loc\s", ptx) else _with_own_lines(ptx, file)
        symbol = _symbol_in(ptx, kernel.name)
    entry, title = parse(ptx).entry(symbol), demangled(kernel.name)
    if len(arguments) != len(entry.parameters):
        raise TypeError(
            f"{kernel.name} takes {len(entry.parameters)} arguments after grid and block, but got {len(arguments)}"
        )
    names = _source_names(kernel.name, texts, len(arguments)) or [
        f"argument {place}" if parameter.name.startswith(f"{symbol}_param_") else parameter.name
        for place, parameter in enumerate(entry.parameters, 1)
    ]
    sizes = _triple("grid", grid, as_index), _triple("block", block, operator.index)
    cluster = entry.required("reqnctapercluster")
    if "blocksareclusters" in entry.directives or (cluster is None and "explicitcluster" in entry.directives):
        recording.current().stop(f"{kernel.name} needs a launch by clusters, which the auditor cannot describe.")
    tensors: list[memory.Named] = []
    with memory.unmocked():
        parameters = []
        for name, parameter, value in zip(names, entry.parameters, arguments, strict=True):
            is_float = re.search(rf"\.f\d\d\s+{re.escape(parameter.name)}\b", ptx) is not None
            if is_float and type(value) is unknown.Unknown:
                parameters.append(b"")
                continue
            if isinstance(value, Varying) and not is_float and not parameter.is_array:
                parameters.append(_varying(name, value, parameter.nbytes))
                continue
            number = float(value) if is_float and isinstance(value, int) else value
            data = bytes(_to_ctypes(name, number, tensors, parameter.nbytes))
            if len(data) != parameter.nbytes:
                raise TypeError(
                    f"{name} of {kernel.name} has {parameter.nbytes} bytes, but the argument has {len(data)}"
                )
            parameters.append(data)
        renamed = prefer_variables(tensors)
        names = [renamed.get(name, name) for name in names]
        tensors = [(renamed[name], tensor) for name, tensor in tensors]
        record = Launch(title, ptx, *sizes, tuple(parameters), tuple(names), (), frames.user_line(), entry=symbol)
        record = replace(record, cluster=cluster or record.cluster, shared_bytes=shared_bytes)
        memory.apply_writes(*launching.submit(record, tensors, f"{symbol} {kernel.options} {sizes[1]}"))


def _symbol_in(ptx: str, name: str) -> str:
    """The kernel may be named by its symbol, or as in the C++ source."""
    entries = [function.name for function in parse(ptx).functions.values() if function.is_entry]
    matches = [it for it in entries if demangled(it).replace(" ", "") == name.replace(" ", "")]
    if name in entries or len(matches) == 1:
        return name if name in entries else matches[0]
    if matches:
        raise PtxError(f"the PTX has several kernels named {name}; give one of their symbols: {', '.join(matches)}")
    raise PtxError(f"the PTX has no kernel named {name}; it has {', '.join(map(demangled, entries)) or 'none'}")


def _file_for(kernel: NativeKernel) -> str:
    """A name under which the report can quote text that is in no file."""
    stem = re.sub(r"\W.*", "", kernel.name.rpartition("::")[2]) or "kernel"
    names = (f"{stem}{f'_{number}' if number > 1 else ''}.{kernel.language}" for number in range(1, len(_texts) + 2))
    file = next(name for name in names if _texts.setdefault(name, kernel.text) == kernel.text)
    cells.remember(file, kernel.text.splitlines(keepends=True))
    return file


def _with_own_lines(ptx: str, file: str) -> str:
    """Let each instruction name its own line of the PTX."""
    # The parser's errors then name the right line too.
    parse(ptx)
    lines = ptx.split("\n")
    for number, line in enumerate(lines, 1):
        if re.match(r"\s*(@!?%?\w+\s+)?[a-z][\w.:]*[\s;]", line) and ";" in line:
            lines[number - 1] = f".loc 1 {number} 0\n{line}"
    return "\n".join([*lines, f'.file 1 "{file}"\n'])


@functools.cache
def _source_names(name: str, texts: Sequence[str], count: int) -> list[str] | None:
    """The names in the C++ declaration, if it is plain enough to read without a compiler."""
    function = name.partition("<")[0].rpartition("::")[2].strip()
    for text in (re.sub(r"//[^\n]*|/\*.*?\*/", "", it, flags=re.DOTALL) for it in texts if function in it):
        for listed in re.findall(rf"__global__[^;{{]*?\b{re.escape(function)}\s*\(([^()]*)\)", text):
            names = re.findall(r"(\w+)\s*(?:,|$)", re.sub(r"<[^<>]*>|\[[^\]]*\]|=[^,]*", "", listed))
            if len(names) == len(set(names)) == count:
                return names
    return None


def _triple(name: str, sizes: Dimensions, to_index: Callable[[Any], int]) -> tuple[int, int, int]:
    given = [to_index(size) for size in (sizes if isinstance(sizes, Sequence) else [sizes])]
    if not 1 <= len(given) <= 3:
        raise ValueError(f"{name} is {sizes}; give one to three sizes")
    x, y, z = [*given, 1, 1][:3]
    return x, y, z


def _to_ctypes(name: str, value: Any, tensors: list[memory.Named], width: int = 4) -> Any:
    """One argument or field. `width` is that of a plain number."""
    if isinstance(value, unknown.Unknown):
        unknown.refuse()
    if isinstance(value, torch.Tensor):
        if not contents.on_device(value):
            raise ValueError(f"{name} is a CPU tensor, which a kernel cannot reach")
        tensors.append((name, value))
        return ctypes.c_void_p(memory.address_of(value))
    if isinstance(value, tuple):
        return _to_struct(name, value, tensors)
    if isinstance(value, float) and not isinstance(value, np.generic) and width in _FLOATS:
        value = _FLOATS[width](value)
    if isinstance(value, np.generic):
        return (_WORDS[value.dtype.alignment] * (value.nbytes // value.dtype.alignment)).from_buffer_copy(
            value.tobytes()
        )
    if isinstance(value, ctypes.Structure | ctypes.Array | ctypes._SimpleCData):
        return value
    if value is None:
        return ctypes.c_void_p()
    if isinstance(value, bytes):
        return (ctypes.c_uint8 * len(value)).from_buffer_copy(value)
    if not isinstance(value, int) or width not in _WORDS:
        raise TypeError(f"{name} cannot be a {type(value).__name__}; give a tensor, a number, or a tuple for a struct")
    _check_fit(name, value, width)
    return _WORDS[width](operator.index(value))


def _check_fit(name: str, number: Any, width: int) -> None:
    if not -(256**width) // 2 <= number < 256**width:
        raise OverflowError(f"{name} is {number:,}, which does not fit in its {8 * width} bits")


def _varying(name: str, number: Any, width: int) -> bytes:
    """The analysis reads a parameter's bytes as signed, so the range is split where the top bit changes."""
    _check_fit(name, number, width)
    signed = number if number < 256**width // 2 else number - 256**width
    if isinstance(signed, Varying):
        return VaryingParameter.of(signed)
    return bytes(signed.to_bytes(width, "little", signed=True))


def _to_struct(name: str, fields: tuple[Any, ...], tensors: list[memory.Named]) -> ctypes.Structure:
    parts = [
        _to_ctypes(f"{name}.{label}", field, tensors, 1 if isinstance(field, bool) else 4)
        for label, field in zip(getattr(fields, "_fields", range(len(fields))), fields, strict=True)
    ]

    class Struct(ctypes.Structure):
        _fields_ = [(f"field{place}", type(part)) for place, part in enumerate(parts)]

    return Struct(*parts)
