"""The three forms of a case, as the worker loads and calls them."""

import functools
import importlib.util
import inspect
import numbers
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from kernellib.audit.model.errors import UsageError, similar_file, suggestion
from kernellib.audit.runner import transport

Function = Callable[..., object]
_PLAIN = (int, bool, float, str, range, type(None))


@dataclass(frozen=True)
class Script:
    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    def load(self) -> Function:
        sys.path.insert(0, str(self.path.parent))
        sys.argv = [str(self.path)]
        return lambda: runpy.run_path(str(self.path), run_name="__main__")


@dataclass(frozen=True)
class FunctionInFile:
    path: Path
    name: str

    def load(self) -> Function:
        module = _import_file(self.path)
        if not callable(getattr(module, self.name, None)):
            defined = [
                name for name, it in vars(module).items() if inspect.isfunction(it) and it.__module__ == module.__name__
            ]
            callables = [name for name, it in vars(module).items() if callable(it)]
            raise UsageError(
                f"{self.path} has no function {self.name!r}. It defines: {', '.join(defined) or 'none'}."
                f"{suggestion(self.name, defined) or suggestion(self.name, callables)}"
            )
        return getattr(module, self.name)


@functools.cache
def _import_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]
    name = f"{path.stem}_case" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@dataclass(frozen=True)
class PackedFunction:
    name: str
    package: transport.Package

    def load(self) -> Function:
        function, objects = transport.unpack(self.package)
        return functools.partial(function, **objects) if objects else function


Case = Script | FunctionInFile | PackedFunction


def find_case(case: str | Function, sizes: dict[str, Any]) -> tuple[Case, dict[str, Any]]:
    """The case, and the sizes that it must still be given. Other arguments, such as kernels, travel with it."""
    sizes = {
        name: int(size) if isinstance(size, numbers.Integral) and not isinstance(size, int) else size
        for name, size in sizes.items()
    }
    plain = {name: size for name, size in sizes.items() if type(size) in _PLAIN}
    objects = {name: size for name, size in sizes.items() if name not in plain}
    if callable(case):
        function = case.func if isinstance(case, functools.partial) else case
        return PackedFunction(
            getattr(function, "__name__", type(case).__name__), transport.pack((case, objects))
        ), plain
    if objects:
        raise UsageError(f"{next(iter(objects))} must be a number, a string or a range, since the case is in a file.")
    if not isinstance(case, str):
        raise UsageError(f"A case is a function, 'file.py:function' or 'script.py', not {type(case).__name__}.")
    file, colon, name = case.rpartition(":")
    path = Path(file.removesuffix(":") if colon else case)
    if not path.is_file():
        forms = " Name a case as file.py:function, or a whole script as script.py."
        raise UsageError(f"There is no file {path}.{similar_file(path) or forms}")
    return FunctionInFile(path.absolute(), name) if colon else Script(path.absolute()), plain


def check_sizes(case: Case, function: Function, sizes: dict[str, Any]) -> None:
    if isinstance(case, Script) and sizes:
        raise UsageError(
            f"A whole script takes no sizes. To set {next(iter(sizes))}, name a function: {case.name}:FUNCTION."
        )
    if hasattr(function, "arg_names"):
        raise UsageError(f"{case.name} is a kernel. A case is a function that makes its tensors and launches it.")
    parameters = inspect.signature(function).parameters.values()
    named = [it for it in parameters if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)]
    names = [parameter.name for parameter in named]
    unknown = [name for name in sizes if name not in names]
    if unknown and not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        listing = ", ".join(names) or "none"
        raise UsageError(f"{case.name} has no size {unknown[0]!r}. It takes: {listing}.{suggestion(unknown[0], names)}")
    missing = [it.name for it in named if it.default is it.empty and it.name not in sizes]
    if missing:
        raise UsageError(f"{case.name} needs a value for {', '.join(missing)}, such as {missing[0]}=4096.")


def call(function: Function, sizes: dict[str, Any]) -> None:
    function(**sizes)
