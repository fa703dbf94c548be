"""Makes a shared library out of Python functions, with no compiler.

The library holds no code, but only symbols whose absolute addresses are those of ctypes callbacks. Once it is loaded,
the dynamic linker gives it to everything that asks for its name: ctypes, `dlopen` in C, or an extension that needs it.
"""

import ctypes
import inspect
import struct
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

# The numbers of 64-bit little-endian ELF, by their names in <elf.h>.
_ET_DYN, _PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK, _READ_AND_WRITE = 3, 1, 2, 0x6474E551, 6
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT, _DT_SONAME = 0, 4, 5, 6, 10, 11, 14
_GLOBAL_FUNCTION, _SHN_ABS = 0x12, 0xFFF1
_HEADER, _SEGMENT, _SYMBOL, _ENTRY = map(struct.Struct, ("<16sHHIQQQIHHHHHH", "<IIQQQQQQ", "<IBBHQQ", "<qQ"))
_N_SEGMENTS, _N_ENTRIES, _LARGEST_PAGE = 3, 7, 65_536

# The library points at its callbacks for as long as the process lives.
_kept: list[object] = []


def load(name: str, functions: Mapping[str, Any], folder: Path, mode: int = ctypes.RTLD_LOCAL) -> None:
    """`functions` has a ctypes callback for each symbol."""
    addresses = {symbol: ctypes.cast(it, ctypes.c_void_p).value or 0 for symbol, it in functions.items()}
    file = folder / name
    file.write_bytes(_image(name, addresses))
    try:
        _kept.append((functions, ctypes.CDLL(str(file), mode)))
    finally:
        file.unlink()


def _image(name: str, addresses: dict[str, int]) -> bytes:
    strings, symbols = b"\0" + name.encode() + b"\0", bytes(_SYMBOL.size)
    for symbol, address in addresses.items():
        symbols += _SYMBOL.pack(len(strings), _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
        strings += symbol.encode() + b"\0"
    # A hash table with a single bucket, in which each symbol leads to the one before it.
    count = len(addresses)
    hashes = struct.pack(f"<{count + 4}I", 1, count + 1, count, 0, *range(count))

    entries_at = _HEADER.size + _N_SEGMENTS * _SEGMENT.size
    symbols_at = entries_at + _N_ENTRIES * _ENTRY.size
    hashes_at = symbols_at + len(symbols)
    strings_at = hashes_at + len(hashes)
    tags = {_DT_SONAME: 1, _DT_SYMTAB: symbols_at, _DT_SYMENT: _SYMBOL.size, _DT_HASH: hashes_at}
    tags |= {_DT_STRTAB: strings_at, _DT_STRSZ: len(strings), _DT_NULL: 0}
    entries, size = b"".join(_ENTRY.pack(*entry) for entry in tags.items()), strings_at + len(strings)
    segments = (
        _SEGMENT.pack(_PT_LOAD, _READ_AND_WRITE, 0, 0, 0, size, size, _LARGEST_PAGE)
        + _SEGMENT.pack(_PT_DYNAMIC, _READ_AND_WRITE, *[entries_at] * 3, len(entries), len(entries), 8)
        + _SEGMENT.pack(_PT_GNU_STACK, _READ_AND_WRITE, 0, 0, 0, 0, 0, 16)
    )
    with Path(sys.executable).open("rb") as python:
        identity, _, machine, version, *_ = _HEADER.unpack(python.read(_HEADER.size))
    layout = (_HEADER.size, 0, 0, _HEADER.size, _SEGMENT.size, _N_SEGMENTS, 0, 0, 0)
    return (
        _HEADER.pack(identity, _ET_DYN, machine, version, 0, *layout) + segments + entries + symbols + hashes + strings
    )


def callback(function: Callable[..., int | None]) -> Any:
    """A C function that takes integers and pointers, and returns a status. None stands for success."""
    n_arguments = len(inspect.signature(function).parameters)
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * n_arguments)(lambda *args: function(*args) or 0)


def as_int(word: int) -> int:
    """The upper half of a register that passes an `int` may hold anything."""
    return ctypes.c_int(word).value


def put(address: int, layout: str, *values: Any) -> None:
    """Writes a result where the caller asked for it. `layout` is as for `struct`."""
    if address:
        data = struct.pack(layout, *values)
        ctypes.memmove(address, data, len(data))


def put_text(address: int, room: int, text: str) -> None:
    if as_int(room) > 0:
        data = text.encode()[: as_int(room) - 1]
        put(address, f"{len(data) + 1}s", data)
