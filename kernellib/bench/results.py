"""What every family's benchmark shares: the check before timing, the table, and the result for a notebook."""

import importlib.util
from collections.abc import Iterable
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from kernellib import stored


class WrongResultError(RuntimeError):
    """A kernel disagrees with the reference, so its time would mean nothing."""


def installed(peers: Iterable[str]) -> list[str]:
    return [name for name in peers if importlib.util.find_spec(name)]


def check_close(what: str, result: torch.Tensor, reference: torch.Tensor, tolerance: float) -> None:
    error = float((result.float() - reference.float()).norm() / reference.float().norm())
    if not error <= tolerance:
        raise WrongResultError(f"{what} is off by {error:.1e} of the reference's norm; the limit is {tolerance:.0e}")


def current(family: str, device: str, **options: Any) -> dict[str, Any]:
    """For a notebook: measured now on a GPU, or else stored."""
    if device == "cuda":
        return importlib.import_module(f"kernellib.bench.{family}").run(**options)
    result = stored.load(family)
    print(f"No GPU is in use, so these are stored results from an {result['device']}.")
    return result


def show(result: dict[str, Any]) -> None:
    peers = list(dict.fromkeys(name for row in result["rows"] for name in row["peers_us"]))
    table = Table("case", title=f"Microseconds on {result['device']}", box=None)
    for heading in ("kernellib", *peers, "floor", "speed-up"):
        table.add_column(heading, justify="right")
    for row in result["rows"]:
        times = [row["kernellib_us"], *(row["peers_us"].get(name) for name in peers), row["floor_us"]]
        speed_up = f"{min(row['peers_us'].values()) / row['kernellib_us']:.2f}x" if row["peers_us"] else ""
        table.add_row(row["case"], *("" if time is None else f"{time:.1f}" for time in times), speed_up)
    table.caption = "The speed-up is over the faster peer." if peers else "No peer is installed."
    Console().print(table)
