"""Counts each site's calls, and logs them."""

import multiprocessing.util
import os
import re
from collections import Counter
from typing import Any

from kernellib.engines._differences import differences
from kernellib.engines._log import log

NUMBERS = re.compile(r"\d[\d,]*")


class SiteCounts:
    def __init__(self, tally: "Tally", label: str, engine: str) -> None:
        self.calls = 0
        self.declined: Counter[str] = Counter()
        self._tally, self._label, self._engine = tally, label, engine
        self._has_served = False
        # Reasons that differ only in their numbers, such as a prefill's length, count as the first of them.
        self._first_reasons: dict[str, str] = {}

    def serve(self) -> None:
        self.calls += 1
        if not self._has_served:
            self._has_served = True
            self._tally.log_at_exit()
            log.info("%s has run on kernellib's kernel.", self._label)

    def decline(self, reason: str) -> None:
        kind = NUMBERS.sub("", reason)
        if kind not in self._first_reasons:
            self._first_reasons[kind] = reason
            self._tally.log_at_exit()
            log.info("%s leaves calls like this one to %s's kernel: %s.", self._label, self._engine, reason)
        self.declined[self._first_reasons[kind]] += 1


class Tally:
    def __init__(self) -> None:
        self._sites: dict[str, SiteCounts] = {}
        self._logging_process: int | None = None

    def site(self, label: str, engine: str) -> SiteCounts:
        return self._sites.setdefault(label, SiteCounts(self, label, engine))

    def report(self) -> dict[str, dict[str, Any]]:
        compared = differences.read()
        return {
            label: {"calls": counts.calls, "declined": dict(counts.declined), "compared": compared.get(label, {})}
            for label, counts in self._sites.items()
        }

    def reset(self) -> None:
        for counts in self._sites.values():
            counts.calls = 0
            counts.declined.clear()
        differences.reset()

    def log_at_exit(self) -> None:
        """An engine's workers are children of multiprocessing, which run its finalizers and not `atexit`'s."""
        if self._logging_process != os.getpid():
            self._logging_process = os.getpid()
            multiprocessing.util.Finalize(None, self._log_totals, exitpriority=0)

    def _log_totals(self) -> None:
        for label, counts in self._sites.items():
            if counts.calls or counts.declined:
                declined = counts.declined.total()
                log.info("%s served %d calls and declined %d, without graph replays.", label, counts.calls, declined)
        differences.log(only_news=False)


tally = Tally()
