"""Goes through the loads of memory that may be unwritten.

Most loads read only written bytes, which the addresses alone show. Only the rest need a further execution, to tell
whether the loaded value is used.
"""

from collections import defaultdict
from collections.abc import Iterator

from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.explain.sites import Site, site_of
from kernellib.audit.analysis.proof.evaluation import variables_in
from kernellib.audit.analysis.symbolic.expression import TRUE, Expr
from kernellib.audit.analysis.uses import Use
from kernellib.audit.checks import lockstep
from kernellib.audit.checks.pipelines import runs
from kernellib.audit.checks.subject import Remark, Subject, View
from kernellib.audit.checks.uninitialised import in_pipelines, wording
from kernellib.audit.checks.uninitialised.memory import Memory, memories, reads
from kernellib.audit.checks.uninitialised.reading import Reading
from kernellib.audit.model.findings import Finding, Gap


def check(subject: Subject) -> Iterator[Remark]:
    for memory in memories(subject.main, shared=False):
        if memory.accesses[0].operation == "atomic" and memory.is_input:
            yield wording.accumulator(subject.main, memory.accesses[0])
    yield from _check_space(subject, subject.main, shared=False)
    if not (subject.launch.compiler_manages_shared_memory or lockstep.is_proved(subject)):
        yield from _check_shared(subject)


def _check_shared(subject: Subject) -> list[Remark]:
    """Where warps wait for one another in different branches, the order of the code is not the order in time."""
    if runs.is_pipeline(subject):
        return list(in_pipelines.check(subject))
    view = subject.instrumented()
    # An access that is not modelled may write anything.
    remarks = list(subject.gaps_in_shared_memory(view) or _check_space(subject, view, shared=True))
    if any(isinstance(it, Gap) for it in remarks) and runs.has_other_barriers(subject):
        return list(in_pipelines.check(subject))
    return remarks


def _check_space(subject: Subject, coarse: View, *, shared: bool) -> Iterator[Remark]:
    sites: set[Site] = set()
    for memory, site, loads in _loads(coarse, shared, None):
        for reading in (Reading(memory, it) for it in memory.loads(loads, lambda _: [TRUE])):
            if reading.is_proved():
                continue
            if not shared and (index := _random_index(reading.load.offset)):
                yield wording.assumption(coarse, loads[0], index)
                continue
            if reading.rests_on_unpredictable_stores():
                yield wording.unproved(memory, loads[0], None)
            else:
                sites.add(site)
            break
    if not sites:
        return
    view = subject.for_uses()
    remarks = _judge(subject, view, shared, sites)
    is_undecided = bool(remarks) and all(isinstance(it, Gap) for it in remarks)
    if is_undecided and not subject.launch.compiler_manages_shared_memory and (finer := subject.unrolled(view)):
        remarks = _judge(subject, finer, shared, sites)
    yield from remarks


def _loads(view: View, shared: bool, sites: set[Site] | None) -> Iterator[tuple[Memory, Site, list[MemoryAccess]]]:
    for memory in memories(view, shared=shared):
        by_site: dict[Site, list[MemoryAccess]] = defaultdict(list)
        for access in () if memory.is_input else filter(reads, memory.accesses):
            by_site[site_of(access, view.launch)].append(access)
        yield from ((memory, site, loads) for site, loads in by_site.items() if sites is None or site in sites)


def _random_index(offset: Expr) -> str | None:
    """The tensor of random integers on which the address depends, if there is one."""
    return next((atom.data.name for atom in variables_in([offset]) if atom.op in ("load", "sum")), None)


def _judge(subject: Subject, view: View, shared: bool, sites: set[Site]) -> list[Remark]:
    if gaps := subject.gaps_in_shared_memory(view) if shared else subject.gaps_in(view):
        return list(gaps)
    remarks: list[Remark] = []
    for memory, _, loads in _loads(view, shared, sites):
        remarks += filter(None, [_judge_line(memory, loads)])
        if subject.quick and any(isinstance(it, Finding) for it in remarks):
            break
    return remarks


def _judge_line(memory: Memory, loads: list[MemoryAccess]) -> Finding | Gap | None:
    def uses(access: MemoryAccess) -> list[Use]:
        if access.instruction.opcode == "cp" and not memory.shared:
            return memory.view.copied_uses.of_parts(access)
        # An atomic update stores what it makes of the value.
        return memory.view.uses.of_parts(access) if access.operation == "load" else [Use(TRUE, TRUE)]

    readings = (Reading(memory, it) for it in memory.loads(loads, lambda access: [it.possible for it in uses(access)]))
    unproved = next((reading for reading in readings if not reading.is_proved()), None)
    if unproved is None:
        return None
    for load in memory.loads(loads, lambda access: [it.certain for it in uses(access)]):
        if (found := Reading(memory, load).counterexample()) is not None:
            return wording.finding(memory, found)
    return wording.unproved(memory, unproved.load.access, unproved.counterexample())
