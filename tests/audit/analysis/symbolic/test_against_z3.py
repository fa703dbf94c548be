"""Random expressions, built twice: through the simplifier, and as they stand in z3, which must find no difference.

For a long campaign: python -m tests.audit.analysis.symbolic.test_against_z3 FIRST_SEED N_EXPRESSIONS
"""

import itertools
import operator
import random
import sys
from collections import Counter

import pytest
import z3

from kernellib.audit.analysis.proof import cases
from kernellib.audit.analysis.symbolic import arithmetic, logic, words
from kernellib.audit.analysis.symbolic.bitwise import bitwise
from kernellib.audit.analysis.symbolic.expression import constant, expression_pool, symbol, table
from kernellib.audit.analysis.symbolic.rewrite import machine

_N_THREADS = 4
_RANGES = [(0, 1), (0, 7), (1, 12), (-9, 9), (-128, 127), (0, 255), (5, 70_000), (0, 2**31 - 1), (-(2**31), 2**31 - 1)]
_NUMBERS = [0, 1, -1, 2, 3, -4, 6, 7, 16, 24, -64, 96, 255, 256, 2**15, 2**16, 2**31]
_MASKS = [1, 3, 12, 63, 0xF0, 0x55, -1, -2, -16, -61]
# z3 counts its own steps, so a slow machine gives the same answers.
_EFFORT = 50_000


def _bit(condition):
    return z3.If(condition, 1, 0)


def _bitwise(op, wide, narrow, bounds):
    """`narrow` lies within `bounds`, so all its bits from `width` on are its sign."""
    width = max(bounds.high, -bounds.low).bit_length()
    both = sum((z3.If(narrow / 2**i % 2 == 1, wide / 2**i % 2 * 2**i, 0) for i in range(width)), z3.IntVal(0))
    both += z3.If(narrow < 0, wide - wide % 2**width, 0)
    return {"and": both, "or": wide + narrow - both, "xor": wide + narrow - 2 * both}[op]


def _truncating_divide(a, b):
    return z3.If((a < 0) == (b < 0), z3.Abs(a) / z3.Abs(b), -(z3.Abs(a) / z3.Abs(b)))


def _reduced(value, word):
    return (value - word.low) % 2**word.bits + word.low


def _one_of(index, values):
    return sum(z3.If(index == place, value, 0) for place, value in values)


_ATOMS = {
    "ge": lambda x: _bit(x >= 0),
    "eq": lambda x: _bit(x == 0),
    "all": lambda *parts: _bit(z3.And([part == 1 for part in parts])),
    "select": lambda condition, a, b: z3.If(condition == 1, a, b),
    "mul": operator.mul,
    "div": operator.truediv,
    "mod": operator.mod,
    "min": lambda a, b: z3.If(a < b, a, b),
    "max": lambda a, b: z3.If(a < b, b, a),
}


