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
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
_NAMES = frozenset({"int", "float", "type"})
# Functions, each with the code that it is to get.
Redirections = list[tuple[FunctionType, CodeType]]
# Equal code objects may come from different files, so the key has the address, and the entry keeps the code alive.
_known: dict[tuple[int, frozenset[str]], tuple[CodeType, CodeType | None]] = {}


def find_redirections() -> Redirections:
    """Changes nothing. It is best called before a fork, since a child that visits every object copies every page."""
    found = []
    functions: list[Any] = [it for it in gc.get_objects() if type(it) is FunctionType]
    for function in functions:
        code, names = function.__code__, _NAMES.difference(filter(function.__globals__.__contains__, _NAMES))
        if (id(code), names) not in _known:
            is_wanted = _mentions(code, names) and not frames.is_machinery(code.co_filename)
            _known[id(code), names] = code, _redirected(code, names) if is_wanted else None
        if (redirected := _known[id(code), names][1]) is not None and function.__builtins__ is vars(builtins):
            found.append((function, redirected))
    return found


def install(redirections: Redirections, replacements: Mapping[str, Callable[..., Any]]) -> None:
    """Every function of the user's or of a library calls these in place of the built-in functions of their names."""
    vars(builtins).update({_PREFIX + name: replacements[name] for name in _NAMES})
    for function, code in redirections:
        function.__code__ = code


def _mentions(code: CodeType, names: frozenset[str]) -> bool:
    inner = (it for it in code.co_consts if type(it) is CodeType)
    return not names.isdisjoint(code.co_names) or any(_mentions(it, names) for it in inner)


def _redirected(code: CodeType, names: frozenset[str]) -> CodeType:
    """The argument of `LOAD_GLOBAL` is twice the place of the name, plus 1 if the value is about to be called."""
    all_names, instructions = (*code.co_names, *(_PREFIX + name for name in names)), bytearray(code.co_code)
    if 2 * len(all_names) <= _LARGEST_ARGUMENT:
        # With so few names, each of these instructions is one byte for the operation and one for its argument.
        for place, (operation, argument) in enumerate(zip(code.co_code[::2], code.co_code[1::2], strict=True)):
            if operation == _LOAD_GLOBAL and argument % 2 and (name := all_names[argument // 2]) in names:
                instructions[2 * place + 1] = 2 * all_names.index(_PREFIX + name) + 1
    constants = tuple(_redirected(it, names) if type(it) is CodeType else it for it in code.co_consts)
    return code.replace(co_code=bytes(instructions), co_names=all_names, co_consts=constants)
