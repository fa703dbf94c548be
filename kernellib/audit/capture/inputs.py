"""Records the files and the environment variables that a worker reads, so that a kept result can be known to be stale.

Each is written to a log before it is read, so the log is whole however the worker ends.
"""

import contextlib
import importlib.util
import itertools
import json
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LOG = "inputs.jsonl"
# The ending of a file in the compile cache. Its contents follow from its name, so it is no input.
COMPILED_KERNEL = ".triton.gz"
# Stands for a scan of the whole environment. No variable can have this name.
EVERY_VARIABLE = "="
_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">\n]+)[">]', re.MULTILINE)
_INSTALLED = (f"{sys.prefix}/lib/", f"{sys.base_prefix}/lib/")
_FRAMES_TO_THE_READER = 4


@dataclass(frozen=True)
class Inputs:
    # With those that were looked for and do not exist, since making one changes the case too.
    files: list[str]
    variables: list[str]


def read_log(folder: Path) -> Inputs:
    rows = [json.loads(line) for line in (folder / LOG).read_text().split("\n")[:-1]]
    return Inputs(*([name for kind, name in rows if kind == wanted] for wanted in ("file", "variable")))


def record(folder: Path) -> None:
    """Runs in the worker's parent, before torch is imported. The caller asks for the log by creating it."""
    if not (folder / LOG).exists():
        return
    recorder = _Recorder(folder)
    sys.addaudithook(recorder.on_event)
    sys.meta_path.insert(0, recorder)

    class Environment(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, name: str) -> str:
            recorder.on_variable(name)
            return super().__getitem__(name)

        def __iter__(self) -> Iterator[str]:
            recorder.on_variable(EVERY_VARIABLE)
            return super().__iter__()

    os.environ.__class__ = Environment


def record_headers(source: str, file: str, options: Sequence[str]) -> None:
    """NVRTC opens headers where Python cannot see it, so they are read here as well."""
    flags = "\n".join(options)
    folders = [Path(file).parent, *map(Path, re.findall(r"^(?:-I|--include-path)[=\s]*(.+)", flags, re.MULTILINE))]
    first = re.findall(r"^(?:-include|--pre-include)[=\s]*(.+)", flags, re.MULTILINE)
    pending, seen = [(Path(), name) for name in (*first, *_INCLUDE.findall(source))], set()
    while pending:
        beside, name = pending.pop()
        for header in {(folder / name).absolute() for folder in (beside, *folders)}:
            with contextlib.suppress(OSError):
                text = header.read_text(errors="replace")
                if header.resolve() not in seen:
                    seen.add(header.resolve())
                    pending += [(header.parent, inner) for inner in _INCLUDE.findall(text)]


class _Recorder:
    def __init__(self, folder: Path) -> None:
        self._log = os.open(folder / LOG, os.O_WRONLY | os.O_APPEND)
        self._no_inputs = (f"{folder}/", "/proc/", "/sys/", "/dev/null", "/dev/urandom", "/dev/tty")
        self._seen: set[tuple[str, str]] = set()

    def add(self, kind: str, name: str) -> None:
        if (kind, name) not in self._seen:
            self._seen.add((kind, name))
            os.write(self._log, f"{json.dumps([kind, name])}\n".encode())

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            self._on_open(str(Path(os.fsdecode(arguments[0])).absolute()), arguments[2])
        elif event == "import" and arguments[1]:
            # Only an extension module comes with its file.
            self.add("file", arguments[1])

    def on_variable(self, name: str) -> None:
        # torch imports tqdm, which scans the environment for the look of its bars.
        callers = itertools.islice(traceback.walk_stack(sys._getframe()), _FRAMES_TO_THE_READER)
        if not any(frame.f_globals.get("__name__") == "tqdm.utils" for frame, _ in callers):
            self.add("variable", name)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        """Finds nothing. It notes where a new file would take this module's place."""
        for folder in sys.path if path is None else path:
            if not str(folder).startswith(_INSTALLED):
                stem = Path(folder, name.rpartition(".")[2]).absolute()
                self.add("file", f"{stem}.py")
                self.add("file", f"{stem}/__init__.py")

    def _on_open(self, file: str, flags: int) -> None:
        if file.endswith(COMPILED_KERNEL):
            return
        if file.endswith(".pyc"):
            with contextlib.suppress(ValueError):
                file = importlib.util.source_from_cache(file)
        if flags & (os.O_TRUNC | os.O_EXCL):
            # What the case has written itself is no input, even if it reads it later.
            self._seen.add(("file", file))
        elif not flags & os.O_WRONLY and not file.startswith(self._no_inputs) and not Path(file).is_dir():
            self.add("file", file)
