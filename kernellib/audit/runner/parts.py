"""Runs the case with a size that stands for a part of a range, and proves its launches for all of that part.

This happens in a forked process, since libraries may keep such a size in their caches, and torch may crash on one.
"""

import contextlib
import gc
import os
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import Pipe
from typing import Any

from kernellib.audit.capture import frames, recording, unknown
from kernellib.audit.capture.compilers import triton_sizes
from kernellib.audit.capture.recording import Captured, Recording
from kernellib.audit.capture.torch import compiling
from kernellib.audit.capture.varying.conversions import Redirections, find_redirections
from kernellib.audit.capture.varying.sizes import varying_size
from kernellib.audit.checks.run import analyse
from kernellib.audit.model.findings import Gap, LaunchResult, Write
from kernellib.audit.model.ranges.fingerprints import varying_fingerprint
from kernellib.audit.model.ranges.launches import RangedLaunch, SuspectSize, over_the_part
from kernellib.audit.model.ranges.parts import NeedsOneSize, Tracker
from kernellib.audit.model.ranges.proofs import OUT_OF_TIME_FOR_THE_RANGE, PartProof, PartRequest
from kernellib.audit.model.records import Launch
from kernellib.audit.model.verdict import CHECKS, OF_ADDRESSES
from kernellib.audit.runner.both_ways import BothWays
from kernellib.audit.runner.known_results import KnownResults, key_of

Call = Callable[[dict[str, Any]], None]
_FROM_A_FLOAT = "Python needs a number that it has computed from the size in floating point, or has read from a tensor"


class _Unproved(BaseException):
    def __init__(self, gap: Gap) -> None:
        self.gap = gap


def prove_part(request: PartRequest, call: Call, all_configs: bool) -> PartProof:
    """`call` runs the case with the sizes that it is given."""
    if compiling.has_compiled():
        return PartProof(gap=Gap("", "", 0, "torch.compile needs the size as a plain number"))
    redirections = find_redirections()
    ours, theirs = Pipe(duplex=False)
    if (child := os.fork()) == 0:
        try:
            # Otherwise a collection would write to, and so copy, every page of the worker's objects.
            gc.freeze()
            # What the case prints has been shown once already.
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            theirs.send(_PartRun(request, all_configs).prove(call, redirections))
        finally:
            os._exit(0)
    theirs.close()
    try:
        if ours.poll(max(request.deadline - time.monotonic(), 0)):
            return ours.recv()
        return PartProof(gap=OUT_OF_TIME_FOR_THE_RANGE)
    except EOFError:
        return PartProof(gap=Gap("", "", 0, "the case crashes on a size that stands for a range"))
    finally:
        ours.close()
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


class _PartRun:
    def __init__(self, request: PartRequest, all_configs: bool) -> None:
        self._request, self._tracker = request, Tracker(request.searched, request.sizes[request.name])
        self._run = Recording(self._on_launch, all_configs)
        self._proof = PartProof(proved=frozenset(CHECKS) - set(request.skip))
        self._partly_written_at: dict[int, int] = {}
        self._stopped_by: BaseException | None = None
        # What is proved of a launch still holds once the part has shrunk.
        self._clean = KnownResults()

    def prove(self, call: Call, redirections: Redirections) -> PartProof:
        triton_sizes.install()
        raised = None
        try:
            with recording.recorded(self._run), varying_size(self._tracker, redirections) as size:
                sizes = self._request.sizes | {self._request.name: size}
                BothWays(self._run, lambda audited: None).call(lambda: call(sizes))
        except BaseException as error:
            raised = error
        match self._stopped_by or self._tracker.refusal or raised:
            case SuspectSize() as suspect:
                return PartProof(suspect=suspect.size)
            case _Unproved() as unproved:
                return PartProof(gap=unproved.gap)
            case BaseException() as other:
                return PartProof(gap=_gap_of(other), is_for_one_size=isinstance(other, NeedsOneSize))
        if self._run.gaps or not self._proof.fingerprints:
            gap = next(iter(self._run.gaps), Gap("", "", 0, "some sizes launch nothing"))
            needs_a_number = gap.reason == unknown.NEEDS_A_NUMBER
            return PartProof(gap=replace(gap, reason=_FROM_A_FLOAT) if needs_a_number else gap)
        return replace(self._proof, part=self._tracker.part)

    def _on_launch(self, captured: Captured) -> Sequence[Write]:
        """The case may swallow an error, and a test that is run both ways may end one way in it, so it is kept."""
        refusal = self._tracker.refusal
        try:
            writes = self._prove_launch(captured)
        except BaseException as error:
            self._stopped_by = self._stopped_by or error
            raise
        # A check that needed a plain number has left a gap of its own.
        self._tracker.refusal = refusal
        return writes

    def _prove_launch(self, captured: Captured) -> Sequence[Write]:
        launch, so_far = over_the_part(captured.launch, self._tracker), self._proof
        result = self._analyse(launch)
        if result.verdict == "undecided" and (derived := captured.derived()) is not None:
            related = over_the_part(derived, self._tracker)
            if (closer := self._analyse(related)).proved > result.proved:
                launch, result = related, closer
        if not result.proved >= set(OF_ADDRESSES) & so_far.proved:
            raise _Unproved(_first_gap(result, launch))
        suspects = [self._partly_written_at.get(it.storage.address) for it in launch.tensors]
        lost_here = "uninitialised" in so_far.proved - result.proved
        self._partly_written_at |= launch.partly_written_at
        self._proof = replace(
            so_far,
            suspect=next(filter(None, suspects), None) if lost_here else so_far.suspect,
            proved=so_far.proved & result.proved,
            fingerprints=(*so_far.fingerprints, varying_fingerprint(launch)),
            assumptions=(*so_far.assumptions, *result.assumptions),
            gap=so_far.gap or (None if result.verdict == "clean" else _first_gap(result, launch)),
        )
        return result.writes

    def _analyse(self, launch: RangedLaunch) -> LaunchResult:
        """A check that has failed for one launch cannot hold for the case, so it takes no more time."""
        deadline = min(self._request.deadline, time.monotonic() + self._request.seconds_per_launch)
        skip = tuple(check for check in CHECKS if check not in self._proof.proved)
        try:
            key = key_of(launch, skip)
            if (result := self._clean.get(key, launch)) is None:
                result = analyse(launch, deadline, quick=True, skip=skip)
            if result.verdict == "clean" and not launch.partly_written_at:
                self._clean.add(key, launch, result)
            return result
        except Exception as error:
            # The case must not get the chance to catch this and go on without the launch.
            raise _Unproved(_gap_of(error)) from None


def _first_gap(result: LaunchResult, launch: Launch) -> Gap:
    faults = (Gap(it.kernel, it.file, it.line, it.message) for it in result.faults)
    return (*result.gaps, *faults, Gap(launch.kernel, launch.site.file, launch.site.line, "a check was not reached"))[0]


def _gap_of(error: BaseException) -> Gap:
    steps = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if frames.is_users(frame)]
    file, line = (steps[-1][0].f_code.co_filename, steps[-1][1]) if steps else ("", 0)
    if isinstance(error, NeedsOneSize):
        return Gap("", file, line, "the size is needed as a plain number")
    try:
        message = str(error).partition("\n")[0]
    except NeedsOneSize:
        message = ""
    return Gap("", file, line, f"a size that stands for a range gives {type(error).__name__}: {message}")
