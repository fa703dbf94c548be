"""Short random runs of PTX integer instructions, and what the PTX ISA's pseudo-code says that they compute."""

import random

from tests.audit.analysis.launching import known, ptx_launch, tensor

_N_CASES = 60
_EDGES = [0, 1, -1, 2, 7, 31, 32, 33, 127, 128, 255, 256, -128, 2**15, 2**16 - 1, 2**31 - 1, -(2**31), 0x12345678]


def _read(value, type_):
    bits = int(type_[1:])
    value %= 1 << bits
    return value - (1 << bits) if type_[0] == "s" and value >> (bits - 1) else value


def _quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _bfe(a, position, length, type_):
    top, position, length = int(type_[1:]) - 1, position & 255, length & 255
    sign = a >> min(position + length - 1, top) & 1 if type_[0] == "s" and length else 0
    return sum((a >> (position + i) & 1 if i < length and position + i <= top else sign) << i for i in range(top + 1))


def _bfi(a, b, position, length):
    mask = ((1 << length) - 1) << position
    return b & ~mask | a << position & mask


def _prmt(a, b, selectors):
    result = 0
    for i in range(4):
        selector = selectors >> 4 * i & 15
        byte = (b << 32 | a) >> 8 * (selector & 7) & 255
        result |= (255 * (byte >> 7) if selector & 8 else byte) << 8 * i
    return result


def _lop3(a, b, c, table):
    return sum((table >> ((a >> i & 1) * 4 + (b >> i & 1) * 2 + (c >> i & 1)) & 1) << i for i in range(32))


def _dot_product(count, first_byte, a_sign, b_sign):
    def apply(a, b, c):
        bits = 32 // count
        pairs = [(a >> bits * i, b >> 8 * (first_byte + i)) for i in range(count)]
        return c + sum(_read(x, f"{a_sign}{bits}") * _read(y, f"{b_sign}8") for x, y in pairs)

    return apply


def _halves(operation, type_):
    def apply(a, b):
        return sum(operation(_read(a >> s, type_), _read(b >> s, type_)) % 2**16 << s for s in (0, 16))

    return apply


def _forms(rng):
    """Each is `(mnemonic, result bits, operands, function)`. An operand is a type, or a number to write as it is."""
    bits, sign = rng.choice([16, 32, 32, 64]), rng.choice("su")
    t, b, word = f"{sign}{bits}", f"b{bits}", f"{sign}{max(bits, 32)}"
    narrow, shift = f"{sign}{min(bits, 32)}", rng.choice(["u32", rng.randrange(bits + 2)])
    divisor = rng.choice([1, 3, 8, 24, 1000, *([-7] if sign == "s" else [])])
    position, length, byte = rng.randrange(16), rng.choice([0, 1, 4, 8, 16]), rng.randrange(256)
    selectors = rng.choice([0x5410, 0x7632, 0x8880, 0x9910, 0x7771, 0xBBB3, 0x0123, rng.randrange(2**16)])
    source, target = (f"{rng.choice('su')}{rng.choice(widths)}" for widths in ([8, 16, 32, 64], [16, 32, 64]))
    relation, holds = rng.choice(
        [("eq", int.__eq__), ("ne", int.__ne__), ("lt", int.__lt__), ("le", int.__le__), ("ge", int.__ge__)]
    )
    wide, signs = 2 * int(narrow[1:]), (sign, source[0])
    dotted = f"{sign}32.{source[0]}32"
    return [
        (f"add.{t}", bits, [t, t], int.__add__),
        (f"sub.{t}", bits, [t, t], int.__sub__),
        (f"mul.lo.{t}", bits, [t, t], int.__mul__),
        (f"mul.hi.{t}", bits, [t, t], lambda x, y: x * y >> bits),
        (f"mul.wide.{narrow}", wide, [narrow, narrow], int.__mul__),
        (f"mad.lo.{t}", bits, [t, t, t], lambda x, y, z: x * y + z),
        (f"mad.hi.{t}", bits, [t, t, t], lambda x, y, z: (x * y >> bits) + z),
        (f"mad.wide.{narrow}", wide, [narrow, narrow, f"s{wide}"], lambda x, y, z: x * y + z),
        (f"dp4a.{dotted}", 32, ["b32"] * 3, _dot_product(4, 0, *signs)),
        (f"dp2a.lo.{dotted}", 32, ["b32"] * 3, _dot_product(2, 0, *signs)),
        (f"dp2a.hi.{dotted}", 32, ["b32"] * 3, _dot_product(2, 2, *signs)),
        (f"div.{t}", bits, [t, divisor], _quotient),
        (f"rem.{t}", bits, [t, abs(divisor)], lambda x, y: x - y * _quotient(x, y)),
        (f"neg.s{bits}", bits, [t], int.__neg__),
        (f"abs.s{bits}", bits, [f"s{bits}"], abs),
        (f"min.{t}", bits, [t, t], min),
        (f"max.{t}", bits, [t, t], max),
        (f"and.{b}", bits, [b, b], int.__and__),
        (f"or.{b}", bits, [b, b], int.__or__),
        (f"xor.{b}", bits, [b, b], int.__xor__),
        (f"not.{b}", bits, [b], int.__invert__),
        (f"shl.{b}", bits, [b, shift], lambda x, n: x << min(n, bits)),
        (f"shr.{t}", bits, [t, shift], lambda x, n: x >> min(n, bits)),
        ("shf.l.wrap.b32", 32, ["b32", "b32", shift], lambda x, y, n: (y << 32 | x) << n % 32 >> 32),
        ("shf.r.clamp.b32", 32, ["b32", "b32", shift], lambda x, y, n: (y << 32 | x) >> min(n, 32)),
        (f"bfe.{word}", max(bits, 32), [word, position, length], lambda *args: _bfe(*args, word)),
        ("bfi.b32", 32, ["b32", "b32", position, length], _bfi),
        ("prmt.b32", 32, ["b32", "b32", selectors], _prmt),
        ("lop3.b32", 32, ["b32", "b32", "b32", byte], _lop3),
        (f"cvt.{target}.{source}", int(target[1:]), [source], int),
        ("cvt.sat.u16.s32", 16, ["s32"], lambda x: min(max(x, 0), 2**16 - 1)),
        (f"add.{sign}16x2", 32, ["b32", "b32"], _halves(int.__add__, f"{sign}16")),
        (f"max.{sign}16x2", 32, ["b32", "b32"], _halves(max, f"{sign}16")),
        (f"setp.{relation}.{t}", 1, [t, t], lambda x, y: int(holds(x, y))),
        ("mov.b32", 32, ["b16", "b16"], lambda x, y: y << 16 | x),
        ("mov.b64", 64, ["b32", "b32"], lambda x, y: y << 32 | x),
    ]


