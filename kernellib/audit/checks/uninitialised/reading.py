"""Asks whether one load reads a byte that nothing has written by then.

An earlier place in the code is taken for an earlier time, whichever thread stores. If nothing orders the two, or if
another program stores the byte, that is a race, for which the check of races answers.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from kernellib.audit.analysis.coverage.conditions import common_unit, in_region, with_plain_bounds, writes_to
from kernellib.audit.analysis.coverage.formulas import Store
from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.footprints import Footprint
from kernellib.audit.analysis.proof.replay import Point, Replay
from kernellib.audit.analysis.symbolic.expression import FALSE, TRUE, ZERO, Atom, Expr, atoms_in, constant, symbol
from kernellib.audit.analysis.symbolic.logic import all_of, any_of, at_least, conjuncts, is_zero, less, negate, select
from kernellib.audit.analysis.symbolic.rewrite import Arguments, Rewrite, rebuild, substitution
from kernellib.audit.checks.races.ordering import unmodelled_order
from kernellib.audit.checks.uninitialised.memory import Memory, common_counters, program_symbols
from kernellib.audit.model import regions
from kernellib.audit.model.regions import Region, StridedBox, TooManyBoxesError

_MOST_BOXES_IN_A_CLAIM = 48
# A pipeline reads what it stored this many iterations before, at most.
_LONGEST_LAG = 4
_MOST_LANES = 32


@dataclass(frozen=True)
class UnwrittenRead:
    """One thread's load of a byte of the storage that nothing wrote."""

    access: MemoryAccess
    replay: Replay
    byte: int


