"""Every access to shared memory stays inside its array, or inside the launch's dynamic shared memory."""

from collections.abc import Iterator
from dataclasses import replace

from kernellib.audit.analysis.execution.parameters import DYNAMIC_SHARED_MEMORY
from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.explain.explainer import Explainer
from kernellib.audit.analysis.geometry import storage_extent, ways_out
from kernellib.audit.analysis.proof.replay import Replay
from kernellib.audit.analysis.symbolic.logic import all_of
from kernellib.audit.checks.each_shared_access import settle
from kernellib.audit.checks.obligations import Obligation
from kernellib.audit.checks.simplifying import SimplifiedAccess
from kernellib.audit.checks.subject import Remark, Subject
from kernellib.audit.model.findings import Finding


def check(subject: Subject) -> Iterator[Remark]:
    return settle(subject, _obligations)


def _obligations(access: SimplifiedAccess) -> Iterator[Obligation]:
    for outside in ways_out(access.offset, access.nbytes, storage_extent(access.original.tensor)):
        yield Obligation(all_of([access.runs, outside]), "leave its bounds", _finding)


def _finding(explainer: Explainer, access: MemoryAccess, replay: Replay) -> Finding:
    finding, array = explainer.access("shared-bounds", access, replay), access.tensor
    assert finding.witness is not None
    advice = f"{array.name} has {array.storage.nbytes:,} bytes. Guard the index, or make the array larger."
    if array.name == DYNAMIC_SHARED_MEMORY:
        advice = f"The launch asks for {array.storage.nbytes:,} bytes of it. Guard the index, or ask for more."
    if loaded := finding.witness.loaded:
        advice = f"The index depends on {loaded[0].tensor}, which holds {loaded[0].value:,}. {advice}"
    return replace(finding, advice=advice)
