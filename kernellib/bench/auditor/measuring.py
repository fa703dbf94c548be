"""The auditor on released kernels with known bugs: time and memory from cold, beside the peers that need no GPU.

The releases are fetched with pip into a temporary folder.
"""

import json
import os
import platform
import re
import statistics
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from kernellib.bench import auditor_peers
from kernellib.bench.auditor.bugs import BUGS, CHILD, Bug, install, timed


def run() -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="kernellib-bench-") as folder:
        rows = [measure(bug, Path(folder)) | _peers(bug, Path(folder)) for bug in BUGS]
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "device": f"{processor[1] if processor else platform.machine()}, {len(os.sched_getaffinity(0))} cores",
        "versions": {name: version(name) for name in ("torch", "triton", "nvidia-cutlass-dsl")},
        "median_launch_seconds": statistics.median(row["launch_seconds"] for row in rows),
        "rows": rows,
    }


def measure(bug: Bug, folder: Path) -> dict[str, Any]:
    """Raises `RuntimeError` if the auditor's answer is wrong, since its time would then mean nothing."""
    faulty, fixed = (install(folder, release, *bug.needs) for release in (bug.faulty, bug.fixed))
    found = _audit(bug, faulty, bug.search)
    once, tenfold = (_fastest(bug, fixed, bug.at(factor), *bug.given_when_fixed) for factor in (1, 10))
    if list((found["first_failing"] or {}).values()) != [bug.first_failing] or once["verdict"] != "clean":
        raise RuntimeError(f"{bug.name}: found {found['first_failing']}, and the fixed version is {once['verdict']}")
    return {
        "case": bug.name,
        "releases": [release for release in (bug.faulty, bug.fixed, *bug.needs) if release],
        "first_failing": found["first_failing"],
        "kind": found["findings"][0]["kind"],
        "tensor_bytes": found["launches"][0]["tensor_bytes"],
        "sizes_tried": len(found["search"]["tried"]),
        "search_seconds": found["wall_seconds"],
        "peak_mib": found["peak_mib"],
        "audit_seconds": once["wall_seconds"],
        "launch_seconds": once["launches"][0]["seconds"],
        "tenfold_verdict": tenfold["verdict"],
        "tenfold_audit_seconds": tenfold["wall_seconds"],
        "tenfold_launch_seconds": tenfold["launches"][0]["seconds"],
    }


def show(result: dict[str, Any]) -> None:
    costs = _table(
        f"The auditor from cold on {result['device']}", "first failing", "search", "memory", "launch", "at 10x"
    )
    peers = _table("Peers, given the failing size", "Triton's interpreter", "TileLens")
    for row in result["rows"]:
        (first_failing,) = row["first_failing"].values()
        search = f"{first_failing:,}", f"{row['search_seconds']:.1f} s", f"{row['peak_mib']} MiB"
        costs.add_row(
            row["case"], *search, *(f"{row[key] * 1e3:.0f} ms" for key in ("launch_seconds", "tenfold_launch_seconds"))
        )
        if row["interpreter"]:
            peers.add_row(
                row["case"],
                *(f"{row[key]['found']}, {row[key]['seconds']:.0f} s" for key in ("interpreter", "tilelens")),
            )
    costs.caption = f"The median launch takes {result['median_launch_seconds'] * 1e3:.0f} ms."
    Console().print(costs, peers)


def _table(title: str, *headings: str) -> Table:
    return Table("case", *(Column(heading, justify="right") for heading in headings), title=title, box=None)


def _peers(bug: Bug, folder: Path) -> dict[str, Any]:
    return {"interpreter": auditor_peers.interpreter(bug, folder), "tilelens": auditor_peers.tilelens(bug, folder)}


def _fastest(bug: Bug, paths: list[Path], *sizes: str) -> dict[str, Any]:
    """A launch takes milliseconds, which a busy machine can double."""
    return min((_audit(bug, paths, *sizes) for _ in range(3)), key=lambda report: report["launches"][0]["seconds"])


def _audit(bug: Bug, paths: list[Path], *sizes: str) -> dict[str, Any]:
    done, seconds = timed([sys.executable, CHILD, "audit", bug.function, *bug.given, *sizes], paths)
    if done.returncode:
        raise RuntimeError(f"{bug.name}: the audit ended with status {done.returncode}\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1]) | {"wall_seconds": seconds}
