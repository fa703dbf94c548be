"""Keeps a varying size through `int(size)` and `float(size)`, which Python lets return only plain numbers.

`type(size)` must give `int` too. Replacing those names would change `type(x) is int` and `dtype=float`, so only
the calls of them are redirected.
"""

import builtins
import dis
import gc
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import Any

from kernellib.audit.capture import frames

_PREFIX = "_kernellib_calls_"
_LARGEST_ARGUMENT = 255


def install(replacements: Mapping[str, Callable[..., Any]]) -> None:
    """Every function of the user's or of a library calls these in place of the built-in functions of their names."""
    vars(builtins).update({_PREFIX + name: replacement for name, replacement in replacements.items()})
    for function in gc.get_objects():
        if type(function) is FunctionType and not frames.is_machinery(function.__code__.co_filename):
            names = replacements.keys() - function.__globals__.keys()
            if function.__builtins__ is vars(builtins) and _mentions(function.__code__, names):
                function.__code__ = _redirected(function.__code__, names)


def _mentions(code: CodeType, names: set[str]) -> bool:
    inner = (it for it in code.co_consts if type(it) is CodeType)
    return not names.isdisjoint(code.co_names) or any(_mentions(it, names) for it in inner)


def _redirected(code: CodeType, names: set[str]) -> CodeType:
    """The argument of `LOAD_GLOBAL` is twice the place of the name, plus 1 if the value is about to be called."""
    all_names, instructions = (*code.co_names, *(_PREFIX + name for name in names)), bytearray(code.co_code)
    if 2 * len(all_names) <= _LARGEST_ARGUMENT:
        for it in dis.get_instructions(code):
            if it.opname == "LOAD_GLOBAL" and it.argval in names and it.arg is not None and it.arg % 2:
                instructions[it.offset + 1] = 2 * all_names.index(_PREFIX + it.argval) + 1
    constants = tuple(_redirected(it, names) if type(it) is CodeType else it for it in code.co_consts)
    return code.replace(co_code=bytes(instructions), co_names=all_names, co_consts=constants)
