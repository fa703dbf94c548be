"""The auditor's interface. The survey, the commands and the pytest plugin import nothing else of it.

`kernellib.audit` exports the part that is documented for users.
"""

import contextlib
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernellib.audit.capture.compilers.native import cuda_kernel, ptx_kernel
from kernellib.audit.capture.inputs import EVERY_VARIABLE, Inputs
from kernellib.audit.model.advice import FOR_A_SURVEY, FOR_PYTEST, FOR_PYTHON, FOR_THE_COMMAND, Advice
from kernellib.audit.model.devices import DEVICES
from kernellib.audit.model.errors import CaseError, UsageError, similar_file, suggestion
from kernellib.audit.model.findings import Finding, Gap, LaneTrace
from kernellib.audit.model.numerals import two_readings_of_a_dot
from kernellib.audit.model.operators import declare_operator
from kernellib.audit.model.options import DEFAULT_ARCH, DEFAULT_TIMEOUT, Options, checks_to_skip
from kernellib.audit.model.records import Launch, SourceLine
from kernellib.audit.model.runs import Run
from kernellib.audit.model.sizes import (
    parse_sizes,
    parse_value,
    ranged_size,
    remark_on_text,
    spell,
    spell_all,
    words_by_name,
)
from kernellib.audit.model.verdict import CHECKS, combined, verdict_of
from kernellib.audit.report.report import Report, make_report
from kernellib.audit.report.tracing import trace
from kernellib.audit.runner.cases import Case, Function, FunctionInFile, find_case
from kernellib.audit.runner.client import Output, environment_for_capture
from kernellib.audit.runner.pool import cpu_seconds, end_idle_processes
from kernellib.audit.runner.session import open_session
from kernellib.audit.search.driver import Runs, run_case

if TYPE_CHECKING:
    from kernellib.audit.runner.in_process import Watch

__all__ = [
    "DEFAULT_ARCH",
    "EVERY_VARIABLE",
    "FOR_A_SURVEY",
    "FOR_PYTEST",
    "FOR_THE_COMMAND",
    "Case",
    "CaseError",
    "Finding",
    "FunctionInFile",
    "Gap",
    "Inputs",
    "LaneTrace",
    "Options",
    "Report",
    "Run",
    "Runs",
    "SourceLine",
    "UsageError",
    "check",
    "checks_to_skip",
    "combined",
    "cpu_seconds",
    "cuda_kernel",
    "declare_operator",
    "end_idle_processes",
    "find_case",
    "launches",
    "make_report",
    "open_session",
    "parse_sizes",
    "parse_value",
    "ptx_kernel",
    "ranged_size",
    "remark_on_text",
    "run_audit",
    "run_case",
    "similar_file",
    "spell",
    "spell_all",
    "suggestion",
    "trace",
    "two_readings_of_a_dot",
    "verdict_of",
    "watching",
    "words_by_name",
]


def check(
    case: Function | str,
    /,
    *,
    arch: str = DEFAULT_ARCH,
    all_configs: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    skip: str | Iterable[str] = (),
    **sizes: Any,
) -> Report:
    """Audit every kernel that `case(**sizes)` launches. No GPU is needed, and nothing large is allocated.

    `case` is a function that would run on a GPU as it stands, or "file.py:function", or "script.py". It runs in another
    process, with your rights. If one size is a `range`, that range is searched for the first size that fails.
    `skip` names checks to leave out.

    Raises `UsageError` for a bad argument, and `CaseError` if the case raises and no fault is found.
    """
    options = Options(arch, all_configs, timeout, skip=checks_to_skip(skip))
    return run_audit(*find_case(case, sizes), options, sys.stdout.write)


def launches(
    case: Function | str, /, *, arch: str = DEFAULT_ARCH, timeout: float = DEFAULT_TIMEOUT, **sizes: Any
) -> tuple[Launch, ...]:
    """The launches that `case(**sizes)` makes, in order, for `trace`.

    If one size is a `range`, they are those of each size in turn. Raises `CaseError` unless the case runs to its end.
    """
    found, sizes = find_case(case, sizes)
    name, runs = ranged_size(sizes), []
    # A launch is analysed here only to learn what it leaves in its tensors, which the first checks do.
    options = Options(arch, all_configs=False, timeout=timeout, skip=CHECKS[CHECKS.index("misaligned") :])
    with open_session(found, options, sys.stdout.write) as session:
        for each in [sizes] if name is None else (sizes | {name: size} for size in sizes[name]):
            run = session.run(each, quick=True, keep_launches=True)
            if run.ending.error is not None:
                raise _case_error(found, [run], 1, FOR_PYTHON)
            if run.ending.gaps:
                raise CaseError(f"{found.name} could not be followed. {run.ending.gaps[0].reason}")
            runs.append(run)
    return tuple(audited.launch for run in runs for audited in run.launches if audited.launch is not None)


def run_audit(
    case: Case,
    sizes: dict[str, Any],
    options: Options,
    output: Output,
    progress: Callable[[Run], object] = lambda run: None,
) -> Report:
    start = time.monotonic()
    with open_session(case, options, output) as session:
        found = run_case(session, sizes, progress=progress)
    runs, shown = list(found.runs), found.reported
    raised = [run for run in runs if run.outcome == "raised"]
    if raised and shown.outcome != "fault":
        raise _case_error(case, raised, len(runs), options.advice)
    report = make_report(case.name, options.arch, shown, runs, found.search, time.monotonic() - start)
    return replace(report, notes=(*report.notes, options.advice.on_hurrying())) if found.time_limited else report


@contextlib.contextmanager
def watching(options: Options) -> Iterator[Callable[[], "Watch"]]:
    """Audit the code that this process runs itself. It can never use a GPU again.

    Yields a function that makes a `Watch` for each piece of work, such as one test.
    """
    # It loads asyncio, which every worker would otherwise wait for.
    from unittest import mock

    with (
        tempfile.TemporaryDirectory(prefix="kernellib-audit-", ignore_cleanup_errors=True) as cache,
        mock.patch.dict(os.environ, environment_for_capture(cache), clear=True),
    ):
        # These load Triton, which reads TRITON_INTERPRET as it is imported, so the environment must be set first.
        from kernellib.audit.capture import mocks
        from kernellib.audit.runner.in_process import Watch

        with mocks.installed(DEVICES[options.arch], Path(cache)):
            yield functools.partial(Watch, options, {})


def _case_error(case: Case, raised: list[Run], n_tried: int, advice: Advice) -> CaseError:
    first = raised[0]
    message = f"{case.name} raised{f' at {spell_all(first.sizes)}' if first.sizes else ''}:\n\n{first.ending.error}"
    return CaseError(message + remark_on_text(first.sizes) + advice.on_raising(len(raised), n_tried))
