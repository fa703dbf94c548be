"""Notices new processes, whose launches the auditor cannot follow."""

import os
import re
import sys
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from kernellib.audit.capture import frames, patches, recording

_REASON = "Another process starts here, and the auditor cannot see its launches."
# Compilers and libraries run these to learn about the machine or to build code. None of them launches a kernel.
_TOOLS = re.compile(
    r"(ptxas|nvcc|cuobjdump|nvdisasm|nvidia-smi|ldconfig|ldd|ld|objdump|gcc|g\+\+|cc|c\+\+|clang|clang\+\+"
    r"|uname|lscpu|file|which|git)(-blackwell|-[\d.]+)?"
)
_PLAIN_COMMAND = re.compile(r"[\w ./=,+-]+")
# For each of Python's audit events that starts a program, the place of the command among its arguments.
_COMMAND_AT = {"subprocess.Popen": 1, "os.posix_spawn": 1, "os.exec": 1, "os.system": 0}
_EVENTS = frozenset({*_COMMAND_AT, "os.fork", "os.forkpty"})


def install() -> None:
    def start(real: Any, process: BaseProcess) -> None:
        # The start methods `spawn` and `forkserver` raise no audit event.
        _leave_gap()
        real(process)

    patches.wrap(BaseProcess, "start", start)
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and not (event in _COMMAND_AT and _runs_a_tool(arguments[_COMMAND_AT[event]])):
        _leave_gap()


def _runs_a_tool(command: Any) -> bool:
    words = ["sh", "-c", os.fsdecode(command)] if isinstance(command, str | bytes) else list(map(os.fsdecode, command))
    if len(words) == 3 and Path(words[0]).name == "sh" and words[1] == "-c" and _PLAIN_COMMAND.fullmatch(words[2]):
        words = words[2].split()
    return bool(words) and _TOOLS.fullmatch(Path(words[0]).name) is not None


def _leave_gap() -> None:
    library = Path(os.__file__).parent
    skipped = (f"{library}/{name}" for name in ("subprocess.py", "multiprocessing/", "concurrent/"))
    recording.current().gap(_REASON, frames.user_line(*skipped))
