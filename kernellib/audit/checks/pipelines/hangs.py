"""A thread that waits for ever, as at a barrier with a wrong count of arrivals or of bytes."""

from collections.abc import Iterator
from dataclasses import replace

from kernellib.audit.analysis.explain.explainer import gap, location_of
from kernellib.audit.analysis.pipelines.exploring import Visit
from kernellib.audit.analysis.pipelines.state import Barrier
from kernellib.audit.checks.pipelines import runs
from kernellib.audit.checks.subject import Remark, Subject, View
from kernellib.audit.model.findings import Finding


def check(subject: Subject) -> Iterator[Remark]:
    """Only a hang that the run comes upon is reported. That no schedule hangs is not proved."""
    if not (runs.is_pipeline(subject) or runs.has_other_barriers(subject)):
        return
    outcome = runs.outcome_of(subject)
    if not any(not barrier.members for _, barrier in outcome.found.stuck):
        return
    outcome = runs.outcome_of(subject, with_uses=True)
    waiting = [(visit, barrier) for visit, barrier in outcome.found.stuck if not barrier.members]
    races = any(it.is_certain for it in outcome.found.races.values())
    if not waiting:
        # Another schedule shows a race, which says more.
        yield gap(subject.launch, runs.outcome_of(subject).found.stuck[0][0].action.instruction, _MAY_HANG)
    elif races or not outcome.found.surely_hangs or any(_is_for_all(it, subject) for _, it in waiting):
        yield gap(subject.launch, waiting[0][0].action.instruction, _MAY_HANG)
    else:
        # A barrier that nothing has reached only waits for the one that is half done.
        yield _finding(outcome.view, *max(waiting, key=lambda it: (it[1].expected is None, _is_under_way(it[1]))))


_MAY_HANG = "a thread may wait here for ever"


def _is_for_all(barrier: Barrier, subject: Subject) -> bool:
    """A card may count the threads that have returned at a named barrier whose count is the whole block."""
    return barrier.name[0] == "block" and barrier.expected == subject.main.n_threads


def _is_under_way(barrier: Barrier) -> bool:
    return barrier.pending != barrier.expected or barrier.pending_bytes != 0


def _finding(view: View, visit: Visit, barrier: Barrier) -> Finding:
    if barrier.expected is None:
        state, advice = "nothing initialises its mbarrier", "Initialise the mbarrier, and check the stage's index."
    elif barrier.pending and _is_under_way(barrier):
        state = f"the barrier gets only {barrier.expected - barrier.pending:,} of its {barrier.expected:,} arrivals"
        advice = "Make the barrier's count the number of threads that arrive in each phase."
    elif barrier.pending_bytes:
        how = "more" if barrier.pending_bytes > 0 else "fewer"
        state = f"the mbarrier expects {abs(barrier.pending_bytes):,} bytes {how} than its copies bring"
        advice = "Make the bytes of expect_tx the sum of the copies that signal the mbarrier in that phase."
    else:
        state = "nothing arrives in the phase for which it waits"
        advice = "Check the wait's parity and its stage's index, and that each stage is filled and released as often."
    location = location_of(visit.action.instruction, view.launch)
    message = f"Thread {visit.replay.thread:,} waits here for ever: {state}."
    finding = Finding("barrier", view.launch.kernel, location.source.file, location.source.line, message, advice)
    witness = view.explainer.witness(visit.replay, visit.action.step.passes, ())
    return replace(finding, inlined_at=location.inlined_at, witness=witness)
