"""Find the notebooks and run them. This is the only step of publishing that runs code."""

import re
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import nbformat
import papermill

from kernellib.publish._kernel import kernel_manager
from kernellib.publish._scratch import scratch
from kernellib.publish.parameters import check_value, declared, inject
from kernellib.stored import NOTEBOOKS

_LOG_CHARACTERS = 2000
_NUMBER = re.compile(r"0*(\d+)([a-z]?)")


def reading_order(file_name: str | Path) -> list[str | int]:
    """A key for sorting, by which 01_decode, 01b_speed, 2_cache and 10_survey stand in that order."""
    parts = re.split(r"(\d+)", Path(file_name).stem.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def shipped() -> list[Path]:
    return sorted(NOTEBOOKS.glob("*.ipynb"), key=reading_order)


def select(name: str) -> list[Path]:
    """A path, a whole name or a number such as "01b" means one notebook. Other text means each name that holds it."""
    if name.endswith(".ipynb") and Path(name).is_file():
        return [Path(name).resolve()]
    wanted, stems = name.casefold().removesuffix(".ipynb"), {path: path.stem.casefold() for path in shipped()}
    matches = [path for path, stem in stems.items() if stem == wanted]
    if number := _NUMBER.fullmatch(wanted):
        # A number just as it was typed comes first, so 00 is not 000. Where there are only 01a and 01b, 01 means both.
        for pattern in (f"{wanted}_", f"0*{number[1]}{number[2]}_", f"0*{number[1]}{number[2]}[a-z]_"):
            matches = matches or [path for path, stem in stems.items() if re.match(pattern, stem)]
    elif wanted:
        matches = matches or [path for path, stem in stems.items() if wanted in stem]
    if not matches:
        raise ValueError(f"{name!r} matches no notebook; choose from {', '.join(path.stem for path in stems)}")
    return matches


def find(name: str) -> Path:
    """As `select`, where the name must mean one notebook."""
    first, *others = matches = select(name)
    if others:
        raise ValueError(f"{name!r} matches several notebooks; choose from {', '.join(path.stem for path in matches)}")
    return first


def share_out(parameters: Mapping[str, object], notebooks: Sequence[Path]) -> dict[Path, dict[str, object]]:
    """Give each notebook the parameters that it declares, and refuse one that none declares."""
    jobs: dict[Path, dict[str, object]] = {}
    known: set[str] = set()
    for path in notebooks:
        notebook = _read(path)
        try:
            defaults = declared(notebook) if parameters else {}
        except SyntaxError as error:
            raise ValueError(f"the parameters cell of {path} is not Python: {error.msg}, line {error.lineno}") from None
        known.update(defaults)
        jobs[path] = {name: value for name, value in parameters.items() if name in defaults}
        for name, value in jobs[path].items():
            check_value(name, value, defaults[name])
    for name in parameters:
        if name not in known:
            choices = ", ".join(sorted(known)) or "none"
            raise ValueError(f"no notebook here has a parameter {name!r}; there are: {choices}")
    return jobs


def execute(
    notebook: Path,
    parameters: Mapping[str, object],
    output: Path,
    *,
    threads: int | None = None,
    on_cell: Callable[[int, int], None] = lambda done, total: None,
    stop: threading.Event | None = None,
) -> None:
    """Raises papermill's PapermillExecutionError if a cell fails, and RuntimeError if the process dies or is stopped.

    `output` then holds the run up to that cell.
    """
    prepared = _read(notebook)
    inject(prepared, parameters)
    with scratch() as private, (private.folder / "log").open("a+", errors="replace") as log:
        try:
            papermill.execute_notebook(
                prepared,
                # papermill reads a path as a format string.
                str(output).replace("{", "{{").replace("}", "}}"),
                kernel_name="python3",
                language="python",
                progress_bar=False,
                kernel_manager_class=kernel_manager(private, log, threads, stop),
                on_cell_start=lambda cell, cell_index: on_cell(cell_index, len(prepared.cells)),
            )
        except RuntimeError as error:
            log.seek(0)
            error.add_note(log.read()[-_LOG_CHARACTERS:])
            raise


def copy_shipped(folder: Path) -> None:
    """Put the notebooks into `folder`, unless it has notebooks already."""
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.glob("*.ipynb")):
        for notebook in shipped():
            shutil.copyfile(notebook, folder / notebook.name)


def _read(path: Path) -> Any:
    try:
        notebook = nbformat.read(path, as_version=4)
        nbformat.validate(notebook)
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise ValueError(f"{path} is not a valid notebook: {str(error).splitlines()[0]}") from None
    # Before format 4.5 a cell has no id, and the injected one has.
    return nbformat.v4.upgrade(notebook)
