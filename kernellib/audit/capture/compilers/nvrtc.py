"""Compiles CUDA C++ to PTX with line numbers."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from kernellib.audit.capture import inputs
from kernellib.audit.capture.compilers.cpp import includes
from kernellib.audit.capture.compilers.cpp.host_code import HostCode

# Each round removes the host code behind up to 100 errors, after which NVRTC stops.
_MAX_ROUNDS = 60


class CompileError(RuntimeError):
    """NVRTC refused the source. The message is its log."""


class Compiled(NamedTuple):
    ptx: str
    symbol: str
    # The source and the project's headers.
    texts: tuple[str, ...]


@functools.cache
def compile_to_ptx(
    source: str, file: str, name: str, options: tuple[str, ...], capability: tuple[int, int]
) -> Compiled:
    """Compiles the kernel called `name`. Host code that NVRTC cannot read is left out."""
    runtime, libcuxx = map(find_nvidia_header_directory, ("cudart", "cccl"))
    folders = [Path(file).parent, *filter(None, (runtime, libcuxx))]
    inputs.record_headers(source, file, options)
    arch = f"compute_{capability[0]}{capability[1]}{'a' if capability[0] >= 9 else ''}"
    flags = [f"--gpu-architecture={arch}", "--generate-line-info", *(f"-I{folder}" for folder in folders), *options]
    # Without this, NVRTC refuses a `constexpr` function that is not marked for the device.
    flags += [] if {"-default-device", "--device-as-default-execution-space"} & {*options} else ["-default-device"]
    files, substitutes = (
        includes.project_files(source, file, options),
        includes.substitutes(libcuxx, whole_library=False),
    )
    defined = (re.sub(r"^(?:-D|--define-macro=)\s*(\w+)=?", r"#define \1 ", option) for option in options)
    texts, host_code = tuple(files.values()), HostCode(files, "\n".join([*substitutes.values(), *defined]))
    for round_ in range(_MAX_ROUNDS):
        ptx, symbol, log = _compile(file, substitutes | files, name, [*flags, "--disable-warnings"])
        if ptx:
            # NVRTC takes a bare name for a file in the working folder.
            return Compiled(ptx.replace(f'"{Path(file).absolute()}"', f'"{file}"'), symbol, texts)
        if round_ == 0:
            substitutes = includes.substitutes(libcuxx, whole_library=True)
            host_code.remove_functions(log)
        elif not (host_code.remove_functions(log) or host_code.remove_declarations(log)):
            break
    causes = host_code.causes(log)
    explanation = ["", "These were taken for host code, and left out:", *causes] if causes else []
    raise CompileError("\n".join([f"{name} does not compile:", log.strip(), *explanation]))


def _compile(file: str, files: dict[str, str], name: str, flags: Sequence[str]) -> tuple[str, str, str]:
    """The PTX and the kernel's symbol, or else the log."""
    headers = {header.encode(): text.encode() for header, text in files.items() if header != file}
    program = _checked(
        *nvrtc.nvrtcCreateProgram(files[file].encode(), file.encode(), len(headers), [*headers.values()], [*headers])
    )
    try:
        _checked(*nvrtc.nvrtcAddNameExpression(program, name.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            return "", "", _text(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        symbol = _checked(*nvrtc.nvrtcGetLoweredName(program, name.encode())).decode()
        return _text(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), symbol, ""
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(status: Any, result: Any = None) -> Any:
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC answered {status.name}")
    return result


def _text(program: Any, get_size: Any, get_text: Any) -> str:
    buffer = bytes(_checked(*get_size(program)))
    _checked(*get_text(program, buffer))
    return buffer.rstrip(b"\0").decode(errors="replace")
