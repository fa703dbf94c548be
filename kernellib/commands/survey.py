"""`kernellib survey`."""

import sys
from json import dumps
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
) -> None:
    """Audit every case in a file, and tabulate where each kernel first fails. Needs no GPU.

    Exits with 0 if all are clean or accepted, 1 on a fault, 2 on wrong usage or if a case raises, and 3 if undecided.
    """
    from kernellib.audit import UsageError
    from kernellib.survey import plan, running, table

    try:
        result = _run(plan.read_plan(plan.locate(file), only or ()), jobs)
    except UsageError as error:
        refuse(error)
    except running.Interrupted as interrupted:
        _print(interrupted.result, json, kernels)
        raise typer.Exit(INTERRUPTED) from None
    _print(result, json, kernels)
    seen = {table.status(case) for case in result["cases"]} - ({"undecided"} if allow_undecided else set())
    raise typer.Exit(next((status for verdict, status in _EXIT_STATUS.items() if verdict in seen), 0))


def _print(result: dict[str, Any], as_json: bool, every_kernel: bool) -> None:
    from rich.console import Console

    from kernellib.survey import table

    if as_json:
        typer.echo(dumps(result, indent=1))
        return
    console = Console(width=None if sys.stdout.isatty() else table.WIDTH_IN_A_FILE)
    for part in table.render(result, every_kernel):
        console.print(part)


def _run(entries: list["Entry"], jobs: int | None) -> dict[str, Any]:
    from kernellib.survey.running import run_survey
    from kernellib.survey.table import status

    done = []

    def show(case: dict[str, Any]) -> None:
        done.append(case)
        typer.echo(f"[{len(done)}/{len(entries)}] {case['name']}: {status(case)}, {case['seconds']:.0f} s", err=True)

    return run_survey(entries, jobs, show)
