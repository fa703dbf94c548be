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

from kernellib.audit.api import UsageError, cpu_seconds, open_session, run_case
from kernellib.survey import results, spelling
from kernellib.survey.plan import Entry, package_versions
from kernellib.survey.resuming import SavedResults

SCHEMA_VERSION = 1


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a survey. `result` has the cases that had ended, and the rest are "not run"."""

    def __init__(self, result: dict[str, Any]) -> None:
        super().__init__()
        self.result = result


def run_survey(
    entries: Sequence[Entry],
    jobs: int | None = None,
    progress: Callable[[results.CaseResult], object] = lambda _: None,
    fresh: bool = False,
) -> dict[str, Any]:
    """The result, as the JSON that the command prints. `jobs` defaults to the cores that this process may use.

    Unless `fresh` is set, the cases that a killed survey had finished are not run again, if nothing that they read has
    changed.
    """
    versions, n_cores = package_versions(entries), len(os.sched_getaffinity(0))
    spelling.check_functions(entries)
    saved = SavedResults()
    jobs = min(jobs or n_cores, len(entries))
    start, cpu_start = time.monotonic(), cpu_seconds()
    finished: dict[str, results.CaseResult] = {}

    def result() -> dict[str, Any]:
        return {
            "schema_version": SCHEMA_VERSION,
            "device": f"{_processor()}, {n_cores} cores",
            "versions": versions,
            "jobs": jobs,
            "seconds": round(time.monotonic() - start, 1),
            "cpu_seconds": round(cpu_seconds() - cpu_start, 1),
            "cases": [finished.get(entry.name) or results.not_run(entry) for entry in entries],
        }

    def run(entry: Entry) -> results.CaseResult:
        finished[entry.name] = _run_case(entry, saved, stop)
        return finished[entry.name]

    stop, pool = threading.Event(), ThreadPoolExecutor(jobs)
    try:
        for entry in entries:
            if not fresh and (case := saved.load(entry)):
                finished[entry.name] = case | {"resumed": True}
                progress(finished[entry.name])
        left = spelling.likely_mistakes_first([entry for entry in entries if entry.name not in finished])
        saved.discard(left)
        for ended in as_completed([pool.submit(run, entry) for entry in left]):
            progress(ended.result())
    except KeyboardInterrupt:
        raise Interrupted(result()) from None
    finally:
        # A notebook's process outlives an interrupt, and so would its workers.
        stop.set()
        pool.shutdown(cancel_futures=True)
    saved.discard(entries)
    return result()


def _run_case(entry: Entry, saved: SavedResults, stop: threading.Event) -> results.CaseResult:
    start, started_ns = time.monotonic(), time.time_ns()
    memory_bytes = math.inf if entry.memory_gb is None else entry.memory_gb * 1e9
    with open_session(entry.case, entry.options, stop=stop, record_inputs=True) as session:
        try:
            found = run_case(
                session,
                entry.sizes,
                each_kernel=True,
                memory_bytes=memory_bytes,
                required=entry.accept,
                proves_early=True,
            )
            case = results.summarise(entry, found)
        except UsageError as error:
            case = results.refused(entry, str(error))
        case["seconds"] = round(time.monotonic() - start, 1)
        # An error may have a temporary cause, such as a full disk or the very signal that ends the survey.
        if not case["error"]:
            saved.save(entry, case, session.inputs(), started_ns)
    return case


def _processor() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else os.uname().machine
