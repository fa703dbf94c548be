"""Takes the threads of many blocks through the kernel in step, which is one order that a card may choose."""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.simulation.accesses import Accesses, Storages
from kernellib.audit.analysis.simulation.arithmetic import PREDICATE
from kernellib.audit.analysis.simulation.memory import ALWAYS, NEVER, UNKNOWN, CannotSimulateError, Lanes, Memory
from kernellib.audit.analysis.simulation.threads import Threads, items
from kernellib.audit.model.records import Launch
from kernellib.audit.ptx import isa, parse
from kernellib.audit.ptx.flow import Block, Loop, UnstructuredFlowError, control_flow
from kernellib.audit.ptx.inlining import inline_calls
from kernellib.audit.ptx.slicing import Slice, address_slice, is_hint
from kernellib.audit.ptx.syntax import Instruction, Module

# The registers of this many threads stay in the processor's cache.
_THREADS_AT_ONCE = 1 << 15
_MOST_SHARED_BYTES = 1 << 25
# Instructions times threads. This many take some 5 s, and sort a million integers in tiles of a thousand.
_MOST_WORK = 1 << 31
# An instruction takes as long to start as to run for this many threads.
_LEAST_WORK = 1 << 13
_SHARED_ALIGNMENT = 1024
# The record of a Triton launch need not say how much it takes.
_LARGEST_SHARED_MEMORY = 228 << 10


def simulate(launch: Launch, followed: Mapping[int, Memory]) -> Storages | None:
    """Changes the `followed` memories, by their addresses. None if the launch cannot be followed to its end.

    Floats are unknown, and so is what follows from them. The run ends at a branch or a store that they steer.
    """
    try:
        with np.errstate(all="ignore"):
            return _Simulation(launch, followed).run()
    except (CannotSimulateError, UnstructuredFlowError):
        return None


