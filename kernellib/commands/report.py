"""`kernellib report`."""

import ast
import tempfile
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from kernellib._files import write_whole
from kernellib.commands._usage import refuse, require_notebook_extra


class ReportCommand(TyperCommand):
    """Makes `-p` take two values each time, as papermill's does. typer has no annotation for that."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words, joined = iter(args), []
        for word in words:
            if word in ("-p", "--parameter"):
                pair = list(islice(words, 2))
                if len(pair) < 2:
                    refuse(f"{word} needs a name and a value")
                word = f"--parameter={'='.join(pair)}"
            joined.append(word)
        return super().parse_args(ctx, joined)


def report(
    names: Annotated[
        list[str] | None, typer.Argument(help="Part of a notebook's name, or a path to one. All by default.")
    ] = None,
    parameters: Annotated[
        list[str] | None,
        typer.Option("-p", "--parameter", metavar="KEY VALUE", help="Set a parameter."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the reports go.")] = Path("reports"),
) -> None:
    """Execute notebooks with papermill, and write each as one HTML file that opens offline."""
    require_notebook_extra("papermill", "nbconvert", "latex2mathml", "matplotlib", "ipykernel")
    from kernellib.publish.running import find, share_out, shipped

    pairs = [parameter.partition("=") for parameter in parameters or []]
    try:
        notebooks = list(dict.fromkeys(map(find, names))) if names else shipped()
        if len({notebook.stem for notebook in notebooks}) < len(notebooks):
            raise ValueError("two of the notebooks have the same name, so one report would replace the other")
        runs = share_out({key: _value(text) for key, _, text in pairs}, notebooks)
        out.mkdir(parents=True, exist_ok=True)
        passed = [_publish(notebook, values, out) for notebook, values in runs.items()]
    except (ValueError, OSError) as error:
        refuse(error)
    raise typer.Exit(0 if all(passed) else 1)


def _publish(notebook: Path, parameters: dict[str, object], out: Path) -> bool:
    from nbclient.exceptions import DeadKernelError
    from papermill import PapermillExecutionError
    from rich.console import Console

    from kernellib.publish.page import render
    from kernellib.publish.running import execute

    failure = None
    page = out / f"{notebook.stem}.html"
    with tempfile.TemporaryDirectory() as scratch, Console(stderr=True).status(f"Running {notebook.stem}"):
        executed = Path(scratch) / notebook.name
        try:
            execute(notebook, parameters, executed)
        except PapermillExecutionError as error:
            failure = f"{error.ename}: {error.evalue}"
        except DeadKernelError:
            failure = "its Python process died"
        write_whole(page, render(executed, passed=failure is None))
    typer.echo(f"{'FAILED' if failure else 'passed'}  {page}{f'  {failure}' if failure else ''}")
    return failure is None


def _value(text: str) -> object:
    """A Python literal, or else the text as it stands."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
