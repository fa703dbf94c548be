"""Turn PTX text into a `Module`."""

import math
import re
from dataclasses import dataclass, field
from functools import cache, lru_cache

from kernellib.audit.model.records import SourceLine
from kernellib.audit.ptx.branch_tables import without_branch_tables
from kernellib.audit.ptx.operands import OperandReader
from kernellib.audit.ptx.syntax import (
    Function,
    Group,
    Immediate,
    Instruction,
    Location,
    Module,
    Name,
    Operand,
    PtxError,
    Register,
    Variable,
    parse_type,
)

_COMMENT_OR_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm.*?(?:// end inline asm|\Z)", re.DOTALL)
_LOC_LINE = re.compile(r"\.loc\s[^\n]*")
_FILE = re.compile(r'^\s*?\.file\s+(\d+)\s+"([^"\n]*)"(?:\s+"([^"\n]*)")?', re.MULTILINE)
_LOC = re.compile(r"\.loc\s+(\d+)\s+(\d+)\s+(\d+)(?:.*inlined_at\s+(\d+)\s+(\d+)\s+(\d+))?")
_STATEMENT = re.compile(
    r"""\s*(?:
        (?P<line>\.(?:loc|file|version|target|address_size)\b[^\n]*)
      | (?P<section>\.section\b[^{]*\{[^}]*\})
      | (?P<brace>[{}])
      | (?P<label>[\w$%]+)\s*:(?!:)
      | (?P<header>(?:\.(?:visible|extern|weak)\s+)*\.(?:entry|func)\b[^{;]*)
      | (?P<plain>[^;]*);
    )""",
    re.VERBOSE,
)
_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\)\s*)?([\w$]+)\s*(?:\(([^)]*)\))?")
_DIRECTIVE = re.compile(r"\.(\w+)([^.]*)")
_NUMBER = re.compile(r"0[xX][\da-fA-F]{1,8}|\d{1,9}")
_INSTRUCTION = re.compile(r"(?:@\s*(!?)\s*([%\w$]+)\s+)?([a-z]\w*(?:\.[\w:]+)*)(?![\w.])(.*)", re.DOTALL)
_DECLARATION = re.compile(r"((?:\.[\w:]+\s*(?:\d+\s+)?)+)([^=]*)")
_DECLARED_NAME = re.compile(r"([%\w$]+)\s*(?:<(\d{1,9})>)?((?:\s*\[\s*\d{0,18}\s*\])*)")
_ALIGNMENT = re.compile(r"\.align\s+(\d{1,9})")
_WARP_SIZE = 32
_ELEMENT_NAMES = (("x", "r"), ("y", "g"), ("z", "b"), ("w", "a"))


# A case may have some 300 autotune configurations, which come round in turn.
@lru_cache(maxsize=512)
def parse(text: str) -> Module:
    """Raises `PtxError` if the text is malformed. `isa.unsupported` says whether an instruction is a known one."""
    return _Parser(text).module()


@dataclass(eq=False)
class _Scope:
    """Inline assembly reuses the names of registers and labels in `{ }`, so names get the scope's suffix."""

    suffix: str
    # Each register's width. `.reg .b32 r<8>` declares r0 to r7, and is kept as "r<>".
    registers: dict[str, int] = field(default_factory=dict)
    labels: set[str] = field(default_factory=set)
    # The number of elements of each vector register, by the same names.
    lengths: dict[str, int] = field(default_factory=dict)

    def register(self, name: str) -> Operand | None:
        """A vector register is a group of plain ones, of which a name such as `q.x` picks one."""
        whole, _, part = name.partition(".")
        family = whole.rstrip("0123456789")
        declared = whole if whole in self.registers or family == whole else f"{family}<>"
        if not (bits := self.registers.get(declared)):
            return None
        if declared not in self.lengths:
            return None if part else Register(name + self.suffix, bits)
        elements = [Register(f"{whole}[{i}]{self.suffix}", bits) for i in range(self.lengths[declared])]
        if not part:
            return Group(tuple(elements))
        return next((it for it, names in zip(elements, _ELEMENT_NAMES, strict=False) if part in names), None)


@dataclass
class _Body:
    """Instructions stay text until the function ends, since a branch may name a label further down."""

    name: str
    is_entry: bool
    parameters: tuple[Variable, ...]
    results: tuple[Variable, ...]
    directives: dict[str, tuple[int, ...]]
    statements: list[tuple[str, int, Location | None, tuple[_Scope, ...]]] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    # The targets of each `.branchtargets`, by the label before it.
    tables: dict[str, tuple[list[str], tuple[_Scope, ...]]] = field(default_factory=dict)


