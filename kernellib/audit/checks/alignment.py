"""Every access has the alignment that its instruction needs."""

from collections.abc import Iterator
from dataclasses import replace

from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.explain.explainer import Explainer, location_of, name_of
from kernellib.audit.analysis.proof.replay import Replay
from kernellib.audit.analysis.symbolic.arithmetic import modulo
from kernellib.audit.analysis.symbolic.logic import all_of, at_least
from kernellib.audit.analysis.symbolic.rewrite import machine
from kernellib.audit.checks.each_shared_access import settle
from kernellib.audit.checks.obligations import Obligation
from kernellib.audit.checks.simplifying import SimplifiedAccess
from kernellib.audit.checks.subject import Remark, Subject
from kernellib.audit.model.findings import Assumption, Finding


def obligations(access: SimplifiedAccess) -> Iterator[Obligation]:
    address, needed = machine(access.offset) + access.original.tensor.address, access.original.alignment
    if 1 << address.zeros < needed:
        yield Obligation(all_of([access.runs, at_least(modulo(address, needed), 1)]), "be misaligned", _finding)


def check_shared(subject: Subject) -> Iterator[Remark]:
    """An array that is declared with less alignment than an access needs is often placed well by luck."""
    yield from settle(subject, obligations)
    accesses = () if subject.launch.compiler_manages_shared_memory else subject.instrumented().execution.shared_accesses
    for access in (it for it in accesses if it.alignment > it.tensor.storage.alignment):
        source, array = location_of(access.instruction, subject.launch).source, access.tensor
        statement = (
            f"{array.name} starts at a multiple of {access.alignment} bytes, as this access needs, "
            f"although its declaration asks for only {array.storage.alignment}."
        )
        yield Assumption(subject.launch.kernel, source.file, source.line, statement)


def _finding(explainer: Explainer, access: MemoryAccess, replay: Replay) -> Finding:
    needed = access.alignment
    excess = (replay.machine(access.offset) + access.tensor.address) % needed
    return replace(
        explainer.access("misaligned", access, replay),
        message=f"The {name_of(access)} needs an address that is a multiple of {needed} bytes. "
        f"This one leaves a remainder of {excess}, which stops the kernel on a GPU.",
        advice="Align the tensor's start and strides, use a narrower access, or correct the compiler's alignment hint.",
    )
