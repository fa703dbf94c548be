"""Describes a place where an engine calls a kernel, and checks the description against the engine's source.

The source is parsed and not imported. So the check can run in an engine's first process, before the workers start,
without loading its model code or initialising CUDA.
"""

import ast
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

NAMING_FIELDS = ("id", "attr", "name", "arg")


@dataclass(frozen=True)
class Site:
    """A function or a method of an engine, and what takes its place."""

    family: str
    # The modules that call it, in each of which the name is rebound. A method's name is "Class.method".
    modules: Sequence[str]
    name: str
    # Takes the engine's arguments. It raises ValueError, before anything is written, for a call that it cannot serve.
    ours: Callable[..., Any] | None = None
    # Takes a `Comparison` and the engine's arguments, and returns our result.
    verify: Callable[..., Any] | None = None
    # The parameters of the engine's function, in order, and that function as "module:name" if it is defined elsewhere.
    parameters: str = ""
    defined_as: str = ""
    # The other names that `ours` and `verify` rely on, by the module that has them.
    needs: Mapping[str, str] = field(default_factory=dict)
    # The module that calls a method, if that is not the one that has its class.
    called_in: str = ""
    # A site without `ours` keeps the engine's kernel, and logs this reason when it is first called.
    lacking: str = ""

    @property
    def label(self) -> str:
        return f"{self.family}:{self.name}"


class Source:
    """The syntax trees of one installed package."""

    def __init__(self, package: str) -> None:
        spec = importlib.util.find_spec(package)
        self._roots = [Path(each) for each in (spec and spec.submodule_search_locations) or ()]
        self._trees: dict[str, ast.Module | None] = {}

    def tree(self, module: str) -> ast.Module | None:
        if module not in self._trees:
            stems = [root.joinpath(*module.split(".")[1:]) for root in self._roots]
            files = [
                file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py")) if file.exists()
            ]
            self._trees[module] = ast.parse(files[0].read_bytes()) if files else None
        return self._trees[module]


def changes(site: Site, source: Source) -> Iterator[str]:
    """Each way in which the engine differs from what the site expects."""
    home, _, defined_name = (site.defined_as or f"{site.modules[0]}:{site.name}").partition(":")
    callers = (site.called_in,) if site.called_in else site.modules
    for module in dict.fromkeys((*site.modules, *callers, home, *site.needs)):
        if (tree := source.tree(module)) is None:
            yield f"there is no module {module}"
            continue
        if module in site.modules and "." in site.name and _parameters(tree, site.name) is None:
            yield f"{module} no longer defines {site.name}"
        if module in callers and not _uses(tree, site.name):
            yield f"{module} no longer calls {site.name}"
        if module == home and site.ours:
            found = _parameters(tree, defined_name)
            if found is None:
                yield f"{module} no longer defines {defined_name}"
            elif found != site.parameters.split():
                yield f"{module}.{defined_name} takes ({', '.join(found)}), not ({', '.join(site.parameters.split())})"
        if module in site.needs and (missing := sorted(set(site.needs[module].split()) - _names(tree))):
            yield f"{module} no longer has {', '.join(missing)}"


def _uses(tree: ast.Module, name: str) -> bool:
    """Whether the module looks the name up, which rebinding it can only affect if it does."""
    _, is_method, last = name.rpartition(".")
    if is_method:
        return any(isinstance(node, ast.Attribute) and node.attr == last for node in ast.walk(tree))
    return any(isinstance(node, ast.Name) and node.id == name and type(node.ctx) is ast.Load for node in ast.walk(tree))


def _parameters(tree: ast.Module, name: str) -> list[str] | None:
    node: Any = tree
    for part in name.split("."):
        definitions = (each for each in node.body if isinstance(each, ast.ClassDef | ast.FunctionDef))
        if (node := next((each for each in definitions if each.name == part), None)) is None:
            return None
    if not isinstance(node, ast.FunctionDef):
        return None
    every = (*node.args.posonlyargs, *node.args.args, node.args.vararg, *node.args.kwonlyargs, node.args.kwarg)
    return [each.arg for each in every if each]


def _names(tree: ast.Module) -> set[str]:
    """Every name and attribute that the module defines or mentions."""
    return {name for node in ast.walk(tree) for key in NAMING_FIELDS if (name := getattr(node, key, None))}