class _Program:
    """PTX lines, and beside each register the value that it has in each case."""

    def __init__(self, rng):
        self.rng, self.lines = rng, []
        self.registers = {16: [], 32: [], 64: []}

    def emit(self, template, bits, values):
        name = f"%v{len(self.lines)}"
        self.lines.append(f".reg .b{bits} {name}; {template.replace('RESULT', name)};")
        self.registers[bits].append((name, [value % 2**bits for value in values]))

    def _operand(self, operand, may_be_literal):
        if isinstance(operand, int):
            return str(operand), [operand] * _N_CASES
        bits = max(int(operand[1:]), 16)
        if may_be_literal and self.rng.random() < 0.4:
            literal = _read(self.rng.choice([*_EDGES, 0xFFF0, 2**32 - 1, self.rng.getrandbits(64)]), f"s{bits}")
            return str(literal), [_read(literal, operand)] * _N_CASES
        name, values = self.rng.choice(self.registers[bits][-2:])
        return name, [_read(value, operand) for value in values]

    def step(self):
        mnemonic, bits, operands, function = self.rng.choice(_forms(self.rng))
        takes_literals = "x2" not in mnemonic and not mnemonic.startswith("mov")
        texts, columns = zip(*(self._operand(o, takes_literals and i > 0) for i, o in enumerate(operands)), strict=True)
        values, sources = list(map(function, *columns)), ", ".join(texts)
        if bits == 1:
            self.emit(f"{mnemonic} %p, {sources}; selp.b32 RESULT, -1, 5, %p", 32, [-1 if v else 5 for v in values])
        else:
            self.emit(
                f"{mnemonic} RESULT, " + (f"{{{sources}}}" if mnemonic.startswith("mov") else sources), bits, values
            )


def instruction_launch(seed):
    """A launch that marks one byte for each byte of each result, and the offsets that it must mark."""
    rng = random.Random(seed)
    low, high = rng.choice([(-(2**31), 2**31), (-(2**31), 2**31), (0, 300), (-200, 200)])
    edges = [edge for edge in _EDGES if low <= edge < high]
    table = [rng.choice([rng.choice(edges), rng.randrange(low, high)]) for _ in range(_N_CASES + 4)]
    program, by_thread = _Program(rng), rng.random() < 0.3
    for i in range(2):
        x, y = table[i : i + _N_CASES], table[i + 2 : i + 2 + _N_CASES]
        program.emit(f"ld.global.b32 RESULT, [%row+{4 * i}]", 32, x)
        program.emit(f"cvt.u16.u32 RESULT, %v{3 * i}", 16, x)
        loaded = f"ld.global.b32 %t, [%row+{4 * i + 8}]"
        program.emit(f"{loaded}; mul.wide.s32 RESULT, %v{3 * i}, %t", 64, list(map(int.__mul__, x, y)))
    for _ in range(4):
        program.step()

    expected, marks, n_places = [], [], 0
    for bits, registers in program.registers.items():
        for name, values in registers[2:]:
            marks.append(f"cvt.u64.u{bits} %whole, {name};" if bits < 64 else f"mov.b64 %whole, {name};")
            for shift in range(0, bits, 8):
                start = n_places * _N_CASES * 256
                marks.append(
                    f"bfe.u64 %at, %whole, {shift}, 8; add.s64 %at, %at, %marks; st.global.u8 [%at+{start}], %t;"
                )
                expected += [start + case * 256 + (value >> shift & 255) for case, value in enumerate(values)]
                n_places += 1
    newline = "\n"
    ptx = f""".version 8.0
.target sm_90
.address_size 64
.visible .entry instructions(.param .u64 out, .param .u64 table) {{
.reg .pred %p; .reg .b32 %case, %t; .reg .b64 %row, %marks, %whole, %at;
mov.u32 %case, {"%tid.x" if by_thread else "%ctaid.x"};
ld.param.u64 %row, [table]; mad.wide.u32 %row, %case, 4, %row;
ld.param.u64 %marks, [out]; mad.wide.u32 %marks, %case, 256, %marks;
{newline.join(program.lines)}
mov.b32 %t, 1;
{newline.join(marks)}
ret;
}}"""
    shape = (1, _N_CASES) if by_thread else (_N_CASES, 1)
    return ptx_launch(ptx, *shape, out=tensor(4096, "int8"), table=known(table)), sorted(expected)
