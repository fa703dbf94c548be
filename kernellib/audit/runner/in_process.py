"""Audits code that the calling process runs itself, such as a test suite. That process can never use a GPU again."""

import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from kernellib.audit.capture import comparing_helpers, recording, unknown
from kernellib.audit.capture.recording import Captured, Recording
from kernellib.audit.model.findings import Write
from kernellib.audit.model.options import Options
from kernellib.audit.model.runs import Audited, Request, Run
from kernellib.audit.runner.both_ways import BothWays
from kernellib.audit.runner.judging import Judge
from kernellib.audit.runner.session import SHARE_OTHERWISE
from kernellib.audit.runner.worker import audit_launch, ending_of


class Watch:
    """The launches of one piece of work, which may be done in several steps. The mocks must be installed."""

    def __init__(self, options: Options, modules: dict[str, str]) -> None:
        """Watches that share `modules` give each kernel the same name."""
        self._judge = Judge(Request({}, False, math.inf, options.timeout * SHARE_OTHERWISE, skip=options.skip))
        self._recording = Recording(self._on_launch, options.all_configs, modules)
        self._advice = options.advice
        self._launches: list[Audited] = []
        self._lock = threading.RLock()
        self._both_ways = BothWays(self._recording, self._launches.append)

    @property
    def stopped(self) -> bool:
        """Whether some of the work could not be followed to its end."""
        return self._recording.was_stopped

    @property
    def has_unknown_values(self) -> bool:
        return self._recording.has_unknown_values

    @property
    def n_branches(self) -> int:
        """How many truth tests on unknown values the current call has made."""
        return len(self._recording.branches)

    def run(self) -> Run:
        return Run({}, tuple(self._launches), self._advice.added_to(ending_of(self._recording)))

    def step(self) -> contextlib.AbstractContextManager[None]:
        """Ends early, with a gap, where the work needs a value that only a real run could give."""
        return recording.recorded(self._recording)

    def call_both_ways(self, function: Callable[[], object]) -> None:
        """Within a step, call this once for each way in which its truth tests on unknown values can go."""
        self._both_ways.call(function)

    def reporting(self) -> contextlib.AbstractContextManager[None]:
        """Within this, other code may search the work's messages for words, and that is no truth test of the work's."""
        return unknown.plain_text()

    def abbreviated(self, value: Any) -> Callable[..., None] | None:
        return comparing_helpers.abbreviated(value)

    def _on_launch(self, captured: Captured) -> Sequence[Write]:
        with self._lock:
            audited = audit_launch(captured, self._judge)
            self._both_ways.add(audited)
            return audited.result.writes
