"""Follow integers through shared memory.

Layout conversions, reductions and pipelined loads address it by thread and by pipeline stage alone, so each load can
be matched with the store and the thread that wrote its bytes. Barriers are taken to be where they are needed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from kernellib.audit.analysis.execution.results import UNBOUNDED, Value
from kernellib.audit.analysis.symbolic import words
from kernellib.audit.analysis.symbolic.arithmetic import modulo
from kernellib.audit.analysis.symbolic.expression import (
    THREAD,
    TRUE,
    WRAP,
    ZERO,
    Atom,
    Expr,
    constant,
    remembered,
    symbol,
    table,
)
from kernellib.audit.analysis.symbolic.logic import all_of, conjuncts, is_zero
from kernellib.audit.analysis.symbolic.rewrite import from_threads, substitution

Transform = Callable[[Expr], Expr]
# No pipeline has more stages.
_MAX_PERIOD = 8


@dataclass(frozen=True, slots=True)
class Store:
    """With no value, it stands for any writes to the `nbytes` from `address` on."""

    address: Expr
    nbytes: int
    guard: Expr
    value: Value | None
    # False once the loop that made it has ended: it then stands for all its passes, and only bounds what is there.
    current: bool = True


ANYTHING = Store(ZERO, UNBOUNDED, TRUE, None)
# A store, what places its address, and what puts its value in the terms of the load.
Candidate = tuple[Store, Transform, Transform]


@dataclass
class Frame:
    """The stores so far in one pass through a loop, or outside all loops."""

    counter: Atom | None = None
    # What holds throughout the pass, and so need not guard its stores.
    path: Expr = TRUE
    # The stage counters repeat after this many passes.
    period: int = 1
    # The stores of one whole pass, if the loop has been executed before.
    whole_pass: list[Store] | None = None
    stores: list[Store] = field(default_factory=list)
    # Whether a load looked further back than the start of the pass.
    looked_back: bool = False


@dataclass(frozen=True)
class _Request:
    nbytes: int
    # The threads that load, and the conditions that hold in all of them.
    threads: frozenset[int]
    given: frozenset[Expr]


class _UnresolvedError(Exception):
    """No one store can be named."""


class _NarrowerStoreError(Exception):
    """The bytes come from several stores."""


class SharedMemory:
    def __init__(self, n_threads: int) -> None:
        self._n_threads = n_threads
        self.frames = [Frame()]

    def write(self, address: Expr, nbytes: int, guard: Expr, value: Value | None) -> None:
        atom = words.packed(value.expr) if value is not None else None
        if value is not None and atom is not None and atom.data * len(atom.args) == 8 * nbytes:
            for i, part in enumerate(atom.args):
                self.write(address + i * atom.data // 8, atom.data // 8, guard, Value(part, None, (value,)))
            return
        always = conjuncts(self.frames[-1].path)
        guard = all_of(part for part in conjuncts(guard) if part.is_per_thread or part not in always)
        self.frames[-1].stores.append(Store(address, nbytes, guard, value))

    def leave_loop(self, frame: Frame) -> None:
        self.frames[-1].stores += [replace(store, current=False) for store in frame.stores]

    def bounds(self, address: Expr, nbytes: int) -> tuple[int, int, int] | None:
        """The lowest and highest value that a load may find, and its trailing zero bits. It must read written bytes."""
        values: list[Expr] = []
        written: set[int] = set()
        for store in self._latest_first():
            if not _overlap(store.address, store.nbytes, address, nbytes):
                continue
            if store.value is None or store.nbytes != nbytes or store.value.expr.uses & WRAP:
                return None
            values.append(store.value.expr)
            if store.current and store.address.is_per_thread and store.guard.is_per_thread:
                targets = store.address.thread_values(self._n_threads)
                written.update(targets[thread] for thread in self._threads(store.guard))
                if (
                    sum(address.low <= target <= address.high for target in written) * nbytes
                    > address.high - address.low
                ):
                    break
        if not values:
            return None
        return min(it.low for it in values), max(it.high for it in values), min(it.zeros for it in values)

    def _latest_first(self) -> Iterator[Store]:
        for frame in reversed(self.frames):
            yield from reversed(frame.stores)
            frame.looked_back = True
            if frame.counter is not None and frame.whole_pass is None:
                yield ANYTHING
            yield from (replace(store, current=False) for store in frame.whole_pass or ())

    def read(self, address: Expr, nbytes: int, guard: Expr) -> Value | None:
        given = frozenset(part for part in conjuncts(guard) if not part.uses & THREAD)
        try:
            return self._read(len(self.frames) - 1, address, _Request(nbytes, self._threads(guard), given))
        except _UnresolvedError:
            return None
        except _NarrowerStoreError:
            half = nbytes // 2
            low, high = self.read(address, half, guard), self.read(address + half, half, guard)
            if low is None or high is None:
                return None
            atoms = [words.packed(low.expr), words.packed(high.expr)]
            if atoms[0] and atoms[1] and atoms[0].data == atoms[1].data:
                return Value(words.pack(atoms[0].args + atoms[1].args, atoms[0].data), None, (low, high))
            return Value(words.pack([low.expr, high.expr], 8 * half), None, (low, high))

    def _threads(self, guard: Expr) -> frozenset[int]:
        live = all_of(part for part in conjuncts(guard) if part.is_per_thread)
        return frozenset(thread for thread, holds in enumerate(live.thread_values(self._n_threads)) if holds)

    def _read(self, depth: int, address: Expr, request: _Request) -> Value:
        frame = self.frames[depth]
        if frame.counter is None or (address.is_per_thread and all(s.address.is_per_thread for s in frame.stores)):
            layers, pending = self._match([(store, _same, _same) for store in frame.stores], address, request)
            if not pending:
                return _stacked(layers)
            if frame.counter is None:
                raise _UnresolvedError
        frame.looked_back = True
        if frame.period > _MAX_PERIOD:
            raise _UnresolvedError
        return self._read_in_loop(depth, frame.counter, address, request)

    def _read_in_loop(self, depth: int, counter: Atom, address: Expr, request: _Request) -> Value:
        """Resolve the first passes one by one, and all later ones by their place in the cycle of stages."""
        period = self.frames[depth].period
        cycles = remembered("cycles", lambda: symbol("cycles", 0, 1 << 40)).expr
        steady = [self._read_at(depth, counter, (cycles + 2) * period + r, address, request) for r in range(period)]
        result = steady[-1]
        for residue, value in enumerate(steady[:-1]):
            result = _chosen(is_zero(modulo(counter.expr, period) - residue), value, result)
        for index in reversed(range(min(2 * period, counter.high + 1))):
            value, at = self._read_at(depth, counter, constant(index), address, request), _at(counter, constant(index))
            if at(value.expr) is not at(result.expr):
                result = _chosen(is_zero(counter.expr - index), value.rewritten(at), result)
        return result

    def _read_at(self, depth: int, counter: Atom, index: Expr, address: Expr, request: _Request) -> Value:
        frame = self.frames[depth]
        address = _at(counter, index)(address)
        candidates: list[Candidate] = [(store, _at(counter, index), _same) for store in frame.stores]
        n_back = index.constant if index.is_constant else frame.period
        for back in range(1, n_back + 1 if frame.whole_pass else 0):
            place, shift = _at(counter, index - back), _at(counter, counter.expr - back)
            candidates = [(store, place, shift) for store in frame.whole_pass or ()] + candidates
        layers, pending = self._match(candidates, address, request)
        if pending:
            # A store that may or may not have happened leaves open how many passes back the value is from.
            undecided = not index.is_constant and any(not condition.is_per_thread for condition, _ in layers)
            if undecided or (frame.whole_pass is None and n_back):
                raise _UnresolvedError
            layers.append((TRUE, self._read(depth - 1, address, _Request(request.nbytes, pending, request.given))))
        return _stacked(layers)

    def _match(
        self, candidates: list[Candidate], address: Expr, request: _Request
    ) -> tuple[list[tuple[Expr, Value]], frozenset[int]]:
        """The stores that threads may read, latest first, and the threads for which none is certain."""
        if not address.is_per_thread:
            raise _UnresolvedError
        addresses, pending = address.thread_values(self._n_threads), set(request.threads)
        layers = []
        for store, place, shift in reversed(candidates):
            if not pending:
                break
            if not _overlap(store.address, store.nbytes, address, request.nbytes):
                continue
            target = place(store.address)
            if not _overlap(target, store.nbytes, address, request.nbytes):
                continue
            if store.value is None or not store.current or not target.is_per_thread:
                raise _UnresolvedError
            guard = shift(store.guard)
            targets = target.thread_values(self._n_threads)
            writers = {targets[thread]: thread for thread in sorted(self._threads(guard), reverse=True)}
            unsure = all_of(p for p in conjuncts(guard) if not p.is_per_thread and p not in request.given)
            for offset, sources in _readers(writers, store.nbytes, addresses, pending, request.nbytes).items():
                spare = next(iter(sources.values()))
                move = from_threads([sources.get(thread, spare) for thread in range(self._n_threads)])
                value = store.value.rewritten(shift).rewritten(move)
                value = Value(words.field(value.expr, 8 * offset, 8 * request.nbytes), None, (value,))
                hit = table([int(thread in sources) for thread in range(self._n_threads)])
                layers.append((all_of([hit, move(unsure)]), value))
                if unsure is TRUE:
                    pending -= sources.keys()
        return layers, frozenset(pending)


def _readers(
    writers: dict[int, int], store_bytes: int, addresses: list[int], threads: Iterable[int], load_bytes: int
) -> dict[int, dict[int, int]]:
    """For each byte offset into the stored value, the writer of each thread that reads there."""
    readers: dict[int, dict[int, int]] = defaultdict(dict)
    for thread in threads:
        offset = addresses[thread] % store_bytes
        start = addresses[thread] - offset
        if store_bytes < load_bytes:
            if any(start + i in writers for i in range(0, load_bytes, store_bytes)):
                raise _NarrowerStoreError
        elif start in writers:
            readers[offset][thread] = writers[start]
    return readers


def _overlap(first: Expr, first_bytes: int, second: Expr, second_bytes: int) -> bool:
    return first.low < second.high + second_bytes and second.low < first.high + first_bytes


def _same(expr: Expr) -> Expr:
    return expr


def _at(counter: Atom, index: Expr) -> Transform:
    return remembered((counter, index), lambda: substitution({counter: index}))


def _chosen(condition: Expr, chosen: Value, otherwise: Value) -> Value:
    return Value(words.select_word(condition, chosen.expr, otherwise.expr), None, (chosen, otherwise))


def _stacked(layers: list[tuple[Expr, Value]]) -> Value:
    if not layers:
        raise _UnresolvedError
    result = layers[-1][1]
    for condition, value in reversed(layers[:-1]):
        result = _chosen(condition, value, result)
    return result
