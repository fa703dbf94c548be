"""A parsed PTX module."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache

from kernellib.audit.model.records import SourceLine

_TYPE = re.compile(r"([bsu]|f|bf|tf)(8|16|32|64|128)(?:x([24]))?|pred|u?e\dm\d(?:x\d)?")
_SPACES = ("global", "shared", "local", "const", "param")
# Their first operand is a register that they read.
_WITHOUT_RESULT = frozenset({"bar", "barrier", "bra", "brx", "nanosleep", "pmevent", "stackrestore"})


class PtxError(ValueError):
    """The text is not well-formed PTX."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem if line is None else f"malformed PTX at line {line}: {problem}")


@dataclass(frozen=True, slots=True)
class Register:
    """`bits` is 0 for a register that is not declared, such as `%tid.x`."""

    name: str
    bits: int = 0
    negated: bool = False


@dataclass(frozen=True, slots=True)
class Immediate:
    """An integer, or the bits of a float."""

    value: int


@dataclass(frozen=True, slots=True)
class Name:
    """A label, parameter, variable or function."""

    name: str


@dataclass(frozen=True, slots=True)
class Group:
    """`{a, b}`, `(a, b)` or `a|b`."""

    items: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Address:
    base: Operand
    offset: int = 0


Operand = Register | Immediate | Name | Group | Address


@dataclass(frozen=True, slots=True)
class Type:
    """`kind` is "b", "s", "u", "f" or "pred". A packed type such as `s16x2` has 32 bits and 2 parts."""

    kind: str
    bits: int
    parts: int = 1


@dataclass(frozen=True, slots=True)
class Location:
    source: SourceLine
    inlined_at: tuple[SourceLine, ...] = ()
    # False where the compiler gave line 0, and `source` is only the last line that it did name.
    exact: bool = True


@dataclass(frozen=True, eq=False)
class Instruction:
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]
    guard: Register | None
    location: Location | None
    ptx_line: int
    # The rest follows from the fields above. Nearly every instruction is asked for all of it, so none is put off.
    types: tuple[Type, ...] = field(init=False, repr=False)
    # The state spaces named, destination first. `shared::cta` counts as `shared`.
    spaces: tuple[str, ...] = field(init=False, repr=False)
    has_result: bool = field(init=False, repr=False)
    writes: tuple[str, ...] = field(init=False, repr=False)
    # The registers among the source operands. The guard is not one of them.
    reads: tuple[str, ...] = field(init=False, repr=False)
    addresses: tuple[Address, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        operands, (types, spaces) = self.operands, _types_and_spaces(self.modifiers)
        has_result = bool(operands) and type(operands[0]) in (Register, Group)
        has_result = has_result and (self.opcode not in _WITHOUT_RESULT or "red" in self.modifiers)
        vars(self).update(
            types=types,
            spaces=spaces,
            has_result=has_result,
            writes=_registers_among(operands[:has_result]),
            reads=_registers_among(operands[has_result:]),
            addresses=tuple([it for it in operands if type(it) is Address]),
        )

    @property
    def mnemonic(self) -> str:
        return ".".join((self.opcode, *self.modifiers))

    def not_followed(self, what: str) -> list[Instruction]:
        """Instructions for this place that end the thread, and leave the launch unproved if a thread reaches them."""
        return [replace(self, opcode=opcode, modifiers=(), operands=(), guard=None) for opcode in (what, "exit")]

    @property
    def vector_length(self) -> int:
        return next((int(modifier[1:]) for modifier in self.modifiers if modifier in ("v2", "v4", "v8")), 1)


@lru_cache(maxsize=4096)
def _types_and_spaces(modifiers: tuple[str, ...]) -> tuple[tuple[Type, ...], tuple[str, ...]]:
    names = (modifier.partition("::")[0] for modifier in modifiers)
    return tuple(filter(None, map(parse_type, modifiers))), tuple(name for name in names if name in _SPACES)


@dataclass(frozen=True, slots=True)
class Variable:
    """`nbytes` is 0 for an array whose size the launch decides."""

    name: str
    space: str
    nbytes: int
    is_array: bool
    alignment: int = 1


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    is_entry: bool
    parameters: tuple[Variable, ...]
    instructions: tuple[Instruction, ...]
    # Each label's position in `instructions`.
    labels: dict[str, int]
    results: tuple[Variable, ...] = ()
    # The directives of the header, such as `.reqntid 128`, by name and with their numbers.
    directives: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def required(self, directive: str) -> tuple[int, int, int] | None:
        """The three sizes that `reqntid` or `reqnctapercluster` demands of a launch, if the kernel has it."""
        if directive not in self.directives:
            return None
        x, y, z = (*self.directives[directive], 1, 1, 1)[:3]
        return x, y, z


@dataclass(frozen=True, eq=False)
class Module:
    functions: dict[str, Function]
    variables: dict[str, Variable]
    unsupported_directives: tuple[str, ...] = ()

    def entry(self, name: str) -> Function:
        """The kernel of this name, or the only kernel, since compilers mangle names."""
        entries = [function for function in self.functions.values() if function.is_entry]
        matches = [function for function in entries if function.name == name] or entries
        if len(matches) != 1:
            found = ", ".join(function.name for function in entries) or "none"
            raise PtxError(f"the PTX has no kernel named {name} (kernels found: {found})")
        return matches[0]


def parse_type(modifier: str) -> Type | None:
    match = _TYPE.fullmatch(modifier)
    if match is None:
        return None
    if modifier == "pred":
        return Type("pred", 1)
    if match[1] is None:
        return Type("f", 16)
    parts = int(match[3] or 1)
    return Type(match[1] if match[1] in ("b", "s", "u") else "f", int(match[2]) * parts, parts)


def registers_in(operand: Operand) -> tuple[str, ...]:
    return _registers_among((operand,))


def _registers_among(operands: tuple[Operand, ...]) -> tuple[str, ...]:
    names: list[str] = []
    for operand in operands:
        if type(operand) is Register:
            names.append(operand.name)
        elif type(operand) is Address:
            names += _registers_among((operand.base,))
        elif type(operand) is Group:
            names += _registers_among(operand.items)
    return tuple(names)
