"""Calls a case once for each way in which its truth tests on unknown values can go."""

import contextlib
import io
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kernellib.audit.capture import bytecode, frames, unknown
from kernellib.audit.capture.recording import MOST_RUNS, TOO_MANY_BRANCHES, Branch, CannotFollow, Recording
from kernellib.audit.model.cells import short_place
from kernellib.audit.model.errors import UsageError
from kernellib.audit.model.findings import Finding, Gap
from kernellib.audit.model.records import SourceLine
from kernellib.audit.model.runs import Audited

Branches = tuple[Branch, ...]
_NOT_REPEATABLE = "Python tests a value that only a real run could give, and a second call did not come back to it."


@dataclass(frozen=True)
class _Path:
    branches: Branches
    error: BaseException | None


class BothWays:
    """Passes each launch on to `report`. One that follows such a test waits until every way has been run."""

    def __init__(self, run: Recording, report: Callable[[Audited], None]) -> None:
        self._run, self._report = run, report
        self._waiting: list[tuple[Branches, Audited]] = []

    def add(self, audited: Audited) -> None:
        run = self._run
        if run.planned is None or not (run.branches or run.planned):
            self._report(audited)
        elif len(run.branches) >= len(run.planned):
            # The launches before that point are those of an earlier call.
            winner = next((it.winners.configs[0] for it in reversed(run.branches) if it.winners), None)
            self._waiting.append((tuple(run.branches), replace(audited, config=audited.config or winner)))

    def call(self, case: Callable[[], object]) -> None:
        """Raises the case's error if no unknown value is to blame for it."""
        paths: list[_Path] = []
        plans: list[Branches] = [()]
        tuned_before, bytes_before = self._run.autotune_candidates, self._run.live_bytes
        try:
            while plans and len(paths) < MOST_RUNS:
                plan = plans.pop()
                # Each call must time the configurations again, since that changes what a kernel reads and writes.
                self._run.autotune_candidates = dict(tuned_before)
                # An earlier call's tensors may still wait for the garbage collector, and a real run has none of them.
                self._run.live_bytes = bytes_before
                path = self._follow(case, plan)
                paths.append(path)
                if path.error is not None and _holds_for_the_sample(path.branches):
                    raise path.error
                if plan and _ends_at_its_check(path, plan):
                    # A check in a loop need fail only once.
                    plans = [other for other in plans if other[-1] != plan[-1]]
                plans += [_other_way(path.branches[: place + 1]) for place in range(len(plan), len(path.branches))]
            if plans:
                self._run.gap(TOO_MANY_BRANCHES, plans[0][-1].where, covered=f"{MOST_RUNS} of those ways")
                self._run.was_stopped = True
        finally:
            self._run.planned, self._run.branches = None, []
            self._release([path for path in paths if path.error is None] or paths[:1], complete=not plans)
        self._account_for_errors(paths)

    def _follow(self, case: Callable[[], object], plan: Branches) -> _Path:
        run, error = self._run, None
        run.planned, run.branches, n_inputs_read = plan, [], len(run.inputs_read)
        try:
            with _silenced() if plan else contextlib.nullcontext():
                case()
        except (UsageError, KeyboardInterrupt):
            raise
        except CannotFollow:
            # The call ended early, so it means nothing that these inputs reached no kernel.
            del run.inputs_read[n_inputs_read:]
        except BaseException as raised:
            error = self._unless_excused(raised)
            del run.inputs_read[n_inputs_read:]
        if [it.where for it in run.branches[: len(plan)]] != [it.where for it in plan]:
            run.gap(_NOT_REPEATABLE, plan[-1].where)
            run.was_stopped = True
            return _Path(plan, None)
        return _Path(tuple(run.branches), error)

    def _unless_excused(self, error: BaseException) -> BaseException | None:
        if isinstance(error, SystemExit) and error.code in (None, 0):
            return None
        if self._run.branches:
            # Its frames would keep their tensors alive, and inflate the next call's peak memory.
            traceback.clear_frames(error.__traceback__)
        # With `in`, text that shows an unknown value would count this as one more truth test of the case's.
        refuses_a_mock = isinstance(error, TypeError) or str(error).find(unknown.TEXT) >= 0
        if self._run.has_unknown_values and refuses_a_mock and not _is_deliberate(error, self._run.branches):
            self._leave_gap(error)
            return None
        return error

    def _account_for_errors(self, paths: Sequence[_Path]) -> None:
        """A real run that fails a check ends there too. Any other error may hide launches."""
        accidents = [it.error for it in paths if it.error is not None and not _is_deliberate(it.error, it.branches)]
        errors = [it.error for it in paths if it.error is not None]
        if len(errors) == len(paths):
            raise (accidents or errors)[0]
        for error in accidents:
            self._leave_gap(error)

    def _leave_gap(self, error: BaseException) -> None:
        steps = [it for it in traceback.walk_tb(error.__traceback__) if frames.is_users(it[0])]
        where = SourceLine(steps[-1][0].f_code.co_filename, steps[-1][1]) if steps else None
        reason = f"The case stops with {error!r}, after reading values that only a real run could give."
        self._run.gap(reason, where, covered="the launches before this line")
        self._run.was_stopped = True

    def _release(self, paths: Sequence[_Path], complete: bool) -> None:
        """A fault stands if a real run can reach it: with the sample of the inputs, or whatever the answers are."""
        waiting, self._waiting = self._waiting, []
        faults = [(branches, _place(fault)) for branches, audited in waiting for fault in audited.result.faults]

        def stands(branches: Branches, fault: Finding) -> bool:
            if any(it.for_the_sample not in (None, it.answer) for it in branches):
                return False
            ways = [_answers(way) for way, place in faults if place == _place(fault)]
            on_every_path = all(any(_answers(path.branches)[: len(way)] == way for way in ways) for path in paths)
            # Any configuration can win. But tensors hold what any of them wrote, which may not fit this winner.
            tests = [it for it in branches if it.winners is None or _depends_on_contents(fault)]
            return _holds_for_the_sample(tests) or (complete and on_every_path)

        for branches, audited in waiting:
            result = audited.result
            doubtful = [fault for fault in result.faults if not stands(branches, fault)]
            findings = tuple(finding for finding in result.findings if finding not in doubtful)
            gaps = (*result.gaps, *(_as_gap(fault, branches) for fault in doubtful))
            self._report(replace(audited, result=replace(result, findings=findings, gaps=gaps)))


