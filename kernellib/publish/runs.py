"""Run several notebooks side by side, and say how each ended."""

import contextlib
import logging
import os
import platform
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import nbformat
import torch
from papermill import PapermillExecutionError
from papermill.execute import remove_error_markers
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from kernellib.publish._scratch import scratch
from kernellib.publish.running import execute

_PACKAGES = {"kernellib": "kernellib", "torch": "torch", "Triton": "triton", "CuTe DSL": "nvidia-cutlass-dsl"}


@dataclass(frozen=True)
class Run:
    name: str
    # The executed notebook, as nbformat reads it.
    notebook: Any
    device: str
    versions: str
    # What went wrong, and the index of the cell where it did. A process that never started has no such cell.
    failure: str | None = None
    failed_cell: int | None = None
    # Where the pictures that its Markdown names are.
    folder: Path | None = None


def run_all(jobs: Mapping[Path, Mapping[str, object]]) -> list[Run]:
    """Give each notebook its parameters, with progress on stderr. An interrupt stops them all before it is raised."""
    cores = len(os.sched_getaffinity(0))
    # On a GPU the notebooks time their kernels and fill its memory, so they take turns.
    workers = 1 if any(map(_gpu, jobs.values())) else min(cores, len(jobs))
    stop = threading.Event()
    # It would log each death, without the notebook's name and across the progress bars.
    logging.getLogger("papermill").setLevel(logging.CRITICAL)

    def run_one(notebook: Path, task: TaskID) -> Run:
        progress.start_task(task)
        run = _run(
            notebook,
            jobs[notebook],
            threads=cores // workers,
            on_cell=lambda done, total: progress.update(task, completed=done, total=total, state="running"),
            stop=stop,
        )
        if not run.failure:
            progress.update(task, completed=len(run.notebook.cells), total=len(run.notebook.cells))
        progress.update(task, state="[red]failed" if run.failure else "[green]passed")
        progress.stop_task(task)
        return run

    with _progress() as progress, ThreadPoolExecutor(workers) as pool:
        try:
            tasks = {path: progress.add_task(path.stem, start=False, total=None, state="waiting") for path in jobs}
            futures = [pool.submit(run_one, *job) for job in tasks.items()]
            for count, future in enumerate(as_completed(futures), 1):
                run = future.result()
                if progress.disable:
                    line = f"{count}/{len(jobs)} {run.name} ran for {run.notebook.metadata.papermill.duration:.0f} s"
                    progress.console.out(line, highlight=False)
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]


def _run(path: Path, parameters: Mapping[str, object], **control: Any) -> Run:
    death = None
    with scratch() as private:
        executed = private.folder / "executed.ipynb"
        try:
            with contextlib.suppress(PapermillExecutionError):  # Its cell holds the error.
                execute(path, parameters, executed, **control)
        except RuntimeError as error:
            death = error
        notebook = remove_error_markers(nbformat.read(executed, as_version=4))
    device = _gpu(parameters) or f"CPU ({platform.machine()})"
    return Run(path.stem, notebook, device, _versions(), *_failure(notebook.cells, death), path.parent)


def _failure(cells: list[Any], death: RuntimeError | None) -> tuple[str | None, int | None]:
    """papermill lets `sys.exit()` pass, but the cells after it have not run, so here it is a failure too."""
    for index, cell in enumerate(cells):
        for output in cell.get("outputs", ()):
            if output.output_type == "error":
                return f"{output.ename}: {output.evalue}".strip().removesuffix(":"), index
    if not death:
        return None, None
    started = [index for index, cell in enumerate(cells) if cell.metadata.papermill.start_time]
    if not started:
        return f"its Python process did not start: {death}\n{''.join(death.__notes__)}", None
    failure = "its Python process died"
    traceback = ["The Python process died in this cell.", *death.__notes__]
    error = nbformat.v4.new_output("error", ename=type(death).__name__, evalue=failure, traceback=traceback)
    cells[started[-1]].get("outputs", []).append(error)
    return failure, started[-1]


def _gpu(parameters: Mapping[str, object]) -> str | None:
    return torch.cuda.get_device_name() if parameters.get("device") != "cpu" and torch.cuda.is_available() else None


def _versions() -> str:
    packages = {label: version(name) for label, name in _PACKAGES.items()} | {"Python": platform.python_version()}
    return ", ".join(map(" ".join, packages.items()))


def _progress() -> Progress:
    console = Console(stderr=True)
    name, state = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[state]}")
    columns = [name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), state]
    return Progress(*columns, console=console, disable=not console.is_interactive, refresh_per_second=4)
