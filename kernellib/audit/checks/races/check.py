"""Goes through the pairs of accesses that could race, and takes a finer execution for those that stay open.

Most pairs never meet, which the addresses alone show. The rest need the counts of barriers. Only a pair that meets
with nothing to order it needs the values, to tell whether a loaded one is used and whether two stored ones differ.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

from kernellib.audit.analysis.copies import second_copy
from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.explain.explainer import gap, location_of, why_unproved
from kernellib.audit.analysis.explain.sites import Site, site_of
from kernellib.audit.analysis.footprints import Member
from kernellib.audit.analysis.proof.equations import Outcome
from kernellib.audit.analysis.symbolic.expression import ZERO, Expr, constant, table
from kernellib.audit.analysis.symbolic.logic import all_of, negate
from kernellib.audit.checks.races import ordering, values, wording
from kernellib.audit.checks.races.meeting import lanes_of, meet
from kernellib.audit.checks.races.sides import Side
from kernellib.audit.checks.subject import Remark, Subject, View
from kernellib.audit.model.findings import Assumption, Finding, Gap
from kernellib.audit.ptx.synchronisation import is_indivisible

Pair = frozenset[Site]


@dataclass(frozen=True)
class _Scope:
    same_program: bool
    shared: bool


def check(subject: Subject) -> Iterator[Remark]:
    scopes = [_Scope(same_program=False, shared=False)] * (subject.launch.grid != (1, 1, 1))
    scopes += [_Scope(same_program=True, shared=False)]
    scopes += [_Scope(same_program=True, shared=True)] * (not subject.launch.compiler_manages_shared_memory)
    for scope in scopes:
        yield from _check_scope(subject, scope)


def _check_scope(subject: Subject, scope: _Scope) -> Iterator[Remark]:
    pairs: set[Pair] | None = None
    for view in _coarse_views(subject, scope):
        left_open: set[Pair] = set()
        for pair, first, second in _Pairs(view, scope).among(pairs, left_open):
            outcome = meet(view, first, second, _unordered(view, scope, first, second))
            if outcome.refuted:
                yield from _assumptions(view, first, outcome)
            elif outcome.unsettled is not None and outcome.unsettled.timed_out and not scope.same_program:
                # The values would make a hard question no easier.
                yield _gap(view, first, second, why_unproved(outcome.unsettled, view.launch))
                return
            else:
                left_open.add(pair)
        yield from subject.gaps_in_shared_memory(view) if scope.shared else subject.gaps_in(view)
        if not (pairs := left_open):
            return
    view = subject.instrumented(follows_floats=True)
    remarks = list(_judge(view, scope, pairs))
    is_undecided = any(isinstance(it, Gap) for it in remarks) and not any(isinstance(it, Finding) for it in remarks)
    if is_undecided and not subject.launch.compiler_manages_shared_memory and (finer := subject.unrolled(view)):
        view, remarks = finer, list(_judge(finer, scope, pairs))
    yield from remarks
    yield from subject.gaps_in(view)


def _coarse_views(subject: Subject, scope: _Scope) -> Iterator[View]:
    if not scope.shared:
        yield subject.main
    if scope.same_program:
        yield subject.instrumented()


def _judge(view: View, scope: _Scope, pairs: set[Pair] | None) -> Iterator[Remark]:
    reported: set[Pair] = set()
    candidates = _Pairs(view, scope)
    for pair, first, second in candidates.among(pairs, reported):
        harmful = all_of([_unordered(view, scope, first, second), negate(values.are_the_same(view, first, second))])
        outcome = meet(view, first, second, harmful)
        if outcome.refuted:
            yield from _assumptions(view, first, outcome)
            continue
        reported.add(pair)
        if (order := ordering.unmodelled_order(view, same_program=scope.same_program)) is not None:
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


def _fault(view: View, scope: _Scope, candidates: "_Pairs", first: Side, second: Side) -> Finding | None:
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


def _unordered(view: View, scope: _Scope, first: Side, second: Side) -> Expr:
    if scope.same_program:
        return ordering.unordered_in_one_block(view, first, second, shared=scope.shared)
    return ordering.in_different_programs(view, second)


def _assumptions(view: View, side: Side, outcome: Outcome) -> Iterator[Assumption]:
    source = location_of(side.access.instruction, view.launch).source
    for name in sorted(span.name for span in outcome.distinct):
        statement = f"The values of {name} are distinct. Two that are equal would race on {side.access.tensor.name}."
        yield Assumption(view.launch.kernel, source.file, source.line, statement)


class _Pairs:
    """The pairs of footprints in one storage of which one writes, and that are not both atomic."""

    def __init__(self, view: View, scope: _Scope) -> None:
        self._view, self._scope = view, scope
        programs = [program.atom for program in view.execution.programs if program.atom] * scope.same_program
        self._second = second_copy(programs, same_program=scope.same_program)
        self._by_storage: dict[int, list[MemoryAccess]] = defaultdict(list)
        for access in view.execution.shared_accesses if scope.shared else view.execution.accesses:
            self._by_storage[access.tensor.storage.address].append(access)

    def among(self, wanted: set[Pair] | None, settled: set[Pair]) -> Iterator[tuple[Pair, Side, Side]]:
        """The writer is the first side. The caller may add to `settled` as it goes."""
        launch, sites = self._view.launch, None if wanted is None else frozenset[Site]().union(*wanted)
        for listed in self._by_storage.values():
            accesses = [it for it in listed if sites is None or site_of(it, launch) in sites]
            if all(it.operation == "load" for it in accesses) or all(map(_is_atomic, accesses)):
                continue
            sides = sorted(self._sides(accesses, certain=False), key=lambda side: side.access.operation == "load")
            for first, second in combinations_with_replacement(sides, 2):
                pair = frozenset((first.site, second.site))
                if first.access.operation == "load" or (_is_atomic(first.access) and _is_atomic(second.access)):
                    continue
                if pair not in settled and (wanted is None or pair in wanted):
                    yield pair, first, replace(second, own=self._second)

    def surely_used(self, side: Side) -> list[Side]:
        if side.access.operation != "load":
            return [side]
        sides = self._sides([member.access for member in side.footprint.members], certain=True)
        return [replace(it, own=side.own) for it in sides]

    def _sides(self, accesses: list[MemoryAccess], *, certain: bool) -> list[Side]:
        view, has_copies = self._view, self._scope.shared and any(map(ordering.is_asynchronous, self._all(accesses)))
        members = (self._member(access, certain, has_copies) for access in accesses)
        # The counts of barriers are taken from a footprint's first instruction.
        footprints = view.footprints(members, lambda it: (it.moment and it.moment[1:], _is_atomic(it)))
        return [Side(it, site_of(it.access, view.launch), _unchanged) for it in footprints]

    def _all(self, accesses: list[MemoryAccess]) -> list[MemoryAccess]:
        return self._by_storage[accesses[0].tensor.storage.address]

    def _member(self, access: MemoryAccess, certain: bool, has_copies: bool) -> Member:
        view, member = self._view, self._view.member(access)
        # Whatever a question does not need is left out, since it would keep lanes from sharing a point.
        thread = table(range(view.n_threads)) if self._scope.same_program else ZERO
        position = constant(access.moment.position) if has_copies and access.moment else ZERO
        if not view.options.follows_floats:
            return replace(member, extras=(thread, position))
        if access.operation == "load":
            use = view.uses.of(access)
            member = replace(member, live=all_of([member.live, use.certain if certain else use.possible]))
        return replace(member, extras=(thread, position, *values.stored_values(view, access)))


def _is_atomic(access: MemoryAccess) -> bool:
    return access.operation == "atomic" or is_indivisible(access.instruction)


def _unchanged(expr: Expr) -> Expr:
    return expr
