"""Guesses which message each load finds: one thread fills the slots in turn, and a reader takes every one of a slot.

Nothing here has to be right. `comparing` checks the values, and a run of the barriers checks the turns.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernellib.audit.analysis.execution.markers import BLOCK_STRIDE
from kernellib.audit.analysis.execution.messages import Element, Expected
from kernellib.audit.analysis.execution.paths import choose
from kernellib.audit.analysis.execution.results import Execution, Transfer, Value
from kernellib.audit.analysis.execution.trips import MAX_PASSES
from kernellib.audit.analysis.symbolic.arithmetic import divide, modulo, multiply
from kernellib.audit.analysis.symbolic.expression import FALSE, INVENTED, ZERO, Atom, Expr, constant, symbol, table
from kernellib.audit.analysis.symbolic.logic import all_of, conjuncts, is_zero, less
from kernellib.audit.analysis.symbolic.rewrite import from_threads, machine, substitution
from kernellib.audit.model.records import Launch

# Twice round a ring of 16 slots.
_FIRST_MESSAGES = 32


@dataclass(frozen=True)
class _Stream:
    """What one thread sends to one field of the slots of one block: before a loop, in each of its passes, and after."""

    before: tuple[Transfer, ...]
    repeated: Transfer | None
    after: tuple[Transfer, ...]
    # The addresses of the first messages.
    slots: tuple[int, ...]

    @property
    def sources(self) -> frozenset[Element]:
        return frozenset(it.element for it in (*self.before, self.repeated, *self.after) if it)

    def message(self, number: Expr) -> Value:
        last = self.after[0].value if self.after and not self.after[0].value.expr.uses & INVENTED else None
        value = last or self.before[-1].value if last or not self.repeated else None
        if self.repeated is not None and (counter := _counter(self.repeated)):
            index = number - len(self.before)
            at = substitution({counter: index})
            is_sent = all_of([at(self.repeated.live), *[less(index, counter.high + 1)] * (counter.high < MAX_PASSES)])
            sent = self.repeated.value.rewritten(at)
            value = sent if value is None else choose(is_sent, sent, value)
        assert value is not None
        for place, store in enumerate(self.before):
            value = choose(is_zero(number - place), store.value, value)
        return value


def guess(launch: Launch, execution: Execution) -> dict[Element, Expected]:
    """For those of the recorded loads that fit the pattern."""
    transfers = [it for it in execution.transfers if len(it.passes) <= 1]
    # A load that can only find what is not followed, such as floats, gains nothing from a guess.
    followed = [it for it in transfers if it.is_store and not it.value.expr.uses & INVENTED]
    loads = [it for it in transfers if not it.is_store and any(_may_meet(store, it) for store in followed)]
    stores = [it for it in transfers if it.is_store and any(_may_meet(it, load) for load in loads)]
    counter, own_rank = symbol("pass", 0, MAX_PASSES), rank_of(execution.programs, launch.cluster)
    expected: dict[Element, Expected] = {}
    n_threads = math.prod(launch.block)
    for rank in range(math.prod(launch.cluster)):
        as_receiver = substitution(_at_rank(execution.programs, launch.cluster, rank))
        for stream in _streams(list(_sent_to(rank, stores, launch, execution.programs))):
            readers = [replace(it, live=as_receiver(it.live), address=as_receiver(it.address)) for it in loads]
            for load, (first, step) in _numbers(stream, readers, n_threads).items():
                value, sources = stream.message(table(first) + multiply(table(step), counter.expr)), stream.sources
                if other := expected.get(load.element):
                    value, sources = choose(is_zero(own_rank - rank), value, other.value), sources | other.sources
                expected[load.element] = Expected(value, execution.programs, counter if load.passes else None, sources)
    return {element: it for element, it in expected.items() if not it.value.expr.uses & INVENTED}


def rank_of(programs: Sequence[Expr], cluster: Sequence[int]) -> Expr:
    return sum((modulo(it, cluster[axis]) * math.prod(cluster[:axis]) for axis, it in enumerate(programs)), ZERO)


def _at_rank(programs: Sequence[Expr], cluster: Sequence[int], rank: int) -> dict[Atom, Expr]:
    """The program that has this rank in the same cluster."""
    places = zip(programs, cluster, np.unravel_index(rank, cluster, order="F"), strict=True)
    return {it.atom: divide(it, size) * size + int(place) for it, size, place in places if it.atom and size > 1}


def _counter(transfer: Transfer) -> Atom | None:
    return transfer.passes[0].index.atom if transfer.passes else None


def _may_meet(store: Transfer, load: Transfer) -> bool:
    place = modulo(store.address, BLOCK_STRIDE)
    return store.nbytes == load.nbytes and place.low <= load.address.high and load.address.low <= place.high


def _threads(live: Expr, n_threads: int) -> list[int]:
    holds = all_of(part for part in conjuncts(live) if part.is_per_thread).thread_values(n_threads)
    return [thread for thread in range(n_threads) if holds[thread]]


def _sent_to(rank: int, stores: list[Transfer], launch: Launch, programs: Sequence[Expr]) -> Iterator[Transfer]:
    """Each store as the thread makes it that sends to this block. What is not known to stop it is left out."""
    n_threads = math.prod(launch.block)
    for store, sender in itertools.product(stores, range(math.prod(launch.cluster))):
        in_block = substitution(_at_rank(programs, launch.cluster, sender))
        address = in_block(store.address)
        named = divide(address, BLOCK_STRIDE)
        reaches = is_zero(named - (rank + 1) * (named is not ZERO or sender != rank))
        live = all_of([reaches, *(it for it in conjuncts(in_block(store.live)) if not it.uses & INVENTED)])
        threads = (from_threads([it] * n_threads) for it in _threads(live, n_threads) if live is not FALSE)
        if in_thread := next((it for it in threads if it(live) is not FALSE), None):
            place, value = modulo(in_thread(address), BLOCK_STRIDE), store.value.rewritten(in_block)
            yield replace(store, address=place, live=in_thread(live), value=value.rewritten(in_thread))


def _address_at(transfer: Transfer, index: int) -> Expr:
    counter = _counter(transfer)
    return machine(substitution({counter: constant(index)})(transfer.address) if counter else transfer.address)


def _streams(stores: list[Transfer]) -> Iterator[_Stream]:
    in_rings: set[int] = set()
    for place, store in enumerate(stores):
        addresses = [_address_at(store, index) for index in range(_FIRST_MESSAGES)] if store.passes else []
        if not addresses or not all(it.is_constant for it in addresses):
            continue
        slots = [it.constant for it in addresses]
        in_rings.update(slots)
        single = [(at < place, it) for at, it in enumerate(stores) if not it.passes and _is_among(it.address, slots)]
        before = tuple(it for is_before, it in single if is_before and it.address.is_constant)
        after = tuple(it for is_before, it in single if not is_before)
        yield _Stream(before, store, after, (*(it.address.constant for it in before), *slots))
    others: dict[int, list[Transfer]] = defaultdict(list)
    for store in (it for it in stores if not it.passes and it.address.is_constant):
        others[store.address.constant].append(store)
    yield from (_Stream(tuple(it), None, (), (slot,) * len(it)) for slot, it in others.items() if slot not in in_rings)


def _is_among(address: Expr, slots: list[int]) -> bool:
    stride = math.gcd(*(slot - slots[0] for slot in slots))
    return address.within(min(slots), max(slots)) and (not stride or modulo(address - slots[0], stride) is ZERO)


def _numbers(stream: _Stream, loads: list[Transfer], n_threads: int) -> dict[Transfer, tuple[list[int], list[int]]]:
    """For each load and thread, the number of its first message, and how far that moves on in each pass."""
    numbers: dict[Transfer, list[dict[int, int]]] = defaultdict(list)
    latest = [-1] * n_threads
    for passes, group in itertools.groupby(loads, lambda it: it.passes):
        for index, load in itertools.product(range(1 + len(passes)), list(group)):
            address, found = _address_at(load, index), {}
            slots = address.thread_values(n_threads) if address.is_per_thread else []
            for thread in _threads(load.live, n_threads) if slots else ():
                if slots[thread] in stream.slots[latest[thread] + 1 :]:
                    latest[thread] = found[thread] = stream.slots.index(slots[thread], latest[thread] + 1)
            numbers[load].append(found)
    return {
        load: (_filled(found[0], n_threads), _filled({it: found[-1][it] - found[0][it] for it in found[0]}, n_threads))
        for load, found in numbers.items()
        if found[0] and found[0].keys() <= found[-1].keys()
    }


def _filled(by_thread: dict[int, int], n_threads: int) -> list[int]:
    spare = next(iter(by_thread.values()))
    return [by_thread.get(thread, spare) for thread in range(n_threads)]
