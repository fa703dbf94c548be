"""Tells the user's stack frames from those of torch, Triton and the auditor."""

import sys
import sysconfig
from pathlib import Path
from types import FrameType

import torch
import triton

from kernellib.audit.model.records import SourceLine

AUDITOR = f"{Path(__file__).parents[1]}/"
_TORCH, _TRITON = f"{Path(torch.__file__).parent}/", f"{Path(triton.__file__).parent}/"
# The last is the name that torch gives the Python code of a traced graph.
_MACHINERY: tuple[str, ...] = (AUDITOR, _TORCH, _TRITON, "<frozen ", "<eval_with_key>")
_is_machinery: dict[str, bool] = {}


def add_generated_code(folder: Path) -> None:
    """The code that a compiler writes into this folder belongs to the line that called it."""
    global _MACHINERY
    _MACHINERY += (f"{folder}/",)
    _is_machinery.clear()


def is_machinery(file: str) -> bool:
    """Whether code in this file only passes the user's calls along."""
    # A file's package has been imported by the time that its code runs, so the answer does not change.
    if file not in _is_machinery:
        _is_machinery[file] = file.startswith((*_MACHINERY, *folders("cutlass", "tvm_ffi", "wrapt", "_pytest")))
    return _is_machinery[file]


def is_installed(file: str) -> bool:
    return "-packages/" in file or file.startswith((sysconfig.get_path("stdlib"), "<frozen "))


def is_users(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in sys.stdlib_module_names and not is_machinery(frame.f_code.co_filename)


def folders(*packages: str) -> list[str]:
    return [f"{sys.modules[package].__path__[0]}/" for package in packages if package in sys.modules]


def user_frame(*skipped_folders: str) -> FrameType:
    """The innermost frame of the case, or of a library that it called."""
    frame = sys._getframe()
    while frame.f_back is not None:
        # A wrapper that a library generates has no file, and belongs to its caller.
        owner = frame.f_back if skipped_folders and frame.f_code.co_filename == "<string>" else frame
        if not owner.f_code.co_filename.startswith(_MACHINERY + skipped_folders):
            break
        frame = frame.f_back
    return frame


def user_line(*skipped_folders: str) -> SourceLine:
    frame = user_frame(*skipped_folders)
    return SourceLine(frame.f_code.co_filename, frame.f_lineno)


def cute_dsl_caller() -> SourceLine:
    return user_line(*folders("cutlass", "tvm_ffi"))


def launch_line() -> SourceLine:
    """The line that says `kernel[grid](...)`, even where a library has put its own autotuner in between."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_qualname != "KernelInterface.__getitem__.<locals>.<lambda>":
        frame = frame.f_back
    if frame is None or frame.f_back is None:
        return user_line(_TORCH)
    return SourceLine(frame.f_back.f_code.co_filename, frame.f_back.f_lineno)
