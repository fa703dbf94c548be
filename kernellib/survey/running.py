"""Runs a survey's cases side by side, in one worker process for each job."""

import contextlib
import math
import os
import queue
import re
import time
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from kernellib.audit.auditing import Session
from kernellib.audit.cases import FunctionInFile
from kernellib.audit.devices import DEVICES
from kernellib.audit.each_kernel import Runs, search_each_kernel
from kernellib.audit.errors import UsageError
from kernellib.audit.worker import Worker, start_worker
from kernellib.survey import results
from kernellib.survey.plan import Entry, package_versions

SCHEMA_VERSION = 1


def run_survey(
    entries: Sequence[Entry], jobs: int | None = None, progress: Callable[[results.CaseResult], object] = lambda _: None
) -> dict[str, Any]:
    """The result, as the JSON that the command prints. `jobs` defaults to the cores that this process may use."""
    versions, n_cores = package_versions(entries), len(os.sched_getaffinity(0))
    jobs = min(jobs or n_cores, len(entries))
    start, cpu_start, finished = time.monotonic(), _cpu_seconds(), {}
    idle: queue.SimpleQueue[_Job] = queue.SimpleQueue()
    for _ in range(jobs):
        idle.put(_Job())

    def run(entry: Entry) -> results.CaseResult:
        job = idle.get()
        case = job.run(entry)
        idle.put(job)
        return case

    # These threads only wait. They are daemons, so an interrupt ends the command, and each worker dies with it.
    with ThreadPool(jobs) as pool:
        for case in pool.imap_unordered(run, entries):
            finished[case["name"]] = case
            progress(case)
    for _ in range(jobs):
        idle.get().close()
    return {
        "schema_version": SCHEMA_VERSION,
        "device": f"{_processor()}, {n_cores} cores",
        "versions": versions,
        "jobs": jobs,
        "seconds": round(time.monotonic() - start, 1),
        "cpu_seconds": round(_cpu_seconds() - cpu_start, 1),
        "cases": [finished[entry.name] for entry in entries],
    }


class _Job:
    """Keeps its worker while the cases come from one file: importing a library takes longer than most searches."""

    def __init__(self) -> None:
        self._open = contextlib.ExitStack()
        self._workers: dict[object, Worker] = {}

    def run(self, entry: Entry) -> results.CaseResult:
        start = time.monotonic()
        try:
            case = results.summarise(entry, self._search(entry))
        except UsageError as error:
            self.close()
            case = results.not_run(entry, str(error))
        return case | {"seconds": round(time.monotonic() - start, 1)}

    def close(self) -> None:
        self._workers.clear()
        self._open.close()

    def _search(self, entry: Entry) -> Runs:
        case, options = entry.case, entry.options
        key = case.path if isinstance(case, FunctionInFile) else entry.name, options.arch, options.all_configs
        if key not in self._workers:
            self.close()
            self._workers[key] = self._open.enter_context(
                start_worker(case, DEVICES[options.arch], options.all_configs)
            )
        session = Session(self._workers[key], options.timeout, None, case)
        memory_bytes = math.inf if entry.memory_gb is None else entry.memory_gb * 1e9
        found = search_each_kernel(session, entry.sizes, memory_bytes, () if entry.accept is None else (entry.accept,))
        if any(run.ending.final or run.ending.error is not None for run in found.runs):
            self.close()
        return found


def _cpu_seconds() -> float:
    """Of this process and its finished workers."""
    return sum(os.times()[:4])


def _processor() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else os.uname().machine
