"""How a command stops when it is used wrongly or interrupted."""

import importlib.util
from typing import NoReturn

import typer

WRONG_USAGE = 2
# As a shell reports a process that SIGINT ended.
INTERRUPTED = 130


def refuse(message: object) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(WRONG_USAGE)


def require_notebook_extra(*modules: str) -> None:
    if missing := [module for module in modules if not importlib.util.find_spec(module)]:
        refuse(f"{', '.join(missing)} must be installed: install kernellib with its extra, as in '.[notebooks]'")