class Generator:
    """Each method returns a pair: the simplifier's expression, and the z3 term for the same operations."""

    def __init__(self, seed):
        self.rng, self.thread = random.Random(seed), z3.Int("thread")
        self.domain, self.terms, self.made = [self.thread >= 0, self.thread < _N_THREADS], {}, []
        for name in "xyz":
            atom, term = symbol(name, *self.rng.choice(_RANGES)), z3.Int(name)
            self.domain += [atom.low <= term, term <= atom.high]
            self.terms[atom] = term
            self.made.append((atom.expr, term))
        values = self.rng.choice([[0, 1, 2, 3], [0, 8, 0, 8], [5, -3, 16, 1], [1, 1, 0, 1]])
        self.made.append((table(values), _one_of(self.thread, enumerate(values))))

    def literal(self, choices):
        value = self.rng.choice(choices)
        return constant(value), z3.IntVal(value)

    def small(self, low, high):
        """A value that varies within these bounds."""
        expr, term = self.number(1)
        return arithmetic.modulo(expr, high - low + 1) + low, term % (high - low + 1) + low

    def divisor(self):
        return self.small(1, 5) if self.rng.random() < 0.15 else self.literal([it for it in _NUMBERS if it > 0])

    def number(self, depth):
        """Earlier results are used again, since most rules look for the same term in two places."""
        if depth == 0 or self.rng.random() < 0.15:
            return self.rng.choice(self.made)
        self.made.append(self._operation(*self.number(depth - 1), depth - 1))
        return self.made[-1]

    def _operation(self, a, x, depth):
        rng = self.rng
        match rng.randrange(14):
            case 0 | 1 | 2:
                (b, y), factor, shift = self.number(depth), rng.choice([1, 1, -1, *_NUMBERS]), rng.choice(_NUMBERS)
                return a + b * factor + shift, x + y * factor + shift
            case 3:
                b, y = self.small(-2, 3) if rng.random() < 0.3 else self.literal(_NUMBERS)
                return arithmetic.multiply(a, b), x * y
            case 4:
                b, y = self.divisor()
                return arithmetic.divide(a, b), x / y
            case 5:
                b, y = self.divisor()
                return arithmetic.modulo(a, b), x % y
            case 6:
                (b, y), sign = self.divisor(), rng.choice([1, 1, -1])
                quotient = _truncating_divide(x, y * sign)
                if rng.random() < 0.5:
                    return arithmetic.truncating_divide(a, b * sign), quotient
                return arithmetic.truncating_remainder(a, b * sign), x - quotient * y * sign
            case 7:
                (b, y), op = (
                    self.number(depth) if rng.random() < 0.5 else self.literal(_NUMBERS),
                    rng.choice(["min", "max"]),
                )
                return (arithmetic.minimum if op == "min" else arithmetic.maximum)(a, b), _ATOMS[op](x, y)
            case 8 | 9:
                b, y = self.small(rng.choice([0, -3]), 6) if rng.random() < 0.3 else self.literal(_MASKS)
                op = rng.choice(["and", "or", "xor"])
                return bitwise(op, a, b), _bitwise(op, x, y, b)
            case 10:
                (c, holds), (b, y) = (
                    self.condition(depth),
                    self.number(depth) if rng.random() < 0.6 else self.literal(_NUMBERS),
                )
                return logic.select(c, a, b), z3.If(holds == 1, x, y)
            case 11:
                word = words.Word(rng.choice([8, 16, 32]), rng.random() < 0.5)
                return machine(rng.choice([words.cast, words.wrap])(a, word)), _reduced(x, word)
            case 12:
                # A division as compilers write it, and near misses of that.
                shift = rng.choice([16, 18, 32, 35])
                multiplier = 2**shift // rng.choice([3, 7, 10, 96]) + rng.choice([1, 1, 1, 0, 40])
                return arithmetic.divide(a * multiplier, 2**shift), x * multiplier / 2**shift
        return self.condition(depth)

    def condition(self, depth):
        if depth and self.rng.random() < 0.4:
            (a, x), (b, y) = self.condition(depth - 1), self.condition(depth - 1)
            if self.rng.random() < 0.6:
                return logic.all_of([a, b]), _bit(z3.And(x == 1, y == 1))
            return logic.any_of([a, b]), _bit(z3.Or(x == 1, y == 1))
        (a, x), (b, y) = self.number(depth), self.number(0) if self.rng.random() < 0.4 else self.literal(_NUMBERS)
        build, compare = self.rng.choice(
            [(logic.less, operator.lt), (logic.at_least, operator.ge), (logic.differs, operator.ne)]
        )
        return build(a, b), _bit(compare(x, y))

    def translate(self, expr):
        return sum((self._atom(atom) * factor for atom, factor in expr.terms), z3.IntVal(expr.constant))

    def _atom(self, atom):
        if atom not in self.terms:
            args = [self.translate(argument) for argument in atom.args]
            if atom.op == "table":
                self.terms[atom] = _one_of(self.thread, enumerate(atom.data))
            elif atom.op == "cast":
                self.terms[atom] = _reduced(args[0], atom.data)
            elif atom.op in ("and", "or", "xor"):
                narrow = min((0, 1), key=lambda side: max(atom.args[side].high, -atom.args[side].low))
                self.terms[atom] = _bitwise(atom.op, args[1 - narrow], args[narrow], atom.args[narrow])
            else:
                self.terms[atom] = _ATOMS[atom.op](*args)
        return self.terms[atom]


