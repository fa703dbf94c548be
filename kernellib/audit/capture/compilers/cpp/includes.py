"""Finds the files that a source includes, and gives NVRTC substitutes for the host's libraries."""

import re
from collections.abc import Sequence
from pathlib import Path

_INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*)(["<])([^">\n]+)[">]', re.MULTILINE)
_HEADERS = Path(__file__).with_name("headers")
# libcu++ has these for device code.
_IN_LIBCUXX = "array bit bitset complex concepts functional initializer_list numeric optional ratio span tuple variant"
_STANDARD = (
    "algorithm any atomic barrier charconv chrono codecvt compare condition_variable deque exception execution "
    "filesystem format forward_list fstream future iomanip ios iosfwd iostream istream iterator latch limits list "
    "locale map memory memory_resource mutex new numbers ostream queue random ranges regex semaphore set shared_mutex "
    "source_location sstream stack stdexcept streambuf string string_view system_error thread type_traits typeindex "
    "typeinfo unordered_map unordered_set utility valarray vector version"
)
_OF_C = (
    "assert ctype errno fenv float inttypes limits locale math signal stdarg stdbool stddef stdint stdio stdlib "
    "string time"
)
_OF_THE_HOST = (
    "unistd dlfcn fcntl pthread malloc memory execinfo cxxabi omp Python nccl mpi nvml nvrtc cudnn cublas cublas_v2 "
    "cublasLt cusparse cuda_runtime cuda_runtime_api cuda_device_runtime_api cuda_profiler_api cudaTypedefs "
    "driver_types device_launch_parameters"
)
_C_HEADERS = {*(f"c{name}" for name in _OF_C.split()), *(f"{name}.h" for name in f"{_OF_C} {_OF_THE_HOST}".split())}
_FOLDERS_OF_THE_HOST = ("sys/", "bits/", "tvm/", "dlpack/", "pybind11/", "nanobind/", "spdlog/", "nvtx3/")
_FOLDERS_OF_TORCH = ("torch/", "ATen/", "c10/")
# libcu++ takes a second to compile, so this is at first only C's library.
_LIBRARY = "kernellib_library.h"


def substitutes(libcuxx: str | None, *, whole_library: bool) -> dict[str, str]:
    """By their names. CUDA's own headers include some of C's too."""
    headers = dict.fromkeys(_C_HEADERS, "#include <kernellib_c.h>\n")
    headers[_LIBRARY] = f"#include <kernellib_{'std' if whole_library else 'c'}.h>\n"
    headers |= {
        f"kernellib_{it}": f"#include <kernellib_std.h>\n#include <cuda/std/{it}>\n" for it in _IN_LIBCUXX.split()
    }
    if libcuxx and (integers := Path(libcuxx, "cuda/std/cstdint")).is_file():
        # Under NVRTC alone, libcu++ makes `int64_t` a `long long`. Overloads that were written for Linux need a `long`.
        headers["cuda/std/cstdint"] = integers.read_text().replace("signed long long;", "signed long;")
    return headers | {file.name: file.read_text() for file in _HEADERS.glob("*.h")}


def _substitute_for(name: str) -> str | None:
    if name in _IN_LIBCUXX.split():
        return f"kernellib_{name}"
    if name.startswith(_FOLDERS_OF_TORCH):
        return "kernellib_torch.h"
    if name == "cub/cub.cuh":
        return "kernellib_cub.h"
    if name in ("climits", "limits.h", "cfloat", "float.h"):
        # The preprocessor would take a missing macro of theirs for 0.
        return "kernellib_std.h"
    return (
        _LIBRARY if name in _C_HEADERS or name in _STANDARD.split() or name.startswith(_FOLDERS_OF_THE_HOST) else None
    )


def folders_in(options: Sequence[str]) -> list[Path]:
    return [Path(it) for it in re.findall(r"^(?:-I|--include-path)[=\s]*(.+)", "\n".join(options), re.MULTILINE)]


def project_files(source: str, file: str, options: Sequence[str]) -> dict[str, str]:
    """The source and the project's headers, which now include one another by the full paths that are their keys.

    A header that is not found is left for the compiler to miss, since its macros might have changed the kernel.
    """
    folders = [Path(file).parent, *folders_in(options)]
    files, pending = {}, {file: source}

    def resolve(include: re.Match[str], beside: Path) -> str:
        name = include[3]
        substitute = _substitute_for(name)
        # A project's own "math.h" comes first. A library's headers do not, even if the options name their folder.
        is_replaced = substitute and (include[2] == "<" or "/" in name or name.startswith("cuda"))
        candidates = () if is_replaced else (folder / name for folder in [beside] * (include[2] == '"') + folders)
        if (path := next((str(it.resolve()) for it in candidates if it.is_file()), None)) is None:
            return f"{include[1]}<{substitute}>" if substitute else include[0]
        if path not in files:
            pending[path] = Path(path).read_text(errors="replace")
        return f'{include[1]}"{path}"'

    while pending:
        name, text = pending.popitem()
        files[name] = text
        files[name] = _INCLUDE.sub(lambda include: resolve(include, Path(name).parent), text)  # noqa: B023
    return files
