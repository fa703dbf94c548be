"""The loads, stores and atomics of many threads."""

from collections.abc import Iterator, Mapping

import numpy as np

from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.simulation.arithmetic import U32, U64, dtype_of
from kernellib.audit.analysis.simulation.memory import ALWAYS, NEVER, CannotSimulateError, Lanes, Memory
from kernellib.audit.analysis.simulation.threads import Threads, items
from kernellib.audit.model.records import Launch
from kernellib.audit.ptx.syntax import Instruction, Name, Type

_ATOMICS = ("add", "min", "max", "and", "or", "xor")
# A load with one of these may see another thread's store without a race, sooner or later.
_ORDERED = frozenset({"volatile", "relaxed", "acquire"})


class Storages:
    """A launch's global memory. Only the storages in `followed` have contents."""

    def __init__(self, launch: Launch, followed: Mapping[int, Memory]) -> None:
        self.followed = followed
        self._sizes = {it.storage.address: it.storage.nbytes for it in launch.tensors}
        self._starts = np.array(sorted(self._sizes), np.int64)
        self.read: set[int] = set()
        self.depends_on_order = False

    def split(self, addresses: np.ndarray, *, is_read: bool) -> Iterator[tuple[Memory, np.ndarray, np.ndarray]]:
        """Each followed storage among these addresses, with which of them lie in it and at what offsets."""
        owners = np.searchsorted(self._starts, addresses, side="right") - 1
        for owner in np.flatnonzero(np.bincount(owners + 1)) - 1:
            start, inside = int(self._starts[owner]), owners == owner
            offsets = addresses[inside] - start
            if owner < 0 or offsets.max() >= self._sizes[start]:
                raise CannotSimulateError
            if start in self.followed:
                self.read |= {start} if is_read else set()
                yield self.followed[start], inside, offsets


class Accesses:
    def __init__(
        self, threads: Threads, storages: Storages, parameters: Mapping[str, bytes], n_blocks: int, shared_bytes: int
    ) -> None:
        self._threads, self._storages, self._parameters = threads, storages, parameters
        self._shared, self._shared_bytes = Memory(n_blocks * shared_bytes), shared_bytes
        self._block = np.arange(threads.count) // (threads.count // n_blocks)

    def results(self, instruction: Instruction, active: np.ndarray, *, is_used: bool) -> list[Lanes]:
        opcode, types = instruction.opcode, instruction.types
        if opcode in ("ldmatrix", "stmatrix"):
            return self._matrices(instruction, active)
        if opcode not in ("ld", "ldu", "st", "atom", "red") or "async" in instruction.modifiers or types[-1].bits > 64:
            raise CannotSimulateError
        if instruction.spaces == ("param",):
            return self._parameter(instruction)
        if instruction.spaces in (("local",), ("const",)):
            return []
        address, type_, is_load = self._threads.read(instruction.addresses[0], U64), types[-1], opcode[0] == "l"
        if not is_load and (address.unknown & active).any():
            raise CannotSimulateError
        lanes = np.flatnonzero(np.broadcast_to(active & ~address.unknown, self._threads.count))
        is_atomic = opcode in ("atom", "red")
        is_ordered = not _ORDERED.isdisjoint(instruction.modifiers)
        self._storages.depends_on_order |= is_used if is_atomic else is_ordered
        operation = next((it for it in instruction.modifiers if it in _ATOMICS), None)
        data = items(instruction.operands[0 if is_load else 1 + instruction.has_result])
        results = [self._blank(type_) for _ in data]
        for memory, chosen, offsets in self._targets(instruction, lanes, address.of(lanes).values):
            for place, (operand, result) in enumerate(zip(data, results, strict=True)):
                at = offsets + place * type_.bits // 8
                if opcode == "st":
                    memory.store(at, type_, self._threads.read(operand, type_).of(chosen))
                    continue
                given = None if is_load else self._threads.read(operand, type_).of(chosen)
                found = memory.load(at, type_) if given is None else memory.update(at, type_, operation, given)
                result.values[chosen], result.unknown[chosen] = found
            self._storages.depends_on_order |= len(memory.atomics) > 1
        return results

    def _blank(self, type_: Type) -> Lanes:
        return Lanes(np.zeros(self._threads.count, dtype_of(type_)), np.ones(self._threads.count, bool))

    def _targets(
        self, instruction: Instruction, lanes: np.ndarray, addresses: np.ndarray
    ) -> Iterator[tuple[Memory, np.ndarray, np.ndarray]]:
        if instruction.spaces == ("shared",):
            yield self._shared, lanes, self._in_shared_memory(lanes, addresses)
        else:
            for memory, inside, offsets in self._storages.split(addresses, is_read=instruction.opcode != "st"):
                yield memory, lanes[inside], offsets

    def _in_shared_memory(self, lanes: np.ndarray, addresses: np.ndarray) -> np.ndarray:
        if addresses.size and not 0 <= addresses.min() <= addresses.max() < self._shared_bytes:
            raise CannotSimulateError
        return self._block[lanes] * self._shared_bytes + addresses

    def _parameter(self, instruction: Instruction) -> list[Lanes]:
        address, dtype = instruction.addresses[0], dtype_of(instruction.types[-1])
        data = self._parameters.get(address.base.name, b"") if isinstance(address.base, Name) else b""
        count = len(items(instruction.operands[0]))
        if instruction.opcode != "ld" or not 0 <= address.offset <= len(data) - count * dtype.itemsize:
            return []
        return [Lanes(it, NEVER) for it in np.frombuffer(data, dtype, count, address.offset).reshape(-1, 1)]

    def _matrices(self, instruction: Instruction, active: np.ndarray) -> list[Lanes]:
        """Each eight lanes give the rows of one matrix, and each four lanes hold one row."""
        threads, is_store = self._threads, instruction.opcode == "stmatrix"
        address = threads.read(instruction.addresses[0], U64)
        is_plain = {"m8n8", "b16"} <= set(instruction.modifiers) and "trans" not in instruction.modifiers
        if not is_plain or instruction.spaces != ("shared",) or (address.unknown & active).any():
            if is_store:
                raise CannotSimulateError
            return []
        lanes = np.arange(threads.count) if active is ALWAYS else np.flatnonzero(np.broadcast_to(active, threads.count))
        lane, results = lanes % WARP_SIZE, []
        for place, register in enumerate(items(instruction.operands[is_store])):
            rows = address.of(lanes - lane + 8 * place + lane // 4).values
            offsets = self._in_shared_memory(lanes, rows + lane % 4 * 4)
            if is_store:
                self._shared.store(offsets, U32, threads.read(register, U32).of(lanes))
            else:
                results.append(result := self._blank(U32))
                result.values[lanes], result.unknown[lanes] = self._shared.load(offsets, U32)
        return results
