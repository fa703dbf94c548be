"""Covers the other values of a count that Python reads back to size its launches."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from kernellib.audit.model.cells import short_place
from kernellib.audit.model.counts import DRAWS, NUMBER, WHICH, Count, Draws
from kernellib.audit.model.findings import Assumption, Gap
from kernellib.audit.model.runs import Run
from kernellib.audit.model.verdict import OF_ADDRESSES
from kernellib.audit.runner.session import Session
from kernellib.audit.search.whole_range import WholeRange

_NOT_COVERED = (
    "The launches depend on random integers that Python reads here, and are not proved for all their values. "
    "Read a single count, or give exact values with torch.tensor."
)
_TRIED = "What Python reads here was tried at a sample and at both extremes, and is taken to do no harm between them."
_PROVED_IN_TURN = (
    "Each value of this count is proved with the others at their highest, and taken to do no harm when they are lower."
)


class _NoProofError(Exception):
    pass


def with_every_count(session: Session, first: Run) -> Run:
    """`first` has had one value of each count. Gives a run that shows a fault at another, or that stands for all."""
    if not _is_open(first):
        return first
    counts = first.ending.counts
    between = dict.fromkeys(number for it in counts if it.is_at_its_highest for number in _odd_values(it))
    run, launches_differ = _on_other_draws(session, first, [*_ends(counts), *between], quick=False)
    if run is not first:
        return run
    # A proof has one unknown number, so a total and the maxima beside it take turns.
    for count in counts if sum(not it.is_at_its_highest for it in counts) <= 1 else ():
        run = _proved(session, first, count)
        if run is first or run.outcome != "clean":
            break
    if run is not first:
        return _assuming(run, counts if len(counts) > 1 else (), _PROVED_IN_TURN)
    if first.outcome == "clean" and launches_differ:
        gap = Gap("", counts[0].where.file, counts[0].where.line, _NOT_COVERED, "a few sets of the random integers")
        return replace(first, ending=replace(first.ending, gaps=(*first.ending.gaps, gap)))
    return _assuming(first, counts, _TRIED)


def with_extreme_counts(session: Session, first: Run, also_configs: frozenset[str] | None) -> Run:
    """For the many sizes of a search, at which a proof for every count would take too long."""
    if not _is_open(first):
        return first
    run, _ = _on_other_draws(session, first, _ends(first.ending.counts), quick=True, also_configs=also_configs)
    return _assuming(first, first.ending.counts, _TRIED) if run is first else run


def _is_open(run: Run) -> bool:
    return bool(run.ending.counts) and run.outcome in ("clean", "undecided") and not run.ending.final


def _ends(counts: Sequence[Count]) -> list[Draws]:
    sampled = [count for count in counts if count.is_sampled]
    if not sampled:
        return []
    return ["low"] if all(count.is_at_its_highest for count in sampled) else ["high", "low"]


def _odd_values(count: Count) -> list[int]:
    """Both ends of a range are often multiples of the block, which hides a wrong rounding."""
    values = count.values or range(0)
    return [values[place] for place in (len(values) - 2, len(values) // 4 + 1) if 0 < place < len(values) - 1]


def _on_other_draws(session: Session, first: Run, places: Iterable[Draws], **options: Any) -> tuple[Run, bool]:
    """A run that shows a fault or the end of the time, or else `first`; and whether the launches depend on a count."""
    launches_differ = False
    for place in places:
        run = replace(session.run(first.sizes | {DRAWS: place}, **options), sizes=first.sizes)
        # Equal indices are an input like any other, but a race that needs them is only an assumption.
        if any(it.severity == "fault" and it.kind in OF_ADDRESSES for it in run.findings):
            where = f"as near to {place:,} as its range allows" if isinstance(place, int) else f"at its {place} end"
            return _with_note(run, f"In the input that shows the fault, every random integer is {where}."), True
        if run.ending.final:
            return replace(first, ending=run.ending), True
        launches_differ |= [it.fingerprint for it in run.launches] != [it.fingerprint for it in first.launches]
    return first, launches_differ


def _proved(session: Session, first: Run, count: Count) -> Run:
    if (values := count.values) is None:
        return first
    others = {DRAWS: "high"} if len(first.ending.counts) > 1 else {}
    sizes: dict[str, Any] = first.sizes | others | {WHICH: count}
    runs: dict[int, Run] = {}

    def run_at(number: int) -> Run:
        if number not in runs:
            runs[number] = session.run(sizes | {NUMBER: number}, quick=bool(runs))
        # Another value may lead Python to read a further count, which nothing would cover.
        if runs[number].ending.final or len(runs[number].ending.counts) > len(first.ending.counts):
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
    # These draws give that number to a maximum, a minimum or a single element.
    if count.is_sampled and (confirmed := _on_other_draws(session, first, [number], quick=False)[0]) is not first:
        return confirmed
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


def _assuming(run: Run, counts: Iterable[Count], statement: str) -> Run:
    if not run.launches or run.outcome == "fault":
        return run
    *earlier, last = run.launches
    assumed = [
        Assumption(last.result.kernel, it.where.file, it.where.line, statement) for it in counts if it.is_sampled
    ]
    result = replace(last.result, assumptions=tuple(dict.fromkeys([*last.result.assumptions, *assumed])))
    return replace(run, launches=(*earlier, replace(last, result=result)))


def _with_note(run: Run, note: str) -> Run:
    return replace(run, ending=replace(run.ending, notes=(*run.ending.notes, note)))
