"""`kernellib survey`."""

import io
import sys
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernellib.commands._usage import INTERRUPTED, WRONG_USAGE, refuse

if TYPE_CHECKING:
    from kernellib.survey.plan import Entry

# The first that any case has gives the status.
_EXIT_STATUS = {"fault": 1, "error": WRONG_USAGE, "undecided": 3}


def survey(
    file: Annotated[
        str, typer.Argument(help="A TOML file of cases, which run with your rights; or `field` or `own`, which ship.")
    ],
    only: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Run the cases with such a name, as in 'liger-*'.")
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Cases at a time. The default is one for each core.")] = None,
    kernels: Annotated[bool, typer.Option("--kernels", help="Give each clean kernel a row too.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")] = False,
    allow_undecided: Annotated[bool, typer.Option("--allow-undecided", help="Exit with 0 if undecided.")] = False,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do not resume a survey that was killed.")] = False,
    store: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write the JSON here, keeping the confirmations of unchanged faults."),
    ] = None,
) -> None:
    """Audit every case in a file, and tabulate where each kernel first fails. Needs no GPU.

    Exits with 0 if all are clean or accepted, 1 on a fault, 2 on wrong usage or if a case raises, and 3 if undecided.
    """
    from kernellib.audit import UsageError
    from kernellib.survey import plan, running, storing, table

    try:
        entries = plan.read_plan(plan.locate(file), only or ())
        if store is not None:
            storing.check_destination(store, entries if only else None)
        result = _run(entries, jobs, fresh)
    except UsageError as error:
        refuse(error)
    except running.Interrupted as interrupted:
        _print(interrupted.result, json, kernels)
        raise typer.Exit(INTERRUPTED) from None
    try:
        if store is not None:
            storing.store(result, store)
    except (UsageError, OSError) as error:
        refuse(f"The result was not stored: {error}")
    finally:
        _print(result, json, kernels)
    seen = {table.status(case) for case in result["cases"]} - ({"undecided"} if allow_undecided else set())
    raise typer.Exit(next((status for verdict, status in _EXIT_STATUS.items() if verdict in seen), 0))


def _print(result: dict[str, Any], as_json: bool, every_kernel: bool) -> None:
    from rich.console import Console

    from kernellib.survey import table

    if as_json:
        typer.echo(dumps(result, indent=1))
        return
    # A name that the terminal cannot encode must not cost the whole result.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(width=None if sys.stdout.isatty() else table.WIDTH_IN_A_FILE)
    for part in table.render(result, every_kernel):
        console.print(part)


def _run(entries: list["Entry"], jobs: int | None, fresh: bool) -> dict[str, Any]:
    from kernellib.survey.running import run_survey
    from kernellib.survey.table import status

    done = []

    def show(case: dict[str, Any]) -> None:
        done.append(case)
        how = "resumed" if case["resumed"] else f"{case['seconds']:.0f} s"
        # An error that comes with no search is a mistake in the file, which the user can mend while the rest runs.
        cause = f". {case['error'].splitlines()[-1]}" if case["error"] and not case["search"] else ""
        typer.echo(f"[{len(done)}/{len(entries)}] {case['name']}: {status(case)}, {how}{cause}", err=True)

    return run_survey(entries, jobs, show, fresh)
