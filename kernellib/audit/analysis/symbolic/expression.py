"""Linear forms over atoms. Equal expressions are one object, so `is` compares them.

Values are mathematical integers, and a condition is an integer that is 0 or 1. Whatever depends on the thread alone
is one table with an entry for each thread, which makes the compiler's bit tricks on thread ids exact and free.
"""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

Op = Literal[
    "symbol", "size", "pointer", "table", "unknown", "load", "lookup", "sum", "bisection",
    "ge", "eq", "all", "select",
    "mul", "div", "mod", "min", "max", "pow2",
    "and", "or", "xor",
    "wrap", "cast", "pack",
]  # fmt: skip

# Bits of `uses`, which says what occurs anywhere inside an expression. Each symbol has a further bit of its own.
THREAD = 1
WRAP = 2
# A value of which only bounds are known, so that no counterexample may depend on it.
INVENTED = 4
# A bit pattern, not a quantity: the xor of two varying words, or several values packed into one.
SCRAMBLED = 8
# A product with a large odd constant that overflows its word, as in a multiplicative hash.
MULTIPLIED = 16
# A running sum or the end of a bisection, of which a proof needs the laws.
FUNCTION = 32
_FIRST_SYMBOL_BIT = 6

# More trailing zeros than any word has.
_ALIGNMENT_OF_ZERO = 256
_ORDER = operator.attrgetter("order")


class Atom:
    """A term that is not linear. Every value of it lies in `low..high` and has `zeros` trailing zero bits."""

    __slots__ = ("args", "data", "expr", "high", "low", "op", "order", "uses", "zeros")

    def __init__(self, op: Op, args: tuple[Expr, ...], data: Any, low: int, high: int, uses: int, zeros: int) -> None:
        self.op, self.args, self.data = op, args, data
        self.low, self.high, self.uses, self.zeros = low, high, uses, zeros
        # Arguments are older than the atom, so this is a topological order.
        self.order = len(_pool.atoms)
        self.expr = _intern(0, ((self, 1),))

    def __repr__(self) -> str:
        """Without the arguments: they are shared, so written out in full they can take more memory than there is."""
        return f"{self.op}{self.order}[{self.low}..{self.high}]"


Terms = tuple[tuple[Atom, int], ...]


class Expr:
    """`constant + sum(coefficient * atom)`, with at most one table among the atoms."""

    __slots__ = ("_complement", "constant", "high", "low", "terms", "uses")

    def __init__(self, constant: int, terms: Terms) -> None:
        low = high = constant
        uses = 0
        for atom, coefficient in terms:
            low += coefficient * (atom.low if coefficient > 0 else atom.high)
            high += coefficient * (atom.high if coefficient > 0 else atom.low)
            uses |= atom.uses
        self.constant, self.terms, self.low, self.high, self.uses = constant, terms, low, high, uses
        self._complement: Expr | None = None

    def __add__(self, other: Expr | int) -> Expr:
        if isinstance(other, int):
            return _intern(self.constant + other, self.terms)
        if not other.terms or not self.terms:
            return _intern(self.constant + other.constant, self.terms or other.terms)
        return linear(self.constant + other.constant, self.terms + other.terms)

    def __mul__(self, factor: int) -> Expr:
        if factor in (0, 1):
            return self if factor else ZERO
        return _intern(self.constant * factor, tuple([(atom, c * factor) for atom, c in self.terms]))

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Expr | int) -> Expr:
        if isinstance(other, int):
            return _intern(self.constant - other, self.terms)
        if not other.terms:
            return _intern(self.constant - other.constant, self.terms)
        negated = tuple([(atom, -c) for atom, c in other.terms])
        difference = self.constant - other.constant
        return linear(difference, self.terms + negated) if self.terms else _intern(difference, negated)

    def __rsub__(self, other: int) -> Expr:
        return _intern(other - self.constant, tuple([(atom, -c) for atom, c in self.terms]))

    @property
    def complement(self) -> Expr:
        """`1 - self`, which is kept, since every conjunction asks for that of each of its parts."""
        if self._complement is None:
            self._complement = 1 - self
        return self._complement

    def __repr__(self) -> str:
        parts = [repr(atom) if c == 1 else f"{c}*{atom!r}" for atom, c in self.terms]
        return " + ".join(parts + [str(self.constant)] * (self.constant != 0 or not parts))

    @property
    def is_constant(self) -> bool:
        return not self.terms

    @property
    def is_per_thread(self) -> bool:
        """True for a constant or a table."""
        return not self.terms or (len(self.terms) == 1 and self.terms[0][0].op == "table")

    @property
    def atom(self) -> Atom | None:
        """The atom, if the expression is exactly one."""
        if len(self.terms) == 1 and self.terms[0][0].expr is self:
            return self.terms[0][0]
        return None

    @property
    def zeros(self) -> int:
        """Trailing zero bits that every value has."""
        return min([trailing_zeros(self.constant), *(trailing_zeros(c) + atom.zeros for atom, c in self.terms)])

    def within(self, low: int, high: int) -> bool:
        return low <= self.low and self.high <= high

    def coefficient(self, atom: Atom) -> int:
        return next((c for candidate, c in self.terms if candidate is atom), 0)

    def split(self, belongs: Callable[[Atom, int], bool]) -> tuple[Expr, Expr]:
        """The chosen terms, and the rest with the constant."""
        chosen = tuple([term for term in self.terms if belongs(*term)])
        if not chosen:
            return ZERO, self
        rest = tuple([term for term in self.terms if term not in chosen])
        return _intern(0, chosen), _intern(self.constant, rest)

    def thread_values(self, n_threads: int) -> list[int]:
        """Each thread's value of a constant or a table."""
        if not self.terms:
            return [self.constant] * n_threads
        ((atom, coefficient),) = self.terms
        return [self.constant + coefficient * value for value in atom.data]


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.exprs: dict[tuple[int, Terms], Expr] = {}
        self.atoms: dict[Hashable, Atom] = {}
        self.memo: dict[Hashable, Any] = {}
        self.n_symbols = 0


