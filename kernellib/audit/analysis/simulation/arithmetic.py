"""PTX's integer instructions on arrays, with one element for each thread."""

from collections.abc import Callable
from functools import cache

import numpy as np

from kernellib.audit.ptx.syntax import Instruction, Type

# Takes an operand's place among the sources, and the type to read it as.
Read = Callable[[int, Type], np.ndarray]
PREDICATE, U32, U64 = Type("pred", 1), Type("u", 32), Type("u", 64)

_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_PLAIN = {"add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum, **_LOGIC}
_UNARY: dict[str, np.ufunc] = {"neg": np.negative, "abs": np.abs, "not": np.invert}
_RELATIONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
_RELATIONS |= {"ge": np.greater_equal, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
# Each of these changes the result in a way that is not written out here.
_OTHER_FORMS = frozenset({"cc", "sat", "relu", "pack", "f4e", "b4e", "rc8", "ecl", "ecr", "rc16"})


@cache
def dtype_of(type_: Type) -> np.dtype:
    return np.dtype(bool if type_.bits == 1 else f"{'i' if type_.kind == 's' else 'u'}{type_.bits // 8}")


def as_type(values: np.ndarray, type_: Type) -> np.ndarray:
    dtype = dtype_of(type_)
    keeps_bits = values.dtype.itemsize == dtype.itemsize and type_.bits > 1
    return values.view(dtype) if keeps_bits else values.astype(dtype, copy=False)


def compute(instruction: Instruction, read: Read) -> np.ndarray | None:
    """The one result, or None if this form is not covered."""
    opcode, types = instruction.opcode, instruction.types
    if not types or not _OTHER_FORMS.isdisjoint(instruction.modifiers):
        return None
    if any(it.parts > 1 or it.bits > 64 or (it.kind == "f" and opcode != "mov") for it in types):
        return None
    if opcode in _PLAIN and len(instruction.operands) == 3:
        return _PLAIN[opcode](read(0, types[0]), read(1, types[0]))
    if opcode == "mov":
        return read(0, types[0])
    if opcode in _UNARY:
        return _UNARY[opcode](read(0, types[0]))
    return _RULES[opcode](instruction, types[0], read) if opcode in _RULES else None


def _product(instruction: Instruction, type_: Type, read: Read) -> np.ndarray:
    left, right, wide = read(0, type_), read(1, type_), Type(type_.kind, 2 * type_.bits)
    if "wide" in instruction.modifiers:
        product, type_ = as_type(left, wide) * as_type(right, wide), wide
    elif "hi" in instruction.modifiers:
        exact = object if type_.bits == 64 else dtype_of(wide)
        product = (left.astype(exact) * right.astype(exact) >> type_.bits).astype(dtype_of(type_))
    else:
        product = left * right
    return product + read(2, type_) if instruction.opcode == "mad" else product


def _quotient(instruction: Instruction, type_: Type, read: Read) -> np.ndarray:
    """The caller makes the result unknown where the divisor is 0."""
    left, right = read(0, type_), read(1, type_)
    right = right | (right == 0)
    remainder = np.fmod(left, right)
    return remainder if instruction.opcode == "rem" else (left - remainder) // right


def _shift(instruction: Instruction, type_: Type, read: Read) -> np.ndarray:
    """numpy, like PTX, shifts everything out if the distance is the width."""
    value, distance = read(0, type_), np.minimum(read(1, U32), type_.bits).astype(dtype_of(type_))
    return value << distance if instruction.opcode == "shl" else value >> distance


def _funnel_shift(instruction: Instruction, type_: Type, read: Read) -> np.ndarray:
    distance = as_type(read(2, U32) % 32 if "wrap" in instruction.modifiers else np.minimum(read(2, U32), 32), U64)
    both = _joined(read)
    return as_type(both << distance >> 32 if "l" in instruction.modifiers else both >> distance, U32)


def _joined(read: Read) -> np.ndarray:
    return as_type(read(1, U32), U64) << 32 | as_type(read(0, U32), U64)


def _field(first: np.ndarray, length: np.ndarray, type_: Type) -> tuple[np.ndarray, np.ndarray]:
    """Where a bit field starts, and ones for as much of it as the word holds."""
    first = np.minimum(first & 255, type_.bits)
    length = np.minimum(length & 255, type_.bits - first)
    return as_type(first, U64), ~(~np.zeros(1, np.uint64) << as_type(length, U64))


def _extract(instruction: Instruction, type_: Type, read: Read) -> np.ndarray:
    value, first, length = as_type(read(0, type_), U64), read(1, U32) & 255, read(2, U32) & 255
    start, ones = _field(first, length, type_)
    top = as_type(np.minimum(first + length - 1, type_.bits - 1), U64)
    is_negative = (value >> top & 1 == 1) & (length > 0) & (type_.kind == "s")
    return as_type(value >> start & ones | ~ones * is_negative, type_)


def _insert(instruction: Instruction, type_: Type, read: Read) -> np.ndarray:
    start, ones = _field(read(2, U32), read(3, U32), type_)
    return as_type(read(1, type_) & ~(ones << start) | (read(0, type_) & ones) << start, type_)


def _permute(instruction: Instruction, type_: Type, read: Read) -> np.ndarray:
    both, selectors, result = _joined(read), as_type(read(2, U32), U64), np.zeros(1, np.uint64)
    for place in range(4):
        selector = selectors >> 4 * place
        byte = both >> 8 * (selector & 7) & 255
        result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    return as_type(result, U32)


def _truth_table(instruction: Instruction, type_: Type, read: Read) -> np.ndarray | None:
    if len(instruction.operands) != 5:
        return None
    inputs, table, result = [read(place, U32) for place in range(3)], read(3, U32), np.zeros(1, np.uint32)
    for row in range(8):
        first, second, third = (it if row >> (2 - place) & 1 else ~it for place, it in enumerate(inputs))
        result = result | (first & second & third) * (table >> row & 1)
    return result


def _compare(instruction: Instruction, type_: Type, read: Read) -> np.ndarray | None:
    relation = next((it for it in instruction.modifiers if it in _RELATIONS), None)
    if relation is None:
        return None
    type_ = Type("u", type_.bits) if relation in ("lo", "ls", "hi", "hs") else type_
    holds = _RELATIONS[relation](read(0, type_), read(1, type_))
    combine = next((_LOGIC[it] for it in instruction.modifiers if it in _LOGIC), None)
    return holds if combine is None else combine(holds, read(2, PREDICATE))


def _count_bits(instruction: Instruction, type_: Type, read: Read) -> np.ndarray:
    value = read(0, type_)
    # The leading zeros are those that stay when each one is copied to all the places below it.
    for distance in (1, 2, 4, 8, 16, 32) if instruction.opcode == "clz" else ():
        value = value | value >> distance
    counted = np.ascontiguousarray(~value if instruction.opcode == "clz" else value)
    return np.unpackbits(counted.view(np.uint8)).reshape(len(value), -1).sum(axis=1, dtype=np.uint32)


_RULES: dict[str, Callable[[Instruction, Type, Read], np.ndarray | None]] = {
    **dict.fromkeys(("mul", "mad"), _product),
    **dict.fromkeys(("div", "rem"), _quotient),
    **dict.fromkeys(("shl", "shr"), _shift),
    **dict.fromkeys(("popc", "clz"), _count_bits),
    "shf": _funnel_shift,
    "bfe": _extract,
    "bfi": _insert,
    "prmt": _permute,
    "lop3": _truth_table,
    "setp": _compare,
    "cvt": lambda instruction, type_, read: as_type(read(0, instruction.types[-1]), type_),
}
