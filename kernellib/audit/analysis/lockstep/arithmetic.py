"""The instructions whose results follow from their own thread's operands."""

import math
from collections.abc import Sequence

import numpy as np

from kernellib.audit.analysis.lockstep import values
from kernellib.audit.analysis.lockstep.values import MOST_CHOICES, WHOLE, Value
from kernellib.audit.analysis.simulation.arithmetic import as_type, compute
from kernellib.audit.ptx.syntax import Group, Immediate, Instruction, Type

OPCODES = frozenset(
    {"abs", "add", "and", "bfe", "bfi", "bfind", "bmsk", "brev", "clz", "cnot", "copysign", "cos", "cvt", "cvta", "div"}
    | {"dp2a", "dp4a", "ex2", "fma", "lg2", "lop3", "mad", "max", "min", "mov", "mul", "neg", "not", "or", "popc"}
    | {"prmt", "rcp", "rem", "rsqrt", "selp", "set", "setp", "shf", "shl", "shr", "sin", "slct", "sqrt", "sub", "tanh"}
    | {"testp", "xor"}
)
_COMMUTING = frozenset({"add", "and", "max", "min", "mul", "or", "xor"})
# The low bits of their results need only the low bits of their operands.
_FROM_LOW_BITS = frozenset({"add", "and", "cvt", "mad", "mov", "mul", "neg", "not", "or", "sub", "xor"})


def results(instruction: Instruction, operands: Sequence[Value], threads: np.ndarray, *, may_fuse: bool) -> list[Value]:
    """Right in `threads`. With `may_fuse`, ptxas may merge it with a product, which tells its operands apart."""
    has_groups = any(isinstance(it, Group) for it in instruction.operands)
    if instruction.opcode == "mov" and not has_groups:
        return [operands[0]]
    if instruction.opcode == "selp":
        return [select(operands[2], operands[0], operands[1], threads)]
    names = [it.names for it in operands]
    if instruction.opcode in _COMMUTING and len(names) == 2 and not may_fuse:
        names = [np.minimum(*names), np.maximum(*names)]
    n_results = len(instruction.operands[0].items) if isinstance(instruction.operands[0], Group) else 1
    found = [values.mixed(values.name_of(instruction.mnemonic, place, n_results), *names) for place in range(n_results)]
    if has_groups or not instruction.types or any(it.kind == "f" for it in instruction.types):
        return [values.unknown(it) for it in found]
    return [_integer(instruction, operands, threads, found[0])]


def select(condition: Value, chosen: Value, otherwise: Value, threads: np.ndarray) -> Value:
    if condition.is_known_in(threads):
        return values.where(condition.choices[0] != 0, chosen, otherwise)
    return values.either(condition, chosen, otherwise)


def _integer(instruction: Instruction, operands: Sequence[Value], threads: np.ndarray, names: np.ndarray) -> Value:
    exact = [it.exact_in(threads) for it in operands]
    if min(exact) < WHOLE and (needed := _needed_bits(instruction)) is not None:
        # The few bits that matter are tried with each of their values.
        free = [1 << bit for bit in range(exact[0], needed.bit_length()) if needed >> bit & 1]
        if len(operands[0].choices) << len(free) <= MOST_CHOICES:
            rows = operands[0].choices
            for bit in map(np.uint64, free):
                rows = np.concatenate([rows & ~bit, rows | bit])
            operands, exact = [operands[0]._replace(choices=rows), *operands[1:]], [WHOLE]
    n_exact = _exact_bits(instruction, min(exact))
    choices = _for_all_choices(instruction, operands) if n_exact > 0 else None
    if choices is None:
        return values.unknown(names)
    return values.one_of(choices, WHOLE if n_exact >= 8 * choices.itemsize else n_exact, names)


def _needed_bits(instruction: Instruction) -> int | None:
    """Of the first operand, if the instruction extracts a field of it."""
    match instruction.opcode, instruction.operands[2:]:
        case "and", (Immediate(value=mask),):
            return mask % (1 << instruction.types[0].bits)
        case "bfe", (Immediate(value=start), Immediate(value=length)) if 0 <= start <= WHOLE - length <= WHOLE:
            return ((1 << length) - 1) << start
    return None


def _exact_bits(instruction: Instruction, exact: int) -> int:
    if exact == WHOLE or (instruction.opcode in _FROM_LOW_BITS and "hi" not in instruction.modifiers):
        return exact
    match instruction.opcode, instruction.operands[2:]:
        case "shl", (Immediate(value=distance),) if distance >= 0:
            return exact + distance
        case "shr", (Immediate(value=distance),) if distance >= 0:
            return exact - distance
    return 0


def _for_all_choices(instruction: Instruction, operands: Sequence[Value]) -> np.ndarray | None:
    """A row for each combination of the operands' rows, as unsigned numbers of the result's width."""
    counts, width = [len(it.choices) for it in operands], max(it.choices.shape[1] for it in operands)
    if math.prod(counts) > MOST_CHOICES:
        return None
    rows = np.indices(counts).reshape(len(counts), -1)

    def read(place: int, type_: Type) -> np.ndarray:
        return as_type(np.broadcast_to(operands[place].choices[rows[place]], (rows.shape[1], width)).ravel(), type_)

    if instruction.opcode in ("div", "rem") and not read(1, instruction.types[0]).all():
        return None
    if (found := compute(instruction, read)) is None:
        return None
    # A conversion to a narrow signed type fills a wider register with its sign.
    if instruction.opcode == "cvt" and instruction.types[0].bits < getattr(instruction.operands[0], "bits", 0):
        return None
    return found.view(f"u{found.itemsize}").reshape(-1, width)
