"""Lists the pairs of footprints that could race."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

from kernellib.audit.analysis.copies import second_copy
from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.explain.sites import Site, site_of
from kernellib.audit.analysis.footprints import Member
from kernellib.audit.analysis.symbolic.expression import ZERO, Expr, constant, table
from kernellib.audit.analysis.symbolic.logic import all_of, any_of
from kernellib.audit.checks.races import ordering, values
from kernellib.audit.checks.races.sides import Side
from kernellib.audit.checks.subject import View
from kernellib.audit.ptx.synchronisation import is_atomic

Pair = frozenset[Site]


@dataclass(frozen=True)
class Scope:
    same_program: bool
    shared: bool


class Pairs:
    """The pairs of footprints in one storage of which one writes, and that are not both atomic."""

    def __init__(self, view: View, scope: Scope) -> None:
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
            if all(it.operation == "load" for it in accesses) or all(map(self._is_atomic, accesses)):
                continue
            sides = sorted(self._sides(accesses, certain=False), key=lambda side: side.access.operation == "load")
            for first, second in combinations_with_replacement(sides, 2):
                pair = frozenset((first.site, second.site))
                if first.access.operation == "load" or (
                    self._is_atomic(first.access) and self._is_atomic(second.access)
                ):
                    continue
                if pair not in settled and (wanted is None or pair in wanted):
                    yield pair, first, replace(second, own=self._second)

    def surely_used(self, side: Side) -> list[Side]:
        if side.access.operation != "load":
            return [side]
        sides = self._sides([member.access for member in side.footprint.members], certain=True)
        return [replace(it, own=side.own) for it in sides]

    def _sides(self, accesses: list[MemoryAccess], *, certain: bool) -> list[Side]:
        view, of_the_storage = self._view, self._by_storage[accesses[0].tensor.storage.address]
        has_copies = self._scope.shared and any(map(ordering.is_asynchronous, of_the_storage))
        members = (self._member(access, certain, has_copies) for access in accesses)
        # The counts of barriers are taken from a footprint's first instruction.
        footprints = view.footprints(members, lambda it: (it.moment and it.moment[1:], self._is_atomic(it)))
        return [Side(it, site_of(it.access, view.launch), _unchanged) for it in footprints]

    def _is_atomic(self, access: MemoryAccess) -> bool:
        """An atomic whose scope is the block, such as `atomicAdd_block`, is none to another block."""
        is_in_scope = self._scope.same_program or "cta" not in access.instruction.modifiers
        return is_in_scope and (access.operation == "atomic" or is_atomic(access.instruction))

    def _member(self, access: MemoryAccess, certain: bool, has_copies: bool) -> Member:
        view, member = self._view, self._view.member(access)
        # Whatever a question does not need is left out, since it would keep lanes from sharing a point.
        thread = table(range(view.n_threads)) if self._scope.same_program else ZERO
        has_place = has_copies or (self._scope.same_program and ordering.is_a_bulk_store(access))
        position = constant(access.moment.position) if has_place and access.moment else ZERO
        if not view.options.follows_floats:
            return replace(member, extras=(thread, position))
        if access.operation == "load":
            is_copy = access.instruction.opcode == "cp" and not self._scope.shared
            uses = view.copied_uses.of_parts(access) if is_copy else [view.uses.of(access)]
            is_used = all_of(it.certain for it in uses) if certain else any_of(it.possible for it in uses)
            member = replace(member, live=all_of([member.live, is_used]))
        return replace(member, extras=(thread, position, *values.stored_values(view, access)))


def _unchanged(expr: Expr) -> Expr:
    return expr
