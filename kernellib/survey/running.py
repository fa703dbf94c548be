"""Runs a survey's cases side by side, each in a process of its own, so that none can change another's verdict."""

import math
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from kernellib.audit.auditing import Session
from kernellib.audit.devices import DEVICES
from kernellib.audit.each_kernel import search_each_kernel
from kernellib.audit.errors import UsageError
from kernellib.audit.worker import start_worker
from kernellib.survey import results
from kernellib.survey.plan import Entry, package_versions

SCHEMA_VERSION = 1
_NOT_ENDED = "The survey was interrupted before this case ended."


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a survey. `result` has the cases that had ended, and an error for each of the rest."""

    def __init__(self, result: dict[str, Any]) -> None:
        super().__init__()
        self.result = result


def run_survey(
    entries: Sequence[Entry], jobs: int | None = None, progress: Callable[[results.CaseResult], object] = lambda _: None
) -> dict[str, Any]:
    """The result, as the JSON that the command prints. `jobs` defaults to the cores that this process may use."""
    versions, n_cores = package_versions(entries), len(os.sched_getaffinity(0))
    jobs = min(jobs or n_cores, len(entries))
    start, cpu_start = time.monotonic(), _cpu_seconds()
    finished: dict[str, results.CaseResult] = {}

    def result() -> dict[str, Any]:
        return {
            "schema_version": SCHEMA_VERSION,
            "device": f"{_processor()}, {n_cores} cores",
            "versions": versions,
            "jobs": jobs,
            "seconds": round(time.monotonic() - start, 1),
            "cpu_seconds": round(_cpu_seconds() - cpu_start, 1),
            "cases": [finished.get(entry.name) or results.not_run(entry, _NOT_ENDED) for entry in entries],
        }

    stop, pool = threading.Event(), ThreadPoolExecutor(jobs)
    try:
        for ended in as_completed([pool.submit(_run_case, entry, stop) for entry in entries]):
            case = ended.result()
            finished[case["name"]] = case
            progress(case)
    except KeyboardInterrupt:
        raise Interrupted(result()) from None
    finally:
        # A notebook's process outlives an interrupt, and so would its workers.
        stop.set()
        pool.shutdown(cancel_futures=True)
    return result()


def _run_case(entry: Entry, stop: threading.Event) -> results.CaseResult:
    start, options = time.monotonic(), entry.options
    memory_bytes = math.inf if entry.memory_gb is None else entry.memory_gb * 1e9
    try:
        with start_worker(entry.case, DEVICES[options.arch], options.all_configs, stop) as worker:
            session = Session(worker, options.timeout, None)
            case = results.summarise(entry, search_each_kernel(session, entry.sizes, memory_bytes, entry.accept))
    except UsageError as error:
        case = results.not_run(entry, str(error))
    return case | {"seconds": round(time.monotonic() - start, 1)}


def _cpu_seconds() -> float:
    """Of this process and its finished workers."""
    return sum(os.times()[:4])


def _processor() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else os.uname().machine
