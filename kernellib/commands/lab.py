"""`kernellib lab`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from kernellib.commands._usage import refuse, require_notebook_extra


def lab(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="The folder to open.")] = Path("notebooks"),
    port: Annotated[int, typer.Option(help="The first port to try, on loopback.")] = 8888,
    browser: Annotated[bool, typer.Option(help="Open a browser too.")] = True,
) -> None:
    """Open JupyterLab on the notebooks, copying them out of the package if DIR has none."""
    require_notebook_extra("jupyterlab", "papermill", "matplotlib")
    from kernellib.publish.running import copy_shipped

    try:
        copy_shipped(folder)
    except OSError as error:
        refuse(f"cannot put the notebooks in {folder}: {error.strerror}")
    options = ["--ip=127.0.0.1", f"--port={port}", f"--ServerApp.root_dir={folder.resolve()}"]
    if not browser:
        options.append("--no-browser")
    if os.geteuid() == 0:
        options.append("--allow-root")  # GPU containers mostly run as root, where Jupyter refuses to start without it.
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *options])
