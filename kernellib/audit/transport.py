"""Carries a function to the worker, with the kernels and the source text that it needs."""

import importlib.abc
import importlib.machinery
import importlib.util
import io
import linecache
import marshal
import pickle
import sys
from dataclasses import dataclass
from types import CodeType
from typing import Any

import cloudpickle

from kernellib.audit.capture import pickling
from kernellib.audit.errors import UsageError


@dataclass(frozen=True)
class Package:
    pickled: bytes
    # Source that exists only in memory, such as a notebook's cells. Triton compiles from the text.
    sources: dict[str, list[str]]
    # The file of each module, or None for a bare package. pytest imports modules that no search path leads to.
    modules: dict[str, str | None]


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            # cloudpickle drops the file's name, which Triton needs to find a kernel's source.
            return marshal.loads, (marshal.dumps(obj),)
        return pickling.reduce(obj) or super().reducer_override(obj)


def pack(value: object) -> Package:
    stream = io.BytesIO()
    try:
        _Pickler(stream).dump((pickling.interactive_operators(), value))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"The case cannot be sent to the auditor's process: {error}. "
            "Make that object inside the case, or put the case in a file and pass 'file.py:function'."
        ) from None
    sources = {file: entry[2] for file, entry in list(linecache.cache.items()) if len(entry) == 4 and entry[1] is None}
    specs = {name: getattr(module, "__dict__", {}).get("__spec__") for name, module in list(sys.modules.items())}
    modules = {
        name: spec.origin
        for name, spec in specs.items()
        if spec is not None and spec.name == name and (spec.origin is None or spec.origin.endswith(".py"))
    }
    return Package(stream.getvalue(), sources, modules)


def unpack(package: Package) -> Any:
    for file, lines in package.sources.items():
        linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    sys.meta_path.append(_CallersModules(package.modules))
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
