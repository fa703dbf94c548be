"""`kernellib report`."""

import contextlib
import signal
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from kernellib.commands._usage import INTERRUPTED, refuse, require_notebook_extra

if TYPE_CHECKING:
    from kernellib.viz.fragments import Fragment


class ReportCommand(TyperCommand):
    """Makes `-p` take two values each time, as papermill's does. typer has no annotation for that."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words, joined = iter(args), []
        for word in words:
            if word in ("-p", "--parameter"):
                pair = list(islice(words, 2))
                if len(pair) < 2:
                    refuse(f"{word} needs a name and a value, with a space between them, as in {word} rows 128")
                word = f"--parameter={'='.join(pair)}"
            joined.append(word)
        return super().parse_args(ctx, joined)


def report(
    names: Annotated[
        list[str] | None, typer.Argument(help="A notebook's number, part of a name, or a path. All by default.")
    ] = None,
    parameters: Annotated[
        list[str] | None,
        typer.Option("-p", "--parameter", metavar="KEY VALUE", help="Set a parameter."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the reports go.")] = Path("reports"),
) -> None:
    """Execute notebooks with papermill, and write each as one HTML file that opens offline, with an index."""
    require_notebook_extra("papermill", "nbconvert", "latex2mathml", "matplotlib", "ipykernel")
    from kernellib.publish import site
    from kernellib.publish.parameters import parse_value
    from kernellib.publish.running import select, share_out, shipped
    from kernellib.publish.runs import run_all

    pairs = [parameter.partition("=") for parameter in parameters or []]
    try:
        notebooks = list(dict.fromkeys(path for name in names for path in select(name))) if names else shipped()
        jobs = share_out({key: parse_value(key, text) for key, _, text in pairs}, notebooks)
        site.prepare(out, [notebook.stem for notebook in notebooks])
        try:
            with _exit_when_terminated():
                runs = run_all(jobs)
        except KeyboardInterrupt:
            typer.echo(f"Interrupted. The reports in {out} are as they were.", err=True)
            raise typer.Exit(INTERRUPTED) from None
        site.publish(out, runs, _overflow_explorer())
    except (ValueError, OSError) as error:
        refuse(error)
    for run in runs:
        page = out / f"{run.name}.html"
        typer.echo(f"FAILED  {page}  {run.failure}" if run.failure else f"passed  {page}")
    typer.echo(f"index   {out / site.INDEX}")
    raise typer.Exit(1 if any(run.failure for run in runs) else 0)


def _overflow_explorer() -> "Fragment":
    """At the pool of FlashInfer's incident."""
    from kernellib.incidents.gdn.pool import HEAD_ELEMENTS, MODELS, STATE_BYTES
    from kernellib.viz.explorers.overflow import explore_overflow

    return explore_overflow(
        MODELS, STATE_BYTES, HEAD_ELEMENTS, model="Qwen3-Next-80B-A3B", dtype="float32", padding_heads=1
    )


@contextlib.contextmanager
def _exit_when_terminated() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the stack, which stops the notebooks and gives the terminal its cursor back."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    # One that is ignored, as under nohup, stays so.
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
