"""Where exact integers meet machine words.

A register holds the exact result of its arithmetic, of which the machine keeps the low bits. Sums and products need
no more than that. An extension, comparison, division or right shift gives the bits a sign, and so *views* the value
as a word. If it may not fit, the view is a `wrap` atom, which has two readings: the machine's and the intended one.
A `cast` atom is the same reduction done on purpose, and has only the machine's reading.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kernellib.audit.analysis.symbolic.arithmetic import divide, modulo, multiply
from kernellib.audit.analysis.symbolic.expression import (
    MULTIPLIED,
    SCRAMBLED,
    WRAP,
    ZERO,
    Atom,
    Expr,
    atoms_in,
    constant,
    linear,
    make,
    remembered,
    trailing_zeros,
    without_pointers,
)
from kernellib.audit.analysis.symbolic.logic import between, select, two_valued

# The smallest multipliers in common hashes and generators are near 2^16 (65,599 in sdbm; 69,069 in VAX's).
_SMALLEST_HASH_MULTIPLIER = 1 << 16
HASHING = "This arithmetic mixes bits, as a hash or a sort key does, and any overflow in it is intended."


class Word(NamedTuple):
    bits: int
    signed: bool

    @property
    def low(self) -> int:
        return -1 << (self.bits - 1) if self.signed else 0

    @property
    def high(self) -> int:
        return self.low + (1 << self.bits) - 1

    @property
    def lowest_intended(self) -> int:
        """Compilers test `0 <= x < n` with one unsigned comparison, so a negative value read as unsigned is no wrap."""
        return -1 << (self.bits - 1)

    def reduce(self, value: int) -> int:
        return (value - self.low) % (1 << self.bits) + self.low

    def __str__(self) -> str:
        return f"{'int' if self.signed else 'uint'}{self.bits}"


class IntendedWrap(NamedTuple):
    """The wraps inside `expr` were taken to be intended. So was its own overflow of `word`, if there is one."""

    statement: str
    expr: Expr
    word: Word | None


def assume(statement: str, expr: Expr, word: Word | None = None) -> None:
    """Every guess at the author's intent is recorded here, so that the report can state it with its line."""
    if expr.uses & WRAP or (word is not None and not expr.within(word.lowest_intended, word.high)):
        remembered("intended wraps", list).append(IntendedWrap(statement, expr, word))


def take_intended_wraps() -> list[IntendedWrap]:
    """Those recorded since the last call."""
    recorded: list[IntendedWrap] = remembered("intended wraps", list)
    taken, recorded[:] = recorded[:], []
    return taken


def take_viewed_widths() -> set[int]:
    """The widths of the words in which a wrap was looked for since the last call."""
    recorded: set[int] = remembered("viewed widths", set)
    taken = set(recorded)
    recorded.clear()
    return taken


def cast(expr: Expr, word: Word) -> Expr:
    """The value that the machine reads, where any difference is meant."""
    expr = _unpacked(expr, word, exact=False)
    if expr.within(word.low, word.high):
        return expr
    expr = without_pointers(expr)
    period = (expr.low - word.low) >> word.bits
    if expr.is_per_thread or two_valued(expr) or period == (expr.high - word.low) >> word.bits:
        return modulo(expr - word.low, 1 << word.bits) + word.low
    if (atom := expr.atom) is not None and atom.op == "cast" and atom.data.bits >= word.bits:
        return cast(atom.args[0], word)
    return make("cast", (expr,), word.low, word.high, word, _marks(expr), min(expr.zeros, word.bits))


def wrap(expr: Expr, word: Word) -> Expr:
    """The value that the machine reads, where a difference would be an overflow."""
    remembered("viewed widths", set).add(word.bits)
    expr = _unpacked(expr, word, exact=True)
    if expr.within(word.low, word.high):
        return expr
    if (truncated := without_extensions(expr, word.bits)) is not expr:
        return wrap(truncated, word)
    if (restored := _with_whole_quotients(expr, word.bits)) is not expr:
        return wrap(restored, word)
    if (atom := expr.atom) is not None and atom.op == "cast" and atom.data.bits >= word.bits:
        return cast(expr, word)
    for atom, coefficient in expr.terms:
        if (shifted := _with_sign_shifted_in(atom, coefficient, word)) is not None:
            return wrap(expr + (shifted - atom.expr) * coefficient, word)
    if expr.within(word.lowest_intended, word.high):
        return cast(expr, word)
    if _is_bit_pattern(expr, word):
        assume(HASHING, expr, word)
        return cast(expr, word)
    return unresolved_wrap(expr, word)


