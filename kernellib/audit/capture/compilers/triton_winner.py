"""An autotuner's winner, which on a GPU may be any configuration that was timed, and how Python learns it.

Code that learns it gets a real configuration, and the case is run again for each of the others.
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner, Config
from triton.runtime.jit import JITCallable, KernelInterface

from kernellib.audit.capture import frames, patches, recording

_OPAQUE = (type, ModuleType, torch.Tensor, KernelInterface, JITCallable)


@dataclass(frozen=True)
class AnyWinner:
    tuning_key: Hashable
    configs: Mapping[str, Config]

    def choose(self) -> Config:
        return self.configs[recording.current().choose_winner(self.tuning_key, tuple(self.configs))]


def _chosen(held: Any) -> Any:
    return held.choose() if isinstance(held, AnyWinner) else held


class _Cache(dict[Any, Any]):
    """A `UserDict` would hash the keys in its own frames, which fixes any size in them that stands for a range."""

    def __getitem__(self, key: Any) -> Any:
        return _chosen(super().__getitem__(key))

    def __iter__(self) -> Iterator[Any]:
        """With this, `dict(cache)` and `cache.copy()` go through `__getitem__`."""
        return super().__iter__()

    def __repr__(self) -> str:
        return repr(dict(self))

    def get(self, key: Any, default: Any = None) -> Any:
        return _chosen(super().get(key, default))

    def pop(self, key: Any, *default: Any) -> Any:
        return _chosen(super().pop(key, *default))

    def values(self) -> Any:
        return dict(self).values()

    def items(self) -> Any:
        return dict(self).items()


def _best_config(tuner: Any) -> Any:
    if "best_config" not in vars(tuner):
        raise AttributeError(f"{type(tuner).__name__!r} object has no attribute 'best_config'")
    return _chosen(vars(tuner)["best_config"])


def _cache(tuner: Any) -> _Cache:
    if not isinstance(vars(tuner)["cache"], _Cache):
        vars(tuner)["cache"] = _Cache(vars(tuner)["cache"])
    return vars(tuner)["cache"]


def _store(name: str, tuner: Any, value: Any) -> None:
    vars(tuner)[name] = value


def install() -> None:
    """Triton keeps both on each autotuner, so its class has neither."""
    for name, read in (("best_config", _best_config), ("cache", _cache)):
        patches.add(Autotuner, name, property(read, partial(_store, name)))


def state_of(callbacks: Iterable[Any]) -> list[Any]:
    """The objects that these reach without their arguments. A callback that changes them has passed something on."""
    found, seen = [it for it in callbacks if callable(it)], set()
    for holder in found:
        if id(holder) not in seen:
            seen.add(id(holder))
            found += _held_by(holder)
    return found


def _held_by(holder: Any) -> list[Any]:
    # `isinstance` would ask a mock for its class, which may count as a use of its value.
    kind = type(holder)
    if kind is FunctionType:
        return [] if frames.is_machinery(holder.__code__.co_filename) else _variables_of(holder)
    if kind in (MethodType, BuiltinMethodType):
        return [holder.__self__, getattr(holder, "__func__", None)]
    if kind is partial:
        return [holder.func, holder.args, holder.keywords]
    if issubclass(kind, dict):
        return [*dict.keys(holder), *dict.values(holder)]
    if issubclass(kind, list | tuple | set):
        return list(holder)
    is_opaque = issubclass(kind, _OPAQUE) or kind.__module__.startswith("kernellib.audit.")
    return [] if is_opaque else list(getattr(holder, "__dict__", {}).values())


def _variables_of(function: FunctionType) -> list[Any]:
    variables = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            variables.append(cell.cell_contents)
    variables += function.__defaults__ or ()
    # A module or a class leads to most of the process, so only the attributes that the function names are followed.
    spaces = [vars(it) for it in variables if issubclass(type(it), type | ModuleType)]
    return [*variables, *(space.get(name) for space in spaces for name in function.__code__.co_names)]
