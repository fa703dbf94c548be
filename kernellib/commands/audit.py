"""`kernellib audit`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernellib._files import write_whole
from kernellib.commands._usage import refuse

if TYPE_CHECKING:
    from kernellib.audit import Report
    from kernellib.audit.auditing import Options

_EXIT_STATUS = {"clean": 0, "fault": 1, "undecided": 3}


def audit(
    case: Annotated[str, typer.Argument(help="file.py:function, or a whole script.py. It runs with your rights.")],
    sizes: Annotated[
        list[str] | None,
        typer.Argument(help="NAME=4096 for one size, NAME=1..100000 to search. 1e6, 2**31 and 128k work too."),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON, and nothing else.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as one HTML page.")] = None,
    arch: Annotated[str, typer.Option(help="The architecture to compile for.")] = "sm_90",
    all_configs: Annotated[bool, typer.Option("--all-configs", help="Audit every autotune configuration.")] = False,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="The limit for the whole audit.")] = 120,
    allow_undecided: Annotated[bool, typer.Option("--allow-undecided", help="Exit with 0 if undecided.")] = False,
) -> None:
    """Find the line and the size at which a kernel first touches the wrong address. Needs no GPU.

    Exits with 0 if clean, 1 on a fault, 2 on wrong usage or if the case raises, and 3 if undecided.
    """
    from rich.console import Console

    from kernellib.audit import CaseError, UsageError
    from kernellib.audit.auditing import Options

    try:
        if html is not None and (html.is_dir() or not html.parent.is_dir() or not os.access(html.parent, os.W_OK)):
            raise UsageError(f"--html cannot write {html}. Name a file in a folder that exists and is writable.")
        report = _run(case, sizes or [], Options(arch, all_configs, timeout), quiet=json)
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

    from kernellib.audit.auditing import run_audit
    from kernellib.audit.cases import find_case
    from kernellib.audit.runs import Run
    from kernellib.audit.sizes import parse_sizes, spell, spell_all

    found, sizes = find_case(case, parse_sizes(arguments))
    for argument, (name, size) in zip(arguments, sizes.items(), strict=True):
        if any(letter in "kmg" for letter in argument.partition("=")[2].lower()):
            typer.echo(f"{argument} is taken as {name}={spell(size)}", err=True)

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
