"""Blanks out the host code in the files that NVRTC complains of. Every line keeps its number.

Nothing is removed whose absence could change the device code in silence: device code that needs a removed name no
longer compiles. A field stays, and so does what it may use if something else of that name could take its place.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from kernellib.audit.capture.compilers.cpp.declarations import DIRECTIVE, Declaration, declarations

_ERROR = re.compile(r"^(.+?)\((\d+)\): (?:catastrophic )?error.*", re.MULTILINE)
_DEFINITION = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)((?:\\\r?\n|.)*)", re.MULTILINE)
_DIRECTIVE_OR_CHARACTER = re.compile(rf"({DIRECTIVE})|[^\n]", re.MULTILINE | re.DOTALL)
_ON_DEVICE = frozenset({"__device__", "__global__", "__constant__", "__shared__", "__managed__"})
# The macros for `__device__` in CUDA's own headers, which are not searched for definitions.
_ON_DEVICE_IN_CUDA = frozenset({"_CCCL_DEVICE", "_CCCL_HOST_DEVICE", "_CCCL_API", "_CCCL_DEVICE_API"})
_AT_COMPILE_TIME = frozenset({"constexpr", "consteval"})
# A member with one of these takes no room in an object.
_NO_FIELD = frozenset({"static", "using", "typedef", "friend", "static_assert"})


@dataclass(frozen=True)
class _Removed:
    name: str
    error: str


class HostCode:
    """`files` has each text by its name, and is edited in place. `macros` is further text with definitions."""

    def __init__(self, files: dict[str, str], macros: str) -> None:
        self._files, self._original = files, dict(files)
        self._macros: dict[str, set[str]] = {}
        for text in (macros, *files.values()):
            for name, body in _DEFINITION.findall(text):
                self._macros.setdefault(name, set()).update(re.findall(r"\w+", body))
        self._on_device = set(_ON_DEVICE | _ON_DEVICE_IN_CUDA)
        while more := {name for name, body in self._macros.items() if body & self._on_device} - self._on_device:
            self._on_device |= more
        self._parsed: dict[str, list[Declaration]] = {}
        self._without_functions: set[str] = set()
        self._removed: dict[Declaration, _Removed] = {}

    def remove_functions(self, log: str) -> bool:
        """Removes all host functions from the files that the compiler's log blames. False if none was left."""
        before = dict(self._files)
        for file in {it[1] for it in _ERROR.finditer(log) if it[1] in self._files} - self._without_functions:
            self._without_functions.add(file)
            self._remove_functions(file, self._declarations(file), are_members=False)
        return self._files != before

    def remove_declarations(self, log: str) -> bool:
        """Removes the other declarations of the host that the log blames. False if there are none."""
        before = dict(self._files)
        for error in (it for it in _ERROR.finditer(log) if it[1] in self._files):
            self._remove_at(error[1], int(error[2]), error[0])
        return self._files != before

    def causes(self, log: str) -> list[str]:
        """Why the names that the log misses were removed."""
        missed = set(re.findall(r'"(?:[\w:]*::)?(\w+)"', log))
        return list(dict.fromkeys(it.error for it in self._removed.values() if it.name in missed))

    def _declarations(self, file: str) -> list[Declaration]:
        if file not in self._parsed:
            self._parsed[file] = declarations(self._original[file])
        return self._parsed[file]

    def _is_for_device(self, declaration: Declaration) -> bool:
        return bool(self._on_device & (declaration.head if declaration.kind == "function" else declaration.words))

    def _remove_functions(self, file: str, found: Iterable[Declaration], *, are_members: bool) -> None:
        for it in found:
            self._remove_functions(file, it.members, are_members=True)
            if it.body is None or not self._is_host_function(it):
                continue
            if not are_members:
                self._blank(file, it.start, it.end)
                line = self._original[file].count("\n", 0, it.start) + 1
                self._removed[it] = _Removed(it.name, f"{file}({line}): {it.name} is a host function")
                continue
            # A member stays declared, since a constructor or a virtual function changes its class.
            self._blank(file, it.tokens[it.body].start, it.end, ";")
            for token in (token for token in it.tokens[: it.body] if token.text == "__host__"):
                self._blank(file, token.start, token.end)

    def _remove_at(self, file: str, line: int, error: str) -> None:
        lines = self._original[file].split("\n")
        start = sum(map(len, lines[: line - 1])) + line - 1
        end = start + len("".join(lines[line - 1 : line]))
        for it in self._removable(self._declarations(file), start, end, are_members=False):
            self._blank(file, it.start, it.end)
            self._removed.setdefault(it, _Removed(it.name, error))

    def _removable(
        self, found: Iterable[Declaration], start: int, end: int, *, are_members: bool
    ) -> Iterator[Declaration]:
        """The smallest declarations on this line that can go."""
        for it in (it for it in found if it.start < end and start < it.end):
            if members := list(self._removable(it.members, start, end, are_members=True)):
                yield from members
                continue
            is_function = it.kind == "function"
            shapes_its_class = are_members and ("virtual" in it.head if is_function else not it.head & _NO_FIELD)
            is_replaceable = it.kind == "class" or is_function or "template" in it.head or self._n_named[it.name] > 1
            may_be_used = not self._is_host_function(it) and it.name in self._needed
            if not (self._is_for_device(it) or shapes_its_class or (may_be_used and is_replaceable)):
                yield it

    def _is_host_function(self, it: Declaration) -> bool:
        return it.kind == "function" and not self._is_for_device(it) and not it.head & _AT_COMPILE_TIME

    def _without_host_functions(self, found: Iterable[Declaration]) -> Iterator[Declaration]:
        """With the members of classes."""
        for it in (it for it in found if not self._is_host_function(it)):
            yield it
            yield from self._without_host_functions(it.members)

    @cached_property
    def _usable(self) -> list[Declaration]:
        return [it for file in self._files for it in self._without_host_functions(self._declarations(file))]

    @cached_property
    def _n_named(self) -> Counter[str]:
        return Counter(it.name for it in self._usable)

    @cached_property
    def _needed(self) -> set[str]:
        """Every word that device code may reach."""
        uses = {name: set(body) for name, body in self._macros.items()}
        pending: list[str] = []
        for it in self._usable:
            fields = (member.words for member in it.members if member.kind == "other")
            words = it.head.union(*fields) if it.kind == "class" else it.words
            uses.setdefault(it.name, set()).update(words)
            pending += words if self._is_for_device(it) else ()
        needed: set[str] = set()
        while pending:
            if (word := pending.pop()) not in needed:
                needed.add(word)
                pending += uses.get(word, ())
        return needed

    def _blank(self, file: str, start: int, end: int, first: str = " ") -> None:
        """Directives stay, since a macro outlives the function that defines it."""
        text = self._files[file]
        blank = _DIRECTIVE_OR_CHARACTER.sub(lambda match: match[1] or " ", text[start + 1 : end])
        self._files[file] = text[:start] + first + blank + text[end:]
