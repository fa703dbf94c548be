"""The worker's side: runs the case at each size that is asked for, and analyses its launches as they happen."""

import faulthandler
import linecache
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType

from kernellib.audit import cases
from kernellib.audit.capture import frames, recording, stand_ins
from kernellib.audit.capture.recording import Captured, Recording
from kernellib.audit.errors import UsageError
from kernellib.audit.findings import Gap, Write
from kernellib.audit.judging import Judge
from kernellib.audit.records import SourceLine
from kernellib.audit.runs import OUT_OF_TIME, Audited, Ending, Excerpts, Request

_LINES_BEFORE, _LINES_AFTER = 2, 1
# Time to say where the case is, before the caller kills this process.
_WARNING_SECONDS = 0.3


def serve() -> None:
    connection = Connection(int(sys.argv[2]))
    os.set_inheritable(connection.fileno(), False)
    faulthandler.enable()
    cache = Path(os.environ["TRITON_CACHE_DIR"])
    threading.Thread(target=_die_with_caller, args=(os.dup(0), cache), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    case, device, all_configs = connection.recv()
    server = _Server(connection, case, all_configs)
    with stand_ins.installed(device, cache):
        while True:
            server.answer(connection.recv())


def _die_with_caller(lifeline: int, cache: Path) -> None:
    os.read(lifeline, 1)
    shutil.rmtree(cache, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


class _Server:
    def __init__(self, connection: Connection, case: cases.Case, all_configs: bool) -> None:
        self.connection, self.case, self.all_configs = connection, case, all_configs
        self.function: cases.Function | None = None
        # The case may launch from several threads.
        self.lock = threading.RLock()
        self.sending = False

    def answer(self, request: Request) -> None:
        judge = Judge(request)
        run = Recording(lambda captured: self._on_launch(captured, judge, request), self.all_configs)
        signal.signal(signal.SIGALRM, self._on_time_limit)
        signal.setitimer(signal.ITIMER_REAL, max(request.deadline - _WARNING_SECONDS - time.monotonic(), 1e-3))
        error = None
        try:
            with recording.recorded(run):
                self._call(request)
        except UsageError as mistake:
            self._send(mistake)
            return
        except BaseException as raised:  # sys.exit and pytest.skip raise no `Exception`.
            error = explain(raised, run)
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._send(ending_of(run, error, final=self.function is None))

    def _call(self, request: Request) -> None:
        stand_ins.reseed()
        if self.function is None:
            self.function = self.case.load()
            stand_ins.reseed()
        cases.check_sizes(self.case, self.function, request.sizes)
        with stand_ins.noting_other_generators():
            cases.call(self.function, request.sizes)
        for thread in threading.enumerate():
            # An idle pool ends only with the interpreter.
            if not thread.daemon and thread is not threading.current_thread() and "PoolExecutor" not in thread.name:
                thread.join()

    def _on_launch(self, captured: Captured, judge: Judge, request: Request) -> Sequence[Write]:
        with self.lock:
            audited = audit_launch(captured, judge, request.keep_launches)
            self._send(audited)
        return audited.result.writes

    def _on_time_limit(self, number: int, frame: FrameType | None) -> None:
        if self.sending:
            # One message must not land inside another. The caller keeps the time too.
            return
        where = frames.user_line()
        where = where if Path(where.file).is_absolute() else SourceLine("", 0)
        gap = Gap("", where.file, where.line, OUT_OF_TIME, "the launches before this point")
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
    return Audited(result, launch.grid, nbytes, captured.variant, captured.config, seconds, _excerpts(places), kept)


def ending_of(run: Recording, error: str | None = None, final: bool = False) -> Ending:
    excerpts = _excerpts(SourceLine(gap.file, gap.line) for gap in run.gaps)
    return Ending(tuple(run.gaps), tuple(run.notes), excerpts, error, final, run.peak_bytes)


def explain(error: BaseException, run: Recording) -> str | None:
    """The traceback in the user's own frames, or None if the case is not to blame."""
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return None
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link is not None:
        link.stack[:] = [frame for frame in link.stack if not frames.is_machinery(frame.filename)]
        link = link.__cause__ or link.__context__
    if run.invented_a_value and isinstance(error, AssertionError | ArithmeticError | SystemExit) and summary.stack:
        last = summary.stack[-1]
        reason = f"The case stops with {type(error).__name__}, after reading values that only a real run could give."
        run.gap(reason, SourceLine(last.filename, last.lineno or 0), covered="the launches before this line")
        return None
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
