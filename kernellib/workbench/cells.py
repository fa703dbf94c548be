"""Turns the definitions in a notebook cell into edits of a module."""

import linecache
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Any

from triton.runtime.jit import JITCallable

from kernellib.audit.model.cells import restore_cells
from kernellib.workbench._definitions import (
    Definition,
    EditError,
    definitions_in,
    find,
    globals_read,
    keep_in_memory,
    no_such,
)
from kernellib.workbench.edits import Edits, edit


def edit_cell(module: ModuleType, /) -> Edits:
    """Let each definition above this line, in the calling cell, stand in for the module's one of that name."""
    frame = sys._getframe(1)
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    if not source or frame.f_code.co_name not in ("<module>", "<cell line: 0>"):
        raise EditError("Call edit_cell at the top level of a notebook cell or a script, below the definitions.")
    # IPython drops a cell's leading blank lines, and the reader counts them.
    dropped = cell.n_dropped if (cell := restore_cells().get(frame.f_code.co_filename)) else 0
    return _edits_in("\n" * dropped + source, edit(module), frame.f_globals, frame.f_lineno + dropped)


def _edits_in(source: str, start: Edits, namespace: Mapping[str, Any], call_line: int) -> Edits:
    library, file = start._library(), keep_in_memory(source, "your_cell.py")
    known = {name for each in library for name in each.names}
    cell = [each for each in definitions_in(source, file, start.module) if not each.is_import]
    for late in cell:
        if late.line > call_line and known & set(late.names):
            raise EditError(f"{late.names[0]} is defined below the call of edit_cell. Move that call to the end.")
    cell = [each for each in cell if each.line + each.text.count("\n") <= call_line]
    functions = [each for each in cell if each.is_function and each.names[0] in known]
    unique = [[one.module for one in library if each.names[0] in one.names] for each in functions]
    homes = frozenset(modules[0] for modules in unique if len(modules) == 1)
    placed = [
        replace(each, module=find(name, library, start.module, homes).module)
        for each in cell
        if (name := next((name for name in each.names if name in known), None))
    ]
    own = {name: each for each in cell for name in each.names if not known & set(each.names)}
    borrowed = []
    for definition in placed:  # The list grows as the reader's own helpers and constants are found.
        present = vars(import_module(definition.module))
        for name in globals_read(definition):
            if name in own:
                if (helper := replace(own[name], module=definition.module)) not in placed:
                    placed.append(helper)
            elif name in namespace and not any(name in each.names for each in cell):
                value = namespace[name]
                if name not in present or (isinstance(value, JITCallable) and value is not present[name]):
                    borrowed.append(Definition(definition.module, (name,), f"{name} = {value!r}\n", file, 1, (value,)))
    for name, definition in own.items():
        if not any(each.line == definition.line for each in placed):
            raise EditError(f"{no_such(name, known, start.module)} Nothing else in the cell uses it.")
    if not placed:
        raise EditError(f"This cell defines nothing of {start.module} above the call of edit_cell.")
    return Edits(start.module, (*dict.fromkeys(borrowed), *sorted(placed, key=lambda each: each.line)))
