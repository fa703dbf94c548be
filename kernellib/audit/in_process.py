"""Audits code that the calling process runs itself, such as a test suite. That process can never use a GPU again."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kernellib.audit.auditing import SHARE_OTHERWISE, Options
from kernellib.audit.capture import host_reads, recording
from kernellib.audit.capture.recording import CannotFollow, Captured, Recording
from kernellib.audit.findings import Write
from kernellib.audit.judging import Judge
from kernellib.audit.runs import Audited, Request, Run
from kernellib.audit.serving import audit_launch, ending_of, explain


class Watch:
    """The launches of one piece of work, which may be done in several steps. The stand-ins must be installed."""

    def __init__(self, options: Options, modules: dict[str, str]) -> None:
        """Watches that share `modules` give each kernel the same name."""
        self._judge = Judge(Request({}, False, math.inf, options.timeout * SHARE_OTHERWISE))
        self._recording = Recording(self._on_launch, options.all_configs, modules)
        self._launches: list[Audited] = []
        self._lock = threading.RLock()
        # True once a step has ended early, for want of a value that only a real run could give.
        self.stopped = False

    @property
    def made_up_values(self) -> bool:
        return self._recording.invented_a_value

    def run(self) -> Run:
        return Run({}, tuple(self._launches), ending_of(self._recording))

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Swallows the errors that made-up values cause."""
        with recording.recorded(self._recording):
            try:
                yield
            except (CannotFollow, AssertionError, ArithmeticError) as error:
                if not self.excuses(error):
                    raise

    def excuses(self, error: BaseException) -> bool:
        """Whether made-up values may have caused this error. If so, it leaves a gap."""
        excused = isinstance(error, CannotFollow) or explain(error, self._recording) is None
        self.stopped |= excused
        return excused

    def as_comparison(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A helper that only compares results. Where it needs a kernel's output, or got a made-up one, it passes."""

        @functools.wraps(function)
        def compare(*args: Any, **kwargs: Any) -> Any:
            run = self._recording
            n_launches, n_gaps = len(self._launches), len(run.gaps)
            try:
                return function(*args, **kwargs)
            except (CannotFollow, AssertionError) as error:
                made_up = isinstance(error, AssertionError) and run.invented_a_value
                # One that launches kernels itself may have had more to launch.
                if len(self._launches) > n_launches or not (made_up or host_reads.has_unknown_values((args, kwargs))):
                    raise
            del run.gaps[n_gaps:]
            return host_reads.not_checked(None)

        return compare

    def _on_launch(self, captured: Captured) -> Sequence[Write]:
        with self._lock:
            self._launches.append(audit_launch(captured, self._judge))
            return self._launches[-1].result.writes
