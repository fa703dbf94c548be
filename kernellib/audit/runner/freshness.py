"""Makes sure that a worker runs the code that is now on disk."""

import os
import site
import sys
import time
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

_State = tuple[int, ...] | None
_NEW_FOR_NS = 2 * 10**9


def keep_no_bytecode_of_new_files() -> None:
    """Python checks bytecode by its source's size and time in whole seconds, and two audits fit in one second."""
    write = SourceFileLoader.set_data

    def write_unless_new(loader: SourceFileLoader, *arguments: Any, **options: Any) -> None:
        if (state := _state(loader.path)) is not None and time.time_ns() - state[0] > _NEW_FOR_NS:
            write(loader, *arguments, **options)

    SourceFileLoader.set_data = write_unless_new  # type: ignore[method-assign, assignment]


class LoadedModules:
    def __init__(self, started_ns: int, earlier: "LoadedModules | None" = None) -> None:
        """`started_ns` is a time before the imports began."""
        specs = {name: getattr(module, "__dict__", {}).get("__spec__") for name, module in list(sys.modules.items())}
        self._files: dict[str, str] = {
            name: spec.origin
            for name, spec in specs.items()
            if isinstance(spec, ModuleSpec) and spec.name == name and spec.has_location and spec.origin
        }
        # Installing a package changes its folder. The package may be an optional import of torch, or add to the path.
        paths = (*self._files.values(), *site.getsitepackages(), site.getusersitepackages())
        self._states: dict[str, _State] = {path: _state(path) for path in paths} | (earlier._states if earlier else {})
        self._started_ns = started_ns

    def are_current(self) -> bool:
        for path, state in self._states.items():
            # Of a file that changed before its state was taken, either version may have been imported.
            if _state(path) != state or (state is not None and state[0] >= self._started_ns):
                return False
        # Another working folder, a changed search path or a new file may put another module in the place of one.
        found = (PathFinder.find_spec(name) for name in self._files if "." not in name)
        return all(spec is None or spec.origin in (None, self._files[spec.name]) for spec in found)


def _state(path: str) -> _State:
    """The time of the last change comes first. Unlike the modification time, no tool can set it back."""
    try:
        status = os.stat(path)  # noqa: PTH116  # Thousands are read before each audit, and `Path` triples the time.
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino
