"""Integer overflow changes no address, no mask and no loop's number of iterations."""

from collections.abc import Iterator

from kernellib.audit.analysis.execution.results import LoopBound
from kernellib.audit.analysis.explain.explainer import Explainer
from kernellib.audit.analysis.symbolic.expression import WRAP, Expr
from kernellib.audit.analysis.symbolic.logic import all_of, differs, negate
from kernellib.audit.analysis.symbolic.rewrite import intended, machine
from kernellib.audit.checks.obligations import Obligation, Prover
from kernellib.audit.checks.simplifying import SimplifiedAccess


def obligations(access: SimplifiedAccess) -> Iterator[Obligation]:
    for condition in _differences(access):
        yield Obligation(condition, "overflow", Explainer.overflow)


def _differences(access: SimplifiedAccess) -> Iterator[Expr]:
    """Each way in which wrapping arithmetic may disagree with exact arithmetic."""
    for expr in (access.offset, access.nbytes):
        if expr.uses & WRAP:
            yield all_of([access.runs, access.should_run, differs(machine(expr), intended(expr))])
    if access.unmasked.uses & WRAP:
        yield all_of([access.runs, negate(access.should_run)])
        yield all_of([access.should_run, negate(access.runs)])


def check_loop(prover: Prover, bound: LoopBound) -> None:
    """The loop must repeat exactly when the execution assumed that it does."""
    path, (tested,) = prover.simplifier.drop_impossible_overflows(bound.path, bound.tested)
    repeats = machine(tested)
    for first, second in ((repeats, bound.assumed), (bound.assumed, repeats)):
        answer = prover.solver.decide(all_of([machine(path), intended(path), first, negate(second)]))
        if answer.refuted:
            continue
        replay = answer.witness
        wraps = replay is not None and replay.machine(bound.tested) != replay.intended(bound.tested)
        if replay is not None and wraps and "overflow" in prover.checks.of_each_access:
            finding = prover.explainer.loop_overflow(bound, replay)
            if not any((fault.file, fault.line) == (finding.file, finding.line) for fault in prover.evidence.faults):
                prover.add_fault(finding)
        else:
            why = "its counter can step past its end" if replay else prover.why_unproved(answer)
            prover.add_gap(bound.branch, f"the number of iterations of this loop is not known: {why}")
        return
