"""Puts a check's conditions on each access to shared memory to the solver."""

from collections.abc import Callable, Iterable, Iterator

from kernellib.audit.analysis.explain.explainer import gap, name_of, why_unproved
from kernellib.audit.analysis.explain.sites import Site, site_of
from kernellib.audit.checks.obligations import Obligation
from kernellib.audit.checks.simplifying import SimplifiedAccess
from kernellib.audit.checks.subject import Remark, Subject, View
from kernellib.audit.model.findings import Gap

Obligations = Callable[[SimplifiedAccess], Iterable[Obligation]]


def settle(subject: Subject, obligations_of: Obligations) -> Iterator[Remark]:
    """The addresses are taken as the GPU computes them, so a wrap counts only by where it lands."""
    if subject.launch.compiler_manages_shared_memory:
        return
    view = subject.instrumented()
    remarks = list(_remarks(view, obligations_of))
    if remarks and all(isinstance(it, Gap) for it in remarks) and (finer := subject.unrolled(view)):
        view, remarks = finer, list(_remarks(finer, obligations_of))
    yield from remarks
    yield from subject.gaps_in_shared_memory(view, of_places_only=True)


def _remarks(view: View, obligations_of: Obligations) -> Iterator[Remark]:
    reported: set[Site] = set()
    for access in view.execution.shared_accesses:
        if (site := site_of(access, view.launch)) in reported:
            continue
        for obligation in obligations_of(view.simplifier.simplify(access).as_executed()):
            answer = view.solver.decide(obligation.condition)
            if answer.refuted:
                continue
            if answer.witness is not None:
                yield obligation.explain(view.explainer, access, answer.witness)
            else:
                reason = f"the {name_of(access)} may {obligation.trouble}: {why_unproved(answer, view.launch)}"
                yield gap(view.launch, access.instruction, reason)
            reported.add(site)
            break
