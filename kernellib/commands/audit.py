"""`kernellib audit`."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernellib._files import write_whole
from kernellib.commands._usage import refuse

if TYPE_CHECKING:
    from kernellib.audit import Report
    from kernellib.audit.api import Options

_EXIT_STATUS = {"clean": 0, "fault": 1, "undecided": 3}


def audit(
    case: Annotated[str, typer.Argument(help="file.py:function, or a whole script.py. It runs with your rights.")],
    sizes: Annotated[
        list[str] | None,
        typer.Argument(help="NAME=4096 for one size, NAME=1..100000 to search. 1e6, 2^31, 128k and text work too."),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON, and nothing else.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as one HTML page.")] = None,
    arch: Annotated[str, typer.Option(help="The architecture to compile for.")] = "sm_90",
    all_configs: Annotated[
        bool, typer.Option("--all-configs/--first-config", help="Audit every autotune configuration, or the first.")
    ] = True,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="The limit for the whole audit.")] = 120,
    skip: Annotated[list[str] | None, typer.Option(metavar="CHECK", help="Leave a check out. Repeatable.")] = None,
    allow_undecided: Annotated[bool, typer.Option("--allow-undecided", help="Exit with 0 if undecided.")] = False,
) -> None:
    """Find the line and the size at which a kernel first touches the wrong address. Needs no GPU.

    Exits with 0 if clean, 1 on a fault, 2 on wrong usage or if the case raises, and 3 if undecided.
    """
    from rich.console import Console

    from kernellib.audit import CaseError, UsageError
    from kernellib.audit.api import FOR_THE_COMMAND, Options, checks_to_skip

    try:
        if html is not None and (html.is_dir() or not html.parent.is_dir() or not os.access(html.parent, os.W_OK)):
            raise UsageError(f"--html cannot write {html}. Name a file in a folder that exists and is writable.")
        options = Options(arch, all_configs, timeout, FOR_THE_COMMAND, checks_to_skip(skip or ()))
        report = _run(case, sizes or [], options, quiet=json)
        if html is not None:
            write_whole(html, report.to_html())
    except (UsageError, CaseError, OSError) as error:
        refuse(str(error))
    if json:
        typer.echo(report.to_json())
    else:
        Console().print(report, soft_wrap=True)
    raise typer.Exit(0 if allow_undecided and report.verdict == "undecided" else _EXIT_STATUS[report.verdict])


def _run(case: str, arguments: list[str], options: "Options", quiet: bool) -> "Report":
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    from kernellib.audit.api import Run, find_case, parse_sizes, run_audit, spell, spell_all, words_by_name

    found, sizes = find_case(case, parse_sizes(arguments))
    for name, words in words_by_name(arguments).items():
        typed, size = " ".join(words), sizes[name]
        if typed[0].isdigit() and not re.fullmatch(r"[\d_]+(\.\.[\d_:]+)?", typed):
            reading = spell(size) if spell(size) != typed else typed.replace(",", "")
            typer.echo(f"{name}={typed} is taken as {name}={reading}", err=True)

    console = Console(stderr=True)
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    on_screen = sys.stderr.isatty()
    with Progress(
        *columns, console=console, transient=True, disable=not on_screen, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task, runs = bar.add_task(f"running {found.name}"), []

        def show(run: Run) -> None:
            runs.append(run)
            failing = [[*it.sizes.values()] for it in runs if it.outcome == "fault"]
            so_far = f"; fails at {spell_all(dict(zip(sizes, min(failing), strict=True)))}" if failing else ""
            bar.update(task, description=f"{len(runs)} sizes tried{so_far}; {spell_all(run.sizes)}: {run.outcome}")

        return run_audit(found, sizes, options, lambda text: (sys.stderr if quiet else sys.stdout).write(text), show)
