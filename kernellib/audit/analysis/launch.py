"""Analyse one launch."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace

from kernellib.audit.analysis import remarks, writes
from kernellib.audit.analysis.checks import Checker, site_of
from kernellib.audit.analysis.execution.kernel import execute
from kernellib.audit.analysis.execution.results import Execution
from kernellib.audit.analysis.execution.state import Options
from kernellib.audit.analysis.explain import gap
from kernellib.audit.analysis.proof.solver import Solver
from kernellib.audit.analysis.symbolic.expression import expression_pool
from kernellib.audit.findings import Finding, LaunchResult
from kernellib.audit.ptx import parse
from kernellib.audit.ptx.flow import UnstructuredFlowError
from kernellib.audit.records import Launch

# The same on every GPU from compute capability 3.0 on.
_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_BLOCK_LIMITS = (1024, 1024, 64)
_MAX_THREADS = 1024
# Enough for a scan or a sum over a few thousand loaded values.
_FINE_CROSSING_ATOMS = 8192
# Unrolling either helps soon or not at all, and a search has many more launches to get through.
_SECOND_ATTEMPT_SECONDS = 10.0


def analyse(launch: Launch, deadline: float = math.inf, *, quick: bool = False) -> LaunchResult:
    """Check every program, thread, iteration and declared index value of a launch.

    `deadline` is a value of `time.monotonic()`; what is not settled by then is a gap. With `quick`, the analysis
    stops at the first fault and gives no warnings, notes or headroom. Raises `PtxError` if the PTX is malformed.
    """
    if 0 in launch.grid:
        return LaunchResult(launch.kernel)
    if exceeded := tuple(_exceeded_limits(launch)):
        return LaunchResult(launch.kernel, exceeded, writes=writes.everything(launch))
    try:
        with expression_pool():
            return _analyse(launch, deadline, quick)
    except (TimeoutError, UnstructuredFlowError) as error:
        gaps = (gap(launch, None, str(error) or "the time limit ran out", "nothing was proved"),)
        return LaunchResult(launch.kernel, gaps=gaps, writes=writes.everything(launch))


def _exceeded_limits(launch: Launch) -> Iterator[Finding]:
    def finding(message: str, advice: str) -> Finding:
        return Finding("grid-limit", launch.kernel, launch.site.file, launch.site.line, message, advice)

    for axis, size, limit in zip("xyz", launch.grid, _GRID_LIMITS, strict=True):
        if not 0 < size <= limit:
            on_x = "Move this count to axis x, which takes 2,147,483,647."
            advice = "Give each program more work." if axis == "x" else on_x
            message = f"Grid axis {axis} has {size:,} programs, and the limit is {limit:,}, so the launch fails."
            yield finding(message, advice if size > 0 else "Check the arithmetic that computes the grid.")
    n_threads, bound = math.prod(launch.block), parse(launch.ptx).entry(launch.entry or launch.kernel).max_threads
    fits = all(0 < size <= limit for size, limit in zip(launch.block, _BLOCK_LIMITS, strict=True))
    if not fits or n_threads > _MAX_THREADS:
        message = f"No GPU has a block of {' x '.join(map(str, launch.block))} threads, so the launch fails."
        yield finding(message, f"Use 1 to {_MAX_THREADS:,} threads, and at most {_BLOCK_LIMITS[2]} on axis z.")
    elif bound is not None and n_threads > bound:
        message = f"The kernel is compiled for {bound:,} threads and the block has {n_threads:,}, so the launch fails."
        yield finding(message, "Launch a smaller block, or raise the kernel's launch bounds.")


def _analyse(launch: Launch, deadline: float, quick: bool) -> LaunchResult:
    execution, options = _execute_with_stores(launch, deadline)
    result, vague = _judge(launch, execution, deadline, quick)
    if (result.verdict == "undecided" or (vague and not quick)) and (execution.approximated or execution.coarsened):
        finer = replace(options, unrolled=frozenset(execution.approximated), max_crossing_atoms=_FINE_CROSSING_ATOMS)
        deadline = min(deadline, time.monotonic() + _SECOND_ATTEMPT_SECONDS)
        with contextlib.suppress(TimeoutError):
            second, _ = _judge(launch, execute(launch, finer, deadline), deadline, quick)
            if second.verdict != "undecided":
                return second
    return result


def _execute_with_stores(launch: Launch, deadline: float) -> tuple[Execution, Options]:
    """Execute again with what each run shows: which stores hold integers, then what loads after them can find."""
    options = Options()
    execution = execute(launch, options, deadline)
    if stores := writes.index_stores(execution):
        options = replace(options, followed_stores=stores)
        execution = execute(launch, options, deadline)
    if stores and execution.reread:
        ranges = writes.final_ranges(launch, writes.writes(launch, execution, Solver(execution.facts, deadline)))
        if not execution.reread.isdisjoint(ranges):
            options = replace(options, final_ranges=ranges)
            execution = execute(launch, options, deadline)
    return execution, options


def _judge(launch: Launch, execution: Execution, deadline: float, quick: bool) -> tuple[LaunchResult, bool]:
    """The result, and whether the address of some fault is only an example."""
    solver = Solver(execution.facts, deadline)
    verdicts = Checker(launch, execution, solver, stop_at_fault=quick).run()
    findings, headroom, written = list(verdicts.faults), None, writes.unbounded_writes(launch, execution)
    with contextlib.suppress(TimeoutError):
        written = writes.writes(launch, execution, solver)
        if not quick:
            findings += remarks.remarks(launch, execution, solver, verdicts.faulty_sites)
            headroom = None if verdicts.faults else remarks.headroom(launch, execution, solver)
    n_accesses = len({site_of(access, launch) for access in execution.accesses})
    return LaunchResult(
        launch.kernel, tuple(findings), tuple(verdicts.gaps), headroom, written, n_accesses
    ), verdicts.vague
