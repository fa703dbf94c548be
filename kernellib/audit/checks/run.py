"""Lists the checks, and runs them on one launch."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from kernellib.audit.analysis import writes
from kernellib.audit.analysis.execution.kernel import execute
from kernellib.audit.analysis.execution.results import Execution
from kernellib.audit.analysis.execution.state import Options
from kernellib.audit.analysis.explain.explainer import gap
from kernellib.audit.analysis.explain.sites import site_of
from kernellib.audit.analysis.footprints import TooComplexError
from kernellib.audit.analysis.proof.solver import Solver
from kernellib.audit.analysis.symbolic.expression import expression_pool
from kernellib.audit.checks import (
    alignment,
    assumptions,
    barriers,
    global_bounds,
    launch_limits,
    lockstep,
    messages,
    overflow,
    races,
    shared_bounds,
    sized_storages,
    uninitialised,
    unsupported,
    warnings,
)
from kernellib.audit.checks.obligations import Checks, Prover
from kernellib.audit.checks.subject import Remark, Subject, View
from kernellib.audit.model.findings import Assumption, Finding, Gap, LaunchResult
from kernellib.audit.model.ranges.launches import RangedLaunch
from kernellib.audit.model.ranges.parts import NeedsOneSize
from kernellib.audit.model.records import Launch
from kernellib.audit.model.verdict import CHECKS, Check
from kernellib.audit.ptx.flow import UnstructuredFlowError

# `launch_limits` comes before these, since it needs no execution. `warnings` comes after, and decides no verdict.
_CHECKS = Checks(
    of_each_access={
        "overflow": overflow.obligations,
        "out-of-bounds": global_bounds.obligations,
        "misaligned": alignment.obligations,
    },
    of_each_loop=(overflow.check_loop,),
    of_the_whole=(unsupported.check,),
)
# These take the addresses in global memory to be right, so they run only once those are proved.
_OF_THE_LAUNCH: dict[Check, Callable[[Subject], Iterable[Remark]]] = {
    "shared-bounds": shared_bounds.check,
    "misaligned": alignment.check_shared,
    "barrier": barriers.check,
    "race": races.check,
    "uninitialised": uninitialised.check,
}
_LATER = frozenset(_OF_THE_LAUNCH) - frozenset(_CHECKS.of_each_access)

# Enough for a scan or a sum over a few thousand loaded values.
_FINE_CROSSING_ATOMS = 8192
# Unrolling either helps soon or not at all, and a search has many more launches to get through.
_SECOND_ATTEMPT_SECONDS = 10.0


def analyse(
    launch: Launch, deadline: float = math.inf, *, quick: bool = False, skip: Collection[Check] = ()
) -> LaunchResult:
    """Check every program, thread, iteration and declared index value of a launch.

    `deadline` is a value of `time.monotonic()`; what is not settled by then is a gap. With `quick`, the analysis
    stops at the first fault and gives no warnings, notes or headroom. Raises `PtxError` if the PTX is malformed.
    """
    skipped = frozenset(skip)
    skipped_by_triton = 0 in launch.grid and launch.launcher == "triton"
    if not (skipped_by_triton or "grid-limit" in skipped) and (exceeded := tuple(launch_limits.check(launch))):
        return LaunchResult(launch.kernel, exceeded, writes=writes.everything(launch), skipped=skipped)
    if min(*launch.grid, *launch.block, *launch.cluster) <= 0:
        return LaunchResult(launch.kernel, proved=frozenset(CHECKS) - skipped, skipped=skipped)
    wanted = {name: check for name, check in _CHECKS.of_each_access.items() if name not in skipped}
    # The launch's limits are settled, and the other checks add to this.
    so_far = LaunchResult(launch.kernel, proved=frozenset[Check](["grid-limit"]) - skipped, skipped=skipped)
    try:
        with expression_pool():
            return _analyse(launch, replace(_CHECKS, of_each_access=wanted), so_far, deadline, quick)
    except (TimeoutError, UnstructuredFlowError) as error:
        gaps = (gap(launch, None, str(error) or "the time limit ran out", "nothing was proved"),)
        return replace(so_far, gaps=gaps, writes=writes.everything(launch))


def _analyse(launch: Launch, checks: Checks, so_far: LaunchResult, deadline: float, quick: bool) -> LaunchResult:
    # Until their turn comes, the later checks count as skipped, so that a verdict speaks of the addresses alone.
    result, view = _check_addresses(launch, checks, replace(so_far, skipped=so_far.skipped | _LATER), deadline, quick)
    result = replace(result, skipped=so_far.skipped)
    if result.faults or result.gaps:
        # The shared half of the alignment check has not run.
        return (
            result if launch.compiler_manages_shared_memory else replace(result, proved=result.proved - {"misaligned"})
        )
    subject = Subject(view, deadline, quick=quick)
    for name, check in _OF_THE_LAUNCH.items():
        if name not in result.skipped and not (quick and result.faults):
            result = _with_remarks(result, name, check, subject)
    if not result.faults:
        result = replace(result, gaps=lockstep.with_suspicion(subject, result.gaps))
    if "uninitialised" not in result.skipped:
        result = replace(result, writes=uninitialised.with_written_bytes(view, result.writes))
        if isinstance(launch, RangedLaunch):
            result = sized_storages.revised(view, result)
    return result


def _with_remarks(
    result: LaunchResult, name: Check, check: Callable[[Subject], Iterable[Remark]], subject: Subject
) -> LaunchResult:
    remarks: list[Remark] = []
    try:
        for remark in check(subject):
            remarks += [remark] * (remark not in remarks)
            if subject.quick and isinstance(remark, Finding) and remark.severity == "fault":
                break
    except TimeoutError:
        remarks.append(gap(subject.launch, None, "the time limit ran out"))
    except NeedsOneSize:
        remarks.append(gap(subject.launch, None, "the check needs the size as a plain number"))
    except TooComplexError:
        remarks.append(gap(subject.launch, None, "an address is too complex to be compared with another"))
    findings = [*result.findings, *(it for it in remarks if isinstance(it, Finding))]
    gaps = {replace(it, checks=()): it.checks for it in result.gaps}
    gaps |= {it: (*gaps.get(it, ()), name) for it in remarks if isinstance(it, Gap)}
    is_open = any(isinstance(it, Gap) or (isinstance(it, Finding) and it.severity == "fault") for it in remarks)
    is_proved = not is_open and (name in _LATER or name in result.proved)
    return replace(
        result,
        findings=tuple(sorted(findings, key=lambda it: it.severity != "fault")),
        gaps=tuple(replace(it, checks=checks) for it, checks in gaps.items()),
        assumptions=(*result.assumptions, *(it for it in remarks if isinstance(it, Assumption))),
        proved=result.proved | {name} if is_proved else result.proved - {name},
    )


def _check_addresses(
    launch: Launch, checks: Checks, so_far: LaunchResult, deadline: float, quick: bool
) -> tuple[LaunchResult, View]:
    execution, options = _execute_with_stores(launch, deadline)
    view = messages.followed(View(launch, options, execution, deadline), deadline)
    execution, options = view.execution, view.options
    result, vague = _judge(checks, so_far, view, quick)
    if (result.verdict == "undecided" or (vague and not quick)) and (execution.approximated or execution.coarsened):
        finer = replace(options, unrolled=frozenset(execution.approximated), max_crossing_atoms=_FINE_CROSSING_ATOMS)
        sooner = min(deadline, time.monotonic() + _SECOND_ATTEMPT_SECONDS)
        with contextlib.suppress(TimeoutError):
            execution = execute(launch, finer, sooner)
            second, _ = _judge(checks, so_far, View(launch, finer, execution, sooner), quick)
            return with_second_attempt(result, second), View(launch, finer, execution, deadline)
    return result, view


def with_second_attempt(first: LaunchResult, second: LaunchResult) -> LaunchResult:
    """A second attempt may decide a launch or describe its faults better, but it never takes a fault away."""
    if second.verdict == "undecided" or (first.faults and not second.faults):
        return first
    found_again = {(fault.kind, fault.access, fault.tensor) for fault in second.faults}
    kept = tuple(fault for fault in first.faults if (fault.kind, fault.access, fault.tensor) not in found_again)
    return replace(second, findings=second.findings + kept)


def _execute_with_stores(launch: Launch, deadline: float) -> tuple[Execution, Options]:
    """Execute up to three times: to find the stores of integers, to bound their values, and to use those bounds."""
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


def _judge(checks: Checks, so_far: LaunchResult, view: View, quick: bool) -> tuple[LaunchResult, bool]:
    """The result, and whether the address of some fault is only an example."""
    launch, execution, solver = view.launch, view.execution, view.solver
    evidence = Prover(checks, view, stop_at_fault=quick).run()
    findings, headroom, written = list(evidence.faults), None, writes.unbounded_writes(launch, execution)
    with contextlib.suppress(TimeoutError):
        written = writes.writes(launch, execution, solver)
        if not quick:
            findings += warnings.check(launch, execution, solver, evidence.faulty_sites)
            headroom = None if evidence.faults else warnings.headroom(launch, execution, solver)
    n_accesses = len({site_of(access, launch) for access in execution.accesses})
    assumed = [*evidence.assumptions]
    if "overflow" in checks.of_each_access:
        assumed += assumptions.of_execution(launch, execution, solver)
    result = replace(
        so_far,
        findings=tuple(findings),
        gaps=tuple(evidence.gaps),
        headroom=headroom,
        writes=written,
        n_accesses=n_accesses,
        proved=so_far.proved | evidence.proved,
        assumptions=tuple(dict.fromkeys(assumed)),
    )
    return result, evidence.vague
