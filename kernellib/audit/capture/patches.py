"""Applies every patch to another project's code. A patch that misses could hide launches, so it stops the audit."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import wrapt

from kernellib.audit.model.errors import UsageError

_failures: list[str] = []


def replace(owner: Any, name: str, new: Any) -> Any:
    """Replace an attribute that must exist, and return its old value."""
    # `mock` would create a missing attribute of a module if it has a builtin's name, as `torch.compile` does.
    old = getattr(owner, name)
    # With `start`, a test suite's `mock.patch.stopall()` would undo the patch.
    mock.patch.object(owner, name, new).__enter__()
    return old


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function with one that calls `wrapper(the_old_function, *args, **kwargs)`."""
    old = getattr(owner, name)
    replace(owner, name, functools.wraps(old)(lambda *args, **kwargs: wrapper(old, *args, **kwargs)))


def add(owner: Any, name: str, new: Any) -> None:
    """Set an attribute that some builds lack. The caller says which."""
    mock.patch.object(owner, name, new, create=True).__enter__()


def after_import(name: str, apply: Callable[[ModuleType], None]) -> None:
    """Patch a module once the case imports it. Importing it in advance would slow every audit."""

    def hook(module: ModuleType) -> None:
        with applying():
            apply(module)
        check()

    wrapt.register_post_import_hook(hook, name)


@contextlib.contextmanager
def applying() -> Iterator[None]:
    """Remembers a missing target for `check`, so that it stops the audit even if the case catches the error."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        _failures.append(str(error))


def check() -> None:
    if _failures:
        raise UsageError(
            f"The auditor cannot hook into the installed libraries, and could miss launches: {_failures[0]}. "
            "It supports torch 2.11 to 2.16, Triton 3.6 to 3.9 and CuTe DSL 4.5.3 to 4.9."
        )
