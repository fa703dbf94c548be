"""The registers of many threads, and the instructions that touch no memory."""

import numpy as np

from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.simulation.arithmetic import PREDICATE, U32, U64, as_type, compute
from kernellib.audit.analysis.simulation.memory import ALWAYS, NEVER, UNKNOWN, Lanes
from kernellib.audit.ptx.syntax import Address, Group, Immediate, Instruction, Name, Operand, Register, Type

_WHOLE_WARP = 0xFFFFFFFF
_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}
_REDUCTIONS |= {"all": np.minimum, "any": np.maximum}
_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "ballot": np.bitwise_or}


def items(operand: Operand) -> tuple[Operand, ...]:
    return operand.items if isinstance(operand, Group) else (operand,)


def _either(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Most values are known in every lane, and that costs nothing."""
    return second if first is NEVER else first if second is NEVER else first | second


class Threads:
    """Whole warps. A register that was never set is unknown."""

    def __init__(self, count: int, registers: dict[str, Lanes], names: dict[str, int]) -> None:
        self.count, self.registers, self._names = count, registers, names

    def read(self, operand: Operand, type_: Type) -> Lanes:
        if isinstance(operand, Register):
            values, unknown = self.registers.get(operand.name, UNKNOWN)
            return Lanes(~as_type(values, type_) if operand.negated else as_type(values, type_), unknown)
        if isinstance(operand, Address):
            # An address in shared memory has 32 bits, and its offset may bring it back from below 0.
            width = U32 if isinstance(operand.base, Register) and operand.base.bits == 32 else U64
            base = self.read(operand.base, width)
            offset = self.read(Immediate(operand.offset), width)
            return Lanes((base.values + offset.values).astype(np.int64), base.unknown)
        number = operand.value if isinstance(operand, Immediate) else None
        number = self._names.get(operand.name) if isinstance(operand, Name) else number
        if number is None:
            return Lanes(as_type(UNKNOWN.values, type_), ALWAYS)
        return Lanes(as_type(np.array([number % 2**64], np.uint64), type_), NEVER)

    def write(self, register: Operand, result: Lanes, active: np.ndarray) -> None:
        if not isinstance(register, Register):
            return
        type_ = Type("u", register.bits if 0 < register.bits <= 64 else 64)
        values, unknown = as_type(result.values, type_), ALWAYS if register.bits > 64 else result.unknown
        if active is not ALWAYS:
            before = self.read(register, type_)
            values, unknown = np.where(active, values, before.values), np.where(active, unknown, before.unknown)
        self.registers[register.name] = Lanes(values, unknown if unknown is NEVER or unknown.any() else NEVER)

    def results(self, instruction: Instruction, active: np.ndarray) -> list[Lanes]:
        """One for each register that it writes. Those that are left out are unknown."""
        opcode, operands = instruction.opcode, instruction.operands
        if opcode == "cvta":
            return [self.read(operands[1], U64)] if instruction.spaces == ("global",) else []
        if opcode in ("shfl", "vote", "redux"):
            is_active = np.broadcast_to(active, self.count)
            return (self._shuffle if opcode == "shfl" else self._reduce)(instruction, is_active)
        if not instruction.types or instruction.types[0].bits > 64:
            return []
        if opcode == "selp":
            first, second = (self.read(it, instruction.types[0]) for it in operands[1:3])
            test = self.read(operands[3], PREDICATE)
            is_known = first.unknown is NEVER and second.unknown is NEVER
            unknown = NEVER if is_known else np.where(test.values, first.unknown, second.unknown)
            return [Lanes(np.where(test.values, first.values, second.values), _either(unknown, test.unknown))]
        if any(isinstance(it, Group) for it in operands):
            return self._repack(instruction) if opcode == "mov" else []
        return self._arithmetic(instruction)

    def _arithmetic(self, instruction: Instruction) -> list[Lanes]:
        unknown = NEVER

        def read(place: int, type_: Type) -> np.ndarray:
            nonlocal unknown
            source = self.read(instruction.operands[1 + place], type_)
            unknown = _either(unknown, source.unknown)
            return source.values

        values = compute(instruction, read)
        if values is not None and instruction.opcode in ("div", "rem"):
            unknown = (read(1, instruction.types[0]) == 0) | unknown
        return [] if values is None else [Lanes(values, unknown)]

    def _repack(self, instruction: Instruction) -> list[Lanes]:
        targets, sources = map(items, instruction.operands)
        bits = instruction.types[0].bits
        whole, unknown = np.zeros(1, np.uint64), NEVER
        for place, source in enumerate(sources):
            part = self.read(source, Type("u", bits // len(sources)))
            whole = whole | as_type(part.values, U64) << place * bits // len(sources)
            unknown = _either(unknown, part.unknown)
        width = Type("u", bits // len(targets))
        return [Lanes(as_type(whole >> place * width.bits, width), unknown) for place in range(len(targets))]

    def _shuffle(self, instruction: Instruction, active: np.ndarray) -> list[Lanes]:
        value, distance, limits = (self.read(it, Type("s", 32)) for it in instruction.operands[1:4])
        thread = np.arange(self.count, dtype=np.int32)
        lane, step, segment = thread & 31, distance.values & 31, limits.values >> 8 & 31
        last = lane & segment | limits.values & 31 & ~segment
        if "up" in instruction.modifiers:
            source = lane - step
        elif "idx" in instruction.modifiers:
            source = lane & segment | step & ~segment
        else:
            source = lane + step if "down" in instruction.modifiers else lane ^ step
        is_valid = source >= last if "up" in instruction.modifiers else source <= last
        chosen, doubt = thread + (source - lane) * is_valid, _either(distance.unknown, limits.unknown)
        values, unknown = value.of(chosen)
        return [Lanes(values, unknown | doubt | ~active[chosen]), Lanes(is_valid, doubt)]

    def _reduce(self, instruction: Instruction, active: np.ndarray) -> list[Lanes]:
        name = next((it for it in instruction.modifiers if it in _REDUCTIONS), None)
        if name is None or instruction.types[0].kind == "f":
            return []
        value = self.read(instruction.operands[1], PREDICATE if instruction.opcode == "vote" else instruction.types[0])
        members = self.read(instruction.operands[2], U32)
        values = np.broadcast_to(value.values, self.count)
        if name == "ballot":
            values = values.astype(np.uint32) << np.arange(self.count, dtype=np.uint32) % WARP_SIZE
        doubt = value.unknown | members.unknown | (members.values != _WHOLE_WARP) | ~active
        reduced = _REDUCTIONS[name].reduce(values.reshape(-1, WARP_SIZE), axis=1, dtype=values.dtype)
        return [Lanes(reduced.repeat(WARP_SIZE), doubt.reshape(-1, WARP_SIZE).any(axis=1).repeat(WARP_SIZE))]
