"""Covers the other values of a count that Python reads back to size its launches."""

import contextlib
from dataclasses import replace
from typing import Any

from kernellib.audit.model.cells import short_place
from kernellib.audit.model.counts import END, NUMBER, WHICH, Count
from kernellib.audit.model.findings import Gap
from kernellib.audit.model.runs import Run
from kernellib.audit.model.verdict import OF_ADDRESSES
from kernellib.audit.runner.session import Session
from kernellib.audit.search.whole_range import WholeRange


class _NoProofError(Exception):
    pass


def with_every_count(session: Session, first: Run) -> Run:
    """`first` has had one value of each count. Gives a run that shows a fault at another, or that stands for all."""
    counts = first.ending.counts
    if not counts or first.outcome not in ("clean", "undecided") or first.ending.final:
        return first
    launches_differ = False
    for end in ("high", "low") if any(count.is_sampled for count in counts) else ():
        if not session.has_time_for_the_range():
            return first
        run = replace(session.run(first.sizes | {END: end}, quick=False), sizes=first.sizes)
        # Equal indices are an input like any other, but a race that needs them is only an assumption.
        if any(it.severity == "fault" and it.kind in OF_ADDRESSES for it in run.findings):
            return _with_note(run, f"In the input that shows the fault, every random integer is at its {end} end.")
        if run.ending.final:
            return first
        launches_differ |= [it.fingerprint for it in run.launches] != [it.fingerprint for it in first.launches]
    if len(counts) > 1 or counts[0].values is None or (first.outcome == "clean" and not launches_differ):
        return first
    return _proved(session, first, counts[0], counts[0].values)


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
    reason = f"This is a fault if some input makes the count that is read at {place} {number:,}: {fault.message}"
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
