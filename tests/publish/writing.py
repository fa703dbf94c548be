"""Small notebooks, and the command that publishes them."""

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from typer.testing import CliRunner

from kernellib.cli import app


def write_notebook(path, *cells, prose="# Slots & lanes\n\nThe limit is 32 bits. It is $2^{31}$."):
    """A cell is its code, or an nbformat cell."""
    cells = [
        new_markdown_cell(prose),
        new_code_cell("size = 1\nlabel = ''", metadata={"tags": ["parameters"]}),
        *(new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return path


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])