class _Parser:
    def __init__(self, text: str) -> None:
        # Newer LLVM counts the lines of inline assembly as if they were further lines of the source.
        text = _INLINE_ASSEMBLY.sub(lambda block: _LOC_LINE.sub("", block[0]), text.rstrip("\0"))
        self._text = _COMMENT_OR_STRING.sub(_without_comment, text).rstrip()
        self._files = {int(n): f"{a}/{b}" if b else a for n, a, b in _FILE.findall(self._text)}
        self._functions: dict[str, Function] = {}
        self._variables: dict[str, Variable] = {}
        self._unsupported_directives: list[str] = []
        self._body: _Body | None = None
        self._scopes: tuple[_Scope, ...] = ()
        self._location: Location | None = None
        self._callers: dict[tuple[str, ...], tuple[SourceLine, ...]] = {}
        self._line = 1

    def module(self) -> Module:
        if not self._text.lstrip().startswith(".version"):
            raise PtxError("it does not start with .version", 1)
        position = counted = 0
        while position < len(self._text):
            match = _STATEMENT.match(self._text, position)
            if match is None or match.lastgroup is None:
                raise PtxError("the text ends inside a statement", self._text.count("\n") + 1)
            start = match.start(match.lastgroup)
            self._line += self._text.count("\n", counted, start)
            position, counted = match.end(), start
            self._statement(match.lastgroup, match[match.lastgroup], start)
        if self._body is not None:
            raise PtxError(f"the body of {self._body.name} is not closed", self._line)
        return Module(self._functions, self._variables, tuple(self._unsupported_directives))

    def _statement(self, kind: str, text: str, position: int) -> None:
        if kind == "plain" and text[:1] not in ("", ".") and self._body is not None and self._scopes:
            self._body.statements.append((text, self._line, self._location, self._scopes))
        elif kind == "line" and text.startswith(".loc"):
            self._locate(text)
        elif kind == "line" and text.startswith(".address_size") and text.split()[1:2] != ["64"]:
            self._unsupported_directives.append(text[1:].strip())
        elif kind == "header":
            self._begin_function(text)
        elif kind == "brace" and text == "{":
            self._open_scope(position)
        elif kind == "brace":
            self._close_scope()
        elif kind == "label":
            body = self._current_body(f"label {text}")
            self._scopes[-1].labels.add(text)
            body.labels[text + self._scopes[-1].suffix] = len(body.statements)
        elif kind == "plain" and text.startswith(".branchtargets"):
            body = self._current_body("a list of branch targets")
            body.tables[next(reversed(body.labels), "")] = re.findall(r"[\w$%]+", text)[1:], self._scopes
        elif kind == "plain" and text.startswith("."):
            self._declare(text)
        elif kind == "plain" and text:
            raise PtxError(f"{text[:40]!r} is outside any function", self._line)
        elif kind == "plain" and not self._scopes:
            self._body = None  # The header was only a prototype.

    def _current_body(self, what: str) -> _Body:
        if self._body is None or not self._scopes:
            raise PtxError(f"{what} is outside any function", self._line)
        return self._body

    def _begin_function(self, text: str) -> None:
        header = _HEADER.search(text)
        if header is None or self._scopes:
            raise PtxError("cannot read this function header", self._line)
        directives = {
            name: tuple(int(number, 16 if "x" in number.lower() else 10) for number in _NUMBER.findall(numbers))
            for name, numbers in _DIRECTIVE.findall(_COMMENT_OR_STRING.sub("", text[header.end() :]))
        }
        parameters, results = self._listed(header[4]), self._listed(header[2])
        self._body = _Body(header[3], header[1] == "entry", parameters, results, directives)
        self._location = None

    def _listed(self, declarations: str | None) -> tuple[Variable, ...]:
        parts = (part.strip() for part in (declarations or "").split(","))
        return tuple(variable for part in parts if part for variable in self._variables_in(part))

    def _open_scope(self, position: int) -> None:
        if self._body is None:
            raise PtxError("'{' is outside any function", self._line)
        self._scopes += (_Scope(f"#{position}" if self._scopes else ""),)

    def _close_scope(self) -> None:
        body = self._current_body("'}'")
        self._scopes = self._scopes[:-1]
        if not self._scopes:
            reader_for = cache(_reader)
            instructions = tuple(
                _instruction(text, line, location, reader_for(scopes))
                for text, line, location, scopes in body.statements
            )
            function = Function(
                body.name, body.is_entry, body.parameters, instructions, body.labels, body.results, body.directives
            )
            tables = {
                name: list(map(reader_for(scopes).resolve, labels)) for name, (labels, scopes) in body.tables.items()
            }
            self._functions[body.name] = without_branch_tables(function, tables)
            self._body = None

    def _locate(self, text: str) -> None:
        loc = _LOC.match(text)
        if loc is None:
            raise PtxError("cannot read this .loc", self._line)
        if int(loc[2]) == 0:
            if self._location is not None:
                self._location = Location(self._location.source, self._location.inlined_at, exact=False)
            return
        callers: tuple[SourceLine, ...] = ()
        if loc[4] is not None:
            callers = (self._source(loc[4], loc[5]), *self._callers.get(loc.group(4, 5, 6), ()))
        self._callers[loc.group(1, 2, 3)] = callers
        self._location = Location(self._source(loc[1], loc[2]), callers)

    def _source(self, file: str, line: str) -> SourceLine:
        return SourceLine(self._files.get(int(file), "<unknown>"), int(line))

    def _declare(self, text: str) -> None:
        if text.startswith(".reg"):
            self._current_body("a register")
            words, names = self._split_declaration(text)
            bits = next((found.bits for word in words if (found := parse_type(word))), None)
            if bits is None:
                raise PtxError("a register needs a type", self._line)
            for name, count, _ in _DECLARED_NAME.findall(names):
                scope, declared = self._scopes[-1], f"{name}<>" if count else name
                scope.registers[declared] = bits
                if length := next((int(word[1]) for word in words if word in ("v2", "v4", "v8")), None):
                    scope.lengths[declared] = length
        elif not text.startswith((".pragma", ".alias", ".callprototype", ".calltargets")):
            self._variables.update((variable.name, variable) for variable in self._variables_in(text))

    def _split_declaration(self, text: str) -> tuple[list[str], str]:
        declaration = _DECLARATION.match(text)
        if declaration is None:
            raise PtxError(f"cannot read the declaration {text[:40]!r}", self._line)
        return re.findall(r"\.(\w+)", declaration[1]), declaration[2]

    def _variables_in(self, text: str) -> list[Variable]:
        words, names = self._split_declaration(text)
        spaces = [word for word in words if word in ("param", "reg", "global", "shared", "local", "const")]
        types = [found for word in words if (found := parse_type(word))]
        declared = _DECLARED_NAME.findall(names)
        if not (spaces and types and declared):
            raise PtxError(f"cannot read the declaration {text[:40]!r}", self._line)
        itemsize = types[0].bits // 8 * math.prod(int(word[1]) for word in words if word in ("v2", "v4"))
        shapes = {name: [int(n or 0) for n in re.findall(r"\[\s*(\d*)", shape)] for name, _, shape in declared}
        alignment = int(aligned[1]) if (aligned := _ALIGNMENT.search(text)) else itemsize
        return [
            Variable(name, spaces[0], itemsize * math.prod(shape), bool(shape), alignment)
            for name, shape in shapes.items()
        ]


