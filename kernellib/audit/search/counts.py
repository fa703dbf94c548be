"""Covers the other values of a count that Python reads back to size its launches."""

import contextlib
from dataclasses import replace
from typing import Any

from kernellib.audit.model.cells import short_place
from kernellib.audit.model.counts import END, NUMBER, WHICH, Count
from kernellib.audit.model.findings import Assumption, Gap
from kernellib.audit.model.runs import Run
from kernellib.audit.model.verdict import OF_ADDRESSES
from kernellib.audit.runner.session import Session
from kernellib.audit.search.whole_range import WholeRange

_NOT_COVERED = (
    "The launches depend on random integers that Python reads here, and are not proved for all their values. "
    "Read a single count, or give exact values with torch.tensor."
)
_ASSUMED = (
    "What Python reads here was tried at a sample and at both extremes. Its other values are proved at the largest "
    "clean size, and taken to do no harm at the other sizes."
)


class _NoProofError(Exception):
    pass


def with_every_count(session: Session, first: Run) -> Run:
    """`first` has had one value of each count. Gives a run that shows a fault at another, or that stands for all."""
    run, launches_differ = _at_the_ends(session, first, quick=False)
    counts = first.ending.counts
    if run is not first or not _is_open(first) or (first.outcome == "clean" and not launches_differ):
        return run
    if len(counts) == 1 and counts[0].values is not None:
        run = _proved(session, first, counts[0], counts[0].values)
    if run is first and first.outcome == "clean":
        gap = Gap("", counts[0].where.file, counts[0].where.line, _NOT_COVERED, "three sets of the random integers")
        return replace(first, ending=replace(first.ending, gaps=(*first.ending.gaps, gap)))
    return run


def with_extreme_counts(session: Session, first: Run, also_configs: frozenset[str] | None) -> Run:
    """For the many sizes of a search, at which a proof for every count would take too long."""
    run, launches_differ = _at_the_ends(session, first, quick=True, also_configs=also_configs)
    if run is not first or not launches_differ or not first.launches:
        return run
    *earlier, last = first.launches
    assumed = [Assumption(last.result.kernel, it.where.file, it.where.line, _ASSUMED) for it in first.ending.counts]
    result = replace(last.result, assumptions=(*last.result.assumptions, *dict.fromkeys(assumed)))
    return replace(first, launches=(*earlier, replace(last, result=result)))


def _is_open(run: Run) -> bool:
    return bool(run.ending.counts) and run.outcome in ("clean", "undecided") and not run.ending.final


def _at_the_ends(session: Session, first: Run, **options: Any) -> tuple[Run, bool]:
    """A run that shows a fault or the end of the time, or else `first`; and whether the launches depend on a count."""
    launches_differ = False
    for end in ("high", "low") if _is_open(first) and any(it.is_sampled for it in first.ending.counts) else ():
        run = replace(session.run(first.sizes | {END: end}, **options), sizes=first.sizes)
        # Equal indices are an input like any other, but a race that needs them is only an assumption.
        if any(it.severity == "fault" and it.kind in OF_ADDRESSES for it in run.findings):
            note = f"In the input that shows the fault, every random integer is at its {end} end."
            return _with_note(run, note), True
        if run.ending.final:
            return replace(first, ending=run.ending), True
        launches_differ |= [it.fingerprint for it in run.launches] != [it.fingerprint for it in first.launches]
    return first, launches_differ


def _proved(session: Session, first: Run, count: Count, values: range) -> Run:
    sizes: dict[str, Any] = first.sizes | {WHICH: count}
    runs: dict[int, Run] = {}

    def run_at(number: int) -> Run:
        if number not in runs:
            runs[number] = session.run(sizes | {NUMBER: number}, quick=bool(runs))
        if runs[number].ending.final or len(runs[number].ending.counts) != 1:
            raise _NoProofError
        return runs[number]

    with contextlib.suppress(_NoProofError):
        if session.has_time_for_the_range() and run_at(values[-1]).outcome == "clean":
            proof = WholeRange(session, sizes, NUMBER, runs, run_at).prove(values)
            if proof is not None and (proof.is_whole or len(runs) == len(values)) and _are_clean(runs):
                return _for_all(first, count, values, runs)
    faults = [(number, fault) for number, run in runs.items() for it in run.launches for fault in it.result.faults]
    if not faults:
        return first
    number, fault = min(faults, key=lambda it: it[0])
    place = short_place(count.where.file, count.where.line)
    reason = f"This is a fault if some input makes the count at {place} equal to {number:,}: {fault.message}"
    gaps = (Gap(fault.kernel, fault.file, fault.line, reason), *first.ending.gaps)
    return replace(first, ending=replace(first.ending, gaps=gaps, excerpts=runs[number].excerpts | first.excerpts))


def _are_clean(runs: dict[int, Run]) -> bool:
    return all(run.outcome == "clean" for run in runs.values())


def _for_all(first: Run, count: Count, values: range, runs: dict[int, Run]) -> Run:
    """The run at the largest count, and any launch that assumes more at another."""
    largest = runs[values[-1]]
    others = [it for run in runs.values() for it in run.launches if set(it.result.assumptions) - {*largest.assumptions}]
    place = short_place(count.where.file, count.where.line)
    note = f"The proof covers every value from {values[0]:,} to {values[-1]:,} of the count that is read at {place}."
    return _with_note(replace(largest, sizes=first.sizes, launches=(*largest.launches, *others)), note)


def _with_note(run: Run, note: str) -> Run:
    return replace(run, ending=replace(run.ending, notes=(*run.ending.notes, note)))
