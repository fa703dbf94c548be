"""Executes one instruction in all the threads of a cluster."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.lockstep import arithmetic, collectives, shared_memory, values
from kernellib.audit.analysis.lockstep.block_index import BlockIndices
from kernellib.audit.analysis.lockstep.shared_memory import BLOCK_STEP, SharedMemory, Threads
from kernellib.audit.analysis.lockstep.values import WHOLE, NotInStepError, Value
from kernellib.audit.analysis.simulation.threads import items
from kernellib.audit.analysis.symbolic.expression import trailing_zeros
from kernellib.audit.ptx.syntax import Address, Function, Immediate, Instruction, Name, Operand, Register

Registers = dict[str, Value]
_EVERY = np.ones(1, bool)


@dataclass(frozen=True)
class Cluster:
    """All that the proof uses of a launch. It has no grid, so it stands for every cluster of any grid."""

    block: tuple[int, int, int]
    blocks: tuple[int, int, int]
    shared_bytes: int
    # The lines of PTX whose loads read only global memory that the launch does not write.
    steady_loads: frozenset[int]
    # Each parameter's bytes, or none if the proof is to hold for any.
    parameters: tuple[bytes, ...]


class Instructions:
    def __init__(self, kernel: Function, cluster: Cluster, shared_names: dict[str, int]) -> None:
        self._cluster, self._shared_names, self._serials = cluster, shared_names, itertools.count()
        self.n_threads = math.prod(cluster.block) * math.prod(cluster.blocks)
        self._parameters = {it.name: data for it, data in zip(kernel.parameters, cluster.parameters, strict=True)}
        self._special = _special_registers(cluster)
        self._block_indices = BlockIndices([self._special[f"%ctaid.{axis}"] for axis in "xyz"], cluster.blocks)
        self._products = _unrounded_products(kernel)

    def new_names(self, count: int) -> np.ndarray:
        """No other value has any of them."""
        serial = np.array([next(self._serials)], np.uint64)
        return values.mixed(values.name_of("new"), serial, np.arange(count, dtype=np.uint64))

    def anything(self) -> Value:
        return values.unknown(self.new_names(self.n_threads))

    def read(self, operand: Operand, registers: Registers) -> Value:
        match operand:
            case Register(name=name, negated=negated):
                value = registers.get(name) or self._special.get(name) or self.anything()
                if operand.bits:
                    # Two reads of a register agree, unless it is a special one such as the clock.
                    registers[name] = value
                return arithmetic.select(value, values.known([0]), values.known([1]), _EVERY) if negated else value
            case Immediate(value=number):
                return values.known([number % 2**WHOLE])
            case Name(name=name) if name in self._shared_names:
                return values.known([self._shared_names[name]])
            case Address(base=base, offset=offset):
                start, width = self.read(base, registers), getattr(base, "bits", 0) or WHOLE
                choices = (start.choices + np.uint64(offset % 2**WHOLE)) & np.uint64(2**width - 1)
                return Value(choices, start.exact, values.mixed(values.name_of("offset", offset), start.names))
        return values.unknown(values.name_of("operand", operand))

    def execute(self, instruction: Instruction, registers: Registers, memory: SharedMemory, threads: Threads) -> None:
        if instruction.opcode == "call" or (instruction.opcode == "cvta" and "shared" in instruction.spaces):
            raise NotInStepError("shared memory may be reached through a call or a generic address")
        guard = None if instruction.guard is None else self.read(instruction.guard, registers)
        if guard is not None and guard.is_known_in(threads.mask):
            threads, guard = Threads(threads.mask & (guard.choices[0] != 0), threads.is_sure), None
        if not threads.mask.any():
            return
        sources = instruction.operands[instruction.has_result or instruction.mnemonic.startswith("mbarrier.arrive") :]
        operands = [self.read(it, registers) for operand in sources for it in items(operand)]
        found = self._results(instruction, operands, memory, Threads(threads.mask, threads.is_sure and guard is None))
        for place, register in enumerate(items(instruction.operands[0]) if instruction.has_result else ()):
            if isinstance(register, Register):
                value = _as_wide_as(register, found[place]) if place < len(found) else self.anything()
                if guard is not None:
                    value = values.either(guard, value, self.read(register, registers))
                if not threads.mask.all():
                    value = values.where(threads.mask, value, self.read(register, registers))
                registers[register.name] = value

    def _results(
        self, instruction: Instruction, operands: list[Value], memory: SharedMemory, threads: Threads
    ) -> list[Value]:
        """Those that are left out may be anything."""
        opcode = instruction.opcode
        if shared_memory.takes(instruction):
            return memory.execute(instruction, operands, threads)
        if opcode in arithmetic.OPCODES:
            may_fuse = opcode == "add" and not self._products.isdisjoint(instruction.reads)
            found = arithmetic.results(instruction, operands, threads.mask, may_fuse=may_fuse)
            return [self._block_indices.agreed(instruction, operands, it) for it in found]
        if opcode in collectives.OPCODES and threads.is_sure:
            return collectives.results(instruction, operands, threads.mask)
        if opcode == "mapa" and "shared" in instruction.spaces and all(it.is_known_in(threads.mask) for it in operands):
            address, block = (it.choices[0] for it in operands)
            return [values.known(address % np.uint64(BLOCK_STEP) + (block + np.uint64(1)) * np.uint64(BLOCK_STEP))]
        if opcode == "ld" and (instruction.spaces == ("param",) or instruction.ptx_line in self._cluster.steady_loads):
            return self._loaded(instruction, operands[0])
        return []

    def _loaded(self, instruction: Instruction, address: Value) -> list[Value]:
        """Threads that load from one address get one value."""
        source, type_ = instruction.addresses[0], instruction.types[-1]
        data = self._parameters.get(source.base.name) if isinstance(source.base, Name) else None
        if instruction.spaces == ("param",) and data is None:
            return []
        nbytes = type_.bits // 8
        if data and instruction.vector_length == 1 and len(part := data[source.offset :][:nbytes]) == nbytes <= 8:
            return [values.known([int.from_bytes(part, "little", signed=type_.kind == "s") % 2**WHOLE])]
        names = (values.name_of(instruction.mnemonic, place) for place in range(instruction.vector_length))
        return [values.unknown(values.mixed(it, address.names)) for it in names]


def _as_wide_as(register: Register, value: Value) -> Value:
    """A literal has 64 bits, and one that is true may be -1."""
    if not 0 < register.bits < WHOLE or int(value.choices.max()) >> register.bits == 0:
        return value
    return value._replace(choices=value.choices & np.uint64(2**register.bits - 1))


def _unrounded_products(kernel: Function) -> set[str]:
    """The registers that may hold a product which ptxas is free to fuse with a sum."""
    moves = [it for it in kernel.instructions if it.opcode in ("mov", "neg")]
    products = [it for it in kernel.instructions if it.opcode == "mul" and it.types[0].kind == "f"]
    found: set[str] = set()
    new = {name for it in products if {"rn", "rz", "rm", "rp"}.isdisjoint(it.modifiers) for name in it.writes}
    while new:
        found |= new
        new = {name for it in moves if not new.isdisjoint(it.reads) for name in it.writes} - found
    return found


def _special_registers(cluster: Cluster) -> Registers:
    rank, thread = np.divmod(np.arange(math.prod(cluster.block) * math.prod(cluster.blocks)), math.prod(cluster.block))
    found = {"%laneid": values.known(thread % WARP_SIZE), "%cluster_ctarank": values.known(rank)}
    found["%cluster_nctarank"] = values.known([math.prod(cluster.blocks)])
    for place, axis in enumerate("xyz"):
        for name, count, index, sizes in (
            ("%tid", "%ntid", thread, cluster.block),
            ("%cluster_ctaid", "%cluster_nctaid", rank, cluster.blocks),
        ):
            found[f"{name}.{axis}"] = values.known(index // math.prod(sizes[:place]) % sizes[place])
            found[f"{count}.{axis}"] = values.known([sizes[place]])
        found |= {f"{it}.{axis}": values.unknown(values.name_of(it, axis)) for it in ("%clusterid", "%nctaid")}
        # A cluster starts at a multiple of its size, so a block's index ends in the bits of its place there.
        in_cluster = found[f"%cluster_ctaid.{axis}"]
        names = values.mixed(values.name_of("%ctaid", axis), in_cluster.names)
        found[f"%ctaid.{axis}"] = values.one_of(in_cluster.choices, trailing_zeros(cluster.blocks[place]), names)
    return found
