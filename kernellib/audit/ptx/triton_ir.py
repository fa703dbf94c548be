"""Reads from Triton's IR (TTIR) what PTX has lost: which masks the author wrote, and where a narrow type drops bits.

`x.to(tl.uint8)` and `x & 255` compile to the same PTX. The compiler gives that instruction the line of the operation or
of a later use, so each line gets the narrowings and masks that its values come from.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import PurePath
from typing import Literal

from kernellib.audit.model.records import SourceLine
from kernellib.audit.ptx.syntax import Location

_OPERATION = re.compile(r"\s*(?:(%[^=(]*?) = )?\"?(\w+\.[\w.]+)(.*?)(?: loc\((#loc\d*)\))?$")
_VALUE = re.compile(r"%[\w$.-]+")
_SYMBOL = re.compile(r'@(?:"[^"]*"|[\w$.-]+)')
_INTEGER_TYPE = re.compile(r"(?<=[ x<])i(\d+)\b")
_LOCATION = re.compile(r"^(#loc\d*) = loc\((.*)\)$", re.MULTILINE)
_END_OF_REGION = re.compile(r"^ *}.* loc\((#loc\d*)\)$", re.MULTILINE)
_CONSTANT = re.compile(r" (?:dense<)?(-?\d+)>? :")
_ARITHMETIC = ("arith.addi", "arith.subi", "arith.muli", "arith.shli")
_ACCESSES = ("tt.load", "tt.store", "tt.atomic_rmw")
_RESHAPES = ("tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans", "ttg.convert_layout")


@dataclass(frozen=True)
class Cause:
    """Why only the low `bits` bits of a value are kept."""

    kind: Literal["cast", "arithmetic", "mask"]
    bits: int
    source: SourceLine | None
    # Whether those bits are then read as a signed number.
    signed: bool = False


@dataclass(frozen=True)
class Causes:
    # Compilers split a path into folder and name in different ways, so a line is known by its file's name.
    by_line: Mapping[tuple[str, int], set[Cause]]
    # Those that reach the address or the mask of some access.
    of_accesses: frozenset[Cause]
    # The first lines of loops, branches and functions.
    headers: frozenset[tuple[str, int]]

    def at(self, source: SourceLine) -> set[Cause]:
        return self.by_line.get(_key(source), set())

    def of_instruction(self, location: Location) -> set[Cause]:
        """One that is moved out of a loop gets no line or the loop's, so it may be any narrowing or mask."""
        was_moved = not location.exact or _key(location.source) in self.headers
        others = {it for it in self.of_accesses if it.bits <= 16} if was_moved and self.narrowings else set()
        return self.at(location.source) | others

    @property
    def narrowings(self) -> set[Cause]:
        """The casts and the arithmetic in 8 or 16 bits that may change an address or a mask."""
        return {it for it in self.of_accesses if it.kind != "mask" and it.bits in (8, 16)}

    def narrows_to(self, bits: int) -> bool:
        return any(it.kind != "mask" and it.bits == bits for causes in self.by_line.values() for it in causes)


@dataclass(frozen=True)
class _Operation:
    name: str
    results: list[str]
    operands: list[str]
    text: str
    # The widths of the integer types that it names. The result's comes last.
    widths: list[int]
    source: SourceLine | None


@lru_cache(maxsize=512)
def causes_in(ttir: str) -> Causes:
    operations = list(_operations(ttir))
    by_line: dict[tuple[str, int], set[Cause]] = defaultdict(set)
    carried: dict[str, set[Cause]] = defaultdict(set)
    of_accesses: set[Cause] = set()
    # The second round follows what a loop's body hands to its next iteration. Each function may need one more.
    for _ in range(2 + ttir.count("tt.func private")):
        largest: dict[str, int] = {}
        constants: dict[str, int] = {}
        for operation in operations:
            causes = _step(operation, carried, largest, constants)
            if operation.source is not None:
                by_line[_key(operation.source)] |= causes
            if operation.name in _ACCESSES:
                of_accesses |= causes
    locations = dict(_LOCATION.findall(ttir))
    ends = filter(None, (_source(name, locations) for name in _END_OF_REGION.findall(ttir)))
    return Causes(dict(by_line), frozenset(of_accesses), frozenset(map(_key, ends)))


@lru_cache(maxsize=4096)
def _key(source: SourceLine) -> tuple[str, int]:
    return PurePath(source.file).name, source.line


def _step(
    operation: _Operation, carried: dict[str, set[Cause]], largest: dict[str, int], constants: dict[str, int]
) -> set[Cause]:
    """Record what is known of the results, and return the causes that reach this operation's line."""
    name, operands, bits = operation.name, operation.operands, (operation.widths or [0])[-1]
    if name in ("tt.store", "tt.atomic_rmw"):
        operands = operands[:1] + operands[2:]
    causes = set().union(*(carried[operand] for operand in operands))
    number = next((constants[operand] for operand in reversed(operands) if operand in constants), None)
    bound = _upper_bound(operation, [largest.get(operand) for operand in operands], number)
    fits = bound is not None and bound < 1 << bits
    if not fits and (name == "arith.trunci" or name in _ARITHMETIC) and bits in (8, 16):
        causes = {it for it in causes if it.kind != "mask"}
        causes.add(Cause("cast" if name == "arith.trunci" else "arithmetic", bits, operation.source))
    elif not fits and name == "arith.trunci" and bits == 32:
        causes.add(Cause("cast", 32, operation.source))
    elif name == "arith.extui" and operation.widths[:1] == [32] and (bound is None or bound >> 32):
        causes.add(Cause("arithmetic", 32, operation.source))
    elif number is not None and number > 0 and bits > 1 and name in ("arith.andi", "arith.remui", "arith.remsi"):
        kept = (number if name == "arith.andi" else number - 1).bit_length()
        # A remainder by anything but a power of two depends on all the bits.
        drops_high_bits = name == "arith.andi" or number.bit_count() == 1
        causes = {it for it in causes if it.bits <= kept or not drops_high_bits}
        causes.add(Cause("mask", kept, operation.source))
    elif name == "arith.extsi" or (name == "arith.cmpi" and operation.text.startswith(" s")):
        causes = _read_as_signed(operation, causes, largest.get(operands[0], 0))
    for result in operation.results:
        # The names of a region's values come up again in later regions.
        largest.pop(result, None)
        constants.pop(result, None)
        if name == "yield":
            carried[result] = carried[result] | causes
        else:
            carried[result] = set() if name == "tt.load" or not (bits or "!tt.ptr" in operation.text) else causes
        if bound is not None and fits:
            largest[result] = bound
            if name == "arith.constant" or (name in _RESHAPES and number is not None):
                constants[result] = bound
    return causes


