"""Run the hand-written bugs and random kernels under each of compute-sanitizer's tools, and note which complain.

python -m tests.audit.sanitizer.recording tests/audit/sanitizer/recorded.json
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernellib import _sanitizer
from kernellib._machine import machine
from tests.audit.checks import threaded_programs
from tests.audit.sanitizer import launcher
from tests.audit.sanitizer.bugs import BUGS, FLOATS, SOURCE

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
FATAL = {"misaligned": "memcheck", "shared-bounds": "memcheck", "barrier": "synccheck"}
SEEDS = range(1000, 1200)
_RUNS_IN_A_PROCESS = 50
_SECONDS = 60


def _outcomes(tool, runs):
    """For each run, "report", "silent", or "stopped" if it hung or failed with no report. The others then go on."""
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(list(runs.values()), file)
        file.flush()
        options = ["--tool", tool, "--print-limit", "0", "--show-backtrace", "no"]
        done = _sanitizer.run([launcher.__file__, file.name], [*options, *_sanitizer.IGNORE_API_ERRORS], _SECONDS)
    named, n_finished = set(re.findall(r"=.* at (\w+)", done.stdout)), done.stdout.count(launcher.FINISHED)
    outcomes = {
        name: "report" if named & set(run["kernels"]) else "silent" if number < n_finished else "stopped"
        for number, (name, run) in enumerate(list(runs.items())[: n_finished + 1])
    }
    left = {name: run for name, run in runs.items() if name not in outcomes}
    return outcomes | (_outcomes(tool, left) if left else {})


def _bug_run(bug, ptx, n):
    shape = {"blocks": bug.blocks, "threads": bug.threads, "shared_bytes": bug.shared_bytes}
    return {"ptx": ptx, "kernels": bug.kernels, "floats": [FLOATS] * 2, "integers": [n], **shape}


def _random_run(seed):
    program, name = threaded_programs.generate(seed), f"seed_{seed}"
    ptx = threaded_programs.launch_of(program).ptx.replace("entry generated", f"entry {name}")
    shape = {"blocks": program.n_blocks, "threads": threaded_programs.N_THREADS, "shared_bytes": 0}
    return {"ptx": ptx, "kernels": [name], "floats": [8192, 256, 4], "integers": [], **shape}


def _jobs(ptx):
    """Each is a tool, and the runs of one process by their names. A mistake that may end the process runs alone."""
    groups = defaultdict(dict)
    for bug in BUGS:
        for side, n in (("below", bug.first_failing - 1), ("at", bug.first_failing)):
            name, tool = f"{bug.kernels[0]} {side}", FATAL.get(bug.kind) if side == "at" else None
            for each in [tool] if tool else TOOLS:
                groups[each, name if tool else side][name] = _bug_run(bug, ptx, n)
    for seed in SEEDS:
        fatal = threaded_programs.expected_faults(threaded_programs.generate(seed)) - {"race"}
        for tool in [FATAL[kind] for kind in fatal] or ("memcheck", "racecheck", "synccheck"):
            groups[tool, seed if fatal else -(seed // _RUNS_IN_A_PROCESS)][str(seed)] = _random_run(seed)
    return [(tool, runs) for (tool, _), runs in groups.items()]


def record():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["nvcc", "-arch=sm_90", "-ptx", "-lineinfo", SOURCE], check=True, cwd=folder)
        jobs = _jobs(Path(folder, SOURCE.with_suffix(".ptx").name).read_text())
    outcomes = defaultdict(dict)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for (tool, _), found in zip(jobs, pool.map(lambda job: _outcomes(*job), jobs), strict=True):
            for name, outcome in found.items():
                outcomes[name][tool] = outcome
    version = subprocess.run([_sanitizer.PROGRAM, "--version"], check=True, capture_output=True, text=True).stdout
    return machine(()) | {"sanitizer": re.search(r"Version (\S+)", version)[1], "outcomes": outcomes}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(record()) + "\n")