def _without_comment(match: re.Match[str]) -> str:
    return match[0] if match[0].startswith('"') else "\n" * match[0].count("\n")


def _reader(scopes: tuple[_Scope, ...]) -> OperandReader:
    def resolve(name: str) -> Operand:
        for scope in reversed(scopes):
            if name in scope.labels:
                return Name(name + scope.suffix)
            if (register := scope.register(name)) is not None:
                return register
        if name == "WARP_SZ":
            return Immediate(_WARP_SIZE)
        return Register(name) if name.startswith("%") or name == "_" else Name(name)

    return OperandReader(resolve)


def _instruction(text: str, line: int, location: Location | None, reader: OperandReader) -> Instruction:
    match = _INSTRUCTION.fullmatch(text)
    if match is None:
        raise PtxError(f"cannot read the instruction {text[:40]!r}", line)
    guard = None
    if match[2] is not None:
        predicate = reader.resolve(match[2])
        if not isinstance(predicate, Register):
            raise PtxError(f"the guard {match[2]} is not a register", line)
        guard = Register(predicate.name, predicate.bits, negated=bool(match[1]))
    return Instruction(*_opcode_and_modifiers(match[3]), reader.read(match[4], line), guard, location, line)


@lru_cache(maxsize=4096)
def _opcode_and_modifiers(mnemonic: str) -> tuple[str, tuple[str, ...]]:
    opcode, *modifiers = mnemonic.split(".")
    return opcode, tuple(modifiers)
