"""CUDA C++ and plain PTX kernels, for a case to launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from kernellib.audit.model.errors import UsageError

Dimensions = int | Sequence[int]


@dataclass(frozen=True)
class NativeKernel:
    """Made by `cuda_kernel` or `ptx_kernel`. It runs nowhere: its launches are only audited."""

    language: Literal["cu", "ptx"]
    text: str
    name: str
    # The file that `text` came from, if any.
    file: str | None = None
    options: tuple[str, ...] = ()
    # Set in the auditor's process only.
    launcher: ClassVar[Callable[..., None] | None] = None

    def __call__(self, grid: Dimensions, block: Dimensions, *arguments: Any, shared_bytes: int = 0) -> None:
        """Launch it. A tensor stands for its pointer, `None` for a null one, and a tuple for a struct of those fields.

        A number takes the width of its parameter. In a struct, an `int` or a `float` has 32 bits; for another width,
        give a ctypes or numpy scalar. `bytes` and a `ctypes.Structure` pass as they are, and may hold a `data_ptr()`.
        `shared_bytes` is the size of the dynamic shared memory, the third number between `<<<` and `>>>`.
        """
        if NativeKernel.launcher is None:
            raise UsageError(f"{self.name} can be launched only inside a case, under audit.check or `kernellib audit`.")
        NativeKernel.launcher(self, grid, block, arguments, shared_bytes)

    def __repr__(self) -> str:
        return self.name


def cuda_kernel(source: str | Path, name: str, *, options: Sequence[str] = ()) -> NativeKernel:
    """The `__global__` function `name`, such as "gather<float, 128>", from C++ text or from a `Path`.

    NVRTC compiles it at its first launch, with `options` such as `["-DWIDTH=128", "-I/path/to/headers"]`. Host code,
    such as a launcher, is left out.
    """
    if isinstance(options, str):
        raise UsageError(f"options is a string. Give a list, such as [{options!r}].")
    return NativeKernel("cu", *_read(source, name), tuple(options))


def ptx_kernel(text: str | Path, name: str) -> NativeKernel:
    """The `.entry` whose symbol or C++ name is `name`, from PTX text or from a `Path`."""
    return NativeKernel("ptx", *_read(text, name))


def _read(source: str | Path, name: str) -> tuple[str, str, str | None]:
    if not isinstance(source, str | Path) or not isinstance(name, str) or not name:
        raise UsageError("Give the source as text or as a Path, and then the kernel's name.")
    if isinstance(source, str):
        return source, name, None
    if not source.is_file():
        raise UsageError(f"There is no file {source}.")
    return source.read_text(encoding="utf-8"), name, str(source.absolute())
