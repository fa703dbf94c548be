"""Keeps each case's result until its survey has ended, so that a rerun of a killed survey starts where it stopped."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import sys
import time
import warnings
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from kernellib._files import cache_folder, write_whole
from kernellib.audit.api import EVERY_VARIABLE, Inputs
from kernellib.survey.plan import Entry
from kernellib.survey.results import CaseResult

# The compilers read these from C++, where no read can be recorded.
_NATIVE_VARIABLES = (
    "TRITON_",
    "CUTE_",
    "CUDA_",
    "NVRTC_",
    "NVPTX_",
    "TORCH_",
    "PYTORCH_",
    "LLVM_",
    "MLIR_",
    "DISABLE_",
    "LD_",
)
_KEPT_BY_THE_SHELL = {"_", "OLDPWD", "SHLVL"}
_ABANDONED_SECONDS = 30 * 24 * 3600


class SavedResults:
    """A result's file is named by a hash of the case and its environment.

    It also holds a hash of the files and variables that the case read, which are known only after the run.
    """

    def __init__(self) -> None:
        self._folder = cache_folder("surveys")
        package = Path(__file__).parents[1]
        self._setting = [
            sys.version,
            sys.path,
            str(Path.cwd()),
            sorted((str(it.name), str(it.version)) for it in importlib.metadata.distributions()),
            sorted(item for item in os.environ.items() if item[0].startswith(_NATIVE_VARIABLES)),
            _states(sorted(str(file) for part in ("audit", "survey") for file in (package / part).rglob("*.py"))),
        ]

    def load(self, entry: Entry) -> CaseResult | None:
        try:
            kept = json.loads(self._file(entry).read_text(encoding="utf-8"))
        except (OSError, ValueError):
            return None
        inputs = Inputs(**kept["inputs"])
        return kept["case"] if kept["digest"] == _digest_of(inputs, _states(inputs.files)) else None

    def save(self, entry: Entry, case: CaseResult, inputs: Inputs, started_ns: int) -> None:
        states = _states(inputs.files)
        # If a file changed while the case ran, nobody knows which version it read.
        if any(state and state[0] >= started_ns for state in states):
            return
        kept = {"case": case, "inputs": asdict(inputs), "digest": _digest_of(inputs, states)}
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_whole(self._file(entry), json.dumps(kept))
        except OSError as error:
            message = f"This survey cannot be resumed if it is killed: {self._folder}: {error.strerror}."
            warnings.warn(f"{message} XDG_CACHE_HOME chooses another folder.", stacklevel=1)

    def discard(self, entries: Iterable[Entry]) -> None:
        """Deletes the results of these cases, and any that another survey left long ago."""
        with contextlib.suppress(OSError):
            old = [file for file in self._folder.iterdir() if file.stat().st_mtime < time.time() - _ABANDONED_SECONDS]
            for file in (*map(self._file, entries), *old):
                file.unlink(missing_ok=True)

    def _file(self, entry: Entry) -> Path:
        return self._folder / f"{_digest([self._setting, entry])}.json"


def _states(files: Iterable[str]) -> list[tuple[int, ...] | None]:
    return [_state(Path(file)) for file in files]


def _state(file: Path) -> tuple[int, ...] | None:
    """The first item is the inode's change time. Unlike the modification time, no tool can set it back."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


def _digest_of(inputs: Inputs, states: list[tuple[int, ...] | None]) -> str:
    """Only a digest is stored, since a variable may hold a secret."""
    names = {*inputs.variables, *(os.environ if EVERY_VARIABLE in inputs.variables else ())} - _KEPT_BY_THE_SHELL
    return _digest([states, [(name, os.environ.get(name)) for name in sorted(names)]])


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
