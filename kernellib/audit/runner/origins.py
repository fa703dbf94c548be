"""Tells a setting that the caller changed from a value that differs between two processes by itself."""

import ast
import functools
import importlib.util
import linecache
import re
import sys
from collections.abc import Iterator
from types import ModuleType

# The worker plays a card, and compiles where the caller may interpret.
_ASKS_THE_CARD = re.compile(r"cuda|driver|nvml|accelerator|get_device|current_device|device_count", re.IGNORECASE)
_WORKERS_OWN = ("TRITON_INTERPRET", "TRITON_CACHE_DIR", "CUDA_VISIBLE_DEVICES")
_NOT_FOLLOWED = {"numpy", "torch", "triton", *sys.stdlib_module_names}


def why_it_may_differ(module: ModuleType, name: str, fresh: object, theirs: str) -> str | None:
    """None if the worker is to take the caller's value, which `theirs` describes, in place of its `fresh` one."""
    if " __main__." in theirs.partition("\n")[0]:
        return None
    if isinstance(fresh, list | dict) and not fresh:
        return "it is a cache"
    if re.search(rf"^\s*global\s[\w ,]*?\b{name}\b", _source(module), re.MULTILINE):
        is_constant = name.isupper() and not name.startswith("_") and fresh is not None
        if not is_constant and fresh in (None, 0, -1, ""):
            return "the module's own code sets it as it runs"
    choices = [choice for statement in _binding(module, name) for choice in _choices(statement, name)]
    if choices and None not in choices and theirs not in choices:
        return None
    return "it depends on the card" if _asks_the_card(module, name) else None


@functools.cache
def _source(module: ModuleType) -> str:
    return "".join(linecache.getlines(getattr(module, "__file__", None) or ""))


@functools.cache
def _statements(module: ModuleType) -> dict[str, list[ast.stmt]]:
    """The top-level statements that bind each name."""
    found: dict[str, list[ast.stmt]] = {}
    for statement in ast.parse(_source(module)).body:
        for name in set(names_bound(statement)):
            found.setdefault(name, []).append(statement)
    return found


def _binding(module: ModuleType, name: str) -> list[ast.stmt]:
    return _statements(module).get(name) or _statements(module).get("*", [])


def names_bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from names_bound(child)


def _choices(node: ast.AST, name: str) -> Iterator[str | None]:
    """The values that a statement can give the name, where it picks among literals. None stands for any other."""
    match node:
        case ast.Constant(value=value):
            yield repr(value)
        case ast.IfExp(body=first, orelse=second):
            yield from (*_choices(first, name), *_choices(second, name))
        case ast.If(body=first, orelse=second):
            for statement in (*first, *second):
                if name in names_bound(statement):
                    yield from _choices(statement, name)
        case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
            yield from _choices(value, name)
        case _:
            yield None


def _asks_the_card(module: ModuleType, name: str) -> bool:
    """Follows the names that its definition reads, through the package's functions and imports."""
    reached = [(module, name)]
    for place, each in enumerate(reached):  # The list grows as names are followed.
        asks, reads = _reading(*each, is_called=place > 0)
        if asks:
            return True
        reached += [other for other in reads if other not in reached]
    return False


@functools.cache
def _reading(module: ModuleType, name: str, is_called: bool) -> tuple[bool, set[tuple[ModuleType, str]]]:
    """Whether a name's definition asks about the card itself, and the other names that it reads."""
    nodes: list[ast.AST] = []
    for statement in _binding(module, name) if str(getattr(module, "__file__", "")).endswith(".py") else ():
        # What a function does when it is called has no bearing on which function the name stands for.
        parts = statement.decorator_list if isinstance(statement, ast.FunctionDef) and not is_called else [statement]
        nodes += [node for part in parts for node in ast.walk(part)]
    words = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    words += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    reads_variable = any(isinstance(node, ast.Constant) and node.value in _WORKERS_OWN for node in nodes)
    asks = reads_variable or any(map(_ASKS_THE_CARD.search, words))
    return asks, {other for node in nodes for other in _followed(node, module, name)}


def _followed(node: ast.AST, module: ModuleType, name: str) -> Iterator[tuple[ModuleType, str]]:
    found: list[tuple[object, str]] = []
    match node:
        case ast.Name(id=other, ctx=ast.Load()):
            found = [(module, other)]
        case ast.Attribute(value=ast.Name(id=owner), attr=other):
            found = [(vars(module).get(owner), other)]
        case ast.ImportFrom(module=source, names=names, level=level):
            home = sys.modules.get(importlib.util.resolve_name("." * level + (source or ""), module.__package__))
            found = [
                (home, name if it.name == "*" else it.name) for it in names if (it.asname or it.name) in (name, "*")
            ]
    for home_module, other in found:
        if isinstance(home_module, ModuleType) and home_module.__name__.partition(".")[0] not in _NOT_FOLLOWED:
            yield home_module, other
