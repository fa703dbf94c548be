"""Tell the narrowings that a kernel's author wrote from those that its compiler made.

PTX has no trace of which is which. A compiler that knows a value to be small divides it in 8 or 16 bits, leaving
rubbish in the bits that it will drop; and it writes an author's cast as a pair of shifts or as a mask.
"""

import linecache
import re
from collections.abc import Sequence

from kernellib.audit.analysis.execution.integers import view, with_remainders
from kernellib.audit.analysis.execution.results import Value
from kernellib.audit.analysis.symbolic import words
from kernellib.audit.analysis.symbolic.arithmetic import divide
from kernellib.audit.analysis.symbolic.expression import WRAP, ZERO, Atom, Expr, atoms_in, trailing_zeros
from kernellib.audit.analysis.symbolic.rewrite import Arguments, Rewrite, rebuild
from kernellib.audit.analysis.symbolic.words import Word
from kernellib.audit.ptx.syntax import Instruction

# A narrow unsigned type by its name, or a cast to a type that is a parameter of the kernel.
_WRITTEN_CAST = re.compile(r"uint(8|16|32)|unsigned|\.to\(\s*(?!tl\.)[\w.]+\s*\)", re.I)
# Any remainder, and an `&` unless it plainly joins two comparisons.
_WRITTEN_MASK = re.compile(r"%|&(?!\s*\([^()]*[^<>][<>=]=?[^<>][^()]*\))")
# The mask that stands for a cast gets the line of the cast's first use, which is seldom further on than this.
_LINES_FROM_CAST_TO_USE = 4
_NARROW_BITS = (8, 16, 32)
_LONGEST_SUM = 4
_LONGEST_DIVISION = 12


def written_cast(instruction: Instruction, sources: list[Value]) -> Value | None:
    """The result, if the instruction is the end of a cast to a narrow type and back."""
    if len(sources) != 2 or not sources[1].expr.is_constant or words.packed(sources[0].expr):
        return None
    source, number, type_ = sources[0], sources[1].expr.constant, instruction.types[-1]
    if instruction.opcode == "shr" and type_.kind == "s" and _is(source, "shl") and source.operands[1].expr.is_constant:
        # A scaling by a power of two that follows the cast shortens the right shift.
        inner, up = source.operands[0], source.operands[1].expr.constant
        if type_.bits - up in _NARROW_BITS and 0 <= up - number <= type_.bits // 4 and not _divides(inner):
            narrowed = view(inner.expr, Word(type_.bits - up, signed=True))
            return Value(narrowed * (1 << (up - number)), instruction, (inner,))
    if instruction.opcode == "and" and number > 0:
        start = trailing_zeros(number)
        bits = number.bit_length() - start
        is_run = number == ((1 << bits) - 1) << start and start <= source.expr.zeros
        if is_run and bits in _NARROW_BITS and not _divides(source) and _source_casts(instruction):
            narrowed = view(divide(source.expr, 1 << start), Word(bits, signed=False))
            scaled = start and source.operands and source.operands[0].expr * (1 << start) is source.expr
            return Value(narrowed * (1 << start), instruction, source.operands[:1] if scaled else (source,))
    return None


def _source_casts(instruction: Instruction) -> bool:
    """`x.to(uint8)` and `x & 255` compile alike, so only the source text can say which it was."""
    if instruction.location is None:
        return False
    source = instruction.location.source
    for line in range(source.line, source.line - _LINES_FROM_CAST_TO_USE - 1, -1):
        text = linecache.getline(source.file, line)
        if _WRITTEN_MASK.search(text):
            return False
        if _WRITTEN_CAST.search(text):
            return True
    return False


def without_compiler_wraps(result: Expr, instruction: Instruction, sources: list[Value]) -> Expr:
    """Excuse the 8- and 16-bit wraps that this instruction adds, if it is part of a compiler's division."""
    if not result.uses & WRAP or not (_is_narrow_unsigned_shift(instruction) or any(map(_divides, sources))):
        return result
    inherited = set(atoms_in(source.expr for source in sources))

    def replace(atom: Atom, args: Arguments) -> Expr:
        return words.cast(args[0], atom.data) if atom.op == "wrap" and atom.data.bits <= 16 else rebuild(atom, args)

    return Rewrite(replace, lambda atom: bool(atom.uses & WRAP) and atom not in inherited)(result)


def first_operand(instruction: Instruction, sources: list[Value]) -> Expr:
    """The operand, without the rubbish that a compiler leaves in the top bits if this instruction drops them.

    `x % 64 * 16` becomes `(x - (x & 0xFFFFFC0)) * 16`, which looks like an overflow once x passes 2^28.
    """
    expr, width = sources[0].expr, instruction.types[-1].bits
    kept_bits = instruction.types[0].bits if instruction.opcode == "cvt" else width - _zeros_added(instruction, sources)
    if kept_bits >= width or "sat" in instruction.modifiers:
        return expr
    restored = expr + _dropped_from_masks(sources[0], kept_bits, _LONGEST_SUM)
    if restored is not expr:
        restored = with_remainders(restored, Word(width, signed=True))
    return restored if max(-restored.low, restored.high) < max(-expr.low, expr.high) else expr


def _zeros_added(instruction: Instruction, sources: Sequence[Value]) -> int:
    if len(sources) < 2 or not sources[1].expr.is_constant:
        return 0
    if instruction.opcode == "shl":
        return max(sources[1].expr.constant, 0)
    return sources[1].expr.zeros if instruction.opcode in ("mul", "mad") and "lo" in instruction.modifiers else 0


def _dropped_from_masks(value: Value, kept_bits: int, depth: int) -> Expr:
    """What the value would gain, a multiple of 2^kept_bits, if the masks in its sum still reached the top bit."""
    if _is(value, "and") and (mask := value.operands[1].expr).is_constant and not words.packed(value.operands[0].expr):
        step, end = 1 << min(mask.zeros, 64), mask.constant.bit_length()
        if step > 1 and end >= kept_bits and mask.constant == (1 << end) - step:
            return divide(value.operands[0].expr, step) * step - value.expr
    if depth and (_is(value, "add") or _is(value, "sub")):
        left, right = (_dropped_from_masks(operand, kept_bits, depth - 1) for operand in value.operands)
        return left - right if _is(value, "sub") else left + right
    return ZERO


def _is(value: Value, opcode: str) -> bool:
    return value.instruction is not None and value.instruction.opcode == opcode and len(value.operands) == 2


def _is_narrow_unsigned_shift(instruction: Instruction) -> bool:
    return instruction.mnemonic in ("shr.u16", "mul.hi.u16")


def _divides(value: Value, depth: int = 0) -> bool:
    """Whether the value comes, by narrow arithmetic alone, from a step of a division."""
    instruction = value.instruction
    if value.read is not None or depth == _LONGEST_DIVISION:
        return False
    if instruction is not None and instruction.types:
        if _is_narrow_unsigned_shift(instruction):
            return True
        if _is(value, "sub") and _is(value.operands[1], "and"):
            # x - (x & -64), where the mask has lost the bits that will be dropped.
            mask = value.operands[1].operands[1].expr
            if mask.is_constant and mask.constant.bit_length() in (8, 16):
                return True
        is_wide = instruction.types[-1].bits > 16 and not words.packed(value.expr)
        if is_wide and instruction.opcode not in ("cvt", "mov", "prmt"):
            return False
    return any(_divides(operand, depth + 1) for operand in value.operands)
