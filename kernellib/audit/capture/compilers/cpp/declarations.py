"""Splits C++ text into its declarations, by brackets alone and without running the preprocessor."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

DIRECTIVE = r"^[ \t]*\#(?:\\\r?\n|/\*.*?\*/|\"[^\"\n]*\"|//[^\n]*|[^\n])*"
_TOKEN = re.compile(
    rf"""(?P<directive>{DIRECTIVE})
    | (?P<comment>//(?:\\\n|[^\n])*|/\*.*?\*/)
    | (?:u8|[LuU])?R"(?P<mark>[^(\s]*)\(.*?\)(?P=mark)"
    | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*'
    | \d[\w.']* | \w+ | :: | -> | [<>=!]= | \S""",
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)
_DEPTH = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}
_MACRO = re.compile(r"[A-Z_][A-Z\d_]+")
_CLASS_KEYS = ("struct", "class", "union")
# Parentheses after these hold no parameters.
_ATTRIBUTE = re.compile(r"__\w+__|_*align_*(as)?|__declspec|decltype|noexcept|requires")


class Token(NamedTuple):
    text: str
    start: int
    end: int


@dataclass(eq=False)
class Declaration:
    kind: Literal["function", "class", "other"]
    # Empty if it could not be told.
    name: str
    tokens: list[Token]
    # Where the body of a function or a class starts among `tokens`. A constructor's initialisers count as its body.
    body: int | None = None
    members: list["Declaration"] = field(default_factory=list)

    @cached_property
    def head(self) -> frozenset[str]:
        return frozenset(token.text for token in self.tokens[: self.body])

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(token.text for token in self.tokens)

    @property
    def start(self) -> int:
        return self.tokens[0].start

    @property
    def end(self) -> int:
        return self.tokens[-1].end


def declarations(text: str) -> list[Declaration]:
    """Those of all namespaces, in order."""
    return list(_Splitter(text, list(_tokens(text))).declarations())


def _tokens(text: str) -> Iterator[Token]:
    """Of branches of an `#if` that each leave a bracket open or close one, only the first is read."""
    depth = 0
    # For each open `#if`, the depth at its start and whether its present branch is passed over.
    branches: list[tuple[int, bool]] = []
    for match in _TOKEN.finditer(text):
        if directive := match["directive"]:
            word = directive.strip().removeprefix("#").lstrip()
            if word.startswith("if"):
                branches.append((depth, bool(branches) and branches[-1][1]))
            elif word.startswith("el") and branches:
                branches[-1] = (branches[-1][0], branches[-1][1] or depth != branches[-1][0])
            elif word.startswith("endif") and branches:
                branches.pop()
        elif not match["comment"] and not (branches and branches[-1][1]):
            depth += _DEPTH.get(match[0], 0)
            yield Token(match[0], *match.span())


class _Splitter:
    def __init__(self, text: str, tokens: list[Token]) -> None:
        self._text, self._tokens = text, tokens

    def _at(self, place: int) -> str:
        return self._tokens[place].text if 0 <= place < len(self._tokens) else ""

    def _after_brackets(self, place: int) -> int:
        depth = 0
        for end in range(place, len(self._tokens)):
            depth += _DEPTH.get(self._at(end), 0)
            if depth <= 0:
                return end + 1
        return len(self._tokens)

    def _after_angles(self, place: int) -> int:
        depth = 0
        while (word := self._at(place)) not in ("", ";"):
            depth += {"<": 1, ">": -1}.get(word, 0)
            place = self._after_brackets(place)
            if depth <= 0:
                break
        return place

    def declarations(self) -> Iterator[Declaration]:
        place = 0
        while place < len(self._tokens):
            if (end := self._after_punctuation(place)) > place:
                place = end
                continue
            declaration = self._macro(place) or self._declaration(place)
            place += len(declaration.tokens)
            yield declaration

    def _after_punctuation(self, place: int) -> int:
        """Passes over what only opens, closes or labels a scope."""
        word, end = self._at(place), place + 1
        if word in ("}", ";"):
            return end
        if word in ("public", "protected", "private") or (word == "extern" and self._at(place + 2) == "{"):
            return end + 1 + (word == "extern")
        if "namespace" in (word, word == "inline" and self._at(end)):
            while self._at(end) not in ("{", "=", ";", ""):
                end += 1
            return end + 1 if self._at(end) == "{" else place
        return place

    def _macro(self, place: int) -> Declaration | None:
        """A call of a macro that fills its lines needs no semicolon."""
        if not _MACRO.fullmatch(self._at(place)) or self._at(place + 1) != "(":
            return None
        end = self._after_brackets(place + 1)
        ends_line = end < len(self._tokens) and "\n" in self._text[self._tokens[end - 1].end : self._tokens[end].start]
        is_whole = ends_line and self._at(end) not in ("{", ":")
        return Declaration("other", "", self._tokens[place:end]) if is_whole else None

    def _declaration(self, first: int) -> Declaration:
        place, name, key, is_function, is_assigned, body = first, "", "", False, False, None
        while (word := self._at(place)) not in ("", ";", "}"):
            before, is_named = self._at(place - 1), is_function or is_assigned
            if word == "operator" and not is_named:
                place += 2
                while self._at(place) not in ("(", ";", ""):
                    place += 1
                name, is_function = word, True
                continue
            if word == "<" and not is_named:
                place = self._after_angles(place)
                continue
            if word == "{" and is_function and not is_assigned and (body is None or before in (")", "}", ".")):
                tokens = self._tokens[first : self._after_brackets(place)]
                if self._at(first + len(tokens)) != "catch":
                    return Declaration("function", name, tokens, (body or place) - first)
                place = first + len(tokens)
                continue
            if word == "{" and key in _CLASS_KEYS and not is_named:
                return self._class(first, place, name)
            if word == ":" and is_function:
                body = body or place
            elif word == "(" and not is_named and not _ATTRIBUTE.fullmatch(before):
                is_function = self._at(place + 1) not in ("*", "&") and not (key and _MACRO.fullmatch(before))
            elif body is None and (word in ("=", "{") or (word == ":" and not key)):
                is_assigned = True
            elif word in (*_CLASS_KEYS, "enum") and not is_named:
                key = key or word
            elif word.isidentifier() and not is_named and word != "final" and not _ATTRIBUTE.fullmatch(word):
                in_bases = key and any(token.text == ":" for token in self._tokens[first:place])
                name = name if in_bases else word
            place = self._after_brackets(place)
        tokens = self._tokens[first : max(place + (word == ";"), first + 1)]
        return Declaration("function" if is_function else "other", name, tokens)

    def _class(self, first: int, brace: int, name: str) -> Declaration:
        end = closing = self._after_brackets(brace)
        while self._at(end) not in (";", ""):
            end = self._after_brackets(end)
        members = list(_Splitter(self._text, self._tokens[brace + 1 : closing - 1]).declarations())
        return Declaration("class", name, self._tokens[first : end + 1], brace - first, members)
