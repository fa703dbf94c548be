"""The auditor on released kernels with known bugs: time and memory from cold, beside Triton's interpreter.

The releases are fetched with pip into a temporary folder.
"""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

# These fla releases use block pointers, which Triton 3.9 no longer has.
_FOR_FLA = ("triton==3.6.0", "einops==0.8.1")


@dataclass(frozen=True)
class Bug:
    name: str
    function: str
    search: str
    # Confirmed on an H200, on both sides.
    first_failing: int
    faulty: str = ""
    fixed: str = ""
    given: tuple[str, ...] = ()
    given_when_fixed: tuple[str, ...] = ()

    @property
    def needs(self) -> tuple[str, ...]:
        return _FOR_FLA if self.faulty.startswith("fla") else ()


def _delta_rule(name: str, search: str, first_failing: int, faulty: str, fixed: str, *given: str) -> Bug:
    return Bug(name, "fla_delta_rule", search, first_failing, f"fla-core=={faulty}", f"fla-core=={fixed}", given)


BUGS = (
    Bug("Liger SwiGLU", "liger_swiglu", "rows=1..1e6", 149_798, "liger-kernel==0.3.0", "liger-kernel==0.3.1"),
    Bug("Liger RMSNorm", "liger_rms_norm", "rows=1..2e6", 524_289, "liger-kernel==0.6.0", "liger-kernel==0.6.1"),
    Bug("Unsloth SwiGLU", "unsloth_swiglu", "tokens=1..1e6", 149_797, "unsloth==2025.11.3", "unsloth==2025.11.4"),
    Bug("fla block pointer", "fla_scaled_dot", "tokens=64..1e5", 17_477, "fla-core==0.5.0", "fla-core==0.5.1"),
    _delta_rule("fla late cast", "tokens=64..1e6", 262_081, "0.4.0", "0.4.1", "sequences=2", "head_dim=128"),
    _delta_rule("fla loop counter", "tokens=64..1e6", 262_145, "0.4.1", "0.4.2", "sequences=1", "head_dim=128"),
    _delta_rule("fla grid limit", "sequences=1..5000", 2048, "0.5.2", "0.6.0", "tokens=64", "head_dim=64"),
    Bug("fla tail mask", "fla_squared_relu", "tokens=4..1000", 5, "fla-core==0.5.2", "fla-core==0.6.0"),
    Bug("custom op", "custom_op", "rows=1..1e6", 262_145, given_when_fixed=("wide=1",)),
)


def run() -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="kernellib-bench-") as folder:
        rows = [measure(bug, Path(folder)) for bug in BUGS]
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "device": f"{processor[1] if processor else platform.machine()}, {len(os.sched_getaffinity(0))} cores",
        "versions": {name: version(name) for name in ("torch", "triton")},
        "median_launch_seconds": statistics.median(row["launch_seconds"] for row in rows),
        "rows": rows,
    }


def measure(bug: Bug, folder: Path) -> dict[str, Any]:
    """Raises `RuntimeError` if the auditor's answer is wrong, since its time would then mean nothing."""
    size = bug.search.partition("=")[0]
    faulty, fixed = (_install(folder, release, *bug.needs) for release in (bug.faulty, bug.fixed))
    found = _cold("audit", bug, faulty, bug.search)
    once, tenfold = (
        _cold("audit", bug, fixed, f"{size}={bug.first_failing * factor}", *bug.given_when_fixed) for factor in (1, 10)
    )
    if found["first_failing"] != {size: bug.first_failing} or once["verdict"] != "clean":
        raise RuntimeError(f"{bug.name}: found {found['first_failing']}, and the fixed version is {once['verdict']}")
    return {
        "case": bug.name,
        "releases": [release for release in (bug.faulty, bug.fixed, *bug.needs) if release],
        "first_failing": found["first_failing"],
        "sizes_tried": len(found["search"]["tried"]),
        "search_seconds": found["wall_seconds"],
        "peak_mib": found["peak_mib"],
        "audit_seconds": once["wall_seconds"],
        "launch_seconds": once["launches"][0]["seconds"],
        "tenfold_verdict": tenfold["verdict"],
        "tenfold_audit_seconds": tenfold["wall_seconds"],
        "tenfold_launch_seconds": tenfold["launches"][0]["seconds"],
        # fla's autotuner needs a card even under the interpreter.
        "interpreter": None if bug.needs else _cold("interpret", bug, faulty, f"{size}={bug.first_failing}"),
    }


def show(result: dict[str, Any]) -> None:
    table = Table("case", title=f"The auditor from cold on {result['device']}", box=None)
    for heading in ("first failing", "search", "memory", "one launch", "at 10x", "interpreter, one size"):
        table.add_column(heading, justify="right")
    for row in result["rows"]:
        (first_failing,) = row["first_failing"].values()
        times = (f"{row[key]:.2f} s" for key in ("launch_seconds", "tenfold_launch_seconds"))
        cost = f"{row['search_seconds']:.1f} s", f"{row['peak_mib']} MiB"
        table.add_row(row["case"], f"{first_failing:,}", *cost, *times, _interpreted(row["interpreter"]))
    table.caption = f"The median launch takes {result['median_launch_seconds']:.2f} s."
    Console().print(table)


def _interpreted(result: dict[str, Any] | None) -> str:
    if result is None:
        return ""
    if "signal" in result:
        return f"crashed after {result['wall_seconds']:.0f} s"
    done = "finished" if result["finished"] else f"{result['programs_run'] / result['programs']:.0%} done"
    return f"{done} after {result['wall_seconds']:.0f} s"


def _install(folder: Path, *releases: str) -> list[Path]:
    targets = {release: folder / release for release in releases if release}
    for release, target in targets.items():
        if not target.exists():
            subprocess.run(
                [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--target", target, release], check=True
            )
    return list(targets.values())


def _cold(tool: str, bug: Bug, paths: list[Path], *sizes: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "kernellib.bench._auditor_child", tool, bug.function, *bug.given, *sizes]
    search_path = os.pathsep.join(map(str, paths))
    start = time.monotonic()
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": search_path}, capture_output=True, text=True, check=False
    )
    took = {"wall_seconds": round(time.monotonic() - start, 1)}
    if done.returncode < 0 and tool == "interpret":
        return took | {"signal": -done.returncode}
    if done.returncode:
        raise RuntimeError(f"{bug.name}: {tool} ended with status {done.returncode}\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1]) | took
