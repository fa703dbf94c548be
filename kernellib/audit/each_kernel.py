"""Searches a range once for each kernel of a case, so that the first kernel to fail hides no other's limit.

The searches share their runs: kernels that never fail cost nothing beyond the first.
"""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Any

from kernellib.audit.auditing import (
    SHARE_IN_A_SEARCH,
    SHARE_OTHERWISE,
    Session,
    WorkerEndedError,
    ranged_size,
)
from kernellib.audit.errors import UsageError
from kernellib.audit.runs import Run
from kernellib.audit.search import Answer, search
from kernellib.audit.sizes import spell_all

# The largest size is looked for until it fills this share of the memory.
_FULL = 0.99
_GROWTH = 16
_MOST_INTERPOLATIONS = 4


@dataclass(frozen=True)
class Runs:
    """The runs that fit the memory, in order of size."""

    runs: tuple[Run, ...]
    # The name of the size that was searched, if any was.
    searched: str | None
    hurried: bool = False


def search_each_kernel(
    session: Session, sizes: dict[str, Any], memory_bytes: float = math.inf, required: int | None = None
) -> Runs:
    """The range ends where the case's tensors outgrow `memory_bytes`, but not before `required`, which is tried."""
    name = ranged_size(sizes)
    if name is None:
        return Runs((session.run(sizes, quick=False, share=SHARE_OTHERWISE),), None)
    searches = _Searches(session, sizes, name, memory_bytes, required)
    with contextlib.suppress(WorkerEndedError):
        searches.run()
    return Runs(tuple(searches.fitting()), name, session.hurried)


def kernels_of(runs: list[Run] | tuple[Run, ...]) -> list[str]:
    return list(dict.fromkeys(audited.result.kernel for run in runs for audited in run.launches))


def fails_in(run: Run, kernel: str) -> bool:
    return any(it.result.kernel == kernel and it.result.verdict == "fault" for it in run.launches)


class _Searches:
    def __init__(
        self, session: Session, sizes: dict[str, Any], name: str, memory_bytes: float, required: int | None
    ) -> None:
        self._session, self._sizes, self._name, self._memory_bytes = session, sizes, name, memory_bytes
        self._range: range = sizes[name]
        self._required = () if required is None else (required,)
        self._runs: dict[int, Run] = {}

    def fitting(self) -> list[Run]:
        return [
            run
            for size, run in sorted(self._runs.items())
            if (size in self._range and run.ending.peak_bytes <= self._memory_bytes)
            or any(size <= required for required in self._required)
            or run.ending.final
        ]

    def run(self) -> None:
        if self._memory_bytes < math.inf:
            self._range = self._range[: max([self._last_fitting_place(), *map(self._range.index, self._required)]) + 1]
        # No kernel has this name, so every size is tried that a clean case needs.
        self._search("", self._required)
        # A size that was tried for one kernel may show a new kernel, or an earlier fault in another.
        found: dict[str, int | None] = {}
        while stale := [it for it in kernels_of(self.fitting()) if found.get(it, -1) != self._first_failing(it)]:
            known = self._first_failing(stale[0])
            self._search(stale[0], () if known is None else (known,))
            found[stale[0]] = self._first_failing(stale[0])
        for size in sorted({size for size in found.values() if size is not None}):
            self._look_closer(size)

    def _run_at(self, size: int) -> Run:
        if size not in self._runs:
            run = self._session.run(self._sizes | {self._name: size}, quick=True, share=SHARE_IN_A_SEARCH)
            self._runs[size] = run
            if run.ending.final:
                raise WorkerEndedError
        return self._runs[size]

    def _search(self, kernel: str, also: tuple[int, ...]) -> None:
        def probe(size: int) -> Answer:
            run = self._run_at(size)
            variants = sorted({it.variant for it in run.launches if it.result.kernel == kernel})
            return Answer(fails_in(run, kernel), None if run.outcome == "raised" else "\n".join(variants))

        search(self._range, probe, self._session.should_hurry, also)

    def _first_failing(self, kernel: str) -> int | None:
        return next((run.sizes[self._name] for run in self.fitting() if fails_in(run, kernel)), None)

    def _look_closer(self, size: int) -> None:
        """A quick run stops at each launch's first fault, and a report lists them all."""
        quick = self._runs[size]
        full = self._session.run(quick.sizes, quick=False, share=SHARE_OTHERWISE)
        if full.ending.final:
            self._runs[size] = replace(quick, ending=full.ending)
            raise WorkerEndedError
        if all(fails_in(full, kernel) == fails_in(quick, kernel) for kernel in kernels_of([quick])):
            self._runs[size] = full

    def _peak(self, place: int) -> int:
        return self._run_at(self._range[place]).ending.peak_bytes

    def _last_fitting_place(self) -> int:
        if self._peak(0) > self._memory_bytes:
            smallest = spell_all({self._name: self._range[0]})
            raise UsageError(f"Even {smallest} needs {self._peak(0) / 1e9:.3g} GB, which is more than memory_gb.")
        low, last = 0, len(self._range) - 1
        while low < last and self._peak(high := min(max(low, 1) * _GROWTH, last)) <= self._memory_bytes:
            low = high
        n_tries = 0
        while low < last and high - low > 1 and self._peak(low) < _FULL * self._memory_bytes:
            n_tries += 1
            middle = self._interpolate(low, high) if n_tries <= _MOST_INTERPOLATIONS else (low + high) // 2
            low, high = (middle, high) if self._peak(middle) <= self._memory_bytes else (low, middle)
        return low

    def _interpolate(self, low: int, high: int) -> int:
        """Memory grows about as a power of the size, which is a line between logarithms."""
        below, goal = max(self._peak(low), 1), self._memory_bytes * (1 + _FULL) / 2
        share = math.log(goal / below) / math.log(self._peak(high) / below)
        return min(max(int((low + 1) * ((high + 1) / (low + 1)) ** share) - 1, low + 1), high - 1)
