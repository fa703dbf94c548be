"""Find the notebooks and run them. This is the only step of publishing that runs code."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import nbformat
import papermill

from kernellib.publish._kernel import kernel_manager
from kernellib.stored import NOTEBOOKS

_LOG_CHARACTERS = 2000


def shipped() -> list[Path]:
    return sorted(NOTEBOOKS.glob("*.ipynb"))


def find(name: str) -> Path:
    """A path to a notebook, or enough of a shipped one's name to tell it apart, such as "01" or "gdn"."""
    if name.endswith(".ipynb") and Path(name).is_file():
        return Path(name).resolve()
    matches = [path for path in shipped() if name in path.name]
    if len(matches) != 1:
        problem = "matches several notebooks" if matches else "matches no notebook"
        raise ValueError(f"{name!r} {problem}; choose from {', '.join(path.stem for path in matches or shipped())}")
    return matches[0]


def share_out(parameters: Mapping[str, object], notebooks: Sequence[Path]) -> dict[Path, dict[str, object]]:
    """Give each notebook the parameters that it declares. papermill would only warn of a misspelt one."""
    declared = {notebook: _declared(notebook) for notebook in notebooks}
    known = sorted(set().union(*declared.values()))
    for name in parameters:
        if name not in known:
            raise ValueError(f"no notebook here has a parameter {name!r}; there are: {', '.join(known) or 'none'}")
    return {
        notebook: {name: value for name, value in parameters.items() if name in names}
        for notebook, names in declared.items()
    }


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
    total = len(nbformat.read(notebook, as_version=4).cells) + bool(parameters)
    with tempfile.TemporaryDirectory() as private, Path(private, "log").open("a+", errors="replace") as log:
        try:
            papermill.execute_notebook(
                _literal(notebook),
                _literal(output),
                dict(parameters),
                kernel_name="python3",
                language="python",
                progress_bar=False,
                kernel_manager_class=kernel_manager(Path(private), log, threads, stop),
                on_cell_start=lambda cell, cell_index: on_cell(cell_index, total),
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


def _declared(notebook: Path) -> set[str]:
    try:
        nbformat.validate(nbformat.read(notebook, as_version=4))
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise ValueError(f"{notebook} is not a valid notebook: {str(error).splitlines()[0]}") from None
    return set(papermill.inspect_notebook(_literal(notebook)))


def _literal(path: Path) -> str:
    """papermill reads a path as a format string."""
    return str(path).replace("{", "{{").replace("}", "}}")
