"""Settles the barriers, the races and the unwritten reads of shared memory at once, where data steers the barriers."""

from dataclasses import replace

from kernellib.audit.analysis.explain.explainer import gap
from kernellib.audit.analysis.lockstep.instructions import Cluster
from kernellib.audit.analysis.lockstep.values import NotInStepError, SuspicionError
from kernellib.audit.analysis.lockstep.walking import obstacle
from kernellib.audit.analysis.proof.evaluation import variables_in
from kernellib.audit.analysis.symbolic.expression import remembered
from kernellib.audit.checks.subject import Subject
from kernellib.audit.model.findings import Gap


def is_proved(subject: Subject) -> bool:
    """If it is not, the checks go on in their other ways, which can also find a fault."""
    return None in _obstacles(subject)


def with_suspicion(subject: Subject, gaps: tuple[Gap, ...]) -> tuple[Gap, ...]:
    """Where the other ways have settled nothing either, the line at which the proof failed says the most."""
    checks = tuple(
        dict.fromkeys(name for it in gaps for name in it.checks if name in ("barrier", "race", "uninitialised"))
    )
    found: list[NotInStepError | None] = remembered(("in step", subject.main), list)
    if not checks or not found or not isinstance(error := found[-1], SuspicionError):
        return gaps
    return (replace(gap(subject.launch, error.instruction, str(error)), checks=checks), *gaps)


def _obstacles(subject: Subject) -> list[NotInStepError | None]:
    """One for each attempt. A proof for any parameters is tried first, since it serves every size of a search."""
    launch = subject.launch
    found: list[NotInStepError | None] = remembered(("in step", subject.main), list)
    if not found and not launch.compiler_manages_shared_memory and _is_steered_by_data(subject):
        for cluster in _clusters(subject):
            if None not in found:
                found.append(obstacle(launch.ptx, launch.entry or launch.kernel, cluster))
    return found


def _is_steered_by_data(subject: Subject) -> bool:
    steps = subject.instrumented().execution.steps
    paths = [it.path for it in steps if it.instruction.opcode in ("bar", "barrier", "mbarrier")]
    return any(atom.op in ("unknown", "load") for atom in variables_in(paths))


def _clusters(subject: Subject) -> tuple[Cluster, Cluster]:
    launch, accesses = subject.launch, subject.main.execution.accesses
    written = {it.tensor.storage.address for it in accesses if it.operation != "load"}
    unsteady = {it.instruction.ptx_line for it in accesses if it.tensor.storage.address in written}
    steady = frozenset(it.instruction.ptx_line for it in accesses) - unsteady
    cluster = Cluster(launch.block, launch.cluster, launch.shared_bytes, steady, (b"",) * len(launch.parameters))
    # A parameter that varies with the size has a subclass of `bytes`.
    given = replace(cluster, parameters=tuple(it if type(it) is bytes else b"" for it in launch.parameters))
    return cluster, given
