"""Gives the worker's modules the constants, functions and kernels that the caller has set in its own.

The worker imports each module afresh. The caller cannot know what a fresh import gives, so it describes what it has,
and the worker takes over whatever differs.
"""

import contextlib
import enum
import importlib.abc
import importlib.machinery
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from kernellib.audit.model.errors import UsageError
from kernellib.audit.runner.origins import why_it_may_differ

# A module's name for something, or that and one of its attributes.
Path = tuple[str, ...]
_SCALARS = (bool, int, float, str, type(None))
_COMPILERS = ("triton", "cutlass")
_MACHINERY = ("triton.", "cutlass.", "torch.", "tvm_ffi.", "kernellib.audit.", "__main__.", "__mp_main__.")
_MOST_ITEMS, _LONGEST_SHOWN = 256, 60


@dataclass(frozen=True)
class Setting:
    description: str
    # None if it cannot be sent.
    pickled: bytes | None


Settings = dict[str, dict[Path, Setting]]


def snapshot(dumps: Callable[[object], bytes]) -> Settings:
    """The settings of the user's own modules, and of the installed packages that hold kernels."""
    files = {name: _namespace(module).get("__file__") for name, module in list(sys.modules.items())}
    standard = sysconfig.get_path("stdlib")
    modules = {
        name: file
        for name, file in files.items()
        if isinstance(file, str) and file.endswith(".py") and not f"{name}.".startswith(_MACHINERY)
        if "-packages" in file or not file.startswith(standard)
    }
    with_kernels = {name.partition(".")[0] for name in modules if _namespace(sys.modules[name]).keys() & _COMPILERS}
    settings: Settings = {}
    for name, file in modules.items():
        if "-packages" not in file or name.partition(".")[0] in with_kernels:
            found = _settings_in(sys.modules[name])
            settings[name] = {path: Setting(text, _try(dumps, value)) for path, (text, value) in found.items()}
    return settings


def _try(dumps: Callable[[object], bytes], value: object) -> bytes | None:
    with contextlib.suppress(Exception):  # It matters only if the worker turns out to need it.
        return dumps(value)
    return None


def _namespace(value: object) -> dict[str, Any]:
    """Without any lookup that a lazy module or a proxy could act on."""
    with contextlib.suppress(AttributeError, TypeError):
        return dict(object.__getattribute__(value, "__dict__"))
    return {}


def _settings_in(module: ModuleType) -> dict[Path, tuple[str, object]]:
    found: dict[Path, tuple[str, object]] = {}
    for name, value in _namespace(module).items():
        for path, each in [((name,), value), *(((name, key), it) for key, it in _attributes(value, module))]:
            if name.isidentifier() and not name.startswith("__") and (text := _describe(each)) is not None:
                found[path] = text, each
    return found


def _attributes(value: Any, module: ModuleType) -> Iterator[tuple[str, object]]:
    """The settings that a class, an object of the same package or an autotuner holds."""
    owner = value if issubclass(type(value), type) else type(value)
    home = str(_namespace(owner).get("__module__"))
    is_local = (
        home == module.__name__ if owner is value else home.partition(".")[0] == module.__name__.partition(".")[0]
    )
    if home == "triton.runtime.autotuner" and "configs" in _namespace(value):
        yield "configs", value.configs
    elif (is_local or type(value) is SimpleNamespace) and not issubclass(owner, enum.Enum):
        yield from ((key, it) for key, it in _namespace(value).items() if not str(key).startswith("_"))


