"""The top-level definitions of modules, as text. An edit is one of them with other text."""

import ast
import builtins
import difflib
import functools
import hashlib
import importlib.util
import linecache
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from kernellib.audit.runner.origins import names_bound


class EditError(ValueError):
    """An edit that names nothing, is ambiguous, or is never used."""


@dataclass(frozen=True)
class Definition:
    """One top-level statement of `module`. Its text starts at `line` of `file`."""

    module: str
    names: tuple[str, ...]
    text: str
    file: str
    line: int
    # The values of `names`, where they were given as objects. The text then only shows them.
    values: tuple[Any, ...] | None = field(default=None, compare=False)

    @property
    def node(self) -> ast.stmt:
        return _parse(self.text)

    @property
    def is_import(self) -> bool:
        return self.values is None and isinstance(self.node, ast.Import | ast.ImportFrom)

    @property
    def is_function(self) -> bool:
        return self.values is None and isinstance(self.node, ast.FunctionDef)

    @property
    def is_triton(self) -> bool:
        decorators = (
            [ast.unparse(each) for each in getattr(self.node, "decorator_list", ())] if self.is_function else []
        )
        return any(each.startswith(("triton.", "jit")) for each in decorators)

    @property
    def reads(self) -> set[str]:
        return set() if self.values is not None else _names_read(self.node)

    @property
    def reads_at_import(self) -> set[str]:
        """A function's body looks its names up when it runs, but its decorators and defaults keep their values."""
        if self.values is not None or not isinstance(self.node, ast.FunctionDef):
            return self.reads
        parts = [*self.node.decorator_list, *self.node.args.defaults, *self.node.args.kw_defaults]
        return {name for part in parts if part is not None for name in _names_read(part)}

    def means_the_same(self, other: "Definition") -> bool:
        """Comments and line breaks do not count."""
        return self.text == other.text or (self.values is None and ast.dump(self.node) == ast.dump(other.node))


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> ast.stmt:
    return ast.parse(text).body[0]


def _names_read(root: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(root):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.alias):
            names.add(node.name)
    return names


@functools.lru_cache(maxsize=1024)
def definitions_in(source: str, file: str, module: str) -> tuple[Definition, ...]:
    lines, found = source.split("\n"), []
    for node in ast.parse(source, file).body:
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
        text = "\n".join(lines[first - 1 : node.end_lineno])
        if len(ast.parse(text).body) > 1:  # Semicolons put several statements on a line.
            text = ast.unparse(node)
        if names := tuple(dict.fromkeys(names_bound(node))):
            found.append(Definition(module, names, text + "\n", file, first))
    return tuple(found)


def read(file: str) -> str:
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


def keep_in_memory(source: str, name: str) -> str:
    """A file name under which Triton, tracebacks and the auditor find this text. Other text gets another name."""
    file = f"edit-{hashlib.sha256(source.encode()).hexdigest()[:8]}/{name}"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    return file


def family_of(module: ModuleType) -> tuple[Definition, ...]:
    """What a module or a whole package defines, then what the modules define from which it takes Triton code.

    The package's modules are read and not imported, since some take seconds to import.
    """
    files = {module.__name__: str(module.__file__)}
    for folder in getattr(module, "__path__", ()):
        for path in sorted(Path(folder).rglob("*.py")):
            parts = path.relative_to(folder).with_suffix("").parts
            files[".".join([module.__name__, *parts]).removesuffix(".__init__")] = str(path)
    found = [each for name, file in files.items() for each in definitions_in(read(file), file, name)]
    for definition in found:  # The list grows as imports are followed.
        for name in _imported_modules(definition):
            file = getattr(sys.modules.get(name), "__file__", None) or ""
            if name not in files and file.endswith(".py") and name.partition(".")[0] not in ("triton", "torch"):
                files[name] = file
                if "triton.jit" in read(file):
                    found += definitions_in(read(file), file, name)
    return tuple(each for each in found if not each.is_import)


def _imported_modules(definition: Definition) -> list[str]:
    match definition.node:
        case ast.Import(names=names):
            return [each.name for each in names]
        case ast.ImportFrom(module=module, names=names, level=level):
            package = (
                definition.module if definition.file.endswith("__init__.py") else definition.module.rpartition(".")[0]
            )
            parent = importlib.util.resolve_name("." * level + (module or ""), package)
            return [parent, *(f"{parent}.{each.name}" for each in names)]
    return []


def globals_read(definition: Definition) -> list[str]:
    nodes = list(ast.walk(definition.node))
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return sorted({node.id for node in nodes if isinstance(node, ast.Name)} - local - set(vars(builtins)))


def find(name: str, definitions: Sequence[Definition], module: str, preferred: frozenset[str]) -> Definition:
    """Where several modules have the name, those that are edited already come first, and then those of Triton code."""
    found = {each.module: each for each in definitions if name in each.names}
    if not found:
        raise EditError(no_such(name, {name for each in definitions for name in each.names}, module))
    with_triton = {each.module for each in definitions if each.is_triton}
    for group in (found.keys(), preferred, {module}, with_triton):
        if len(chosen := found.keys() & group) == 1:
            return found[chosen.pop()]
    raise EditError(f"{name} is defined in {' and '.join(found)}. Pass the one module that you mean.")


def no_such(name: str, known: set[str], module: str) -> str:
    guess = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, 1))
    return f"{module} defines no {name}.{guess}"
