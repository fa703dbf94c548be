"""Sizes as people type them: `1_000_000`, `1e6`, `2**31`, `128k`, and ranges such as `1..100k` or `64..1M:64`."""

import ast
import operator
import re
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any

from kernellib.audit.errors import UsageError

# Binary, as in "a 128k context".
_SUFFIXES = {"k": 2**10, "m": 2**20, "g": 2**30}
_SUFFIXED = re.compile(r"(\d[\d_]*(?:\.\d+)?)([kmg])\b", re.IGNORECASE)
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
}
_LIMIT = 2**63


def parse_sizes(arguments: Iterable[str]) -> dict[str, Any]:
    """Turn the command's arguments, such as `["heads=32", "tokens=1..128k"]`, into keywords for `check`."""
    sizes: dict[str, int | range] = {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not equals or not name.isidentifier():
            raise UsageError(f"{argument!r} is not a size. Write NAME=4096, or NAME=1..100000 to search.")
        if name in sizes:
            raise UsageError(f"The size {name} is given twice.")
        sizes[name] = _parse_range(name, text) if ".." in text else _parse_number(name, text)
    return sizes


def spell(size: Any) -> str:
    if isinstance(size, range):
        return f"{size[0]:,}..{size[-1]:,}" + (f":{size.step:,}" if size.step != 1 else "")
    return f"{size:,}" if type(size) is int else repr(size)


def spell_all(sizes: dict[str, Any]) -> str:
    return " ".join(f"{name}={spell(size)}" for name, size in sizes.items())


def _parse_range(name: str, text: str) -> range:
    ends, colon, step_text = text.partition(":")
    first, last = (_parse_number(name, end) for end in ends.split("..", 1))
    step = _parse_number(name, step_text) if colon else 1
    if first > last:
        raise UsageError(f"The range {name}={text} is reversed. Put the smaller end first: {name}={last}..{first}.")
    if step < 1:
        raise UsageError(f"The step in {name}={text} must be at least 1.")
    return range(first, last + 1, step)


def _parse_number(name: str, text: str) -> int:
    source = _SUFFIXED.sub(
        lambda match: f"({match[1]}*{_SUFFIXES[match[2].lower()]})", _THOUSANDS.sub("", text.strip())
    )
    try:
        value = _evaluate(ast.parse(source, mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError):
        value = None
    if value is None or value.denominator != 1 or abs(value) >= _LIMIT:
        raise UsageError(f"{name}: {text!r} is not a whole number below 2**63, such as 4096, 1e6, 2**31 or 128k.")
    if value < 0 and re.fullmatch(r"\s*\w+-\w+\s*", text):
        raise UsageError(f"{name}={text} is {value}. For a range, write {name}={text.replace('-', '..')}.")
    return int(value)


def _evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float()):
            return Fraction(str(node.value))
        case ast.UnaryOp(op=ast.USub()):
            return -_evaluate(node.operand)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            left, right = _evaluate(node.left), _evaluate(node.right)
            if not isinstance(node.op, ast.Pow) or (right.denominator == 1 and 0 <= right < 64 and abs(left) < _LIMIT):
                return Fraction(_OPERATORS[type(node.op)](left, right))
    raise ValueError(node)