class Reading:
    def __init__(self, memory: Memory, load: Footprint) -> None:
        self.memory, self.load, self._solver = memory, load, memory.view.solver

    @cached_property
    def doubtful(self) -> Region:
        """The bytes that it may read, less those that boxes alone show to be written."""
        memory, load = self.memory, self.load
        left = regions.left_over(memory.touched_by(load).possibly, memory.before.surely)
        earlier = [store for store in memory.stores if memory.precedes(store, load)] if left else []
        return regions.left_over(left, [box for store in earlier for box in self._surely_written_by(store)])

    def _surely_written_by(self, store: Footprint) -> Region:
        counters = common_counters(store, self.load)
        everywhere = () if counters or self.memory.shared else self.memory.touched_by(store).surely
        fixed = [*program_symbols(self.memory.view), *counters]
        given = [
            part
            for part in conjuncts(self.load.live)
            if all(atom in fixed for atom in atoms_in([part]) if atom.op == "symbol")
        ]
        return everywhere or self.memory.touched_by(store, given, fixed).surely

    def is_proved(self) -> bool:
        if not self.doubtful:
            return True
        region = self.doubtful if len(self.doubtful) <= _MOST_BOXES_IN_A_CLAIM else regions.hull(self.doubtful)
        claim = all_of([self._reads, in_region(self._address, region)])
        claims = [all_of([claim, negate(it)]) for it in (self._stored_in_this_iteration, self._stored_before)]
        return any(map(self._solver.refutes, dict.fromkeys(claims))) or self._holds_lane_by_lane(claims[0])

    def _holds_lane_by_lane(self, claim: Expr) -> bool:
        """A short run of loads may span several earlier stores, each of which tested an integer that it loaded."""
        digit = min(self._address.terms, key=lambda term: abs(term[1]), default=(None, 0))[0]
        if not self.memory.earlier_stores or digit is None or digit.op != "symbol" or digit.high > _MOST_LANES:
            return False
        lanes = (substitution({digit: constant(it)}) for it in range(digit.low, digit.high + 1))
        return digit.low >= 0 and all(self._solver.refutes_quickly(it(claim)) for it in lanes)

    @cached_property
    def _inside(self) -> Expr:
        """A place within the load's vector."""
        unit = common_unit([self.load, *self.memory.stores, *self.memory.earlier_stores], self.doubtful)
        n_units = self.load.nbytes.high // unit
        return symbol("unit", 0, n_units - 1).expr * unit if n_units > 1 else ZERO

    @cached_property
    def _address(self) -> Expr:
        return with_plain_bounds(self.load.offset) + self._inside

    @cached_property
    def _reads(self) -> Expr:
        return with_plain_bounds(all_of([self.load.live, less(self._inside, self.load.nbytes)]))

    @cached_property
    def _stored_in_this_iteration(self) -> Expr:
        ways = [writes_to(store, self._address, {}, {}) for store in self.memory.earlier_stores]
        for store in (it for it in self._nearby_stores if self.memory.precedes(it, self.load)):
            same = (*program_symbols(self.memory.view), *common_counters(store, self.load))
            ways.append(writes_to(store, self._address, {atom: atom.expr for atom in same}, {}))
        return any_of(ways)

    @cached_property
    def _stored_before(self) -> Expr:
        earlier = (way for store in self._nearby_stores for way in self._in_earlier_iterations(store))
        return any_of([self._stored_in_this_iteration, *earlier])

    @cached_property
    def _nearby_stores(self) -> list[Footprint]:
        low, high = self.doubtful[0].start, max(box.end for box in self.doubtful)
        stores = (it for it in self.memory.stores if it not in self.memory.unpredictable)
        return [it for it in stores if it.offset.low < high and low < it.offset.high + it.nbytes.high]

    def _in_earlier_iterations(self, store: Footprint) -> Iterator[Expr]:
        same = {atom: atom.expr for atom in program_symbols(self.memory.view)}
        for counter in common_counters(store, self.load):
            yield writes_to(store, self._address, same, {counter: counter.expr})
            if not store.offset.coefficient(counter):
                for lag in range(1, min(_LONGEST_LAG, counter.high) + 1):
                    yield writes_to(store, self._address, same | {counter: counter.expr - lag}, {})
            same = same | {counter: counter.expr}

    def rests_on_unpredictable_stores(self) -> bool:
        """Whether each doubtful byte may have been stored by one of those, so that nothing can be decided."""
        return not regions.left_over(self.doubtful, self._possibly_written_by(self.memory.unpredictable))

    def _possibly_written_by(self, stores: Iterable[Footprint]) -> list[StridedBox]:
        """Of the stores that may come before the load."""
        earlier = (it for it in stores if self.memory.precedes(it, self.load) or common_counters(it, self.load))
        return [box for store in earlier for box in self.memory.touched_by(store).possibly]

    def counterexample(self) -> UnwrittenRead | None:
        """The lowest such byte is tried first. Bytes that no store of the launch can reach come before the others."""
        memory = self.memory
        try:
            perhaps = [*memory.before.perhaps, *self._possibly_written_by(memory.unpredictable)]
            unwritten = regions.difference(self.doubtful, perhaps)
            reachable = [box for store in memory.stores for box in memory.touched_by(store).possibly]
            choices = [regions.left_over(unwritten, [*reachable, *memory.before.possibly]), unwritten]
        except TooManyBoxesError:
            return None
        for region in filter(None, dict.fromkeys(choices)):
            claim = all_of([self._reads, negate(self._stored_before)])
            anywhere = in_region(self._address, region[:_MOST_BOXES_IN_A_CLAIM])
            for place in (is_zero(self._address - region[0].start), anywhere):
                witness = self._solver.decide(all_of([claim, place])).witness
                if witness is not None and (found := self._confirmed(witness, claim)) is not None:
                    return found
        return None

    def _confirmed(self, witness: Replay, claim: Expr) -> UnwrittenRead | None:
        """Checks a counterexample against the load's own instruction, and against every store."""
        member, thread = self.load.lane_at(witness.machine)
        roots = [member.offset, member.live, member.access.path, *self.memory.view.execution.programs]
        roots += [it.index for it in member.access.passes]
        symbols = [atom for atom in atoms_in(roots) if atom.op == "symbol"]
        replay = witness.at(Point(thread, {atom: witness.machine(atom.expr) for atom in symbols}))
        if replay.residue(member.live) is not TRUE or not replay.is_certain(member.offset):
            return None
        byte = replay.machine(member.offset) + witness.machine(self._inside)
        if any(byte in box for box in (*self.memory.before.surely, *self.memory.before.perhaps)):
            return None
        ways = [all_of([_reaches(it, byte), self._comes_first(it, replay)]) for it in self.memory.stores]
        ways += [_reaches(it, byte) for it in self.memory.earlier_stores]
        is_unwritten = all(map(self._solver.refutes, map(_with_integers_of(witness, claim), ways)))
        return UnwrittenRead(member.access, replay, byte) if is_unwritten else None

    def _comes_first(self, store: Footprint, replay: Replay) -> Expr:
        """That the store may come before the load. One of another program counts in global memory alone."""
        view = self.memory.view
        later = FALSE
        if unmodelled_order(view, same_program=True) is None:
            later = FALSE if self.memory.precedes(store, self.load) else TRUE
            for counter in reversed(common_counters(store, self.load)):
                ahead = counter.expr - replay.machine(counter.expr)
                later = any_of([at_least(ahead, 1), all_of([is_zero(ahead), later])])
        same_block = all_of(is_zero(it - replay.machine(it)) for it in view.execution.programs)
        return all_of([same_block, negate(later)]) if self.memory.shared else negate(all_of([same_block, later]))


def _reaches(store: Footprint | Store, byte: int) -> Expr:
    inside = constant(byte) - store.offset
    return all_of([store.live, at_least(inside, 0), less(inside, store.nbytes)])


def _with_integers_of(witness: Replay, claim: Expr) -> Rewrite:
    """Makes loads find the values that the counterexample has chosen."""
    chosen = [it for it in atoms_in([claim]) if it.op == "load" and witness.is_certain(it.expr)]

    def replace(atom: Atom, args: Arguments) -> Expr:
        value = rebuild(atom, args)
        for other in (it for it in chosen if atom.op == "load" and it.data is atom.data):
            is_there = is_zero(args[0] - witness.machine(other.args[0]))
            value = select(is_there, constant(witness.machine(other.expr)), value)
        return value

    return Rewrite(replace, lambda atom: bool(atom.args))
