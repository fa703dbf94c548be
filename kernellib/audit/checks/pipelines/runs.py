"""Says which kernels need their barriers to be run, and runs them once for all the checks that ask."""

import math
from dataclasses import dataclass, replace

from kernellib.audit.analysis.execution.messages import elements_of
from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.explain.explainer import describe_doubts, gap
from kernellib.audit.analysis.pipelines.actions import NotModelledError, Reader
from kernellib.audit.analysis.pipelines.exploring import Exploration, explore
from kernellib.audit.analysis.proof.evaluation import variables_in
from kernellib.audit.analysis.proof.solver import is_unbounded
from kernellib.audit.analysis.symbolic.expression import FALSE, TRUE, Atom, remembered
from kernellib.audit.analysis.uses import Use
from kernellib.audit.checks.subject import Subject, View
from kernellib.audit.model.findings import Gap
from kernellib.audit.ptx import synchronisation
from kernellib.audit.ptx.dataflow import dataflow
from kernellib.audit.ptx.flow import Loop
from kernellib.audit.ptx.syntax import Instruction

_MOST_UNROLLINGS = 3
_SMALL_KERNEL = 1000


@dataclass(frozen=True)
class Outcome:
    view: View
    found: Exploration
    # No proof counts unless this is empty.
    gaps: list[Gap]


def is_pipeline(subject: Subject) -> bool:
    """Whether threads hand shared memory over without waiting, or let another block or the tensor cores use it."""
    return not subject.launch.compiler_manages_shared_memory and any(
        synchronisation.waits_on_an_mbarrier(it)
        or synchronisation.only_arrives(it)
        or it.mnemonic.startswith("wgmma.mma_async")
        or (("shared::cluster" in it.modifiers or it.opcode == "mapa") and subject.launch.cluster != (1, 1, 1))
        for it in dataflow(subject.main.execution.flow).instructions
    )


def has_other_barriers(subject: Subject) -> bool:
    """Whether a run may find an order that the counts of barriers miss."""
    return not subject.launch.compiler_manages_shared_memory and any(
        synchronisation.orders_in_another_way(it, subject.main.n_threads) or "bulk_group" in it.modifiers
        for it in dataflow(subject.main.execution.flow).instructions
    )


def all_meet(subject: Subject) -> bool:
    """Whether each barrier of the block gets all its threads, wherever in the code they wait, and none has returned."""
    outcome = outcome_of(subject)
    return not outcome.gaps and not outcome.found.counts_on_exits


def outcome_of(subject: Subject, *, with_uses: bool = False, with_values: bool = False) -> Outcome:
    """Without the uses, every load counts. That is enough for a proof, and takes a cheaper execution."""
    view = subject.for_uses() if with_uses else subject.instrumented(follows_floats=with_values)
    return remembered(("pipeline", view), lambda: _outcome(subject, view))


def _outcome(subject: Subject, view: View) -> Outcome:
    outcome = _in_view(subject, view)
    for _ in range(_MOST_UNROLLINGS):
        if not (loops := _loops_to_unroll(view, outcome.found)) or _is_too_costly_to_unroll(view):
            break
        view = subject.view_with(replace(view.options, unrolled=view.options.unrolled | loops))
        if subject.gaps_in(view):
            break
        outcome = _in_view(subject, view)
    return outcome


def _in_view(subject: Subject, view: View) -> Outcome:
    if gaps := subject.gaps_in_shared_memory(view, of_places_only=True):
        return Outcome(view, Exploration(), gaps)

    def uses(load: MemoryAccess) -> list[Use]:
        if not view.options.for_uses:
            return [Use(TRUE, FALSE)]
        return [Use(TRUE, TRUE)] if load.instruction.opcode in ("cp", "wgmma") else view.uses.of_parts(load)

    launch, simplify = view.launch, view.simplifier.drop_impossible_overflows
    reader = Reader(view.execution, view.n_threads, math.prod(launch.cluster), simplify, uses)
    followed = elements_of(view.options.messages)
    messages = {it.element: it.nbytes for it in view.execution.transfers if it.element in followed}
    found = explore(reader, launch, view.execution.programs, view.solver, messages)
    return Outcome(view, found, [_gap(view, found.unproved)] if found.unproved else [])


def _gap(view: View, error: NotModelledError) -> Gap:
    causes = variables_in([error.cause])
    why = error.reason or describe_doubts(causes, view.launch)
    instruction = error.instruction or _first_barrier(view)
    return gap(view.launch, instruction, f"the order of the accesses to shared memory is not known: {why}")


def _first_barrier(view: View) -> Instruction | None:
    return next((it.instruction for it in view.execution.steps if "arrive" in it.instruction.modifiers), None)


def _is_too_costly_to_unroll(view: View) -> bool:
    """A large kernel takes minutes, which is in vain if data decides whether a thread comes to an mbarrier."""
    if len(dataflow(view.execution.flow).instructions) <= _SMALL_KERNEL:
        return False
    paths = [it.path for it in view.execution.steps if it.instruction.opcode == "mbarrier"]
    return any(map(_is_data, variables_in(paths)))


def _is_data(atom: Atom) -> bool:
    if atom.op != "unknown":
        return atom.op == "load" and is_unbounded(atom)
    origin = atom.data[0] if isinstance(atom.data, tuple) else atom.data
    return not isinstance(origin, Loop) and getattr(origin, "opcode", None) != "mbarrier"


def _loops_to_unroll(view: View, found: Exploration) -> frozenset[Loop]:
    """The outermost of the loops without a closed form, around a barrier or an access of which too little is known."""
    doubtful = [it for group in (found.races, found.unwritten) for it in group.values() if not it.is_certain]
    exprs = [found.unproved.cause] if found.unproved else []
    for access in filter(None, (visit.action.access for it in doubtful for visit in it.visits)):
        exprs += [access.offset, access.mask, access.path]
    origins = (it.data[0] for it in variables_in(exprs) if it.op == "unknown" and isinstance(it.data, tuple))
    causes = {it for it in origins if isinstance(it, Loop)}
    candidates = view.execution.approximated - view.options.unrolled
    around = {it for it in candidates if any(cause.blocks <= it.blocks for cause in causes)}
    return frozenset(it for it in around if not any(it.blocks < other.blocks for other in around))
