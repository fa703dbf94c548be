"""Notebook cells, with the names and the line numbers that their author sees.

IPython compiles a cell under a hash for a name, after dropping its leading blank lines and any cell magic.
"""

import linecache
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

_RENAMED = re.compile(r"<(cell In\[\d+\])>")
_DEFINITION = re.compile(r"(\s*)def\s+(\w+)")


@dataclass(frozen=True)
class Cell:
    file: str
    # The lines at the top that IPython did not compile.
    n_dropped: int


def restore_cells() -> dict[str, Cell]:
    """Each cell that has run, by IPython's name for it. `linecache` gets the whole text under the new name."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None or shell.history_manager is None:
        return {}
    history = shell.history_manager
    inputs = list(enumerate(zip(history.input_hist_raw, history.input_hist_parsed, strict=False)))[::-1]
    cells = {}
    for file, lines in sources_in_memory().items():
        label, text = shell.compile.format_code_name(file), "".join(lines).rstrip()
        if label is None or not text:
            continue
        # A cell magic such as %%capture compiles its body as a cell of its own, which has no entry in the history.
        matches = [(n, raw) for n, (raw, parsed) in inputs if parsed.rstrip() == text]
        matches = matches or [(n, raw) for n, (raw, _) in inputs if raw.rstrip().endswith(f"\n{text}")]
        if matches:
            number, raw = next((match for match in matches if f"In[{match[0]}]" == label[1]), matches[0])
            above = raw.rstrip().removesuffix(text) if raw.rstrip().endswith(text) else raw.removesuffix(raw.lstrip())
            cell = cells[file] = Cell(f"<cell In[{number}]>", above.count("\n"))
            remember(cell.file, ["\n"] * cell.n_dropped + lines)
    return cells


def sources_in_memory() -> dict[str, list[str]]:
    return {file: entry[2] for file, entry in list(linecache.cache.items()) if len(entry) == 4 and entry[1] is None}


def remember(file: str, lines: list[str]) -> None:
    linecache.cache[file] = (sum(map(len, lines)), None, lines, file)


def moved_to(cell: Cell, code: CodeType) -> CodeType:
    """Every line number in a code object counts from its first."""
    constants = tuple(moved_to(cell, it) if isinstance(it, CodeType) else it for it in code.co_consts)
    return code.replace(co_filename=cell.file, co_firstlineno=code.co_firstlineno + cell.n_dropped, co_consts=constants)


def place_in_cell(file: str, line: int) -> str | None:
    """None for a file on disk. The function is named too, since a published notebook shows no cell numbers."""
    if renamed := _RENAMED.fullmatch(file):
        cell = renamed[1]
    elif Path(file).parent.name.startswith("ipykernel_") or file.startswith("<ipython-input"):
        cell = "a cell"
    else:
        return None
    function = _function_around(file, line)
    return f"line {line} of {cell}" + (f" (in {function})" if function else "")


def short_place(file: str, line: int) -> str:
    return place_in_cell(file, line) or f"{Path(file).name}:{line}"


def _function_around(file: str, line: int) -> str | None:
    depth = sys.maxsize
    for text in reversed(linecache.getlines(file)[:line]):
        indent = len(text) - len(text.lstrip())
        if indent < depth and (definition := _DEFINITION.match(text)):
            return definition[2]
        if text.strip() and not text.lstrip().startswith(("#", ")")):
            depth = min(depth, indent)
    return None
