"""Which instructions a value may come from and go to, by the names of registers alone."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

from kernellib.audit.ptx import synchronisation
from kernellib.audit.ptx.flow import Flow
from kernellib.audit.ptx.instrumenting import Marker
from kernellib.audit.ptx.slicing import crosses_threads, may_touch_global, writes_shared
from kernellib.audit.ptx.syntax import Instruction, registers_in


@dataclass(frozen=True)
class Sources:
    """What some stored values are computed from."""

    # The instructions that read global memory. Their addresses are not followed.
    loads: frozenset[Instruction]
    # The registers that nothing in the kernel writes, such as `%ctaid.x`.
    special_registers: frozenset[str]
    crosses_threads: bool


class Dataflow:
    def __init__(self, flow: Flow) -> None:
        listed = [it for block in flow.blocks for it in (*block.instructions, block.jump) if it is not None]
        self.instructions = [it for it in listed if not isinstance(it, Marker)]
        self.position = {instruction: place for place, instruction in enumerate(self.instructions)}
        self._on_chip_stores = [it for it in self.instructions if writes_shared(it)]
        self.writers: dict[str, list[Instruction]] = defaultdict(list)
        self.readers: dict[str, list[Instruction]] = defaultdict(list)
        self._takers: dict[Instruction, frozenset[Instruction]] = {}
        for instruction in self.instructions:
            for name in instruction.writes:
                self.writers[name].append(instruction)
            for name in dict.fromkeys(_operands(instruction)):
                self.readers[name].append(instruction)

    def sources(self, stores: Iterable[Instruction], *, all_possible: bool) -> Sources:
        """Unless `all_possible` is set, branches and all but the latest stores to shared memory are left out."""
        loads, special, crossing = set(), set(), False
        branches = [it for it in self.instructions if it.opcode == "bra"] if all_possible else []
        pending = [name for store in stores for operand in store.operands[1:] for name in registers_in(operand)]
        pending += [name for branch in branches for name in _operands(branch)]
        seen: set[str | Instruction] = set()
        while pending:
            if (name := pending.pop()) in seen:
                continue
            seen.add(name)
            special |= set() if name in self.writers else {name}
            instructions = list(self.writers.get(name, ()))
            while instructions:
                instruction = instructions.pop()
                if may_touch_global(instruction):
                    loads.add(instruction)
                else:
                    pending += _operands(instruction)
                    crossing |= crosses_threads(instruction)
                if reads_on_chip(instruction):
                    feeding = self._on_chip_stores if all_possible else self._latest_on_chip_stores(instruction)
                    instructions += [it for it in feeding if it not in seen]
                    seen.update(feeding)
                    crossing = True
        return Sources(frozenset(loads), frozenset(special), crossing)

    def steering(self) -> frozenset[str]:
        """The registers on which a branch or a predicate may depend."""
        found = {it.guard.name for it in self.instructions if it.guard}
        pending, passed_on = list(found), [name for it in self._on_chip_stores for name in it.reads]
        while pending:
            for writer in self.writers.get(pending.pop(), ()):
                names = {*writer.reads, *(passed_on if reads_on_chip(writer) else ())} - found
                found |= names
                pending += names
        return frozenset(found)

    def takers(self, instruction: Instruction) -> frozenset[Instruction]:
        """The instructions that take its result, or what it leaves in shared memory, with no select in the way."""
        if instruction not in self._takers:
            readers = [it for name in instruction.writes for it in self.readers.get(name, ())]
            if writes_shared(instruction):
                readers += self.next_on_chip_loads(instruction)
            self._takers[instruction] = frozenset(it for it in readers if it not in self._selecting)
        return self._takers[instruction]

    @cached_property
    def _selecting(self) -> set[Instruction]:
        loads = {it for it in self._loads_and_barriers if reads_on_chip(it) and self._lands_in_a_select(it)}
        return loads | {it for it in self.instructions if it.opcode == "selp"}

    def _lands_in_a_select(self, load: Instruction) -> bool:
        """Whether a load of shared memory hands a select some of its elements. Which of them was ours is not known."""
        seen, pending = {load}, [load]
        while pending:
            readers = {it for name in pending.pop().writes for it in self.readers.get(name, ())} - seen
            if any(it.opcode == "selp" for it in readers):
                return True
            seen |= readers
            pending += (it for it in readers if it.opcode in ("mov", "cvt", "prmt"))
        return False

    def next_on_chip_loads(self, store: Instruction) -> list[Instruction]:
        """The loads that most likely take what this store leaves: those of the next interval that has any."""
        listed = self._loads_and_barriers
        return _first_interval(listed[bisect_right(listed, self.position[store], key=self.position.__getitem__) :])

    def _latest_on_chip_stores(self, load: Instruction) -> list[Instruction]:
        listed = self._stores_and_barriers
        return _first_interval(listed[: bisect_left(listed, self.position[load], key=self.position.__getitem__)][::-1])

    @cached_property
    def _loads_and_barriers(self) -> list[Instruction]:
        return [it for it in self.instructions if reads_on_chip(it) or _is_barrier(it)]

    @cached_property
    def _stores_and_barriers(self) -> list[Instruction]:
        return [it for it in self.instructions if writes_shared(it) or _is_barrier(it)]


@lru_cache(maxsize=64)
def dataflow(flow: Flow) -> Dataflow:
    return Dataflow(flow)


def reads_on_chip(instruction: Instruction) -> bool:
    is_on_chip = synchronisation.uses_shared_memory(instruction) or instruction.spaces == ("local",)
    return is_on_chip and instruction.has_result


def _operands(instruction: Instruction) -> list[str]:
    return [*instruction.reads, *([instruction.guard.name] if instruction.guard else [])]


def _is_barrier(instruction: Instruction) -> bool:
    return instruction.opcode in ("bar", "barrier")


def _first_interval(instructions: Iterable[Instruction]) -> list[Instruction]:
    found: list[Instruction] = []
    for instruction in instructions:
        if not _is_barrier(instruction):
            found.append(instruction)
        elif found:
            break
    return found
