"""Goes through the pairs of accesses that could race, and takes a finer execution for those that stay open.

Most pairs never meet, which the addresses alone show. The rest need the counts of barriers. Only a pair that meets
with nothing to order it needs the values, to tell whether a loaded one is used and whether two stored ones differ.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from kernellib.audit.analysis.explain.explainer import gap, why_unproved
from kernellib.audit.analysis.proof.equations import Outcome
from kernellib.audit.analysis.symbolic.expression import Expr
from kernellib.audit.analysis.symbolic.logic import all_of, negate
from kernellib.audit.checks import lockstep
from kernellib.audit.checks.pipelines import runs
from kernellib.audit.checks.races import in_pipelines, ordering, tiles, values, wording
from kernellib.audit.checks.races.meeting import lanes_of, meet
from kernellib.audit.checks.races.pairs import Pair, Pairs, Scope
from kernellib.audit.checks.races.sides import Side
from kernellib.audit.checks.subject import Remark, Subject, View
from kernellib.audit.model.findings import Finding, Gap
from kernellib.audit.model.records import TensorArgument
from kernellib.audit.ptx.dataflow import dataflow

# Up to this many instructions, following the values takes well under a second.
_SMALL_KERNEL = 1500


def check(subject: Subject) -> Iterator[Remark]:
    given, tensors = subject, tuple(map(_with_room_to_differ, subject.launch.tensors))
    widened = {new.name for new, old in zip(tensors, subject.launch.tensors, strict=True) if new is not old}
    if widened:
        subject = subject.of(replace(subject.launch, tensors=tensors))
    scopes = [Scope(same_program=False, shared=False)] * (subject.launch.grid != (1, 1, 1))
    scopes += [Scope(same_program=True, shared=False)]
    scopes += [Scope(same_program=True, shared=True)] * (not subject.launch.compiler_manages_shared_memory)
    for scope in scopes:
        for remark in _check_shared(given, subject, scope) if scope.shared else _check_scope(subject, scope):
            if isinstance(remark, Finding) and (names := _read_at_two_places(remark) & widened):
                # A compiler drops the index into a pool of one slot, so no room to differ can help.
                yield wording.distinct_at(remark, sorted(names))
            else:
                yield remark


def _read_at_two_places(finding: Finding) -> set[str]:
    """The tensors of which the two sides of a race have loaded different elements."""
    if finding.race is None:
        return set()
    first, second = finding.race.first.witness.loaded, finding.race.second.witness.loaded
    return {a.tensor for a in first for b in second if a.tensor == b.tensor and a.element != b.element}


def _with_room_to_differ(tensor: TensorArgument) -> TensorArgument:
    """A search starts with a pool of one slot, where random slots are all 0. They are still taken to be distinct."""
    values = tensor.storage.values
    if values is None or values.low < values.high or tensor.storage.contents is not None:
        return tensor
    wider = replace(values, high=values.low + 1, step=1, attained=False)
    return replace(tensor, storage=replace(tensor.storage, values=wider))


def _check_shared(given: Subject, subject: Subject, scope: Scope) -> Iterable[Remark]:
    """The counts of barriers settle a block of any length at once, so they go first wherever they may be enough."""

    def compare_values(pair: Pair) -> list[Remark]:
        view = subject.instrumented(follows_floats=True)
        return [*_judge(view, scope, {pair}, is_unordered=True), *subject.gaps_in(view)]

    if lockstep.is_proved(given):
        return []
    if runs.is_pipeline(given):
        return in_pipelines.check(given, compare_values)
    if not runs.has_other_barriers(given):
        return _check_scope(subject, scope)
    remarks = list(_check_scope(subject, scope))
    if not any(isinstance(it, Gap) for it in remarks):
        return remarks
    return in_pipelines.check(given, compare_values)


def _check_scope(subject: Subject, scope: Scope) -> Iterator[Remark]:
    launch = subject.launch
    pairs: set[Pair] | None = None
    if scope.same_program and launch.compiler_manages_shared_memory:
        # Nearly every element of a Triton kernel stays with one thread, which needs no second execution to show.
        pairs = set()
        for pair, first, second in Pairs(subject.main, scope).among(None, pairs):
            outcome = meet(subject.main, first, second, _unordered(subject.main, scope, first, second), quick=True)
            if outcome.refuted:
                yield from _assumptions(subject.main, first, outcome)
            else:
                pairs.add(pair)
        if not pairs:
            return
    view, left_open = subject.instrumented() if scope.same_program else subject.main, set[Pair]()
    yield from subject.gaps_in_shared_memory(view) if scope.shared else subject.gaps_in(view)
    for pair, first, second in Pairs(view, scope).among(pairs, left_open):
        if not scope.shared and tiles.are_apart(view, pair, first, second, same_program=scope.same_program):
            continue
        outcome = meet(view, first, second, _unordered(view, scope, first, second))
        if outcome.refuted:
            yield from _assumptions(view, first, outcome)
        elif (why := _why_hopeless(view, outcome)) is not None:
            yield _gap(view, first, second, why)
            return
        else:
            left_open.add(pair)
    if not left_open:
        return
    view = subject.instrumented(follows_floats=True)
    remarks = list(_judge(view, scope, left_open))
    is_undecided = any(isinstance(it, Gap) for it in remarks) and not any(
        isinstance(it, Finding) and it.race for it in remarks
    )
    if is_undecided and not launch.compiler_manages_shared_memory and (finer := subject.unrolled(view)):
        view, remarks = finer, list(_judge(finer, scope, left_open))
    yield from remarks
    yield from subject.gaps_in(view)


def _why_hopeless(view: View, outcome: Outcome) -> str | None:
    """Following the values of a large kernel takes seconds, so it is not done where it could not settle the pair."""
    answer = outcome.unsettled
    if answer is not None and (
        answer.timed_out or (answer.doubts and len(dataflow(view.execution.flow).instructions) > _SMALL_KERNEL)
    ):
        return why_unproved(answer, view.launch)
    return None


def _judge(view: View, scope: Scope, pairs: set[Pair] | None, *, is_unordered: bool = False) -> Iterator[Remark]:
    """With `is_unordered`, it is known that no barrier orders the pairs."""
    reported: set[Pair] = set()
    candidates = Pairs(view, scope)
    for pair, first, second in candidates.among(pairs, reported):
        harmful = all_of([_unordered(view, scope, first, second), negate(values.are_the_same(view, first, second))])
        outcome = meet(view, first, second, harmful)
        if outcome.refuted:
            yield from _assumptions(view, first, outcome)
            continue
        reported.add(pair)
        if not is_unordered and (order := ordering.unmodelled_order(view, same_program=scope.same_program)):
            why = wording.unmodelled(order, view.launch)
        elif scope.shared and any("bulk" in it.access.instruction.modifiers for it in (first, second)):
            why = "the end of a bulk copy is not modelled"
        elif outcome.unsettled is not None:
            why = why_unproved(outcome.unsettled, view.launch)
        elif (finding := _fault(view, scope, candidates, first, second)) is not None:
            yield finding
            continue
        else:
            why = wording.perhaps_harmless(first.access, second.access)
        yield _gap(view, first, second, why)


def _gap(view: View, first: Side, second: Side, why: str) -> Gap:
    return gap(view.launch, first.access.instruction, wording.unproved(view.launch, first.access, second.access, why))


def _fault(view: View, scope: Scope, candidates: Pairs, first: Side, second: Side) -> Finding | None:
    """A race that certainly does harm: the loaded value is used, or the stored ones differ."""
    for one in candidates.surely_used(first):
        for other in candidates.surely_used(second):
            harmful = [_unordered(view, scope, one, other)]
            if one.access.operation == other.access.operation == "store":
                harmful.append(negate(values.are_the_same(view, one, other)))
                harmful.append(values.certainly_differ(view, one, other, same_program=scope.same_program))
            solution = meet(view, one, other, all_of(harmful)).solution
            if solution is not None and (lanes := lanes_of(view, solution, one, other)):
                return wording.finding(view, *lanes, shared=scope.shared)
    return None


def _unordered(view: View, scope: Scope, first: Side, second: Side) -> Expr:
    if scope.same_program:
        return ordering.unordered_in_one_block(view, first, second, shared=scope.shared)
    return ordering.in_different_programs(view, second)


def _assumptions(view: View, side: Side, outcome: Outcome) -> Iterator[Remark]:
    for names in sorted(map(sorted, outcome.distinct)):
        yield from wording.distinct(view.launch, side.access, names)
