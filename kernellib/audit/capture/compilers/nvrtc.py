"""Compiles CUDA C++ to PTX with line numbers."""

import functools
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from kernellib.audit.capture import inputs

# NVRTC has no standard library, and nearly every kernel asks it for these types.
_INTEGERS = "#pragma once\n" + "".join(
    f"typedef signed {kind} int{bits}_t; typedef unsigned {kind} uint{bits}_t;\n"
    f"namespace std {{ using ::int{bits}_t; using ::uint{bits}_t; }}\n"
    for kind, bits in (("char", 8), ("short", 16), ("int", 32), ("long", 64))
)
_INTEGERS += (
    "typedef long intptr_t; typedef unsigned long uintptr_t; namespace std { using ::size_t; using ::uintptr_t; }\n"
)
_HEADERS = {"stdint.h": _INTEGERS} | dict.fromkeys(("cstdint", "cstddef", "stddef.h"), "#include <stdint.h>\n")
# What these declare for device code is built into NVRTC.
_HEADERS |= dict.fromkeys(
    ("cuda_runtime.h", "cuda.h", "device_launch_parameters.h", "math.h", "cmath", "stdio.h", "cstdio"), ""
)


class CompileError(RuntimeError):
    """NVRTC refused the source. The message is its log."""


@functools.cache
def compile_to_ptx(
    source: str, file: str, name: str, options: tuple[str, ...], capability: tuple[int, int]
) -> tuple[str, str]:
    """The PTX, and the symbol of the kernel called `name` in it."""
    folders = [Path(file).parent, *filter(None, map(find_nvidia_header_directory, ("cudart", "cccl")))]
    inputs.record_headers(source, file, options)
    arch = f"compute_{capability[0]}{capability[1]}{'a' if capability[0] >= 9 else ''}"
    flags = [f"--gpu-architecture={arch}", "--generate-line-info", *(f"-I{folder}" for folder in folders), *options]
    headers, names = [text.encode() for text in _HEADERS.values()], [header.encode() for header in _HEADERS]
    program = _checked(*nvrtc.nvrtcCreateProgram(source.encode(), file.encode(), len(headers), headers, names))
    _checked(*nvrtc.nvrtcAddNameExpression(program, name.encode()))
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        log = _text(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        raise CompileError(f"{name} does not compile:\n{log.strip()}")
    symbol = _checked(*nvrtc.nvrtcGetLoweredName(program, name.encode())).decode()
    # NVRTC takes a bare name for a file in the working folder.
    ptx = _text(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).replace(f'"{Path(file).absolute()}"', f'"{file}"')
    return ptx, symbol


def _checked(status: Any, result: Any = None) -> Any:
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC answered {status.name}")
    return result


def _text(program: Any, get_size: Any, get_text: Any) -> str:
    buffer = bytes(_checked(*get_size(program)))
    _checked(*get_text(program, buffer))
    return buffer.rstrip(b"\0").decode(errors="replace")
