"""Tells the narrowings that a kernel's author wrote from masks, and from the narrowings that its compiler made.

PTX does not say which is which. A compiler writes a cast as a pair of shifts or as a mask. If it knows that a value is
small, it divides it in 8 or 16 bits, and leaves garbage in the bits that it will drop. Triton's IR settles most cases.
The rest are reported as assumptions.
"""

from collections.abc import Sequence

from kernellib.audit.analysis.execution.integers import view, with_remainders
from kernellib.audit.analysis.execution.results import Value
from kernellib.audit.analysis.execution.state import State
from kernellib.audit.analysis.symbolic import logic, words
from kernellib.audit.analysis.symbolic.arithmetic import divide, modulo
from kernellib.audit.analysis.symbolic.expression import WRAP, ZERO, Atom, Expr, atoms_in, trailing_zeros
from kernellib.audit.analysis.symbolic.rewrite import Arguments, Rewrite, rebuild
from kernellib.audit.analysis.symbolic.words import Word
from kernellib.audit.ptx.syntax import Instruction
from kernellib.audit.ptx.triton_ir import Cause

_NARROW_BITS = (8, 16, 32)
_LONGEST_SUM = 4
_LONGEST_DIVISION = 12
_MASK = "Only the low {0} bits are wanted here. A mask and a cast to uint{0} compile alike."
_BIT_TEST = "A pair of shifts tests one bit, so the bits that it drops are not wanted."
_DIVISION = "It is the compiler that narrowed this division to 16 bits or fewer, so its wraps are harmless."


def written_cast(state: State, instruction: Instruction, sources: list[Value]) -> Value | None:
    """The result, if the instruction is the end of a cast to a narrow type and back."""
    if instruction.opcode == "cvt" and len(instruction.modifiers) == len(instruction.types) == 2:
        return _written_mask(state, instruction, sources[0])
    if len(sources) < 2 or not all(it.expr.is_constant for it in sources[1:]) or words.packed(sources[0].expr):
        return None
    source, numbers, type_ = sources[0], [it.expr.constant for it in sources[1:]], instruction.types[-1]
    if instruction.opcode == "shr" and type_.kind == "s" and _is(source, "shl") and source.operands[1].expr.is_constant:
        # A scaling by a power of two that follows the cast shortens the right shift.
        inner, up = source.operands[0], source.operands[1].expr.constant
        if type_.bits - up in _NARROW_BITS and 0 <= up - numbers[0] <= type_.bits // 4 and not _divides(inner):
            narrowed = view(inner.expr, Word(type_.bits - up, signed=True))
            return Value(narrowed * (1 << (up - numbers[0])), instruction, (inner,))
        if numbers[0] == type_.bits - 1 and 0 < up < numbers[0] and type_.bits - up not in _NARROW_BITS:
            # `x & 8 ? y : 0` moves the bit to the top, and spreads it over a mask for y.
            words.assume(_BIT_TEST, source.expr, Word(type_.bits, signed=True))
            bit = modulo(divide(inner.expr, 1 << (numbers[0] - up)), 2)
            return Value(-logic.nonnegative(bit - 1), instruction, (inner,))
    if instruction.opcode == "and" and numbers[0] > 0:
        start, end = trailing_zeros(numbers[0]), numbers[0].bit_length()
        if numbers[0] == (1 << end) - (1 << start):
            return _kept_bits(state, instruction, source, start, end, 1 << start)
    if instruction.opcode == "bfe" and type_.kind == "u" and min(numbers) >= 0 and sum(numbers) <= type_.bits:
        return _kept_bits(state, instruction, source, numbers[0], sum(numbers), 1, shifts=True)
    return None


def _written_mask(state: State, instruction: Instruction, source: Value) -> Value | None:
    """The reverse case: a compiler writes the author's `x & 0xFFFF` as a conversion."""
    bits = instruction.types[0].bits
    kinds = {it.kind for it in _causes(state, instruction) if it.bits == bits}
    if kinds != {"mask"} or bits >= instruction.types[1].bits or instruction.types[0].kind != "u":
        return None
    return Value(words.cast(source.expr, Word(bits, signed=False)), instruction, (source,))