def without_extensions(expr: Expr, bits: int) -> Expr:
    """A value with the same low bits. Compilers extend a negative number with zeros if they will cut it down again."""
    for atom, coefficient in expr.terms:
        inner = atom.expr
        if atom.op in ("cast", "wrap") and atom.data.bits >= bits:
            if atom.op == "wrap" or atom.args[0].within(atom.data.lowest_intended, atom.data.high):
                inner = without_extensions(atom.args[0], bits)
        elif atom.op == "mul":
            factors = tuple(without_extensions(factor, bits) for factor in atom.args)
            inner = inner if factors == atom.args else multiply(*factors)
        if inner is not atom.expr:
            expr += (inner - atom.expr) * coefficient
    return expr


def _with_whole_quotients(expr: Expr, bits: int) -> Expr:
    """A value with the same low bits.

    For `(x % 2**k) << m`, compilers subtract from x only those of its upper bits that the shift does not push out.
    """
    for atom, coefficient in expr.terms:
        if atom.op == "mod" and atom.args[1].is_constant and coefficient * atom.args[1].constant == -1 << bits:
            expr += (atom.args[0] - atom.expr) * coefficient
            # The remainder had dropped these from the quotient, and they cancel those that are left in x.
            expr = expr.split(lambda term, c: trailing_zeros(c) + term.zeros >= bits)[1]
        elif atom.op == "select":
            choices = tuple(it * coefficient for it in atom.args[1:])
            if (restored := tuple(_with_whole_quotients(it, bits) for it in choices)) != choices:
                expr += select(atom.args[0], *restored) - atom.expr * coefficient
    return expr


def _with_sign_shifted_in(atom: Atom, coefficient: int, word: Word) -> Expr | None:
    """Compilers shift a negative number as unsigned if the bits that this gets wrong are dropped later."""
    if atom.op != "div" or not atom.args[1].is_constant:
        return None
    dividend, divisor = atom.args[0], atom.args[1].constant
    for inner, c in dividend.terms:
        if inner.op in ("cast", "wrap") and not inner.data.signed and inner.args[0].low < 0:
            error, inexact = divmod(c << inner.data.bits, divisor)
            fits = inner.op == "wrap" or inner.args[0].within(inner.data.lowest_intended, inner.data.high)
            if fits and not inexact and error * coefficient % (1 << word.bits) == 0:
                return divide(dividend + (inner.args[0] - inner.expr) * c, divisor)
    return None


def unresolved_wrap(expr: Expr, word: Word) -> Expr:
    """The atom itself, which stays even if its value is known."""
    # The bounds hold under both readings, so that no simplification hides a difference between them.
    low, high = min(word.low, expr.low), max(word.high, expr.high)
    return make("wrap", (expr,), low, high, word, WRAP | _marks(expr), min(expr.zeros, word.bits))


def intended_reading(expr: Expr, word: Word) -> Expr:
    if word.signed:
        return expr
    if expr.high <= word.high and expr.low >= word.lowest_intended:
        return cast(expr, word)
    return expr + between(expr, word.lowest_intended, -1) * (1 << word.bits)


def note_literal(value: int) -> None:
    """A hash's multiplier is written in the code. A stride that arrives as an argument is never taken for one."""
    odd_part = abs(value) >> trailing_zeros(value)
    if odd_part >= _SMALLEST_HASH_MULTIPLIER:
        remembered("multipliers", set).add(odd_part)


def has_hash_multiplier(expr: Expr) -> bool:
    return any(c % multiplier == 0 for multiplier in remembered("multipliers", set) for _, c in expr.terms)


