"""Runs a case at the sizes that a search asks for, to find where the whole case or each of its kernels first fails."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kernellib.audit.model.errors import UsageError
from kernellib.audit.model.ranges.proofs import RangeProof
from kernellib.audit.model.results import Search
from kernellib.audit.model.runs import SOME_CONFIGS_ONLY, Run
from kernellib.audit.model.sizes import ranged_size, spell_all
from kernellib.audit.runner.session import Session
from kernellib.audit.search.autotuning import failing_configs, key_sizes
from kernellib.audit.search.counts import with_every_count, with_extreme_counts
from kernellib.audit.search.memory_limit import last_fitting_place
from kernellib.audit.search.sampling import FEW, Answer, search
from kernellib.audit.search.whole_range import WholeRange


class _WorkerEndedError(Exception):
    pass


@dataclass(frozen=True)
class Runs:
    # In order of size.
    runs: tuple[Run, ...]
    # None if no size was a range.
    search: Search | None = None
    # Whether sizes were left out to save time.
    time_limited: bool = False

    @property
    def kernels(self) -> list[str]:
        return list(dict.fromkeys(kernel for run in self.runs for kernel in run.kernels))

    @property
    def reported(self) -> Run:
        """The first run that failed; or else one that was cut short or undecided; or else the largest clean one."""
        return [
            *(run for run in self.runs if run.outcome == "fault"),
            *(run for run in self.runs if run.ending.final),
            *(run for run in self.runs if run.outcome == "undecided"),
            *(run for run in reversed(self.runs) if run.outcome == "clean"),
            *self.runs,
        ][0]


def run_case(
    session: Session,
    sizes: dict[str, Any],
    *,
    each_kernel: bool = False,
    memory_bytes: float = math.inf,
    required: int | None = None,
    proves_early: bool = False,
    progress: Callable[[Run], object] = lambda run: None,
) -> Runs:
    """Run the case once or, if one size is a range, search that range.

    With `each_kernel`, the first kernel to fail hides no other's limit. The range ends where the case's tensors outgrow
    `memory_bytes`, but not before the size `required`, which is always tried. With `proves_early`, the proof of the
    range comes after a small sample, and no further sizes are tried in what it proves.
    """
    name = ranged_size(sizes)
    if name is None:
        return Runs((with_every_count(session, session.run(sizes, quick=False)),))
    driver = _Driver(session, sizes, name, memory_bytes, () if required is None else (required,), progress)
    with contextlib.suppress(_WorkerEndedError):
        driver.limit_to_memory()
        if proves_early:
            driver.prove_early(each_kernel)
        driver.search_and_prove(each_kernel)
        driver.add_unproved_configs(each_kernel)
        driver.prove_every_count()
    return driver.result(complete_runs_only=True)


class _Driver:
    """All its searches share their runs, so kernels that never fail cost nothing beyond the first."""

    def __init__(
        self,
        session: Session,
        sizes: dict[str, Any],
        name: str,
        memory_bytes: float,
        required: tuple[int, ...],
        progress: Callable[[Run], object],
    ) -> None:
        self._session, self._sizes, self._name = session, sizes, name
        self._memory_bytes, self._required, self._progress = memory_bytes, required, progress
        self._range: range = sizes[name]
        self._runs: dict[int, Run] = {}
        self._run_in_full_at: set[int] = set()
        # False while the search goes ahead with the first autotune configuration, except at the key sizes.
        self._adds_configs = False
        # The configurations that are known to fail, and for each size those that were known when it was run.
        self._failing_configs: frozenset[str] = frozenset()
        self._configs_at: dict[int, frozenset[str]] = {}
        self._whole_range = WholeRange(session, sizes, name, self._runs, partial(self._run_at, every_config=True))
        self._proof = RangeProof()
        # Whether the searches stop after a small sample, and the sizes that a proof has made it needless to try.
        self._is_brief, self._proved_early = False, range(0)

    def result(self, complete_runs_only: bool = False) -> Runs:
        runs = {
            size: run
            for size, run in sorted(self._runs.items())
            if (size in self._range and run.ending.peak_bytes <= self._memory_bytes)
            or any(size <= required for required in self._required)
            or run.ending.final
        }
        if self._proof.is_whole:
            proved = self._below_the_first_fault()
            runs |= {size: _for_every_config(run) for size, run in runs.items() if size in proved}
        unproved = [size for size, run in runs.items() if run.left_out_configs and run.outcome == "clean"]
        if complete_runs_only and unproved:
            runs = {size: run for size, run in runs.items() if size not in unproved}
            size, run = next(iter(runs.items()))
            notes = (*run.ending.notes, self._session.options.advice.on_leaving_out_configs(len(unproved)))
            runs[size] = replace(run, ending=replace(run.ending, notes=notes))
        tried = {size: run.outcome for size, run in runs.items()}
        complete = not any(run.ending.final for run in runs.values())
        offsets = {size: run.last_offsets for size, run in runs.items()}
        searched = Search(self._name, self._range, tried, complete, offsets, self._proof)
        return Runs(tuple(runs.values()), searched, self._session.hurried and not self._proof.is_whole)

    def limit_to_memory(self) -> None:
        def peak_bytes(place: int) -> int:
            return self._run_at(self._range[place]).ending.peak_bytes

        if peak_bytes(0) > self._memory_bytes:
            smallest = spell_all({self._name: self._range[0]})
            raise UsageError(f"Even {smallest} needs {peak_bytes(0) / 1e9:.3g} GB, which is more than memory_gb.")
        if self._memory_bytes < math.inf:
            last = last_fitting_place(len(self._range), peak_bytes, self._memory_bytes)
            self._range = self._range[: max([last, *map(self._range.index, self._required)]) + 1]

    def prove_early(self, each_kernel: bool) -> None:
        """The runs that are left out would also have tested the proof's predictions, so each part keeps one."""
        if len(self._range) <= FEW:
            return
        self._is_brief = True
        self._search_every_config(each_kernel)
        self._is_brief = False
        if len(searched := self._below_the_first_fault()) <= FEW:
            return
        with self._session.in_no_hurry():
            proof = self._whole_range.prove(searched)
        if proof is not None and proof.is_whole:
            for size in self._whole_range.sizes_of_untried_parts():
                self._run_at(size)
            proof = self._whole_range.prove(searched)
        if proof is not None and proof.is_whole and searched == self._below_the_first_fault():
            self._proved_early = searched

    def search_and_prove(self, each_kernel: bool) -> None:
        """The attempt at a proof may find a fault below the first that was known, which is then searched for."""
        proof = None
        while proof is None:
            self._proof = RangeProof()
            self._search_every_config(each_kernel)
            proof = self._whole_range.prove(self._below_the_first_fault())
        self._proof = proof

    def add_unproved_configs(self, each_kernel: bool) -> None:
        """A proof covers every configuration. Where there is none, they are audited size by size."""
        needed = self._range if each_kernel else self._below_the_first_fault()
        if self._proof.is_whole and needed == self._below_the_first_fault():
            return
        if any(run.left_out_configs for run in self._runs.values()):
            self._adds_configs = True
            self.search_and_prove(each_kernel)

    def _below_the_first_fault(self) -> range:
        failing = [size for size, run in self._runs.items() if run.faulty_kernels and size in self._range]
        return self._range[: self._range.index(min(failing))] if failing else self._range

    def _search_every_config(self, each_kernel: bool) -> None:
        def unfinished() -> list[int]:
            sizes = (*key_sizes(self.result().runs, self._name, each_kernel), *self._required)
            if self._is_brief:
                # The other key sizes may yet move, as more sizes are tried.
                sizes = tuple(size for size in sizes if size in self._below_the_first_fault()[-2:])
            return [size for size in sizes if size in self._runs and self._runs[size].left_out_configs]

        search_once = self._search_each_kernel if each_kernel else self._search_whole_case
        search_once()
        # Another configuration may fail at a smaller size, which is then searched for and moves the key sizes.
        while unfinished() or not failing_configs(self.result().runs) <= self._failing_configs:
            # After a brief search, the optional sizes are still to come.
            with self._session.in_no_hurry() if self._is_brief else contextlib.nullcontext():
                for size in unfinished():
                    self._run_at(size, every_config=True)
            self._failing_configs |= failing_configs(self.result().runs)
            search_once()

    def prove_every_count(self) -> None:
        """At the largest clean size, since each proof takes as long as that of a range."""
        sizes = (size for size, run in self._runs.items() if run.outcome == "clean" and size in self._range)
        size = max(sizes, default=None)
        if size is not None and (run := with_every_count(self._session, self._runs[size])).outcome != "clean":
            self._runs[size], self._proof = run, RangeProof()

    def _search_whole_case(self) -> None:
        failing = [size for size in self._first_failing().values() if size is not None]
        self._search(lambda kernel: True, (*self._required, *failing))
        if (reported := self.result().reported).outcome in ("fault", "clean"):
            self._run_in_full(reported.sizes[self._name])

    def _search_each_kernel(self) -> None:
        # A search that no kernel can stop tries every size that a clean case needs.
        self._search(lambda kernel: False, self._required)
        # A size that was tried for one kernel may show a new kernel, or an earlier fault in another.
        found: dict[str, int | None] = {}
        while stale := [it for it in self._first_failing().items() if it not in found.items()]:
            kernel, known = stale[0]
            self._search(kernel.__eq__, () if known is None else (known,))
            found[kernel] = self._first_failing()[kernel]
        for size in sorted({size for size in found.values() if size is not None}):
            self._run_in_full(size)

    def _first_failing(self) -> dict[str, int | None]:
        result = self.result()
        return {
            kernel: next((run.sizes[self._name] for run in result.runs if kernel in run.faulty_kernels), None)
            for kernel in result.kernels
        }

    def _search(self, watched: Callable[[str], bool], also: tuple[int, ...]) -> None:
        """Search for the first fault in the kernels whose names `watched` accepts."""
        given = [size for size in self._sizes.values() if type(size) is int]

        def probe(size: int) -> Answer:
            if size in self._proved_early and size not in self._runs and size not in self._required:
                return Answer(False, None)
            run = self._run_at(size)
            variant = "\n".join(sorted({it.variant for it in run.launches if watched(it.result.kernel)}))
            # The numbers of all kernels count in every search, so that the searches ask for the same sizes.
            numbers = tuple(dict.fromkeys([*(number for it in run.launches for number in it.numbers), *given]))
            return Answer(any(map(watched, run.faulty_kernels)), None if run.outcome == "raised" else variant, numbers)

        def should_hurry() -> bool:
            return not self._session.has_time_for_configs() if self._adds_configs else self._session.should_hurry()

        search(self._range, probe, should_hurry, also, is_brief=self._is_brief)

    def _run_at(self, size: int, every_config: bool = False) -> Run:
        every_config = every_config or (self._adds_configs and self._session.has_time_for_configs())
        earlier = self._runs.get(size)
        if earlier is None or (
            earlier.left_out_configs and (every_config or self._configs_at[size] != self._failing_configs)
        ):
            also = None if every_config else self._failing_configs
            run = self._session.run(self._sizes | {self._name: size}, quick=True, also_configs=also)
            run = _with_peak_of(earlier, with_extreme_counts(self._session, run, also))
            self._runs[size], self._configs_at[size] = _with_faults_of(earlier, run), self._failing_configs
            self._progress(run)
            if run.ending.final:
                raise _WorkerEndedError
        return self._runs[size]

    def _run_in_full(self, size: int) -> None:
        """A quick run stops at each launch's first fault. A report lists them all, with warnings and the headroom."""
        if size in self._run_in_full_at:
            return
        self._run_in_full_at.add(size)
        quick = self._runs[size]
        full = with_extreme_counts(self._session, self._session.run(quick.sizes, quick=False), None)
        # If the full run fell short, what the quick one showed still stands.
        as_good = full.outcome == quick.outcome and full.faulty_kernels == quick.faulty_kernels
        if quick.left_out_configs:
            self._runs[size] = _with_faults_of(quick, _with_peak_of(quick, full))
        elif full.faulty_kernels > quick.faulty_kernels or (as_good and not full.ending.final):
            self._runs[size] = full
        if full.ending.final:
            raise _WorkerEndedError


def _for_every_config(run: Run) -> Run:
    """The proof of its part has covered the configurations that it left out."""
    notes = tuple(note for note in run.ending.notes if note != SOME_CONFIGS_ONLY)
    return replace(run, ending=replace(run.ending, notes=notes))


def _with_peak_of(earlier: Run | None, run: Run) -> Run:
    """The error of a configuration that Triton discards keeps tensors alive until Python next collects its garbage.

    That must not push a size out of the range, since every configuration would then be audited at the next size too.
    """
    if earlier is None or earlier.ending.peak_bytes >= run.ending.peak_bytes:
        return run
    return replace(run, ending=replace(run.ending, peak_bytes=earlier.ending.peak_bytes))


def _with_faults_of(earlier: Run | None, run: Run) -> Run:
    """A second run at one size may end before it reaches a fault that the first has found."""
    faulty = [it for it in earlier.launches if it.result.faults] if earlier else []
    return replace(run, launches=(*run.launches, *(it for it in faulty if it.result.kernel not in run.faulty_kernels)))
