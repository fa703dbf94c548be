"""The worker's side: runs the case at each size that is asked for, and analyses its launches as they happen."""

import linecache
import signal
import threading
import time
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

from kernellib.audit.analysis.geometry import view_extent
from kernellib.audit.capture import frames, mocks, numbers, recording
from kernellib.audit.capture.recording import Captured, Recording
from kernellib.audit.capture.tensors import counts, simulated
from kernellib.audit.model.errors import UsageError
from kernellib.audit.model.findings import Gap, Write
from kernellib.audit.model.ranges.fingerprints import fingerprint
from kernellib.audit.model.ranges.proofs import PartRequest
from kernellib.audit.model.records import SourceLine
from kernellib.audit.model.runs import OUT_OF_TIME, OUT_OF_TIME_FOR_CONFIGS, Audited, Ending, Excerpts, Request
from kernellib.audit.runner import cases, exit_handlers, threads
from kernellib.audit.runner.both_ways import BothWays
from kernellib.audit.runner.judging import Judge
from kernellib.audit.runner.parts import prove_part

_LINES_BEFORE, _LINES_AFTER = 2, 1
# Time to say where the case is, before the caller kills this process.
_WARNING_SECONDS = 0.3


def serve(connection: Connection) -> None:
    """The mocks must be installed."""
    threads.track_tasks()
    exit_handlers.track()
    server = _Server(connection, *connection.recv())
    while True:
        request = connection.recv()
        if isinstance(request, PartRequest):
            connection.send(prove_part(request, server.call, server.all_configs))
        else:
            server.answer(request)


class _Server:
    def __init__(self, connection: Connection, case: cases.Case, all_configs: bool) -> None:
        self.connection, self.case, self.all_configs = connection, case, all_configs
        self.function: cases.Function | None = None
        # The case may launch from several threads.
        self.lock = threading.RLock()
        self.sending = False

    def answer(self, request: Request) -> None:
        judge = Judge(request)
        all_configs, also = self.all_configs and request.also_configs is None, request.also_configs
        run = Recording(
            lambda captured: self._on_launch(captured, judge, request, both_ways), all_configs, also_configs=also
        )
        both_ways: BothWays = BothWays(run, self._send)
        signal.signal(signal.SIGALRM, self._on_time_limit)
        signal.setitimer(signal.ITIMER_REAL, max(request.deadline - _WARNING_SECONDS - time.monotonic(), 1e-3))
        error = None
        try:
            with simulated.switched(request.simulates) as simulation, recording.recorded(run):
                both_ways.call(lambda: self.call(request.sizes))
        except UsageError as mistake:
            self._send(mistake)
            return
        except BaseException as raised:  # sys.exit and pytest.skip raise no `Exception`.
            error = _traceback_of(raised)
        signal.setitimer(signal.ITIMER_REAL, 0)
        ending = ending_of(run, error, final=self.function is None)
        self._send(replace(ending, lacks_computed_values=simulation.could_help, counts=counts.take_read()))

    def call(self, sizes: dict[str, Any]) -> None:
        mocks.reseed()
        if self.function is None:
            self.function = self.case.load()
            mocks.reseed()
        sizes = counts.begin_call(sizes)
        cases.check_sizes(self.case, self.function, sizes)
        with mocks.noting_other_generators(), exit_handlers.called_afterwards():
            cases.call(self.function, sizes)
            threads.wait_for_the_rest()

    def _on_launch(self, captured: Captured, judge: Judge, request: Request, both_ways: BothWays) -> Sequence[Write]:
        with self.lock:
            audited = audit_launch(captured, judge, request.keep_launches)
            both_ways.add(audited)
        return audited.result.writes

    def _on_time_limit(self, number: int, frame: FrameType | None) -> None:
        if self.sending:
            # One message must not land inside another. The caller keeps the time too.
            return
        where, run = frames.launch_line(), recording.current()
        where = where if linecache.getlines(where.file) else SourceLine("", 0)
        reason = OUT_OF_TIME_FOR_CONFIGS if run.all_configs and run.autotune_candidates else OUT_OF_TIME
        gap = Gap("", where.file, where.line, reason, "the launches before this point")
        self._send(Ending((gap,), excerpts=_excerpts([where]), final=True))
        signal.pause()

    def _send(self, message: object) -> None:
        with self.lock:
            self.sending = True
            self.connection.send(message)
            self.sending = False


def audit_launch(captured: Captured, judge: Judge, keep: bool = False) -> Audited:
    start = time.monotonic()
    result, launch = judge.judge(captured)
    seconds = time.monotonic() - start
    places = [SourceLine(it.file, it.line) for it in result.findings]
    places += [SourceLine(gap.file, gap.line) for gap in result.gaps]
    places += [finding.access for finding in result.findings if finding.access]
    kept = captured.launch if keep else launch if result.verdict == "fault" else None
    nbytes = sum({tensor.storage.address: tensor.storage.nbytes for tensor in launch.tensors}.values())
    last = {tensor.name: view_extent(tensor)[1] // tensor.itemsize - 1 for tensor in launch.tensors}
    excerpts, shown = _excerpts(places), numbers.shown_by(launch)
    variant, config, prints = captured.variant, captured.config, fingerprint(launch)
    return Audited(result, launch.grid, nbytes, variant, config, seconds, excerpts, kept, prints, last, shown)


def ending_of(run: Recording, error: str | None = None, final: bool = False) -> Ending:
    excerpts = _excerpts(SourceLine(gap.file, gap.line) for gap in run.gaps)
    return Ending(tuple(run.gaps), tuple(run.notes), excerpts, error, final, run.peak_bytes, tuple(run.passed_over))


def _traceback_of(error: BaseException) -> str:
    """Only the user's own frames are shown."""
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link is not None:
        link.stack[:] = [frame for frame in link.stack if not frames.is_machinery(frame.filename)]
        link = link.__cause__ or link.__context__
    return "".join(summary.format()).rstrip()


def _excerpts(places: Iterable[SourceLine]) -> Excerpts:
    return {
        place: {
            number: text.rstrip()
            for number in range(place.line - _LINES_BEFORE, place.line + _LINES_AFTER + 1)
            if (text := linecache.getline(place.file, number)).strip()
        }
        for place in places
    }