def _read_as_signed(operation: _Operation, causes: set[Cause], largest: int) -> set[Cause]:
    bits = (operation.widths or [0])[0]
    if bits in (8, 16) and largest >> (bits - 1):
        # It fitted as an unsigned number, so the operation that made it has left no cause.
        causes = causes | {Cause("arithmetic", bits, operation.source)}
    return {replace(it, signed=True) if it.bits == bits else it for it in causes}


def _upper_bound(operation: _Operation, bounds: list[int | None], number: int | None) -> int | None:
    """The largest value that the result has as an unsigned number, before any wrap. None if it is not known."""
    name, known = operation.name, [bound for bound in bounds if bound is not None]
    top = (1 << operation.widths[0]) - 1 if operation.widths else 0
    if name == "arith.constant":
        return int(found[1]) & top if top and (found := _CONSTANT.match(operation.text)) else None
    if name == "tt.make_range":
        return int(found[1]) - 1 if (found := re.search(r"end = (\d+)", operation.text)) else None
    if name in ("arith.andi", "arith.minui"):
        return min(known, default=None)
    if name == "arith.extui":
        return known[0] if known else top
    if len(bounds) == 2 and bounds[1] is not None:
        first = top if bounds[0] is None else bounds[0]
        if name == "arith.remui":
            return bounds[1]
        if name == "arith.shrui" or (name == "arith.shrsi" and first <= top // 2):
            return first >> min(number or 0, 64) if bounds[1] == number else first
    if not known or len(known) < len(bounds):
        return None
    if name in (*_RESHAPES, "arith.trunci") or (name == "arith.extsi" and known[0] <= top // 2):
        return known[0]
    if len(known) != 2:
        return None
    a, b = known
    either = (1 << max(a, b).bit_length()) - 1
    results = {"addi": a + b, "muli": a * b, "shli": a << min(b, 64), "ori": either, "xori": either}
    return results.get(name.removeprefix("arith."))


def _operations(ttir: str) -> Iterator[_Operation]:
    """In order. What is handed to a loop or a function, and what those hand back, become a `yield` for each value."""
    locations = dict(_LOCATION.findall(ttir))
    # For each open region, the names that receive each of the values that it yields.
    regions: list[list[list[str]]] = []
    function = ""
    for line in ttir.splitlines():
        closes, opens = line.lstrip().startswith("}"), line.rstrip().endswith("{")
        match = _OPERATION.match(line)
        if match is None:
            regions += [[]] * (opens and not closes)
            del regions[len(regions) - (closes and not opens) :]
            continue
        results, name, text = _VALUE.findall(match[1] or ""), match[2], match[3]
        operands, source = _VALUE.findall(text), _source(match[4], locations)
        variables = re.findall(r"(%[\w$.-]+) = (%[\w$.-]+)", text.partition("(")[2])
        for variable, start in variables:
            yield _Operation("yield", [variable], [start], "", [], None)
        if name in ("tt.func", "tt.call") and (symbol := _SYMBOL.search(text)):
            for place, value in enumerate(operands):
                argument = f"{symbol[0]} {place}"
                receiver, giver = (value, argument) if name == "tt.func" else (argument, value)
                yield _Operation("yield", [receiver], [giver], "", [], None)
            # A function's name stands for what it returns.
            function, operands = (symbol[0], []) if name == "tt.func" else (function, [*operands, symbol[0]])
        elif name == "tt.return":
            yield _Operation("yield", [function], operands, "", [], None)
        if name in ("scf.yield", "scf.condition") and regions:
            for names, value in zip(regions[-1], operands[name == "scf.condition" :], strict=False):
                yield _Operation("yield", names, [value], "", [], None)
        elif not (opens and name.startswith("scf.")):
            yield _Operation(name, results, operands, text, list(map(int, _INTEGER_TYPE.findall(text))), source)
        if opens:
            # A use of `%x#1` counts as a use of `%x`, so the results of one operation are not told apart.
            regions.append([[variable, *results] for variable, _ in variables] or [results] * len(text))


def _source(name: str | None, locations: Mapping[str, str]) -> SourceLine | None:
    """The innermost line: a name wraps another location, and a call site lists the callee first."""
    while name is not None and name in locations:
        if found := re.match(r'"(.*)":(\d+):\d+', locations[name]):
            return SourceLine(found[1], int(found[2]))
        name = found[0] if (found := re.search(r"#loc\d*", locations[name])) else None
    return None
