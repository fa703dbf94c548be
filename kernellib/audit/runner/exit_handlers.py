"""Calls the functions that a case leaves to `atexit`, since they may still launch kernels."""

import atexit
import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from kernellib.audit.capture import frames, patches

_handlers: list[functools.partial[Any]] = []


def track() -> None:
    patches.wrap(atexit, "register", _register)
    patches.wrap(atexit, "unregister", _unregister)


@contextlib.contextmanager
def called_afterwards() -> Iterator[None]:
    _handlers.clear()
    yield
    while _handlers:
        _handlers.pop()()


def _register(real: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What a library or an import registers cleans up state that the next size still needs, so it is left alone."""
    # The frame in between is the patch's.
    caller = sys._getframe(2)
    is_importing = any(it.f_code.co_filename.startswith("<frozen importlib") for it, _ in traceback.walk_stack(caller))
    if is_importing or frames.is_installed(caller.f_code.co_filename):
        return real(function, *args, **kwargs)
    _handlers.append(functools.partial(function, *args, **kwargs))
    return function


def _unregister(real: Callable[..., None], function: Callable[..., Any]) -> None:
    _handlers[:] = [handler for handler in _handlers if handler.func != function]
    real(function)
