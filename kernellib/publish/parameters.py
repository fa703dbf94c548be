"""A parameter's way from the command line into a notebook.

papermill can do this too, but it turns tuples, sets and integer keys into text, and misses a default that holds `=`.
"""

import ast
import contextlib
import re
import symtable
from collections.abc import Mapping
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager
from nbformat.v4 import new_code_cell

INJECTED_TAG = "injected-parameters"
_NOT_FINITE = re.compile(r"(?:math\.)?(inf|nan)|float\('([+-]?inf|nan)'\)")
_GROUPED_DIGITS = re.compile(r"-?\d{1,3}(,\d{3})+")
_START_OF_A_LITERAL = re.compile(r"\s*([(\[{]|[-+]?\.?\d)")
_TRUTH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOT_A_LITERAL = (ValueError, SyntaxError, TypeError)


class _ReadNotFinite(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and (match := _NOT_FINITE.fullmatch(ast.unparse(node))):
            return ast.Constant(float(match[1] or match[2]))
        return self.generic_visit(node)


class _WriteNotFinite(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.parse(f"float({node.id!r})", mode="eval").body if node.id in ("inf", "nan") else node


def parse_value(name: str, text: str) -> object:
    """A Python literal, in which `inf` and `nan` are numbers, or else the text as it stands."""
    if _GROUPED_DIGITS.fullmatch(text):
        number, items = text.replace(",", "_"), tuple(map(int, text.split(",")))
        raise ValueError(f'{name} is {text}, which may be a number or a tuple; write {number} or "{items}"')
    try:
        return _literal(ast.parse(text.strip(), mode="eval").body)
    except _NOT_A_LITERAL:
        return text


def declared(notebook: Any) -> dict[str, object]:
    """Each name that the parameters cell assigns, with its default. A default that is no literal is given as `...`."""
    place = _tagged(notebook, "parameters")
    if place is None:
        return {}
    # Magics, such as %matplotlib, become plain calls.
    source = TransformerManager().transform_cell(notebook.cells[place].source)
    symbols = symtable.symtable(source, "the parameters cell", "exec").get_symbols()
    defaults: dict[str, object] = {it.get_name(): ... for it in symbols if it.is_assigned() and not it.is_namespace()}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                defaults[name] = ...
                with contextlib.suppress(*_NOT_A_LITERAL):
                    defaults[name] = _literal(value)
    return defaults


def check_value(name: str, value: object, default: object) -> None:
    """Refuse text that was plainly meant as a literal, since the notebook might use it without complaint."""
    if not isinstance(value, str):
        return
    if isinstance(default, bool) and value.lower() in _TRUTH_WORDS:
        meant = _TRUTH_WORDS[value.lower()]
        raise ValueError(f"{name} is the text {value!r}, which Python takes as true; write {meant}")
    if isinstance(default, int | float | tuple | list | set | dict) and _START_OF_A_LITERAL.match(value):
        raise ValueError(f"{name} is {value}, which is not a Python literal; write it like its default, {default!r}")


def inject(notebook: Any, parameters: Mapping[str, object]) -> None:
    """Add a cell that assigns them after the parameters cell, in place of any that an earlier run added."""
    if not parameters:
        return
    notebook.cells = [cell for cell in notebook.cells if INJECTED_TAG not in cell.metadata.get("tags", ())]
    source = "\n".join(["# Parameters", *(_assignment(*pair) for pair in parameters.items())])
    place = _tagged(notebook, "parameters")
    notebook.cells.insert(0 if place is None else place + 1, new_code_cell(source, metadata={"tags": [INJECTED_TAG]}))


def changed(notebook: Any) -> list[str]:
    """The injected assignments that differ from the notebook's defaults."""
    place = _tagged(notebook, INJECTED_TAG)
    if place is None:
        return []
    try:
        defaults = {_assignment(*pair) for pair in declared(notebook).items()}
    except SyntaxError:
        defaults = set()
    return [line for line in assignments(notebook.cells[place].source) if line not in defaults]


def assignments(source: str) -> list[str]:
    """The statements of an injected cell, one line each."""
    try:
        return [ast.unparse(statement) for statement in ast.parse(source).body]
    except SyntaxError:  # papermill writes such a cell for text with a line break.
        return [source]


def _assignment(name: str, value: object) -> str:
    return ast.unparse(_WriteNotFinite().visit(ast.parse(f"{name} = {value!r}")))


def _literal(node: ast.expr) -> object:
    return ast.literal_eval(_ReadNotFinite().visit(node))


def _tagged(notebook: Any, tag: str) -> int | None:
    return next((place for place, cell in enumerate(notebook.cells) if tag in cell.metadata.get("tags", ())), None)
