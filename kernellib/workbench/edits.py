"""Another version of some of a module's kernels, helpers and constants, which stands in for them on request."""

import difflib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import triton.language as tl

from kernellib.ops._modes import Backend, backend, chosen_backend
from kernellib.viz import text
from kernellib.workbench._definitions import (
    Definition,
    EditError,
    definitions_in,
    family_of,
    find,
    globals_read,
    keep_in_memory,
    read,
)
from kernellib.workbench._patching import Spread, is_cute, is_same_constant, patched
from kernellib.workbench._problems import name_of
from kernellib.workbench._usage import unwrapped, watching


@dataclass(frozen=True, repr=False)
class Edits:
    """Made by `edit` or `edit_cell`. It changes nothing by itself, and each method returns a new one."""

    module: str
    definitions: tuple[Definition, ...] = ()

    def set(self, **values: object) -> "Edits":
        """Give constants other values, or put other functions in place of these."""
        edits = self
        for name, value in values.items():
            original = find(name, self._current(), self.module, self._homes())
            present = vars(import_module(original.module)).get(name)
            shown = repr(value)
            if isinstance(present, tl.constexpr) and not isinstance(value, tl.constexpr):
                value, shown = tl.constexpr(value), f"tl.constexpr({shown})"
            if callable(unwrapped(present)) and not callable(unwrapped(value)):
                raise EditError(f"{name} is a function, and cannot be set to {shown}.")
            edits = edits._with(replace(original, names=(name,), text=f"{name} = {shown}\n", values=(value,)))
        return edits

    def replace(self, old: str, new: str, inside: str | None = None) -> "Edits":
        """Replace text that occurs exactly once. Triton code is searched first. `inside` names one definition."""
        searched = [each for each in self._current() if each.values is None]
        if inside is not None:
            searched = [find(inside, searched, self.module, self._homes())]
        found = [each for each in searched if old and old in each.text]
        found = [each for each in found if each.is_triton] or found
        if not found:
            lines = [line.strip() for each in searched for line in each.text.splitlines()]
            nearest = "".join(f" The nearest line is: {line}" for line in difflib.get_close_matches(old, lines, 1, 0.4))
            raise EditError(f"{old!r} is nowhere in {inside or self.module}.{nearest}")
        if (count := sum(each.text.count(old) for each in found)) > 1:
            places = ", ".join(each.names[0] for each in found)
            raise EditError(f"{old!r} occurs {count} times, in {places}. Quote more of the line, or pass inside=NAME.")
        (before,) = found
        if old == new:
            raise EditError(f"Replacing {old!r} with itself changes nothing.")
        source = "\n" * (before.line - 1) + before.text.replace(old, new)
        file = keep_in_memory(source, f"edited_{Path(before.file).name.removeprefix('edited_').lstrip('_')}")
        try:
            after = definitions_in(source, file, before.module)
        except SyntaxError as error:
            raise EditError(f"After this replacement, {error.msg}: {(error.text or '').strip()}") from None
        if not after or after[-1].names != before.names:
            raise EditError(f"After this replacement, the text no longer defines {before.names[0]}.")
        return Edits(self.module, (*(each for each in self.definitions if each != before), *after))

    def on(self, case: Callable[..., Any]) -> "EditedCase":
        """The case with these edits in force while it runs, for the stepper, the pictures, the auditor or a GPU."""
        if not callable(case):
            raise EditError(f"Edits apply to a case that is a function, not to {case!r}.")
        return EditedCase(case, self)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the edits in force, in this process, for a `with` block. It must use every one of them."""
        changes = self._changes()
        with self._in_force() as spread, watching(changes, spread) as unused:
            yield
        if unused:
            names = ", ".join(f"{name} ({each.module})" for name, each in unused.items())
            raise EditError(
                f"The case never uses the edit of {names}. Choose sizes, options and a back end with which it runs."
            )

    @contextmanager
    def _in_force(self) -> Iterator[Spread]:
        with backend(chosen_backend.get() or self.backend), patched(self._statements()) as spread:
            yield spread

    @property
    def backend(self) -> Backend:
        """A GPU may prefer a family's CuTe DSL kernel, which an edit of its Triton kernel does not reach."""
        return "cute" if any(map(is_cute, self._homes())) else "triton"

    @property
    def changed(self) -> tuple[str, ...]:
        """The names that differ from the module's own, comments and line breaks aside."""
        return tuple(self._changes())

    @property
    def diff(self) -> str:
        parts = []
        for definition in dict.fromkeys(self._changes().values()):
            original = self._original(definition)
            before = original.text.splitlines() if original else []
            lines = list(difflib.unified_diff(before, definition.text.splitlines(), lineterm="", n=2))[2:]
            parts += [f"@@ {definition.names[0]} @@" if line.startswith("@@") else line for line in lines]
        return "\n".join(parts)

    def cell(self, *names: str) -> str:
        """The text of a notebook cell in which to edit these definitions."""
        chosen = list(dict.fromkeys(find(name, self._current(), self.module, self._homes()) for name in names))
        needed: dict[str, list[str]] = {}
        for name, module in {name: each.module for each in chosen for name in globals_read(each)}.items():
            if name in vars(import_module(module)) and not any(name in each.names for each in chosen):
                needed.setdefault(module, []).append(name)
        parent, _, last = self.module.rpartition(".")
        imports = ["import triton", "import triton.language as tl", "", "from kernellib import workbench"]
        imports.append(f"from {parent} import {last}" if parent else f"import {last}")
        for module, each in sorted(needed.items()):
            if wanted := sorted(set(each) - {"triton", "tl"}):
                imports.append(f"from {module} import {', '.join(wanted)}")
        parts = ["\n".join(imports) + "\n", *(each.text for each in chosen), f"mine = workbench.edit_cell({last})"]
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return self.diff or f"No change to {self.module}."

    def _repr_html_(self) -> str:
        return text.listing(repr(self), "diff").html

    def _with(self, definition: Definition) -> "Edits":
        kept = (each for each in self.definitions if (each.module, each.names) != (definition.module, definition.names))
        return Edits(self.module, (*kept, definition))

    def _homes(self) -> frozenset[str]:
        return frozenset(each.module for each in self.definitions)

    def _library(self) -> tuple[Definition, ...]:
        return family_of(import_module(self.module))

    def _current(self) -> list[Definition]:
        edited = {(each.module, each.names) for each in self.definitions}
        return [*(each for each in self._library() if (each.module, each.names) not in edited), *self.definitions]

    def _original(self, definition: Definition) -> Definition | None:
        file = str(import_module(definition.module).__file__)
        own = definitions_in(read(file), file, definition.module)
        return next((each for each in reversed(own) if definition.names[0] in each.names), None)

    def _is_changed(self, definition: Definition) -> bool:
        if definition.values is not None:
            present = vars(import_module(definition.module)).get(definition.names[0], self)
            return not is_same_constant(present, definition.values[0])
        original = self._original(definition)
        return original is None or not definition.means_the_same(original)

    def _changes(self) -> dict[str, Definition]:
        """What the reader added only serves another change, and is left out if it is an object from the notebook."""
        changes = [each for each in self.definitions if self._is_changed(each)]
        return {name: each for each in changes for name in each.names if not each.values or self._original(each)}

    def _statements(self) -> list[Definition]:
        """A class that is defined again would be another class, so one that is unchanged stays."""
        return [each for each in self.definitions if not each.text.startswith("class ") or self._is_changed(each)]


@dataclass(frozen=True)
class EditedCase:
    case: Callable[..., Any]
    edits: Edits

    def __call__(self, *arguments: Any, **sizes: Any) -> Any:
        with self.edits.applied():
            return self.case(*arguments, **sizes)

    @property
    def __name__(self) -> str:
        return name_of(self.case)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.case


def edit(module: ModuleType, /, **values: object) -> Edits:
    """Start from the text of a module, or of a package such as `kernellib.ops.gdn`, and set these constants."""
    if not isinstance(module, ModuleType):
        raise EditError(f"edit takes the module or package that holds the kernel, not {module!r}.")
    if module.__name__ == "__main__" or not (getattr(module, "__file__", None) or "").endswith(".py"):
        raise EditError(f"{module.__name__} is not an imported Python file. Edit a notebook's own kernel in its cell.")
    return Edits(module.__name__).set(**values)
