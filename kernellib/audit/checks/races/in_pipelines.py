"""Turns the unordered accesses that a run of the barriers finds into races."""

from collections.abc import Callable, Iterator

from kernellib.audit.analysis.explain.explainer import gap
from kernellib.audit.analysis.explain.sites import site_of
from kernellib.audit.analysis.pipelines.exploring import Found
from kernellib.audit.analysis.symbolic.expression import atoms_in
from kernellib.audit.analysis.symbolic.rewrite import machine
from kernellib.audit.checks.pipelines import runs
from kernellib.audit.checks.races import ordering, values, wording
from kernellib.audit.checks.races.meeting import Lane
from kernellib.audit.checks.races.pairs import Pair
from kernellib.audit.checks.subject import Remark, Subject
from kernellib.audit.model.findings import Finding, Gap
from kernellib.audit.ptx.syntax import Instruction

# Judges two lines of plain stores by their values, as if only the barriers of the whole block ordered them.
CompareValues = Callable[[Pair], list[Remark]]


def check(subject: Subject, compare_values: CompareValues) -> Iterator[Remark]:
    outcome = runs.outcome_of(subject)
    if outcome.found.races:
        outcome = runs.outcome_of(subject, with_uses=True)
    if any(_are_stores_in_a_cluster(it, subject) for it in outcome.found.races):
        outcome = runs.outcome_of(subject, with_values=True)
    launch, reported, has_fault = subject.launch, set[Pair](), False
    flag = ordering.flag_or_lock(subject.main, same_program=True)
    for found in sorted(outcome.found.races.values(), key=lambda it: not it.is_certain):
        first, second = _lanes(found)
        if (pair := frozenset(site_of(it.access, launch) for it in (first, second))) in reported:
            continue
        reported.add(pair)
        why = None if found.is_certain else wording.perhaps_apart(first.access, second.access)
        if _are_stores_in_a_cluster(frozenset(it.access.instruction for it in (first, second)), subject):
            why = why or (None if _differ(first, second) else wording.perhaps_harmless(first.access, second.access))
        elif all(it.access.instruction.opcode == "st" for it in (first, second)):
            remarks = compare_values(pair)
            if not any(isinstance(it, Gap) or (isinstance(it, Finding) and it.race) for it in remarks):
                yield from remarks
                continue
            if not any(isinstance(it, Finding) and it.race for it in remarks):
                why = why or wording.perhaps_harmless(first.access, second.access)
        why = wording.unmodelled(flag, launch) if flag else why
        if why is None:
            has_fault = True
            yield wording.finding_in_a_pipeline(outcome.view, first, second)
        elif not has_fault:
            yield gap(launch, first.access.instruction, wording.unproved(launch, first.access, second.access, why))
    if not has_fault:
        yield from outcome.gaps


def _are_stores_in_a_cluster(pair: frozenset[Instruction], subject: Subject) -> bool:
    has_clusters = subject.launch.cluster != (1, 1, 1)
    may_be_remote = any("shared::cluster" in it.modifiers or (has_clusters and not it.spaces) for it in pair)
    return may_be_remote and all(it.opcode == "st" for it in pair)


def _differ(first: Lane, second: Lane) -> bool:
    """Whether these two threads store values that are followed, and that some data tells apart."""
    one, other = ([it.replay.residue(machine(value)) for value in it.access.stored or ()] for it in (first, second))
    return bool(one and other) and one != other and not any(map(values.is_opaque, atoms_in([*one, *other])))


def _lanes(found: Found) -> list[Lane]:
    """The writer comes first."""
    touched = range(found.byte, found.byte + 1)
    lanes = [Lane(it.action.access, it.replay, touched) for it in found.visits if it.action.access]
    return sorted(lanes, key=lambda it: ("store", "atomic", "load").index(it.access.operation))
