"""Settles the barriers, the races and the unwritten reads of shared memory at once, where data steers the barriers."""

from dataclasses import replace

from kernellib.audit.analysis.lockstep.instructions import Cluster
from kernellib.audit.analysis.lockstep.walking import obstacle
from kernellib.audit.analysis.proof.evaluation import variables_in
from kernellib.audit.analysis.symbolic.expression import remembered
from kernellib.audit.checks.subject import Subject


def is_proved(subject: Subject) -> bool:
    """If it is not, the checks go on in their other ways, which can also find a fault."""
    if subject.launch.compiler_manages_shared_memory:
        return False
    return remembered(("in step", subject.main), lambda: _is_steered_by_data(subject) and _runs_in_step(subject))


def _is_steered_by_data(subject: Subject) -> bool:
    steps = subject.instrumented().execution.steps
    paths = [it.path for it in steps if it.instruction.opcode in ("bar", "barrier", "mbarrier")]
    return any(atom.op in ("unknown", "load") for atom in variables_in(paths))


def _runs_in_step(subject: Subject) -> bool:
    """A proof for any parameters is tried first, since it serves every size of a search."""
    launch, accesses = subject.launch, subject.main.execution.accesses
    written = {it.tensor.storage.address for it in accesses if it.operation != "load"}
    unsteady = {it.instruction.ptx_line for it in accesses if it.tensor.storage.address in written}
    steady = frozenset(it.instruction.ptx_line for it in accesses) - unsteady
    cluster = Cluster(launch.block, launch.cluster, launch.shared_bytes, steady, (b"",) * len(launch.parameters))
    # A parameter that varies with the size has a subclass of `bytes`.
    given = replace(cluster, parameters=tuple(it if type(it) is bytes else b"" for it in launch.parameters))
    return any(obstacle(launch.ptx, launch.entry or launch.kernel, it) is None for it in (cluster, given))
