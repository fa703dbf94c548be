"""The integer and predicate instructions of PTX, as functions of expressions."""

from collections.abc import Callable, Iterator

from kernellib.audit.analysis.symbolic import arithmetic, logic, words
from kernellib.audit.analysis.symbolic.arithmetic import divide, maximum, minimum, modulo, multiply
from kernellib.audit.analysis.symbolic.bitwise import BitOp, bitwise, mixes_words
from kernellib.audit.analysis.symbolic.expression import (
    MULTIPLIED,
    SCRAMBLED,
    WRAP,
    ZERO,
    Atom,
    Expr,
    constant,
    per_thread,
    trailing_zeros,
)
from kernellib.audit.analysis.symbolic.rewrite import machine
from kernellib.audit.analysis.symbolic.words import HASHING, Word, assume, cast, field, pack, packed
from kernellib.audit.ptx.syntax import Instruction

# A right shift by less than this is a division; by more, it may take the top bits of a hash.
_SHORTEST_HASH_SHIFT = 8
# The reciprocal that stands for a 32-bit division is at least this large.
_SMALLEST_RECIPROCAL = 1 << 27
_BITS = "This operation works on bits and not on a quantity, so its operand may overflow."


def word_of(instruction: Instruction) -> Word:
    """The type of the source operands."""
    type_ = instruction.types[-1]
    return Word(type_.bits // type_.parts, type_.kind == "s")


def view(expr: Expr, word: Word) -> Expr:
    """Read a register as a signed or an unsigned number."""
    if expr.uses & WRAP and not packed(expr) and machine(expr).within(word.low, word.high):
        return expr
    if word.bits == 64 and words.has_hash_multiplier(expr):
        assume(HASHING, expr, word)
        return cast(expr, word)
    return words.wrap(expr, word)


def _extended(expr: Expr, word: Word) -> Expr:
    """`view`, for an instruction that may fill in zeros above a negative number, to be dropped again later.

    Folded into a plain number, those zeros would look like an overflow at the place where they are dropped.
    """
    would_fold = expr.is_per_thread or logic.two_valued(expr) or expr.high < 0
    if not word.signed and would_fold and word.lowest_intended <= expr.low < 0:
        return words.unresolved_wrap(expr, word)
    return view(expr, word)


def _excused(expr: Expr) -> Expr:
    """The operand of a mask or a remainder. If it looks like a hash, its wraps are assumed to be intended."""
    return _as_hash(expr) if expr.uses & (MULTIPLIED | SCRAMBLED) else expr


def _as_hash(expr: Expr) -> Expr:
    assume(HASHING, expr)
    return machine(expr)


def _as_bits(expr: Expr, word: Word, statement: str = _BITS) -> Expr:
    """The bits of a register, whose overflow is assumed to be intended."""
    if not packed(expr) and not expr.is_per_thread:
        tested = words.tested_for_divisibility(expr, word)
        assume(statement, tested or expr, Word(word.bits, signed=False))
    return cast(machine(expr), word)


def _excused_dividend(expr: Expr) -> Expr:
    """Assume that `(loaded * k) % n` in unsigned integers is a hash. The same arithmetic on a position is not."""
    for atom, _ in expr.terms:
        if atom.op == "wrap" and not atom.data.signed and words.multiplies_data(atom.args[0]):
            return _as_hash(expr)
    return _excused(expr)


def as_number(expr: Expr, word: Word) -> Expr:
    return cast(expr, Word(word.bits, signed=True)) if packed(expr) else expr


def _zero_extended(register: Expr, field_: Expr, bits: int) -> Expr:
    """A field of a register. If it is one of the values packed there, then packing it was a narrowing."""
    atom = packed(register)
    if atom is not None and atom.data == bits and field_ in atom.args:
        return view(field_, Word(bits, signed=False))
    return modulo(_excused(field_), 1 << bits)


def _quotients(expr: Expr) -> Iterator[tuple[Atom, int, Expr, int]]:
    """Each term that is a quotient, its coefficient, and each way of reading it as `dividend / divisor`."""
    terms = [(atom, c) for atom, c in reversed(expr.terms) if atom.op == "div" and atom.args[1].is_constant]
    for atom, coefficient in terms:
        yield atom, coefficient, atom.args[0], atom.args[1].constant
        # (x / a) / b has been simplified to x / (a * b).
        for other, _ in terms:
            divisor, inexact = divmod(atom.args[1].constant, other.args[1].constant)
            if divisor > 1 and not inexact and divide(other.expr, divisor) is atom.expr:
                yield atom, coefficient, other.expr, divisor


def with_remainders(expr: Expr, word: Word) -> Expr:
    """Compilers write `x % d` as `x - d * (x / d)`, whose bounds say nothing until it is a remainder again."""
    for atom, coefficient, dividend, divisor in _quotients(expr):
        if coefficient % divisor:
            continue
        scale = coefficient // divisor
        rest = expr - atom.expr * coefficient
        congruent = dividend
        for inner, c in dividend.terms:
            if inner.op in ("wrap", "cast") and inner.data.bits >= word.bits and not rest.coefficient(inner):
                congruent += (inner.args[0] - inner.expr) * c
        candidate = rest + congruent * scale - modulo(dividend, divisor) * scale
        if candidate.high - candidate.low < expr.high - expr.low:
            hashed = _excused_dividend(dividend) is not dividend
            return with_remainders(machine(candidate) if hashed else candidate, word)
    return expr


def _add(instruction: Instruction, a: Expr, b: Expr) -> Expr:
    word = word_of(instruction)
    b = as_number(b, word)
    return with_remainders(as_number(a, word) + (b if instruction.opcode == "add" else -b), word)


def _mul(instruction: Instruction, a: Expr, b: Expr) -> Expr:
    word = word_of(instruction)
    if "wide" in instruction.modifiers:
        return multiply(_extended(a, word), view(b, word))
    if "hi" not in instruction.modifiers:
        return multiply(as_number(a, word), as_number(b, word))
    a, b = view(a, word), view(b, word)
    divides = b.is_constant and abs(b.constant) >= _SMALLEST_RECIPROCAL
    return divide(multiply(a, b) if divides else multiply(_excused(a), _excused(b)), 1 << word.bits)


def _mad(instruction: Instruction, a: Expr, b: Expr, c: Expr) -> Expr:
    word = word_of(instruction)
    result = Word(word.bits * (2 if "wide" in instruction.modifiers else 1), word.signed)
    return with_remainders(_mul(instruction, a, b) + as_number(c, result), result)


def _dot_product(instruction: Instruction, a: Expr, b: Expr, c: Expr) -> Expr:
    """`dp4a` and `dp2a`, which compilers also choose for a product of numbers that they know to be small."""

    def element(register: Expr, index: int, word: Word) -> Expr:
        bits = field(register, index * word.bits, word.bits)
        was_packed_whole = (atom := packed(register)) is not None and atom.data == word.bits
        return view(bits, word) if was_packed_whole else cast(bits, word)

    count = 4 if instruction.opcode == "dp4a" else 2
    a_type, b_type = instruction.types
    a_word, b_word = Word(32 // count, a_type.kind == "s"), Word(8, b_type.kind == "s")
    first_byte = 2 if "hi" in instruction.modifiers else 0
    products = (multiply(element(a, i, a_word), element(b, first_byte + i, b_word)) for i in range(count))
    word = Word(32, a_word.signed or b_word.signed)
    return with_remainders(sum(products, as_number(c, word)), word)


def _div(instruction: Instruction, a: Expr, b: Expr) -> Expr:
    word = word_of(instruction)
    return arithmetic.truncating_divide(view(a, word), view(b, word))


def _rem(instruction: Instruction, a: Expr, b: Expr) -> Expr:
    word = word_of(instruction)
    return arithmetic.truncating_remainder(_excused_dividend(view(a, word)), view(b, word))


def _extreme(instruction: Instruction, a: Expr, b: Expr) -> Expr:
    word = word_of(instruction)
    result = (minimum if instruction.opcode == "min" else maximum)(view(a, word), view(b, word))
    return maximum(result, ZERO) if "relu" in instruction.modifiers else result


def _logical(op: BitOp, a: Expr, b: Expr, word: Word) -> Expr:
    if word.bits == 1:
        if op == "xor":
            return logic.choose_condition(a, logic.negate(b), b)
        return logic.all_of([a, b]) if op == "and" else logic.any_of([a, b])
    if a.is_constant:
        a, b = b, a
    if op == "and" and b.is_constant and b.constant > 0:
        start, end = trailing_zeros(b.constant), b.constant.bit_length()
        if b.constant == (1 << end) - (1 << start) and packed(a):
            return _zero_extended(a, field(a, start, end - start), end - start) * (1 << start)
    atom = packed(a)
    if atom is not None and (b.is_constant or ((other := packed(b)) is not None and other.data == atom.data)):
        bits = atom.data
        pairs = [(words.part(a, start, bits), words.part(b, start, bits)) for start in range(0, word.bits, bits)]
        return pack([_logical(op, x, y, Word(bits, signed=False)) for x, y in pairs], bits)
    a, b = as_number(a, word), as_number(b, word)
    if op == "and":
        return bitwise(op, _excused(a), _excused(b))
    result = bitwise(op, a, b)
    if op == "xor" and result.uses & SCRAMBLED and mixes_words(a, b):
        unsigned = Word(word.bits, signed=False)
        if (a.uses | b.uses) & WRAP or not all(operand.within(0, unsigned.high) for operand in (a, b)):
            return bitwise(op, _as_bits(a, unsigned, HASHING), _as_bits(b, unsigned, HASHING))
    return result


def _bit_operation(op: BitOp) -> Callable[[Instruction, Expr, Expr], Expr]:
    return lambda instruction, a, b: _logical(op, a, b, word_of(instruction))


def _not(instruction: Instruction, a: Expr) -> Expr:
    word = word_of(instruction)
    return logic.negate(a) if word.bits == 1 else -1 - as_number(a, word)


def _shift_factor(amount: Expr, word: Word) -> Expr:
    """PTX clamps a shift at the width of the word."""
    return arithmetic.power_of_two(minimum(_as_bits(amount, Word(32, signed=False)), constant(word.bits)))


def _shl(instruction: Instruction, a: Expr, b: Expr) -> Expr:
    word = word_of(instruction)
    shifted = multiply(as_number(a, word), _shift_factor(b, word))
    if not a.is_constant or abs(a.constant) != 1:
        return shifted
    signed = Word(word.bits, signed=True)
    assume("`1 << n` builds a bit mask, so it may reach the sign bit or overflow.", shifted, signed)
    return cast(shifted, signed)


def _shr(instruction: Instruction, a: Expr, b: Expr) -> Expr:
    word = word_of(instruction)
    if not b.is_constant or not 0 < b.constant < word.bits:
        return divide(view(a, word), _shift_factor(b, word))
    shift = b.constant
    if (atom := packed(a)) is not None and shift % atom.data == 0 and atom.data * len(atom.args) == word.bits:
        return view(field(a, shift, word.bits - shift), Word(word.bits - shift, word.signed))
    if shift == word.bits - 1:
        signed = Word(word.bits, signed=True)
        # Unsigned, it may be asking for the top bit of a number that was never meant to be signed.
        is_number = (word.signed and a.zeros < shift) or machine(a).within(signed.low, signed.high)
        # After a left shift, it tests one bit, and nothing overflows.
        top = cast(machine(a), signed) if a.zeros >= shift else None
        sign = logic.less(view(a, signed) if is_number else top or _as_bits(a, signed), 0)
        return -sign if word.signed else sign
    if word.bits - shift < _SHORTEST_HASH_SHIFT and a.zeros >= shift:
        # A left shift and this one extract a bit field.
        if not a.is_per_thread:
            assume("These two shifts extract a bit field, so the left shift may overflow.", a, word)
        return divide(cast(a, word), 1 << shift)
    operand = _extended(a, word) if 2 * shift < word.bits else view(a, word)
    hashes = shift >= _SHORTEST_HASH_SHIFT and not word.signed
    return divide(_excused(operand) if hashes else operand, 1 << shift)


def _shf(instruction: Instruction, a: Expr, b: Expr, c: Expr) -> Expr:
    """The funnel shift. Its bits leave one word for the next on purpose, as in a rotation."""
    word = Word(32, signed=False)
    amount = _as_bits(c, word)
    amount = minimum(amount, constant(32)) if "clamp" in instruction.modifiers else modulo(amount, 32)
    down = arithmetic.power_of_two(32 - amount if "l" in instruction.modifiers else amount)
    return cast(divide(_as_bits(a, word) + _as_bits(b, word) * (1 << 32), down), Word(32, signed=True))


def _bfe(instruction: Instruction, a: Expr, b: Expr, c: Expr) -> Expr | None:
    word = word_of(instruction)
    if not c.is_constant or not 0 <= (position := modulo(b, 256)).high <= word.bits - c.constant % 256:
        return None
    length = c.constant % 256
    if length == 0:
        return ZERO
    if not position.is_constant:
        return cast(divide(_excused(as_number(a, word)), arithmetic.power_of_two(position)), Word(length, word.signed))
    bits = field(a, position.constant, length)
    if not word.signed:
        return _zero_extended(a, bits, length)
    narrows = length in (8, 16, 32) and (position is ZERO or packed(a))
    return view(bits, Word(length, signed=True)) if narrows else cast(_excused(bits), Word(length, signed=True))


def _bfi(instruction: Instruction, a: Expr, b: Expr, c: Expr, d: Expr) -> Expr | None:
    word = word_of(instruction)
    if not (c.is_constant and d.is_constant) or c.constant % 256 + d.constant % 256 > word.bits:
        return None
    start, length = c.constant % 256, d.constant % 256
    kept = bitwise("and", as_number(b, word), constant(~(((1 << length) - 1) << start)))
    return cast(kept + modulo(as_number(a, word), 1 << length) * (1 << start), Word(word.bits, signed=True))


def _prmt(instruction: Instruction, a: Expr, b: Expr, c: Expr) -> Expr | None:
    if not c.is_constant or len(instruction.modifiers) > 1:
        return None
    selectors = [(c.constant >> shift) & 15 for shift in (0, 4, 8, 12)]

    def part(selector: int, bits: int) -> Expr:
        source, start = (a, b)[selector >> 2 & 1], selector % 4 * 8
        piece = field(source, start, bits)
        whole = (atom := packed(source)) is not None and atom.data == bits
        return piece if whole or (start == 0 and not packed(source)) else cast(piece, Word(bits, signed=True))

    def sign(selector: int) -> Expr:
        return -logic.less(cast(part(selector, 8), Word(8, signed=True)), 0)

    first = selectors[0]
    if first < 8 and selectors[1:] == [first + 8] * 3:
        return view(part(first, 8), Word(8, signed=True))
    if first in (0, 2, 4, 6) and selectors[1:] == [first + 1, first + 9, first + 9]:
        return view(part(first, 16), Word(16, signed=True))
    if all(selectors[i] in (0, 2, 4, 6) and selectors[i + 1] == selectors[i] + 1 for i in (0, 2)):
        parts, bits = [part(selectors[0], 16), part(selectors[2], 16)], 16
    else:
        parts, bits = [sign(selector) if selector & 8 else part(selector, 8) for selector in selectors], 8
    if any(rest is not ZERO for rest in parts[1:]):
        return pack(parts, bits)
    return _zero_extended((a, b)[first >> 2 & 1], parts[0], bits)


def _lop3(instruction: Instruction, a: Expr, b: Expr, c: Expr, truth_table: Expr) -> Expr | None:
    if not truth_table.is_constant:
        return None
    operands = [_as_bits(operand, Word(32, signed=True)) for operand in (a, b, c)]
    result = ZERO
    for row in range(8):
        if truth_table.constant >> row & 1:
            x, y, z = (v if row >> (2 - i) & 1 else -1 - v for i, v in enumerate(operands))
            result = bitwise("or", result, bitwise("and", bitwise("and", x, y), z))
    return result


def _cvt(instruction: Instruction, a: Expr) -> Expr:
    target, source = Word(instruction.types[0].bits, instruction.types[0].kind == "s"), word_of(instruction)
    if "sat" in instruction.modifiers:
        return minimum(maximum(view(a, source), constant(target.low)), constant(target.high))
    if target.bits > source.bits:
        value = _extended(a, source)
    else:
        value = words.without_extensions(field(a, 0, target.bits), target.bits)
    # A result narrower than its register is extended to fill it.
    return view(value, target) if getattr(instruction.operands[0], "bits", 0) > target.bits else value


def _count(instruction: Instruction, a: Expr) -> Expr | None:
    word = word_of(instruction)
    bits = _as_bits(a, Word(word.bits, signed=False))
    if not bits.is_per_thread:
        return None
    return (
        per_thread(int.bit_count, bits)
        if instruction.opcode == "popc"
        else word.bits - per_thread(int.bit_length, bits)
    )


# For each opcode: the number of source operands, and the result, or None if this form is not modelled.
SEMANTICS: dict[str, tuple[int, Callable[..., Expr | None]]] = {
    "add": (2, _add),
    "sub": (2, _add),
    "mul": (2, _mul),
    "mad": (3, _mad),
    "dp2a": (3, _dot_product),
    "dp4a": (3, _dot_product),
    "div": (2, _div),
    "rem": (2, _rem),
    "neg": (1, lambda instruction, a: -as_number(a, word_of(instruction))),
    "abs": (1, lambda instruction, a: arithmetic.absolute(_excused(view(a, word_of(instruction))))),
    "min": (2, _extreme),
    "max": (2, _extreme),
    "and": (2, _bit_operation("and")),
    "or": (2, _bit_operation("or")),
    "xor": (2, _bit_operation("xor")),
    "not": (1, _not),
    "shl": (2, _shl),
    "shr": (2, _shr),
    "shf": (3, _shf),
    "bfe": (3, _bfe),
    "bfi": (4, _bfi),
    "prmt": (3, _prmt),
    "lop3": (4, _lop3),
    "cvt": (1, _cvt),
    "popc": (1, _count),
    "clz": (1, _count),
}
_MODELLED_MODIFIERS = frozenset({"lo", "hi", "wide", "relu", "l", "r", "clamp", "wrap"})


def compute(instruction: Instruction, operands: list[Expr]) -> Expr | None:
    """The result of an instruction in `SEMANTICS`, or None if it has a modifier that is not modelled."""
    allowed = ("sat",) if instruction.opcode == "cvt" else _MODELLED_MODIFIERS
    if sum(modifier in allowed for modifier in instruction.modifiers) + len(instruction.types) != len(
        instruction.modifiers
    ):
        return None
    _, semantics = SEMANTICS[instruction.opcode]
    parts, bits = instruction.types[-1].parts, word_of(instruction).bits
    if parts == 1:
        return semantics(instruction, *operands)
    results = [semantics(instruction, *(words.part(x, i * bits, bits) for x in operands)) for i in range(parts)]
    return None if None in results else pack([result for result in results if result is not None], bits)
