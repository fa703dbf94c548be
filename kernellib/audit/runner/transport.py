"""Carries a function to the worker, with the kernels and the source text that it needs."""

import importlib.abc
import importlib.machinery
import importlib.util
import io
import marshal
import pickle
import sys
from dataclasses import dataclass
from types import CodeType
from typing import Any

import cloudpickle

from kernellib.audit.capture import pickling
from kernellib.audit.model import cells
from kernellib.audit.model.errors import UsageError
from kernellib.audit.runner import overrides


@dataclass(frozen=True)
class Package:
    pickled: bytes
    # Source that exists only in memory, such as a notebook's cells. Triton compiles from the text.
    sources: dict[str, list[str]]
    # The file of each module, or None for a bare package. pytest imports modules that no search path leads to.
    modules: dict[str, str | None]
    settings: overrides.Settings


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, restored: dict[str, cells.Cell]) -> None:
        super().__init__(stream)
        self._cells = restored

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            cell = self._cells.get(obj.co_filename)
            # cloudpickle drops the file's name, which Triton needs to find a kernel's source.
            return marshal.loads, (marshal.dumps(cells.moved_to(cell, obj) if cell else obj),)
        return pickling.reduce(obj) or super().reducer_override(obj)


def pack(value: object) -> Package:
    restored = cells.restore_cells()

    def dumps(each: object) -> bytes:
        stream = io.BytesIO()
        _Pickler(stream, restored).dump(each)
        return stream.getvalue()

    try:
        pickled = dumps((pickling.interactive_operators(), value))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"The case cannot be sent to the auditor's process: {error}. "
            "Make that object inside the case, or put the case in a file and pass 'file.py:function'."
        ) from None
    specs = {name: getattr(module, "__dict__", {}).get("__spec__") for name, module in list(sys.modules.items())}
    modules = {
        name: spec.origin
        for name, spec in specs.items()
        if spec is not None and spec.name == name and (_is_bare_package(spec) or str(spec.origin).endswith(".py"))
    }
    return Package(pickled, cells.sources_in_memory(), modules, overrides.snapshot(dumps))


def _is_bare_package(spec: importlib.machinery.ModuleSpec) -> bool:
    """A module such as `six.moves` has no file either, but a loader of its own makes it."""
    return spec.origin is None and (spec.loader is None or isinstance(spec.loader, importlib.machinery.NamespaceLoader))


def unpack(package: Package) -> Any:
    for file, lines in package.sources.items():
        cells.remember(file, lines)
    sys.meta_path.append(_CallersModules(package.modules))
    with overrides.carrying(package.settings):
        return pickle.loads(package.pickled)[1]


class _CallersModules(importlib.abc.MetaPathFinder):
    def __init__(self, files: dict[str, str | None]) -> None:
        self.files = files

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self.files:
            return None
        file = self.files[name]
        if file is None:
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return importlib.util.spec_from_file_location(name, file)
