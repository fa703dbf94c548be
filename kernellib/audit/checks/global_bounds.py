"""Every access to global memory stays inside its tensor's storage."""

from collections.abc import Iterator

from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.explain.explainer import Explainer
from kernellib.audit.analysis.geometry import storage_extent, ways_out
from kernellib.audit.analysis.proof.replay import Replay
from kernellib.audit.analysis.symbolic.logic import all_of, differs, negate
from kernellib.audit.analysis.symbolic.rewrite import intended, machine
from kernellib.audit.checks.obligations import Obligation
from kernellib.audit.checks.simplifying import SimplifiedAccess
from kernellib.audit.model.findings import Finding


def obligations(access: SimplifiedAccess) -> Iterator[Obligation]:
    """A lane whose address has wrapped is left to the overflow check, which can name the cause."""
    offset = access.offset
    for outside in ways_out(intended(offset), intended(access.nbytes), storage_extent(access.original.tensor)):
        does_not_wrap = negate(differs(machine(offset), intended(offset)))
        yield Obligation(all_of([access.runs, access.should_run, outside, does_not_wrap]), "leave the tensor", _finding)


def _finding(explainer: Explainer, access: MemoryAccess, replay: Replay) -> Finding:
    return explainer.access("out-of-bounds", access, replay)
