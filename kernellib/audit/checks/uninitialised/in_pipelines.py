"""Reports the loads of unwritten shared memory that a run of the barriers finds."""

from collections.abc import Iterator

from kernellib.audit.analysis.explain.sites import site_of
from kernellib.audit.checks.pipelines import runs
from kernellib.audit.checks.races.ordering import flag_or_lock
from kernellib.audit.checks.subject import Remark, Subject
from kernellib.audit.checks.uninitialised import wording
from kernellib.audit.checks.uninitialised.memory import memories
from kernellib.audit.checks.uninitialised.reading import UnwrittenRead


def check(subject: Subject) -> Iterator[Remark]:
    """A load that races with the first store is left to the check of races."""
    outcome = runs.outcome_of(subject)
    if outcome.found.unwritten:
        outcome = runs.outcome_of(subject, with_uses=True)
    by_address = {it.accesses[0].tensor.storage.address: it for it in memories(outcome.view, shared=True)}
    is_ordered, reported = flag_or_lock(subject.main, same_program=True) is None, set()
    for found in sorted(outcome.found.unwritten.values(), key=lambda it: not it.is_certain):
        (visit,) = found.visits
        load = visit.action.access
        assert load is not None
        if (site := site_of(load, subject.launch)) in reported:
            continue
        reported.add(site)
        memory, read = by_address[load.tensor.storage.address], UnwrittenRead(load, visit.replay, found.byte)
        # A tiled store leaves out what lies beyond its tensor.
        if found.is_certain and is_ordered and "tensor" not in load.instruction.modifiers:
            yield wording.finding(memory, read)
        else:
            yield wording.unproved(memory, load, None)
    yield from outcome.gaps
