"""Finds that the blocks of a cluster agree on `blockIdx.x / size`, where the size is a power of two."""

from collections.abc import Sequence

from kernellib.audit.analysis.lockstep.values import Value, known
from kernellib.audit.ptx.syntax import Immediate, Instruction

_SIGN_BIT = 31


class BlockIndices:
    """Follows the values that differ between a cluster's threads in their low bits alone."""

    def __init__(self, indices: Sequence[Value], sizes: Sequence[int]) -> None:
        # For the names of such a value, how many bits may differ.
        self._n_bits = {
            it.names.tobytes(): bits for it, size in zip(indices, sizes, strict=True) if (bits := _log2(size))
        }
        self._indices = set(self._n_bits)

    def agreed(self, instruction: Instruction, operands: Sequence[Value], result: Value) -> Value:
        """The result, with one name for all the threads if the bits that differ are gone."""
        if not self._n_bits or not (before := self._n_bits.get(names := operands[0].names.tobytes())):
            return result
        # A signed division starts with the index's sign, and no grid has 2^31 blocks along an axis.
        if names in self._indices and instruction.opcode == "shr" and instruction.operands[2] == Immediate(_SIGN_BIT):
            return known([0])
        after = _bits_that_differ(instruction, operands, before)
        if after is None or max(before, after) >= min(it.bits for it in instruction.types):
            return result
        if after <= 0:
            return result._replace(names=result.names[:1])
        self._n_bits[result.names.tobytes()] = after
        return result


def _bits_that_differ(instruction: Instruction, operands: Sequence[Value], before: int) -> int | None:
    if any(it.kind == "f" for it in instruction.types) or not {"hi", "sat"}.isdisjoint(instruction.modifiers):
        return None
    if instruction.opcode == "cvt":
        return before
    if len(operands) != 2 or not operands[1].is_known().all() or operands[1].choices.shape[1] > 1:
        return None
    number = int(operands[1].choices[0, 0])
    match instruction.opcode, _log2(number):
        case "add", _ if number % (1 << before) == 0:
            return before
        case "shl", _:
            return before + number
        case "shr", _:
            return before - number
        case "and", _:
            return (number % (1 << before)).bit_length()
        case "mul", int(bits):
            return before + bits
        # A signed division rounds a negative number the other way.
        case "div", int(bits) if instruction.types[0].kind == "u":
            return before - bits
    return None


def _log2(number: int) -> int | None:
    return number.bit_length() - 1 if number.bit_count() == 1 else None
