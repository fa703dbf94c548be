"""Runs an audit from start to end: one worker, one size or a search, and the report."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from kernellib.audit.cases import Case, Function, find_case
from kernellib.audit.devices import DEVICES
from kernellib.audit.errors import CaseError, UsageError
from kernellib.audit.records import Launch
from kernellib.audit.report import Report, Search, make_report
from kernellib.audit.runs import Request, Run
from kernellib.audit.search import Answer, search
from kernellib.audit.sizes import spell_all
from kernellib.audit.worker import Output, Worker, start_worker

DEFAULT_ARCH = "sm_90"
DEFAULT_TIMEOUT = 120.0
# The share of the time limit that one launch may take, so that a hard one leaves time for the rest.
SHARE_IN_A_SEARCH, SHARE_OTHERWISE = 1 / 20, 1 / 4
# After this share, a search tries only the sizes that it must.
_SHARE_FOR_THOROUGHNESS = 1 / 6
_LONGEST_TIMEOUT = 1e6
_HURRIED = "Each size takes long, so fewer were tried than usual. A larger --timeout tries more."


@dataclass(frozen=True)
class Options:
    arch: str = DEFAULT_ARCH
    all_configs: bool = False
    timeout: float = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        if self.arch not in DEVICES:
            raise UsageError(f"arch is {self.arch!r}. It must be one of {', '.join(DEVICES)}.")
        if not self.timeout > 0:
            raise UsageError(f"timeout is {self.timeout}. It must be a positive number of seconds.")


def check(
    case: Function | str,
    /,
    *,
    arch: str = DEFAULT_ARCH,
    all_configs: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    **sizes: Any,
) -> Report:
    """Audit every kernel that `case(**sizes)` launches. No GPU is needed, and nothing large is allocated.

    `case` is a function that would run on a GPU as it stands, or "file.py:function", or "script.py". It runs in another
    process, with your rights. If one size is a `range`, that range is searched for the first size that fails.

    Raises `UsageError` for a bad argument, and `CaseError` if the case raises and no fault is found.
    """
    return run_audit(*find_case(case, sizes), Options(arch, all_configs, timeout), sys.stdout.write)


def launches(
    case: Function | str, /, *, arch: str = DEFAULT_ARCH, timeout: float = DEFAULT_TIMEOUT, **sizes: Any
) -> tuple[Launch, ...]:
    """The launches that `case(**sizes)` makes, in order, for `trace`.

    If one size is a `range`, they are those of each size in turn. Raises `CaseError` unless the case runs to its end.
    """
    found, sizes = find_case(case, sizes)
    name, runs = ranged_size(sizes), []
    with _session(found, Options(arch, timeout=timeout), sys.stdout.write) as session:
        for each in [sizes] if name is None else (sizes | {name: size} for size in sizes[name]):
            run = session.run(each, quick=True, share=SHARE_IN_A_SEARCH, keep_launches=True)
            if run.ending.error is not None:
                raise _case_error(found, [run], 1)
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
    name, start = ranged_size(sizes), time.monotonic()
    with _session(case, options, output) as session:
        if name is None:
            runs = [session.run(sizes, quick=False, share=SHARE_OTHERWISE)]
            shown, searched = runs[0], None
        else:
            runs, complete = _search(session, sizes, name, progress)
            shown = _in_full(session, runs, complete)
            searched = Search(name, sizes[name], {run.sizes[name]: run.outcome for run in runs}, complete)
    raised = [run for run in runs if run.outcome == "raised"]
    if raised and shown.outcome != "fault":
        raise _case_error(case, raised, len(runs))
    report = make_report(case.name, options.arch, shown, runs, searched, time.monotonic() - start)
    return replace(report, notes=(*report.notes, _HURRIED)) if session.hurried else report


class Session:
    """The runs of one case, under one time limit."""

    def __init__(self, worker: Worker, timeout: float, output: Output | None) -> None:
        self._worker, self._output = worker, output
        self._timeout = min(timeout, _LONGEST_TIMEOUT)
        self._deadline = time.monotonic() + self._timeout
        self._first_run_ended = self._deadline
        self.hurried = False

    def run(self, sizes: dict[str, Any], quick: bool, share: float, keep_launches: bool = False) -> Run:
        # What the case prints is shown once, and not again at every size.
        output, self._output = self._output, None
        request = Request(sizes, quick, self._deadline, self._timeout * share, keep_launches)
        run = self._worker.run(request, output)
        self._first_run_ended = min(self._first_run_ended, time.monotonic())
        return run

    def should_hurry(self) -> bool:
        """Start-up does not count, so that a library that is slow to import is searched as well as any."""
        self.hurried = time.monotonic() - self._first_run_ended > self._timeout * _SHARE_FOR_THOROUGHNESS
        return self.hurried


@contextlib.contextmanager
def _session(case: Case, options: Options, output: Output) -> Iterator[Session]:
    with start_worker(case, DEVICES[options.arch], options.all_configs) as worker:
        yield Session(worker, options.timeout, output)


class WorkerEndedError(Exception):
    pass


def _search(
    session: Session, sizes: dict[str, Any], name: str, progress: Callable[[Run], object]
) -> tuple[list[Run], bool]:
    """The runs by size, and whether the search got to its end."""
    runs: list[Run] = []

    def probe(size: int) -> Answer:
        run = session.run(sizes | {name: size}, quick=True, share=SHARE_IN_A_SEARCH)
        runs.append(run)
        progress(run)
        if run.ending.final:
            raise WorkerEndedError
        variant = "\n".join(sorted({audited.variant for audited in run.launches}))
        return Answer(run.outcome == "fault", None if run.outcome == "raised" else variant)

    with contextlib.suppress(WorkerEndedError):
        search(sizes[name], probe, session.should_hurry)
    return sorted(runs, key=lambda run: run.sizes[name]), not runs[-1].ending.final


def _in_full(session: Session, runs: list[Run], complete: bool) -> Run:
    """The run to report: the first that failed, or else one that was undecided, or else the largest."""
    faulty = [run for run in runs if run.outcome == "fault"]
    undecided = [run for run in runs if run.outcome == "undecided"]
    clean = [run for run in reversed(runs) if run.outcome == "clean"]
    chosen = [*faulty, *(run for run in runs if run.ending.final), *undecided, *clean, *runs][0]
    if not complete or chosen.outcome not in ("fault", "clean"):
        return chosen
    again = session.run(chosen.sizes, quick=False, share=SHARE_OTHERWISE)
    if again.outcome == "fault" and chosen.outcome == "clean":
        runs[runs.index(chosen)] = again
    return again if again.outcome in ("fault", chosen.outcome) else chosen


def ranged_size(sizes: dict[str, Any]) -> str | None:
    ranged = [name for name, size in sizes.items() if isinstance(size, range)]
    if len(ranged) > 1:
        raise UsageError(f"Only one size can be a range, but {' and '.join(ranged)} are. Give the others one value.")
    for name in ranged:
        if not sizes[name] or sizes[name].step < 0:
            raise UsageError(f"{name}={sizes[name]} is empty or reversed. Put the smaller end first.")
        if (sizes[name].stop - sizes[name].start) // sizes[name].step >= sys.maxsize:
            raise UsageError(f"{name}={sizes[name]} holds too many sizes. It must hold fewer than 2**63.")
    return ranged[0] if ranged else None


def _case_error(case: Case, raised: list[Run], n_tried: int) -> CaseError:
    first = raised[0]
    message = f"{case.name} raised{f' at {spell_all(first.sizes)}' if first.sizes else ''}:\n\n{first.ending.error}"
    return CaseError(message + advice_on_raising(len(raised), n_tried))


def advice_on_raising(n_raised: int, n_tried: int) -> str:
    advice = "Narrow the range, or give it a step, as in 64..100000:64."
    return f"\n\nIt raised at {n_raised} of the {n_tried} sizes tried. {advice}" if n_raised < n_tried else ""