def _describe(value: Any, depth: int = 0) -> str | None:
    """Text that is equal for equal settings in two processes. It is None for anything that is not a setting."""
    kind = type(value)
    if kind in _SCALARS or issubclass(kind, enum.Enum):
        return repr(value)
    if issubclass(kind, tuple) or kind in (list, dict):
        if len(value) > _MOST_ITEMS or depth > 4:
            return None
        items = [_describe(each, depth + 1) for each in (list(value.items()) if kind is dict else value)]
        return None if None in items else f"[{', '.join(map(str, items))}]"
    if kind is FunctionType:
        return f"the function {value.__globals__.get('__name__')}.{value.__code__.co_qualname}"
    package = str(kind.__module__).partition(".")[0]
    if package in ("torch", "numpy", "triton") and kind.__name__.startswith(("dtype", "int", "float")):
        return str(value)
    if package == "functools" and kind.__name__ == "partial":
        return f"{_describe(value.func, depth + 1)} with {_describe((value.args, value.keywords), depth + 1)}"
    if package == "triton" and kind.__name__ == "constexpr":
        return f"constexpr({_describe(value.value, depth + 1)})"
    if package == "triton" and kind.__name__ == "Config":
        return _describe(value.all_kwargs(), depth + 1)
    if package == "triton" and "fn" in _namespace(value):
        function = value
        while hasattr(function, "fn") and not hasattr(function, "raw_src"):
            function = function.fn
        # Under TRITON_INTERPRET, the caller's kernels keep no text, and the worker's do.
        text = "".join(getattr(function, "raw_src", ()))
        function = getattr(function, "fn", function)
        return f"the kernel {function.__module__}.{function.__qualname__}\n{text}"
    return None


def _agree(ours: str | None, theirs: str) -> bool:
    return ours == theirs or (ours is not None and theirs.endswith("\n") and ours.startswith(theirs))


class _Carrier(importlib.abc.MetaPathFinder):
    """It waits for the outermost import to end, since a package may go on to set up the modules that it imports."""

    def __init__(self) -> None:
        self.settings: Settings = {}
        self._done: set[str] = set()
        self._depth = 0

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self.settings:
            return None
        later = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_carry(module: ModuleType) -> None:
                with self.deferring():
                    execute(module)

            vars(spec.loader)["exec_module"] = execute_and_carry
        return spec

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
            while self._depth == 1 and (waiting := sorted(self.settings.keys() & sys.modules.keys() - self._done)):
                self._done.update(waiting)
                for name in waiting:
                    _carry(sys.modules[name], self.settings[name])
        finally:
            self._depth -= 1


_carrier = _Carrier()


def carrying(settings: Settings) -> contextlib.AbstractContextManager[None]:
    """Apply the settings to what is imported by the end of the block, and from then on to each later import."""
    _carrier.settings = settings
    if _carrier not in sys.meta_path:
        sys.meta_path.insert(0, _carrier)
    return _carrier.deferring()


def _carry(module: ModuleType, settings: dict[Path, Setting]) -> None:
    from kernellib.audit.capture import recording  # It imports torch, which the caller need not have loaded.

    fresh = _settings_in(module)
    for path, setting in settings.items():
        if path not in fresh or _agree(fresh[path][0], setting.description):
            continue
        name, (text, value) = ".".join((module.__name__, *path)), fresh[path]
        theirs, ours = (each.partition("\n")[0][:_LONGEST_SHOWN] for each in (setting.description, text))
        if reason := why_it_may_differ(module, path[0], value, setting.description):
            # An installed library has many of these, and its users seldom set them.
            is_installed = "-packages" in str(module.__file__)
            if type(getattr(value, "value", value)) in ((int,) if is_installed else (bool, int, float)):
                recording.current().note(
                    f"{name} is {theirs} in your process, and the audit used {ours}, since {reason}. "
                    "To audit another value, set it inside the case."
                )
            continue
        if setting.pickled is not None:
            owner = module if len(path) == 1 else vars(module)[path[0]]
            carried = pickle.loads(setting.pickled)
            if carried is value and type(value) is FunctionType:
                continue  # It is one of torch's functions, which the worker has replaced.
            if _agree(_describe(carried), setting.description) or "the function" in setting.description:
                # A frozen dataclass refuses the usual way.
                (setattr if isinstance(owner, type) else object.__setattr__)(owner, path[-1], carried)
                fresh = _settings_in(module)
                recording.current().note(f"{name} is {theirs}, as in your process. A fresh import gives {ours}.")
                continue
        raise UsageError(
            f"{name} in your process is not what {module.__file__} now defines, and it cannot be sent to the auditor's "
            "process. If the file has changed, reload the module. Otherwise make that change inside the case."
        )
