"""One storage or shared array in one execution: what it held before, and the loads and stores in their order."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from kernellib.audit.analysis.coverage.boxes import touched
from kernellib.audit.analysis.coverage.formulas import Store, store_of
from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.footprints import Footprint, Member
from kernellib.audit.analysis.proof.evaluation import variables_in
from kernellib.audit.analysis.symbolic.expression import THREAD, Atom, Expr, constant, remembered
from kernellib.audit.analysis.symbolic.logic import all_of, conjuncts, less
from kernellib.audit.analysis.symbolic.rewrite import machine
from kernellib.audit.checks.subject import View
from kernellib.audit.model.ranges.varying import bounds_of
from kernellib.audit.model.regions import Touched
from kernellib.audit.model.written import Written


def reads(access: MemoryAccess) -> bool:
    """An atomic update needs the old value, so it makes no byte written that was not."""
    return access.operation == "load" or (access.operation == "atomic" and "exch" not in access.instruction.modifiers)


def stores(access: MemoryAccess) -> bool:
    return access.operation == "store" or (access.operation == "atomic" and "exch" in access.instruction.modifiers)


@dataclass(frozen=True)
class Memory:
    view: View
    accesses: list[MemoryAccess]
    before: Written
    shared: bool

    @property
    def nbytes(self) -> int:
        """Where the launch stands for many sizes, the most that it can be."""
        return bounds_of(self.accesses[0].tensor.storage.nbytes).high

    @cached_property
    def turns(self) -> dict[MemoryAccess, int]:
        """Each access's place in the code. Loads with no store between them have the same, and so have such stores."""
        return {it: turn for turn, (_, group) in enumerate(groupby(self.accesses, stores)) for it in group}

    @cached_property
    def stores(self) -> list[Footprint]:
        return self.view.footprints(map(self.view.member, filter(stores, self.accesses)), self.turns.get)

    @cached_property
    def earlier_stores(self) -> list[Store]:
        """Those of earlier launches that no boxes describe."""
        return [store_of(formula, self.view.launch) for formula in self.before.formulas]

    @cached_property
    def is_input(self) -> bool:
        """Whether this is the first use of a `torch.empty`, and some load has no store on the way to it."""
        if self.shared or self.before.possibly:
            return False
        paths: set[Expr] = set()
        refutes = self.view.solver.refutes_quickly
        for is_store, path in dict.fromkeys((stores(it), _path_of_block(it)) for it in self.accesses):
            if is_store:
                paths.add(path)
            elif all(refutes(all_of([path, it])) for it in paths) and not (paths and refutes(path)):
                return True
        return False

    def loads(self, accesses: Iterable[MemoryAccess], used: Callable[[MemoryAccess], list[Expr]]) -> list[Footprint]:
        """`used` gives a condition for each of some equal parts of a load."""
        members = []
        for whole in map(self.view.member, accesses):
            conditions = used(whole.access)
            if len(set(conditions)) == 1:
                members.append(replace(whole, live=all_of([whole.live, conditions[0]])))
                continue
            size = whole.nbytes.high // len(conditions)
            for place, condition in enumerate(conditions):
                live = all_of([whole.live, condition, less(constant(place * size), whole.nbytes)])
                members.append(Member(whole.access, whole.offset + place * size, constant(size), live))
        return self.view.footprints(members, self.turns.get)

    @cached_property
    def unpredictable(self) -> list[Footprint]:
        """The stores whose addresses depend on values that are not followed, such as a count of large floats."""
        return [store for store in self.stores if any(it.op == "unknown" for it in variables_in([store.offset]))]

    def precedes(self, first: Footprint, second: Footprint) -> bool:
        return self.turns[first.access] < self.turns[second.access]

    def touched_by(self, footprint: Footprint, given: Collection[Expr] = (), fixed: Collection[Atom] = ()) -> Touched:
        """The conditions in `given` are known to hold."""
        live = all_of(part for part in conjuncts(footprint.live) if part not in given)
        key = (footprint.offset, footprint.nbytes, live, self.nbytes, frozenset(fixed))
        return remembered(("touched", key), lambda: touched(*key))


def _path_of_block(access: MemoryAccess) -> Expr:
    return machine(all_of(part for part in conjuncts(access.path) if not part.uses & THREAD))


def memories(view: View, *, shared: bool) -> Iterator[Memory]:
    """The shared arrays, or else the storages that are not known to be wholly written."""
    by_storage: dict[int, list[MemoryAccess]] = defaultdict(list)
    for access in view.execution.shared_accesses if shared else view.execution.accesses:
        if shared or access.tensor.storage.written is not None:
            by_storage[access.tensor.storage.address].append(access)
    for accesses in by_storage.values():
        yield Memory(view, accesses, accesses[0].tensor.storage.written or Written(), shared)


def common_counters(first: Footprint, second: Footprint) -> list[Atom]:
    """The counters of the loops around both, from the outermost inwards."""
    pairs = zip(first.access.passes, second.access.passes, strict=False)
    return [a.index.atom for a, b in pairs if a.index is b.index and a.index.atom is not None]


def program_symbols(view: View) -> list[Atom]:
    return [program.atom for program in view.execution.programs if program.atom]
