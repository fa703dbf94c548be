"""The notebooks show the library's real kernels: in their listings, and in the cells that readers edit."""

import ast
import contextlib
import importlib
import inspect
import json
from pathlib import Path

import pytest

from kernellib import workbench
from kernellib.viz import text
from kernellib.workbench._definitions import family_of
from kernellib.workbench._usage import functions_reached

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
FAMILIES = {"01": "gdn", "02": "turboquant", "03": "sampling", "04": "paged_decode", "05": "moe", "06": "fp4"}
LEAST_SHARE = 0.9
each_family = pytest.mark.parametrize("number", FAMILIES, ids=FAMILIES.values())


def code_cells(notebook):
    """Each code cell's text and whether it is tagged `kernel`."""
    cells = [cell for cell in json.loads(notebook.read_text())["cells"] if cell["cell_type"] == "code"]
    return [("".join(cell["source"]), "kernel" in cell["metadata"].get("tags", ())) for cell in cells]


def imports_of(notebook):
    names = {"__name__": "__main__"}
    for source, _ in code_cells(notebook):
        for node in ast.parse(source).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                exec(ast.unparse(node), names)
    return names


def device_functions(family):
    """The family's `@triton.jit` functions, and those elsewhere in the library that they or its plans use."""
    package = importlib.import_module(f"kernellib.ops.{family}")
    own = [each for each in family_of(package) if each.is_triton and each.module.startswith("kernellib.")]
    kernels = [
        getattr(importlib.import_module(each.module), each.names[0]) for each in own if each.names[0].endswith("kernel")
    ]
    return {each.fn for kernel in kernels for each in functions_reached(kernel)}


def counted_lines(function):
    """Its lines other than blank ones and its docstring, by their file and number."""
    lines, first = inspect.getsourcelines(function)
    definition = ast.parse("".join(lines)).body[0]
    docstring = definition.body[0]
    skipped = range(docstring.lineno, docstring.end_lineno + 1) if ast.get_docstring(definition) else ()
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip() and number not in skipped]
    return {(function.__code__.co_filename, first + number - 1): line.strip() for number, line in numbered}


def listed_lines(notebook):
    """Evaluates only the calls of `text.source` and `text.sources`, with the notebook's imports in scope."""
    names, shown = imports_of(notebook), set()

    def note(definition, *arguments, **keywords):
        lines, first = text.lines_of(definition, *arguments, **keywords)
        file = inspect.getsourcefile(getattr(definition, "fn", definition))
        shown.update((file, first + number) for number in range(len(lines)))

    names |= {"_source": note, "_sources": lambda *definitions: list(map(note, definitions))}
    for source, is_editable in code_cells(notebook):
        for node in () if is_editable else ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("text.source", "text.sources"):
                call = ast.Call(ast.Name(f"_{node.func.attr}"), node.args, node.keywords)
                # A listing that needs the notebook's variables is not counted.
                with contextlib.suppress(NameError):
                    eval(ast.unparse(call), names)
    return shown


@each_family
def test_the_listings_show_nine_tenths_of_the_device_code(number):
    wanted = {place: line for each in device_functions(FAMILIES[number]) for place, line in counted_lines(each).items()}
    shown = set().union(*map(listed_lines, NOTEBOOKS.glob(f"{number}*.ipynb")))
    missing = [f"{Path(file).name}:{line}: {wanted[file, line]}" for file, line in sorted(wanted.keys() - shown)]
    share = 1 - len(missing) / len(wanted)
    print(f"{FAMILIES[number]}: {share:.0%} of {len(wanted)} lines")
    if share < LEAST_SHARE:
        pytest.fail(f"{share:.0%} of {len(wanted)} lines are shown. Missing:\n" + "\n".join(missing), pytrace=False)


@each_family
def test_the_editable_cells_hold_the_librarys_text(number, tmp_path):
    notebooks = sorted(NOTEBOOKS.glob(f"{number}*.ipynb"))
    cells = [(each, source) for each in notebooks for source, is_editable in code_cells(each) if is_editable]
    (first,) = NOTEBOOKS.glob(f"{number}_*.ipynb")
    assert first in dict(cells), f"No cell of {first.name} is tagged `kernel`."
    for place, (notebook, source) in enumerate(cells):
        path = tmp_path / f"cell_{place}.py"
        path.write_text(source)
        names = imports_of(notebook)
        exec(compile(source, str(path), "exec"), names)
        (edits,) = [each for each in names.values() if isinstance(each, workbench.Edits)]
        assert any(each.is_triton for each in edits.definitions)
        for each in edits.definitions:
            original = edits._original(each)
            assert each.text == (original and original.text), f"{each.names[0]} in {notebook.name}"
