"""Every thread of a block that is still running reaches each barrier that waits for the whole block."""

from collections.abc import Iterator
from dataclasses import replace

from kernellib.audit.analysis.copies import in_thread
from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.execution.results import Step
from kernellib.audit.analysis.explain.explainer import gap, location_of, why_unproved
from kernellib.audit.analysis.proof.replay import Replay
from kernellib.audit.analysis.symbolic.expression import THREAD, Expr, remembered, symbol
from kernellib.audit.analysis.symbolic.logic import all_of, any_of, negate, nonnegative
from kernellib.audit.analysis.symbolic.rewrite import from_threads, machine, substitution
from kernellib.audit.checks import lockstep
from kernellib.audit.checks.pipelines import hangs, runs
from kernellib.audit.checks.subject import Remark, Subject, View
from kernellib.audit.model.findings import Finding, Gap
from kernellib.audit.ptx.dataflow import dataflow
from kernellib.audit.ptx.flow import Block, Flow
from kernellib.audit.ptx.synchronisation import barrier_operands, block_barriers
from kernellib.audit.ptx.syntax import Instruction


def check(subject: Subject) -> Iterator[Remark]:
    """Triton's branches go the same way in all the threads of a program, so its barriers need no proof."""
    if lockstep.is_proved(subject):
        return
    yield from hangs.check(subject)
    if subject.launch.compiler_manages_shared_memory or not _barriers(subject.main):
        return
    for view in _ever_finer_views(subject):
        remarks = [*_remarks(subject, view), *subject.gaps_in(view)]
        if not remarks or not all(isinstance(it, Gap) for it in remarks):
            break
    yield from remarks


def _ever_finer_views(subject: Subject) -> Iterator[View]:
    yield subject.instrumented()
    # A branch on a float goes the same way in all threads if they all computed it from the same data.
    yield (view := subject.instrumented(follows_floats=True))
    yield from filter(None, [subject.unrolled(view)])


def _remarks(subject: Subject, view: View) -> Iterator[Remark]:
    steps = [step for step in view.execution.steps if step.instruction.addresses or _is_barrier(step, view)]
    other = remembered("other thread", lambda: symbol("thread", 0, view.n_threads - 1)).expr
    for place, barrier in enumerate(steps):
        reaches = machine(barrier.path)
        if not _is_barrier(barrier, view) or not reaches.uses & THREAD:
            continue
        after = _reachable(view.execution.flow, barrier.instruction)
        later = [machine(step.path) for step in steps[place + 1 :] if step.instruction in after]
        later += [_in_next_iteration(step, barrier) for step in steps[: place + 1] if step.instruction in after]
        elsewhere = [
            machine(it.path)
            for it in steps
            if it.instruction not in after
            and _is_barrier(it, view)
            and it is not barrier
            and _is_beside(view, it, barrier)
        ]
        for paths, rejoins in ((later, True), (elsewhere, False)):
            goes_on = in_thread(other)(all_of([negate(reaches), any_of(dict.fromkeys(paths))]))
            answer = view.solver.decide(all_of([reaches, nonnegative(goes_on - 1)]))
            if answer.refuted:
                continue
            # A barrier with a count of threads is meant to be met from different places.
            if (not rejoins or len(barrier_operands(barrier.instruction)) > 1) and _warps_meet(subject, view, reaches):
                break
            if answer.witness is None:
                reason = f"some threads may skip this barrier: {why_unproved(answer, view.launch)}"
                yield gap(view.launch, barrier.instruction, reason)
            elif rejoins or _splits_a_warp(view, reaches):
                yield _finding(view, barrier, answer.witness, answer.witness.machine(other))
            else:
                reason = "some warps wait at this barrier and others at another, and it is not proved that they meet"
                yield gap(view.launch, barrier.instruction, reason)
            break


def _warps_meet(subject: Subject, view: View, reaches: Expr) -> bool:
    return not _splits_a_warp(view, reaches) and runs.all_meet(subject)


def _barriers(view: View) -> frozenset[Instruction]:
    flow = view.execution.flow
    return remembered(("barriers", flow), lambda: block_barriers(dataflow(flow).instructions, view.n_threads))


def _is_barrier(step: Step, view: View) -> bool:
    return step.instruction in _barriers(view)


def _is_beside(view: View, step: Step, barrier: Step) -> bool:
    """Whether the step is on the other side of a branch, and not on the way to the barrier."""
    return barrier.instruction not in _reachable(view.execution.flow, step.instruction)


def _reachable(flow: Flow, start: Instruction) -> frozenset[Instruction]:
    def find() -> frozenset[Instruction]:
        home = next(block for block in flow.blocks if start in block.instructions)
        blocks: set[Block] = set()
        pending = home.successors
        while pending:
            if (block := pending.pop()) not in blocks:
                blocks.add(block)
                pending += block.successors
        rest = home.instructions[home.instructions.index(start) + 1 :]
        return frozenset([*rest, *(it for block in blocks for it in block.instructions)])

    return remembered(("reachable", flow, start), find)


def _in_next_iteration(step: Step, barrier: Step) -> Expr:
    """The condition that a thread comes to this earlier step again, in the next iteration of some loop around both."""
    counters = [a.index.atom for a, b in zip(step.passes, barrier.passes, strict=False) if a == b and a.index.atom]
    again = []
    for depth, counter in enumerate(counters):
        moved = {counter: counter.expr + 1} | {inner: inner.expr * 0 for inner in counters[depth + 1 :]}
        again.append(all_of([nonnegative(counter.high - 1 - counter.expr), substitution(moved)(machine(step.path))]))
    return any_of(again)


def _splits_a_warp(view: View, reaches: Expr) -> bool:
    first_lane = from_threads([thread - thread % WARP_SIZE for thread in range(view.n_threads)])(reaches)
    ways = (all_of([reaches, negate(first_lane)]), all_of([negate(reaches), first_lane]))
    return any(view.solver.decide(way).witness for way in ways)


def _finding(view: View, barrier: Step, replay: Replay, skipper: int) -> Finding:
    location = location_of(barrier.instruction, view.launch)
    finding = Finding(
        "barrier",
        view.launch.kernel,
        location.source.file,
        location.source.line,
        f"Thread {replay.thread:,} waits at this barrier for the whole block, but thread {skipper:,} skips it and "
        "goes on. The block may hang, or pass a barrier before its data is ready.",
        "Move the barrier out of the branch or loop that depends on the thread, and guard only the work.",
    )
    return replace(finding, inlined_at=location.inlined_at, witness=view.explainer.witness(replay, barrier.passes, ()))
