"""The `kernellib` command. Each command imports what it needs, so that `--help` loads no torch."""

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """GPU kernels for LLM inference, an address auditor, and the notebooks that explain them."""
