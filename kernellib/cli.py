"""The `kernellib` command."""

import typer

from kernellib.commands.audit import audit
from kernellib.commands.bench import bench
from kernellib.commands.lab import lab
from kernellib.commands.report import ReportCommand, report
from kernellib.commands.survey import survey

app = typer.Typer(
    help="GPU kernels for LLM inference, an address auditor, and the notebooks that explain them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(cls=ReportCommand)(report)
for command in (lab, audit, survey, bench):
    app.command()(command)