def tested_for_divisibility(expr: Expr, word: Word) -> Expr | None:
    """The x of `x * k + c`, if the literal k is the inverse of a small odd number d, modulo the word.

    Compilers test `x % d == 0` in that way. The product wraps by design, so only x itself can overflow.
    """
    modulus = 1 << word.bits
    for multiplier in remembered("multipliers", set):
        inverse = pow(multiplier, -1, modulus)
        if min(inverse, modulus - inverse) < _SMALLEST_HASH_MULTIPLIER and all(
            c % multiplier == 0 for _, c in expr.terms
        ):
            return linear(0, [(atom, c // multiplier) for atom, c in expr.terms])
    return None


def multiplies_data(expr: Expr) -> bool:
    """Whether it has a large odd factor, or any odd factor on something that was loaded or has no closed form."""
    for atom, coefficient in expr.terms:
        odd_part = abs(coefficient) >> trailing_zeros(coefficient)
        is_data = any(inner.op in ("load", "lookup", "unknown") for inner in atoms_in([atom.expr]))
        if odd_part >= _SMALLEST_HASH_MULTIPLIER or (is_data and (odd_part > 1 or atom.op in ("mul", "unknown"))):
            return True
    return False


def is_loaded_word(expr: Expr) -> bool:
    """Whether the value is a loaded one, shifted right or not, or a choice among such values."""
    atom = expr.atom
    if atom is not None and (atom.op == "cast" or (atom.op == "div" and atom.args[1].is_constant)):
        return is_loaded_word(atom.args[0])
    if atom is not None and atom.op == "select":
        return all(choice.is_constant or is_loaded_word(choice) for choice in atom.args[1:]) and not two_valued(expr)
    return atom is not None and atom.op in ("load", "lookup")


def _marks(expr: Expr) -> int:
    return MULTIPLIED if has_hash_multiplier(expr) else 0


def _is_bit_pattern(expr: Expr, word: Word) -> bool:
    """A hash that has been reduced to a smaller range is a quantity again, and can overflow like any other."""
    return any(atom.uses & SCRAMBLED and atom.high - atom.low >= 1 << (word.bits - 1) for atom, _ in expr.terms)


def pack(parts: Sequence[Expr], part_bits: int) -> Expr:
    """Several values side by side in one register, lowest first."""
    if all(item is divide(parts[0], 1 << (i * part_bits)) for i, item in enumerate(parts) if i):
        return parts[0]
    if all(item.is_constant and item.within(-1 << (part_bits - 1), (1 << part_bits) - 1) for item in parts):
        return _concatenated(parts, part_bits, cast(parts[-1], Word(part_bits, True)))
    return make("pack", tuple(parts), 0, (1 << (part_bits * len(parts))) - 1, part_bits, SCRAMBLED)


def packed(expr: Expr) -> Atom | None:
    atom = expr.atom
    return atom if atom is not None and atom.op == "pack" else None


def field(expr: Expr, start: int, bits: int) -> Expr:
    """A value whose low `bits` bits are those of `expr` from bit `start` on. A packed part comes back whole."""
    atom = packed(expr)
    if atom is None:
        return divide(expr, 1 << start) if start else expr
    first, inner_start = divmod(start, atom.data)
    if inner_start + bits <= atom.data and first < len(atom.args):
        return field(atom.args[first], inner_start, bits)
    if inner_start == 0 and bits % atom.data == 0 and first + bits // atom.data <= len(atom.args):
        return pack(atom.args[first : first + bits // atom.data], atom.data)
    return divide(expr, 1 << start)


def select_word(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    """`select` that keeps packed parts apart."""
    atom = packed(chosen) or packed(otherwise)
    if atom is None or condition.is_constant:
        return select(condition, chosen, otherwise)
    starts = range(0, atom.data * len(atom.args), atom.data)
    parts = [select_word(condition, part(chosen, s, atom.data), part(otherwise, s, atom.data)) for s in starts]
    return pack(parts, atom.data)


def part(expr: Expr, start: int, bits: int) -> Expr:
    """One of the values in a register that is known to hold several."""
    if expr.is_constant:
        return constant(Word(bits, True).reduce(expr.constant >> start))
    return field(expr, start, bits) if packed(expr) else cast(field(expr, start, bits), Word(bits, True))


def _unpacked(expr: Expr, word: Word, *, exact: bool) -> Expr:
    """Turn the packed parts that a word covers into arithmetic."""
    atom = packed(expr)
    if atom is None:
        return expr
    if word.bits <= atom.data:
        return _unpacked(atom.args[0], word, exact=exact)
    count, spare_bits = divmod(word.bits, atom.data)
    if spare_bits or count > len(atom.args):
        return expr
    top = (wrap if exact else cast)(atom.args[count - 1], Word(atom.data, word.signed))
    return _concatenated(atom.args[:count], atom.data, top, exact=exact)


def _concatenated(parts: Sequence[Expr], part_bits: int, top: Expr, *, exact: bool = False) -> Expr:
    total = ZERO
    for i, item in enumerate(parts[:-1]):
        total += (wrap if exact else cast)(item, Word(part_bits, False)) * (1 << (i * part_bits))
    return total + top * (1 << ((len(parts) - 1) * part_bits))
