"""Finds misspelt functions and sizes before a survey's long work starts.

Most functions are found in the file's text, at no cost. If one is not, the file is imported, since it may make
functions as it runs.
"""

import ast
import functools
from collections.abc import Sequence
from pathlib import Path

from kernellib.audit.api import FunctionInFile, UsageError, open_session
from kernellib.survey.plan import Entry

Definitions = dict[str, ast.FunctionDef]


def check_functions(entries: Sequence[Entry]) -> None:
    """Imports each file whose text does not define its cases' functions, and names all that are missing."""
    definitions = functools.cache(_definitions)
    not_in_text: dict[Path, list[Entry]] = {}
    for entry in entries:
        if isinstance(entry.case, FunctionInFile) and entry.case.name not in definitions(entry.case.path):
            not_in_text.setdefault(entry.case.path, []).append(entry)
    if mistakes := [mistake for group in not_in_text.values() for mistake in _mistakes(group)]:
        raise UsageError("\n".join(mistakes))


def likely_mistakes_first(entries: Sequence[Entry]) -> list[Entry]:
    """A case that seems to get the wrong sizes ends at once, so its error shows in the first seconds."""
    definitions = functools.cache(_definitions)

    def fits(entry: Entry) -> bool:
        if not isinstance(entry.case, FunctionInFile):
            return not entry.sizes
        if (function := definitions(entry.case.path).get(entry.case.name)) is None:
            return True
        names = [argument.arg for argument in function.args.args]
        required = names[: len(names) - len(function.args.defaults)]
        return set(required) <= set(entry.sizes) <= {*names, *(it.arg for it in function.args.kwonlyargs)}

    return sorted(entries, key=fits)


def load(case: FunctionInFile) -> None:
    """Runs in the worker."""
    case.load()


def _definitions(path: Path) -> Definitions:
    try:
        return {it.name: it for it in ast.parse(path.read_bytes()).body if isinstance(it, ast.FunctionDef)}
    except (OSError, SyntaxError, ValueError):
        return {}


def _mistakes(entries: list[Entry]) -> list[str]:
    """A file that fails to import is left to its cases, which report the traceback."""
    mistakes = []
    with open_session(FunctionInFile(Path(__file__), "load"), entries[0].options) as session:
        for entry in entries:
            try:
                run = session.run({"case": entry.case}, quick=True)
            except UsageError as error:
                mistakes.append(f"case {entry.name}: {error}")
                continue
            if run.ending.final or run.ending.error:
                break
    return mistakes