def _kept_bits(
    state: State, instruction: Instruction, source: Value, start: int, end: int, scale: int, *, shifts: bool = False
) -> Value | None:
    """Bits `start` to `end - 1` of the source times `scale`, if a narrow type is what drops the higher ones."""
    if _divides(source):
        if any(it.kind != "mask" and it.bits == end <= 16 for it in _causes(state, instruction)):
            words.assume(_DIVISION, source.expr, Word(end, signed=False))
        return None
    down = source.operands[1].expr if _is(source, "shr") and end not in _NARROW_BITS else ZERO
    if down.is_constant and down.constant and end + down.constant in _NARROW_BITS:
        # A right shift that follows the cast comes before the mask, and shortens it.
        source, start, end = source.operands[0], start + down.constant, end + down.constant
    for bits in reversed(_NARROW_BITS):
        # The narrow value starts at this bit, since the compiler may have scaled it first.
        low = end - bits
        if not 0 <= low <= start or (low > source.expr.zeros and not shifts) or bits >= instruction.types[-1].bits:
            continue
        value, word = divide(source.expr, 1 << low), Word(bits, signed=False)
        if _narrows(state, instruction, value, word, end - start, low):
            scaled = low and source.operands and source.operands[0].expr * (1 << low) is source.expr
            if end - start == 1 and any(it.signed and it.bits == bits for it in _causes(state, instruction)):
                # `x.to(tl.int8) < 0` compiles to a test of bit 7.
                result = logic.less(view(value, Word(bits, signed=True)), 0) * scale
            else:
                result = divide(view(value, word), 1 << (start - low)) * scale
            return Value(result, instruction, source.operands[:1] if scaled else (source,))
    return None


def _narrows(state: State, instruction: Instruction, value: Expr, word: Word, n_kept: int, low: int) -> bool:
    """Whether keeping the top `n_kept` bits of `word` is a narrowing. Where that cannot be known, it is assumed not."""
    causes, bits = _causes(state, instruction), word.bits
    narrow = any(it.kind != "mask" and it.bits == bits for it in causes)
    masked = any(it.kind == "mask" and it.bits in (bits, n_kept) for it in causes)
    if bits == 32 and not masked and instruction.opcode == "and":
        # Unsigned 32-bit indices are common in every language, and 32-bit masks are rare.
        return narrow or n_kept == 32 or (low == 0 and n_kept > 24)
    # Triton masks the thread's index to lay a small tensor out, on the line that makes the tensor.
    if narrow and not masked and value is not state.constants.thread:
        return True
    is_whole_word = n_kept + value.zeros >= bits and n_kept > bits // 2
    if narrow or (state.causes is None and is_whole_word and not value.is_per_thread):
        words.assume(_MASK.format(bits), value, word)
    return False


def _causes(state: State, instruction: Instruction) -> set[Cause]:
    return state.causes.of_instruction(instruction.location) if state.causes and instruction.location else set()


def note_examined(state: State, instruction: Instruction) -> None:
    """Record the narrowings of Triton's IR that this instruction has turned out to carry out."""
    # `prmt` mostly unpacks the bytes of a vector load, which says nothing of the narrowings on its line.
    if (widths := words.take_viewed_widths()) and instruction.opcode != "prmt":
        state.examined |= {(it.source, it.bits) for it in _causes(state, instruction) if it.bits in widths}


def folded_away(state: State) -> set[Cause]:
    """The narrowings of Triton's IR that no instruction could be recognised as."""
    narrowings = state.causes.narrowings if state.causes else set()
    return {it for it in narrowings if (it.source, it.bits) not in state.examined}


def without_compiler_wraps(state: State, result: Expr, instruction: Instruction, sources: list[Value]) -> Expr:
    """Excuse the 8- and 16-bit wraps that this instruction adds, if they are the compiler's own."""
    if not result.uses & WRAP:
        return result
    narrow = {it.bits for it in _causes(state, instruction) if it.kind != "mask"} - {32}
    divides = any(map(_divides, sources)) or (_is_narrow_unsigned_shift(instruction) and 16 not in narrow)
    never_narrows = state.causes is not None and not (state.causes.narrows_to(8) or state.causes.narrows_to(16))
    excuses_all = divides or (never_narrows and instruction.modifiers[-1] == "u16")
    # Bytes are loaded in pairs and passed between threads with zeros above them, and get their sign back later.
    extends_a_byte = instruction.modifiers[-1] == "s8" or instruction.opcode == "prmt"
    excuses_bytes = extends_a_byte and state.causes is not None and not state.causes.narrows_to(8)
    if not excuses_all and not excuses_bytes:
        return result
    inherited = set(atoms_in(source.expr for source in sources))

    def replace(atom: Atom, args: Arguments) -> Expr:
        if atom.op != "wrap" or atom.data.bits > 16:
            return rebuild(atom, args)
        if not excuses_all:
            is_byte = atom.data.bits == 8 and not _is_input(args[0])
            return words.cast(args[0], atom.data) if is_byte else rebuild(atom, args)
        if narrow or state.causes is None:
            words.assume(_DIVISION, args[0], atom.data)
        return words.cast(args[0], atom.data)

    return Rewrite(replace, lambda atom: bool(atom.uses & WRAP) and atom not in inherited)(result)


def _is_input(expr: Expr) -> bool:
    """Whether it is an argument or an element as it stands, which the compiler has not packed or extended."""
    return expr.is_constant or (expr.atom is not None and expr.atom.op in ("load", "lookup"))


def first_operand(instruction: Instruction, sources: list[Value]) -> Expr:
    """The operand, without the garbage that a compiler leaves in the top bits if this instruction drops them.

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