def check(seed):
    """Raises if z3 finds a difference. Returns whether it proved that there is none."""
    with expression_pool():
        generator = Generator(seed)
        if seed % 3:
            expr, term = generator.number(3)
            wrong = [term < expr.low, term > expr.high, term % 2 ** min(expr.zeros, 64) != 0]
        else:
            # The prover simplifies each part of a condition with the others, and then eliminates.
            parts = [generator.condition(2) for _ in range(3)]
            expr, term = logic.all_of(it for it, _ in parts), _bit(z3.And([it == 1 for _, it in parts]))
            wrong, expr = [term == 1] if cases.refute(expr, 20) else [], cases.simplify(expr)
        solver = z3.SimpleSolver()
        solver.set(rlimit=_EFFORT)
        solver.add(*generator.domain, z3.Or(generator.translate(expr) != term, *wrong))
        answer = solver.check()
        assert answer != z3.sat, f"seed {seed}: {expr} is not {term} at {solver.model()}, where {generator.domain}"
        return answer == z3.unsat


def test_simplifying_changes_no_value():
    assert sum(map(check, range(120))) > 95


def test_a_reciprocal_of_a_block_plus_a_lane_keeps_its_value():
    """Compilers compute `(block * size + lane) // divisor` in this way. A few reciprocals here are wrong on purpose."""
    rng, recovered = random.Random(0), 0
    for _ in range(200):
        size, divisor, shift = 2 ** rng.randrange(5, 14), rng.choice([3, 7, 1000, 14_336]), rng.randrange(50, 70)
        reciprocal, lanes = (
            2**shift // divisor + rng.choice([1, 1, 0, 2**20]),
            [0, size // 2, *rng.sample(range(size), 2)],
        )
        factors = [(reciprocal * each) >> 5 for each in (size, *lanes)]
        with expression_pool():
            generator, block = Generator(0), symbol("block", 0, rng.choice([5, 10**3, 10**6]))
            generator.terms[block] = term = z3.Int("block")
            quotient = arithmetic.divide(block.expr * factors[0] + table(factors[1:]), 2 ** (shift - 5))
            recovered += all(atom.args[1].constant <= divisor for atom, _ in quotient.terms if atom.op == "div")
            translated = generator.translate(quotient)
            for value, thread in itertools.product([0, 1, 3, divisor, block.high, rng.randrange(block.high)], range(4)):
                value = min(value, block.high)
                point = [(term, z3.IntVal(value)), (generator.thread, z3.IntVal(thread))]
                got = z3.simplify(z3.substitute(translated, *point)).as_long()
                assert got == (value * factors[0] + factors[1 + thread]) >> (shift - 5)
    assert recovered > 50


def test_a_wrong_rule_is_caught(monkeypatch):
    monkeypatch.setattr(arithmetic, "truncating_divide", lambda a, b: arithmetic.divide(a, arithmetic.absolute(b)))
    with pytest.raises(AssertionError, match="is not"):
        test_simplifying_changes_no_value()


if __name__ == "__main__":
    first_seed, count = map(int, sys.argv[1:])
    outcomes = Counter()
    for seed in range(first_seed, first_seed + count):
        try:
            outcomes["proved equal" if check(seed) else "too hard for z3"] += 1
        except AssertionError as error:
            outcomes["different"] += 1
            print(error, flush=True)
    print(dict(outcomes))