def _answers(branches: Branches) -> list[bool]:
    return [branch.answer for branch in branches]


def _place(fault: Finding) -> tuple[str, str, str, int]:
    return fault.kernel, fault.kind, fault.file, fault.line


def _other_way(branches: Branches) -> Branches:
    return (*branches[:-1], replace(branches[-1], answer=not branches[-1].answer))


def _depends_on_contents(fault: Finding) -> bool:
    return fault.kind == "uninitialised" or bool(fault.witness and fault.witness.loaded)


def _holds_for_the_sample(branches: Sequence[Branch]) -> bool:
    return all(branch.answer == branch.for_the_sample for branch in branches)


def _is_deliberate(error: BaseException, branches: Sequence[Branch]) -> bool:
    """Whether the case's own code raised this after a truth test, as a failed check does."""
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    if entry is None or not branches:
        return False
    code = entry.tb_frame.f_code
    if isinstance(error, AssertionError) or not isinstance(error, Exception) or code is unknown.may_raise.__code__:
        return True
    return bytecode.is_at_raise(code, entry.tb_lasti) and not frames.is_machinery(code.co_filename)


def _ends_at_its_check(path: _Path, plan: Branches) -> bool:
    """Whether the check's error left the case at once, without meeting an `except` or a `finally` on its way."""
    if path.error is None or len(path.branches) > len(plan) or not plan[-1].fails_a_check:
        return False
    entry = path.error.__traceback__
    while entry is not None:
        # A frame that has run a handler ends at another instruction than the one that raised.
        if entry.tb_frame.f_lasti != entry.tb_lasti and not frames.is_machinery(entry.tb_frame.f_code.co_filename):
            return False
        entry = entry.tb_next
    return True


def _as_gap(fault: Finding, branches: Branches) -> Gap:
    test = next((it for it in reversed(branches) if it.check is None or it.fails_a_check), branches[-1])
    place = short_place(test.where.file, test.where.line)
    if test.winners is None:
        reason = f"This is a fault if the test at {place} goes one way, which only a real run could tell: "
    else:
        reason = f"This may be a fault for one of the autotuner's choices, which Python reads at {place}: "
    return Gap(fault.kernel, fault.file, fault.line, reason + fault.message)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """What the case prints is shown once."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield
