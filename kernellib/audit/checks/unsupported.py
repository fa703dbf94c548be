"""No thread reaches an instruction that the execution does not model."""

from kernellib.audit.analysis.symbolic.rewrite import intended, machine
from kernellib.audit.checks.obligations import Prover


def check(prover: Prover) -> bool:
    proved = True
    for obstacle in prover.execution.obstacles:
        if not all(prover.solver.refutes(evaluate(obstacle.path)) for evaluate in (machine, intended)):
            prover.add_gap(obstacle.instruction, obstacle.reason)
            proved = False
    return proved
