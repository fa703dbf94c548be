"""The auditor's peers on the same bugs. They cannot search, so each is handed the first size that fails.

compute-sanitizer needs a GPU with 80 GB: `python -m kernellib.bench.auditor_peers RELEASES_FOLDER RESULT.json`.
"""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kernellib import _sanitizer
from kernellib._files import write_whole
from kernellib.bench.auditor.bugs import BUGS, CHILD, Bug, install, search_path, timed

TILELENS = "tilelens==3.1.1"
# TileLens fails on some loads under Triton 3.9, and the interpreter of Triton 3.6 on loops under numpy 2.4.
_BEST_FOR_CPU_TOOLS = ("triton==3.6.0", "numpy==2.3.5")
# What the auditor is allowed for a whole search.
CPU_SECONDS = 30
_GPU_SECONDS = 60
# The four largest cases take 75 GB together.
_AT_ONCE = 4
_TIMED_OUT = 124


def interpreter(bug: Bug, folder: Path) -> dict[str, Any] | None:
    return _on_cpu(bug, folder, [sys.executable], [], TRITON_INTERPRET="1")


def tilelens(bug: Bug, folder: Path) -> dict[str, Any] | None:
    (tool,) = install(folder, TILELENS, dependencies=True)
    return _on_cpu(bug, folder, [sys.executable, tool / "bin" / "tile-sanitizer"], [tool])


def compute_sanitizer(bug: Bug, folder: Path) -> dict[str, Any]:
    paths, start = install(folder, bug.faulty, *bug.needs), time.monotonic()
    child = [str(CHILD), "cuda", bug.function, *bug.given, bug.at()]
    done = _sanitizer.run(child, (), _GPU_SECONDS, PYTHONPATH=search_path(paths))
    seconds = round(time.monotonic() - start, 1)
    signs = {"Invalid __": "invalid access", "cuLaunchKernel": "launch error", "LaunchFailure": "kernel stopped"}
    return {"case": bug.name, **_outcome(done, signs), "seconds": seconds}


def _on_cpu(bug: Bug, folder: Path, tool: list[Any], tool_paths: list[Path], **variables: str) -> dict[str, Any] | None:
    """None for a language that the tool does not read."""
    if bug.function.startswith("flashinfer"):
        return None
    command = ["timeout", str(CPU_SECONDS), *tool, CHILD, "cpu", bug.function, *bug.given, bug.at()]
    done, seconds = timed(
        command, install(folder, bug.faulty, *bug.needs, *_BEST_FOR_CPU_TOOLS) + tool_paths, **variables
    )
    return {**_outcome(done, {"ILLEGAL MEMORY ACCESS": "invalid access"}), "seconds": seconds}


def _outcome(done: subprocess.CompletedProcess[str], signs: dict[str, str]) -> dict[str, str]:
    for sign, found in signs.items():
        if sign.lower() in (done.stdout + done.stderr).lower():
            return {"found": found}
    if done.returncode in (0, _TIMED_OUT):
        return {"found": "not finished" if done.returncode else "nothing"}
    if not 0 < done.returncode < 128:
        return {"found": "crash"}
    errors = re.findall(r".*Error.*", done.stderr) or [done.stderr.strip()]
    return {"found": "cannot run", "error": errors[-1][:200]}


def _main(folder: str, result: str) -> None:
    # It loads torch, whose memory a child process would inherit as its own peak.
    from kernellib._machine import machine

    for bug in BUGS:
        install(Path(folder), bug.faulty, *bug.needs)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        rows = list(pool.map(lambda bug: compute_sanitizer(bug, Path(folder)), BUGS))
    write_whole(Path(result), json.dumps(machine(["cutlass"]) | {"rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    _main(*sys.argv[1:])