class _Simulation:
    def __init__(self, launch: Launch, followed: Mapping[int, Memory]) -> None:
        module = parse(launch.ptx)
        kernel = inline_calls(module, module.entry(launch.entry or launch.kernel))
        self._launch, self._flow, self._storages = launch, control_flow(kernel), Storages(launch, followed)
        stores = frozenset(it for it in kernel.instructions if it.opcode in ("st", "atom", "red"))
        self._slice = address_slice(self._flow, stores)
        if (
            self._slice.has_partial_barriers
            or math.prod(launch.cluster) > 1
            or isa.unsupported_directive(module, kernel)
        ):
            raise CannotSimulateError
        self._parameters = {it.name: data for it, data in zip(kernel.parameters, launch.parameters, strict=True)}
        dynamic = _LARGEST_SHARED_MEMORY if launch.launcher == "triton" else launch.shared_bytes
        self._names, self._shared_bytes = shared_layout(module, dynamic) if self._slice.reads_shared else ({}, 0)
        self._work = 0

    def run(self) -> Storages:
        n_threads, n_programs = math.prod(self._launch.block), math.prod(self._launch.grid)
        width = n_threads + -n_threads % WARP_SIZE
        if n_programs * width * len(self._slice.instructions[self._flow.blocks[-1]]) > _MOST_WORK:
            raise CannotSimulateError
        at_once = max(1, min(_THREADS_AT_ONCE // width, _MOST_SHARED_BYTES // max(self._shared_bytes, 1)))
        for first in range(0, n_programs, at_once):
            programs = np.arange(first, min(first + at_once, n_programs))
            thread = np.tile(np.arange(width), len(programs))
            self._threads = Threads(len(thread), self._special(programs.repeat(width), thread), self._names)
            self._accesses = Accesses(
                self._threads, self._storages, self._parameters, len(programs), self._shared_bytes
            )
            self._run(self._flow.body, {self._flow.blocks[0]: thread < n_threads})
        return self._storages

    def _special(self, program: np.ndarray, thread: np.ndarray) -> dict[str, Lanes]:
        registers = {"%laneid": thread % WARP_SIZE}
        for name, index, sizes in (("tid", thread, self._launch.block), ("ctaid", program, self._launch.grid)):
            for place, axis in enumerate("xyz"):
                registers[f"%{name}.{axis}"] = index // math.prod(sizes[:place]) % sizes[place]
                registers[f"%n{name}.{axis}"] = np.array([sizes[place]])
        return {name: Lanes(values.astype(np.uint32), NEVER) for name, values in registers.items()}

    def _run(self, body: list[Block | Loop], waiting: dict[Block, np.ndarray]) -> None:
        """Threads wait for each other wherever their ways meet, so a barrier has nothing left to do."""
        for node in body:
            if isinstance(node, Loop):
                while node.header in waiting:
                    self._run(node.body, waiting)
            elif node in waiting:
                active = waiting.pop(node)
                for target, going in self._run_block(node, ALWAYS if active.all() else active):
                    if target is not None and going.any():
                        waiting[target] = waiting.get(target, NEVER) | going

    def _run_block(self, block: Block, active: np.ndarray) -> list[tuple[Block | None, np.ndarray]]:
        self._work += (1 + len(self._slice.instructions[block])) * max(self._threads.count, _LEAST_WORK)
        if self._work > _MOST_WORK:
            raise CannotSimulateError
        for instruction, dead in zip(self._slice.instructions[block], _last_uses(self._slice, block), strict=True):
            self._execute(instruction, active)
            for name in dead:
                self._threads.registers.pop(name, None)
        if block.jump is None:
            return [(block.following, active)]
        taken = self._guard(block.jump)
        if (active & (taken.unknown | taken.values & (block.jump.opcode == "trap"))).any():
            raise CannotSimulateError
        return [(block.taken, active & taken.values), (block.following, active & ~taken.values)]

    def _guard(self, instruction: Instruction) -> Lanes:
        return Lanes(ALWAYS, NEVER) if instruction.guard is None else self._threads.read(instruction.guard, PREDICATE)

    def _execute(self, instruction: Instruction, active: np.ndarray) -> None:
        if instruction.opcode in ("call", "tensormap") or isa.unsupported(instruction):
            raise CannotSimulateError
        guard = self._guard(instruction)
        running = active if instruction.guard is None else active & guard.values & ~guard.unknown
        doubtful = NEVER if guard.unknown is NEVER else active & guard.unknown
        if instruction.addresses and not is_hint(instruction):
            if instruction.opcode not in ("ld", "ldu") and doubtful.any():
                raise CannotSimulateError
            is_used = not self._slice.needed.isdisjoint(instruction.writes)
            results = self._accesses.results(instruction, running, is_used=is_used)
        else:
            results = self._threads.results(instruction, running)
        for place, register in enumerate(items(instruction.operands[0]) if instruction.has_result else ()):
            self._threads.write(register, results[place] if place < len(results) else UNKNOWN, running)
            if doubtful is not NEVER:
                self._threads.write(register, UNKNOWN, doubtful)


def shared_layout(module: Module, dynamic: int) -> tuple[dict[str, int], int]:
    """Each array's address, and the bytes of them all. Those of unknown size come last, and start together."""
    names, end = {}, 0
    for variable in sorted(module.variables.values(), key=lambda it: not it.nbytes):
        if variable.space == "shared":
            names[variable.name] = end
            end += variable.nbytes + -variable.nbytes % _SHARED_ALIGNMENT
    return names, end + dynamic + -dynamic % _SHARED_ALIGNMENT


@lru_cache(maxsize=1024)
def _last_uses(slice_: Slice, block: Block) -> list[list[str]]:
    """For each instruction, the registers that nothing reads after it. Thousands of them would take gigabytes."""
    seen = {name for live in slice_.live.values() for name in live}
    seen |= {block.jump.guard.name} if block.jump and block.jump.guard else set()
    found = []
    for instruction in reversed(slice_.instructions[block]):
        names = {*instruction.reads, *instruction.writes, *([instruction.guard.name] if instruction.guard else [])}
        found.append(list(names - seen))
        seen |= names
    return found[::-1]