_pool = _Pool()


def _intern(constant: int, terms: Terms) -> Expr:
    key = (constant, terms)
    expr = _pool.exprs.get(key)
    if expr is None:
        expr = _pool.exprs[key] = Expr(constant, terms)
    return expr


ZERO = FALSE = _intern(0, ())
ONE = TRUE = _intern(1, ())


@contextmanager
def expression_pool() -> Iterator[None]:
    """Expressions live until this exits, and must not be mixed with those of another pool."""
    with _pool.lock:
        try:
            yield
        finally:
            _pool.exprs = {(0, ()): ZERO, (1, ()): ONE}
            _pool.atoms, _pool.memo, _pool.n_symbols = {}, {}, 0


def remembered(key: Hashable, compute: Callable[[], Any]) -> Any:
    """A cache that lasts as long as the expressions in its keys."""
    if key not in _pool.memo:
        _pool.memo[key] = compute()
    return _pool.memo[key]


def trailing_zeros(value: int) -> int:
    return (value & -value).bit_length() - 1 if value else _ALIGNMENT_OF_ZERO


def constant(value: int) -> Expr:
    return _intern(value, ())


def linear(constant: int, terms: Iterable[tuple[Atom, int]]) -> Expr:
    sums: dict[Atom, int] = {}
    for atom, coefficient in terms:
        sums[atom] = sums.get(atom, 0) + coefficient
    if len(sums) == 1:
        return _intern(constant, tuple(sums.items()) if any(sums.values()) else ())
    tables = tuple([(atom, c) for atom, c in sums.items() if c and atom.op == "table"])
    if len(tables) > 1:
        merged = remembered(tables, lambda: _sum_of_tables(tables))
        for atom, _ in tables:
            del sums[atom]
        sums.update(merged.terms)
    return _intern(constant, tuple(sorted([term for term in sums.items() if term[1]], key=_age)))


def _age(term: tuple[Atom, int]) -> int:
    return term[0].order


def _sum_of_tables(tables: Terms) -> Expr:
    total = [0] * len(tables[0][0].data)
    for atom, coefficient in tables:
        total = [partial + coefficient * value for partial, value in zip(total, atom.data, strict=True)]
    return table(total)


def make(
    op: Op, args: tuple[Expr, ...], low: int, high: int, data: Hashable = None, uses: int = 0, zeros: int = 0
) -> Expr:
    """The atom as it stands. The functions named after each operation simplify first."""
    key = (op, args, data, low, high)
    atom = _pool.atoms.get(key)
    if atom is None:
        for argument in args:
            uses |= argument.uses
        atom = _pool.atoms[key] = Atom(op, args, data, low, high, uses, zeros)
    return atom.expr


def symbol(name: str, low: int, high: int) -> Atom:
    """A new variable that takes every value in `low..high`."""
    bit = 1 << (_FIRST_SYMBOL_BIT + _pool.n_symbols)
    _pool.n_symbols += 1
    return make("symbol", (), low, high, f"{name}#{_pool.n_symbols}", bit).terms[0][0]


def unknown(origin: Hashable, instance: tuple[Expr, ...], low: int, high: int) -> Expr:
    """Some value in `low..high`. `instance` tells apart the threads and iterations in which `origin` yields it."""
    return constant(low) if low == high else make("unknown", instance, low, high, origin, INVENTED)


def table(values: Sequence[int]) -> Expr:
    """Stored with a first entry of 0 and no common factor, so that `a * table + b` shares the atom."""
    first = values[0]
    steps = [value - first for value in values]
    factor = math.gcd(*steps)
    if factor == 0:
        return constant(first)
    if next(filter(None, steps)) < 0:
        factor = -factor
    data = tuple(steps if factor == 1 else [step // factor for step in steps])
    return make("table", (), min(data), max(data), data, THREAD) * factor + first


def per_thread(function: Callable[..., int], *args: Expr) -> Expr:
    """Apply `function` to constants and tables. It must be a named function, since it is part of a cache key."""
    n_threads = max([len(arg.terms[0][0].data) for arg in args if arg.terms], default=0)
    if n_threads == 0:
        return constant(int(function(*[arg.constant for arg in args])))
    columns = (arg.thread_values(n_threads) for arg in args)
    return remembered((function, args), lambda: table(list(map(int, map(function, *columns)))))


def without_pointers(expr: Expr) -> Expr:
    """Put each pointer's address in its place, for an operation whose result points into no tensor."""
    if "pointer" not in [atom.op for atom, _ in expr.terms]:
        return expr
    pointers, rest = expr.split(lambda atom, _: atom.op == "pointer")
    return rest + pointers.low


def atoms_in(exprs: Iterable[Expr], enter: Callable[[Atom], bool] = lambda _: True) -> list[Atom]:
    """Every atom, arguments first. The arguments of an atom are visited only if `enter` says so."""
    found: set[Atom] = set()
    pending = list(exprs)
    while pending:
        for atom, _ in pending.pop().terms:
            if atom not in found:
                found.add(atom)
                if enter(atom):
                    pending += atom.args
    return sorted(found, key=_ORDER)
