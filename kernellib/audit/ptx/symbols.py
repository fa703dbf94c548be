"""The names in the source of C++'s mangled symbols."""

import ctypes
import re
from functools import cache


@cache
def demangled(symbol: str) -> str:
    """Such as "paged::append<float, 128>", with no parameters or result type. Any other symbol stays as it is."""
    signature = _signature(symbol) if symbol.startswith("_Z") else None
    if signature is None:
        return symbol
    name, depth = "", 0
    for character in re.sub(r"\(anonymous namespace\)::", "", signature):
        if character == "(" and depth == 0:
            break
        depth += {"<": 1, ">": -1}.get(character, 0)
        name = "" if character == " " and depth == 0 else name + character
    return name or symbol


def _signature(symbol: str) -> str | None:
    try:
        # torch needs this library too.
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return None
    demangle.restype, status = ctypes.c_char_p, ctypes.c_int()
    text = demangle(symbol.encode(), None, None, ctypes.byref(status))
    return text.decode(errors="replace") if status.value == 0 else None
