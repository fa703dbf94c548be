"""Lists the wraps that the execution took to be intended, unless it can be proved that they never happen."""

import contextlib
from collections.abc import Iterator

from kernellib.audit.analysis.execution.results import Excuse, Execution
from kernellib.audit.analysis.explain.explainer import location_of
from kernellib.audit.analysis.proof.solver import Solver
from kernellib.audit.analysis.symbolic.logic import all_of, at_least, differs, less
from kernellib.audit.analysis.symbolic.rewrite import intended, machine
from kernellib.audit.model.findings import Assumption
from kernellib.audit.model.records import Launch

_FOLDED_AWAY = "This value fits in {} bits. The compiler has merged it with other operations, so a wrap would not show."


def of_execution(launch: Launch, execution: Execution, solver: Solver) -> Iterator[Assumption]:
    found: set[Assumption] = set()
    for excuse in execution.excuses:
        source = location_of(excuse.instruction, launch).source
        assumption = Assumption(launch.kernel, source.file, source.line, excuse.wrap.statement)
        if assumption not in found and not _never_wraps(excuse, solver):
            found.add(assumption)
            yield assumption
    for cause in sorted(execution.folded_away, key=lambda it: (it.source.line if it.source else 0, it.bits)):
        source = cause.source or launch.site
        yield Assumption(launch.kernel, source.file, source.line, _FOLDED_AWAY.format(cause.bits))


def _never_wraps(excuse: Excuse, solver: Solver) -> bool:
    _, expr, word = excuse.wrap
    exact = intended(expr)
    ways = [differs(machine(expr), exact)]
    if word is not None:
        ways += [less(exact, word.lowest_intended), at_least(exact, word.high + 1)]
    with contextlib.suppress(TimeoutError):
        return all(solver.refutes_quickly(all_of([machine(excuse.path), way])) for way in ways)
    return False
