"""Launches that the auditor cannot follow. Each must leave a gap in the verdict."""

import importlib.abc
import importlib.machinery
import multiprocessing.process
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from kernellib.audit.capture import frames, recording


def install() -> None:
    start_process = multiprocessing.process.BaseProcess.start

    def start(process: multiprocessing.process.BaseProcess) -> None:
        recording.current().gap("Another process starts here, and the auditor cannot see its launches.")
        start_process(process)

    multiprocessing.process.BaseProcess.start = start  # type: ignore[method-assign, assignment]
    sys.meta_path.insert(0, _AfterImport("cutlass.base_dsl.dsl", _stop_at_cute_calls))


def _stop_at_cute_calls(module: ModuleType) -> None:
    def stop(*args: Any, **kwargs: Any) -> None:
        caller = frames.user_line(f"{Path(str(module.__file__)).parents[1]}/")
        recording.current().stop("This is a CuTe DSL kernel, which the auditor cannot read yet.", caller)

    module.BaseDSL._func = stop


class _AfterImport(importlib.abc.MetaPathFinder):
    """Patches a module if the case imports it. Importing it in advance would cost every audit a second."""

    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self.name, self.patch = name, patch

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == self.name else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self.patch(module)

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec
