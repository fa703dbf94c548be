"""Follows the bytes of a `cp.async` through shared memory, to the loads that take them and to their uses.

A pipelined load has no registers of its own, and the select that discards part of its tile comes some iterations
later. So only what depends on the thread alone is carried back, over all the stages that the buffer has.
"""

import math
from collections import defaultdict
from collections.abc import Collection

import numpy as np

from kernellib.audit.analysis.execution.results import Execution, MemoryAccess, Step
from kernellib.audit.analysis.symbolic.arithmetic import modulo
from kernellib.audit.analysis.symbolic.expression import FALSE, TRUE, Expr, table
from kernellib.audit.analysis.symbolic.logic import conjuncts, negate
from kernellib.audit.analysis.symbolic.rewrite import machine
from kernellib.audit.analysis.uses import Use, Uses
from kernellib.audit.ptx.syntax import Instruction

_UNKNOWN = [Use(TRUE, FALSE)]
_MOST_STAGES = 16
# A select takes no less than this of a register.
_PART_BYTES = 2
# The low 14 bits of a matrix descriptor give its address in units of 16 bytes.
_DESCRIPTOR_UNITS, _DESCRIPTOR_UNIT_BYTES = 1 << 14, 16


class CopiedUses:
    """The execution must have been made for uses, and so have every access to shared memory."""

    def __init__(self, execution: Execution, uses: Uses, n_threads: int, *, compiler_manages_memory: bool) -> None:
        self._uses, self._n_threads, self._is_managed = uses, n_threads, compiler_manages_memory
        self._accesses = [it for it in execution.shared_accesses if it.instruction.opcode != "wgmma"]
        self._products = [it for it in execution.steps if "mma_async" in it.instruction.modifiers and it.selectors]
        unmodelled = {it.instruction for it in execution.shared_obstacles} - {it.instruction for it in self._products}
        unmodelled |= {it.instruction for it in self._accesses if "tensor" in it.instruction.modifiers}
        self._is_modelled = not unmodelled and all(it.instruction.opcode != "tcgen05" for it in execution.steps)
        self._by_instruction: dict[Instruction, list[MemoryAccess]] = defaultdict(list)
        for access in self._accesses:
            self._by_instruction[access.instruction].append(access)
        self._parts: dict[MemoryAccess, list[tuple[np.ndarray, np.ndarray]]] = {}

    def of_parts(self, copy: MemoryAccess) -> list[Use]:
        """As `Uses.of_parts`, for the load from global memory that the copy makes."""
        stores = [it for it in self._by_instruction[copy.instruction] if it.passes == copy.passes]
        if not self._is_modelled or len(stores) != 1 or "bulk" in copy.instruction.modifiers:
            return _UNKNOWN
        (store,) = stores
        places, size = self._places(store), store.nbytes.high
        if places is None or copy.nbytes.high != size or 1 << min(copy.nbytes.zeros, 8) < _PART_BYTES:
            return _UNKNOWN
        readers = [it for it in self._accesses if it.operation != "store" and self._may_take(it, store)]
        if products := [it.instruction for it in self._products if self._may_multiply(it, store)]:
            is_certain = self._is_managed and not readers and all(map(self._uses.surely_arrives, products))
            return [Use(TRUE, TRUE if is_certain else FALSE)]
        # For each byte: whether some load takes it, and whether the value may be used and surely is.
        taken, possible, certain = np.zeros((3, store.tensor.storage.nbytes), bool)
        for reader in readers:
            if (starts := self._places(reader)) is None or not reader.nbytes.is_constant:
                return _UNKNOWN
            parts = self._parts_of(reader)
            for byte in range(reader.nbytes.constant):
                may, must = parts[byte * len(parts) // reader.nbytes.constant]
                for marks, threads in ((taken, slice(None)), (possible, may), (certain, must)):
                    marks.put(starts[:, threads] + byte, True, mode="clip")
        is_kept = self._is_managed or not any(_overlap(it, store) for it in self._others(store))
        found = []
        for first in range(0, size, _PART_BYTES):
            part = places[:, :, None] + np.arange(first, first + _PART_BYTES)
            may = (possible | ~taken).take(part, mode="clip").any(axis=(0, 2))
            must = certain.take(part, mode="clip").all(axis=(0, 2)) & is_kept
            found.append(Use(table(may.astype(int).tolist()), table(must.astype(int).tolist())))
        return found

    def _places(self, access: MemoryAccess) -> np.ndarray | None:
        """Its offset for each stage and thread, with more stages where their number is only bounded."""
        stage, own = machine(access.offset).split(lambda atom, _: atom.op != "table")
        step = math.gcd(*(coefficient << atom.zeros for atom, coefficient in stage.terms)) or 1
        if (stage.high - stage.low) // step >= _MOST_STAGES:
            return None
        return np.add.outer(
            np.arange(-(-stage.low // step) * step, stage.high + 1, step), own.thread_values(self._n_threads)
        )

    def _others(self, store: MemoryAccess) -> list[MemoryAccess]:
        """The stores that are no part of the same pipelined load."""
        stores = (it for it in self._accesses if it.operation == "store")
        return [
            it
            for it in stores
            if it.instruction.opcode != "cp" or it.instruction.location != store.instruction.location
        ]

    def _may_take(self, reader: MemoryAccess, store: MemoryAccess) -> bool:
        if not _overlap(reader, store):
            return False
        if reader.passes and store.passes and reader.passes[0].loop == store.passes[0].loop:
            return True
        first, last = _position(store), _position(reader)
        if not (self._is_managed and reader.offset.is_per_thread):
            return first < last
        # The compiler gives a buffer's bytes to another only once nothing more is read from it.
        between = (it for it in self._others(store) if first < _position(it) < last)
        return first < last and not any(it.offset.is_per_thread and _overlap(it, reader) for it in between)

    def _may_multiply(self, product: Step, store: MemoryAccess) -> bool:
        """Whether a `wgmma` reads the store's buffer, which the pipelined load's other copies span with it."""
        others = set(self._others(store))
        copies = [it for it in self._accesses if it.operation == "store" and it not in others]
        low, high = min(_extent(it)[0] for it in copies), max(_extent(it)[1] for it in copies)
        starts = (modulo(machine(it), _DESCRIPTOR_UNITS) * _DESCRIPTOR_UNIT_BYTES for it in product.selectors)
        return not self._is_managed or any(it.low < high and low <= it.high for it in starts)

    def _parts_of(self, reader: MemoryAccess) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each part of the load, the threads that may use it, and those that do whenever the load is reached."""
        if reader not in self._parts:
            uses = self._uses.of_parts(reader) if reader.operation == "load" else _UNKNOWN
            runs = [*conjuncts(machine(reader.path)), *conjuncts(machine(reader.mask))]
            threads = np.all([self._may_hold(it, ()) for it in (TRUE, *runs)], axis=0)
            self._parts[reader] = [
                (threads & self._may_hold(it.possible, ()), threads & ~self._may_hold(negate(it.certain), runs))
                for it in uses
            ]
        return self._parts[reader]

    def _may_hold(self, condition: Expr, given: Collection[Expr]) -> np.ndarray:
        """False for the threads in which the condition never holds where those `given` do."""
        if condition.is_per_thread:
            return np.array(condition.thread_values(self._n_threads), bool)
        atom = condition.terms[0][0]
        if atom.op != "all" or negate(condition) in given:
            return np.full(self._n_threads, negate(condition) not in given)
        if condition is atom.expr:
            return np.all([self._may_hold(it, given) for it in atom.args], axis=0)
        return np.any([self._may_hold(negate(it), given) for it in atom.args], axis=0)


def _position(access: MemoryAccess) -> int:
    assert access.moment is not None
    return access.moment.position


def _extent(access: MemoryAccess) -> tuple[int, int]:
    offset = machine(access.offset)
    return offset.low, offset.high + access.nbytes.high


def _overlap(first: MemoryAccess, second: MemoryAccess) -> bool:
    (low, high), (other_low, other_high) = _extent(first), _extent(second)
    return first.tensor.storage.address == second.tensor.storage.address and low < other_high and other_low < high
