"""Parse the operand list of one instruction."""

import re
import struct
from collections.abc import Callable

from kernellib.audit.ptx.syntax import Address, Group, Immediate, Operand, PtxError, Register

_TOKEN = re.compile(r"[%\w$.]+(?:(?<=\d[eE])[-+]\d+)?|\S")
_IDENTIFIER = re.compile(r"[%A-Za-z_$][\w$.]*")
_WORD = re.compile(r"-?[%\w$.]+")
_PLAIN_OPERAND = re.compile(rf"(\{{\s*{_WORD.pattern}(?:\s*,\s*{_WORD.pattern})*\s*\}})|({_WORD.pattern})")
_PLAIN_LIST = re.compile(rf"\s*(?:{_PLAIN_OPERAND.pattern})(?:\s*,\s*(?:{_PLAIN_OPERAND.pattern}))*\s*")
_CLOSERS = {"{": "}", "(": ")"}
_MAX_NESTING = 4


class OperandReader:
    """Reads the operands of one scope. Most are plain words that occur many times, and each is parsed only once."""

    def __init__(self, resolve: Callable[[str], Operand]) -> None:
        """`resolve` says what an identifier means in the scope."""
        self.resolve = resolve
        self._words: dict[str, Operand] = {}

    def read(self, text: str, line: int) -> tuple[Operand, ...]:
        known = self._words
        if "{" not in text and "[" not in text and "(" not in text:
            words = [word.strip() for word in text.split(",")]
            if all([word in known or _WORD.fullmatch(word) for word in words]):  # noqa: C419  # A generator is slower.
                return tuple([known.get(word) or self._word(word, line) for word in words])
        if not _PLAIN_LIST.fullmatch(text):
            return _OperandParser(text, line, self.resolve).items("", 0)
        return tuple(
            [
                Group(tuple([self._word(it, line) for it in _WORD.findall(group)])) if group else self._word(word, line)
                for group, word in _PLAIN_OPERAND.findall(text)
            ]
        )

    def _word(self, word: str, line: int) -> Operand:
        if word not in self._words:
            if _IDENTIFIER.fullmatch(word):
                self._words[word] = self.resolve(word)
            else:
                (self._words[word],) = _OperandParser(word, line, self.resolve).items("", 0)
        return self._words[word]


class _OperandParser:
    def __init__(self, text: str, line: int, resolve: Callable[[str], Operand]) -> None:
        self._tokens = ["", *reversed(_TOKEN.findall(text))]
        self._line = line
        self._resolve = resolve

    def items(self, closer: str, depth: int) -> tuple[Operand, ...]:
        if depth > _MAX_NESTING:
            raise PtxError("brackets nest too deeply", self._line)
        items = []
        if self._tokens[-1] != closer:
            items.append(self._operand(depth))
            while self._accept(","):
                items.append(self._operand(depth))
        if not self._accept(closer):
            raise PtxError(f"expected {closer or ';'!r} but found {self._tokens[-1] or ';'!r}", self._line)
        return tuple(items)

    def _accept(self, token: str) -> bool:
        if self._tokens[-1] != token:
            return False
        self._take()
        return True

    def _take(self) -> str:
        return self._tokens.pop() if len(self._tokens) > 1 else ""

    def _operand(self, depth: int) -> Operand:
        if self._tokens[-1] in _CLOSERS:
            return Group(self.items(_CLOSERS[self._take()], depth + 1))
        if self._accept("["):
            return self._address(depth)
        first = self._scalar()
        return Group((first, self._scalar())) if self._accept("|") else first

    def _address(self, depth: int) -> Address:
        base = self._scalar()
        offset = 0
        while self._accept("+") or self._tokens[-1] == "-":
            term = self._scalar()
            if not isinstance(term, Immediate):
                raise PtxError("an address offset must be a number", self._line)
            offset += term.value
        self._accept(",")
        coordinates = self.items("]", depth + 1)
        return Address(Group((base, *coordinates)) if coordinates else base, offset)

    def _scalar(self) -> Operand:
        if self._accept("!"):
            predicate = self._resolve(self._take())
            if not isinstance(predicate, Register):
                raise PtxError("only a register can follow '!'", self._line)
            return Register(predicate.name, predicate.bits, negated=True)
        sign = -1 if self._accept("-") else 1
        token = self._take()
        if sign == 1 and _IDENTIFIER.fullmatch(token):
            return self._resolve(token)
        try:
            return Immediate(sign * _number(token))
        except (ValueError, OverflowError):
            raise PtxError(f"expected an operand but found {token or ';'!r}", self._line) from None


def _number(token: str) -> int:
    text = token.lower().removesuffix("u")
    if text.startswith(("0f", "0d")):
        return int(text[2:], 16)
    if text.startswith(("0x", "0b")):
        return int(text, 0)
    if text.isdigit():
        return int(text, 8 if text[0] == "0" else 10)
    return int.from_bytes(struct.pack("<f", float(text)), "little")
