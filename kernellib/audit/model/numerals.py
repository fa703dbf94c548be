"""Numbers as people read and type them: `1,000`, `1e6`, `128 K`, `2^31-1`, `1<<20`. An ambiguous one is refused."""

import ast
import itertools
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from kernellib.audit.model.errors import UsageError

LIMIT = 2**63
# Binary, as in "a 128k context".
_SUFFIXES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_LITERAL = re.compile(
    r"""(?<![\w.]) (?:
        (?P<based> 0x[\da-f_]+ | 0o[0-7_]+ | 0b[01_]+ )
        | (?P<digits> \d+ (?:[_,.\ ]\d+)* \.? | \.\d+ ) (?P<exponent> e[-+]?\d+ )? (?: \s* (?P<suffix> [kmgt] ) i? )?
    ) (?![\w.])""",
    re.IGNORECASE | re.VERBOSE,
)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,. ])\d{3}(?:\1\d{3})*")
_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_TYPESET = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{EM DASH}": "-", "\N{MULTIPLICATION SIGN}": "*", "…": "..."}
    | {raised: str(digit) for digit, raised in enumerate(_SUPERSCRIPTS)}
)
# These stand between thousands, and never between the items of a list.
_ONLY_GROUPS = re.compile(
    r"(?<=\d)['\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}](?=\d{3}(?!\d))"
)
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.LShift: lambda left, right: left * 2**right,
}
_LONGEST = 200
_ONE_VALUE = "A size takes one value, or a range such as 128..512:128."


def as_typed(text: str) -> str:
    """Text that was pasted from a page, in the characters of a keyboard."""
    text = re.sub(f"[{_SUPERSCRIPTS}]+", r"^\g<0>", _ONLY_GROUPS.sub("_", text))
    return " ".join(text.translate(_TYPESET).split())


def is_numeric(text: str) -> bool:
    """Whether it holds only numbers and signs. `4bit`, `128x128` and `1.2.3` do not."""
    if re.fullmatch(r"\d+(\.\d+){2,}", text) and not _THOUSANDS.fullmatch(text):
        return False
    rest, n_numbers = _LITERAL.subn("", text)
    return n_numbers > 0 and not rest.strip(" +-*/^<>()[]{},;:.")


def is_one_literal(text: str) -> bool:
    literal = _LITERAL.fullmatch(text.lstrip("+-"))
    return literal is not None and not literal["suffix"]


def evaluate(text: str) -> Fraction:
    """Raises `UsageError` for a list or for two readings, and another `ValueError` for what is no number."""
    if len(text) > _LONGEST:
        raise ValueError(text)
    source = _LITERAL.sub(lambda literal: f"({_literal(literal)})", text).replace("^", "**")
    if re.search(r"\)\s*[,;]|\)\s+\(", source):
        raise UsageError(f"{text} is a list. {_ONE_VALUE}")
    if "/" in text:
        raise ValueError(text)
    try:
        tree = ast.parse(source, mode="eval").body
        value = _evaluate(tree)
    except SyntaxError:
        raise ValueError(text) from None
    if isinstance(tree, ast.BinOp) and isinstance(tree.op, ast.Sub) and value <= 0 <= _evaluate(tree.left):
        ends = re.sub(r"\s*-\s*", "..", text, count=1)
        raise UsageError(f"{text} may be a range, or a difference that is {value}. For a range, write {ends}.")
    if shift := re.fullmatch(r"(.*<<\s*\w+)\s*([-+].*)", text):
        left, count = shift[1].rsplit("<<", 1)
        if left.count("(") == left.count(")"):
            raise UsageError(
                f"{text} may be ({shift[1]}){shift[2]} or {left}<<({count}{shift[2]}). Write one of those."
            )
    return value


def two_readings_of_a_dot(digits: str, suffix: str = "") -> UsageError:
    whole, decimal = digits.replace(".", ""), digits.rstrip("0").rstrip(".") if digits.endswith("0") else f"{digits}0"
    return UsageError(
        f"{digits}{suffix} may be {whole}{suffix}, with a dot between thousands, or {decimal}{suffix}, "
        "with a decimal point. Write one of those."
    )


def _literal(literal: re.Match[str]) -> Fraction:
    if literal["based"]:
        return Fraction(int(literal["based"], 0))
    digits, exponent, suffix = literal["digits"], literal["exponent"] or "", literal["suffix"] or ""
    if len(exponent) > len("e-308"):
        raise ValueError(exponent)
    thousands = _THOUSANDS.fullmatch(digits)
    if thousands and digits.count(".") == 1:
        # 1.125M and 1.000e6 are plainly decimals, but nobody pads 1.5M to 1.500M.
        if not exponent and (not suffix or digits.endswith("0")):
            raise two_readings_of_a_dot(digits, suffix)
    elif thousands:
        groups, digits = digits.split(thousands[1]), digits.replace(thousands[1], "")
        if thousands[1] != "." and _may_be_a_list(groups, thousands[1]):
            raise UsageError(
                f"{literal[0]} may be the one number {digits}{suffix}, or the list of {' and '.join(groups)}{suffix}. "
                f"For the number, write {'_'.join(groups)}{suffix}. {_ONE_VALUE}"
            )
    elif re.fullmatch(r"\d+,\d{1,2}", digits):
        decimal = literal[0].replace(",", ".")
        raise UsageError(f"{literal[0]} may be {decimal}, with a decimal comma, or a list. {_ONE_VALUE}")
    elif re.search("[, ]", digits):
        raise UsageError(f"{literal[0]} is a list, or its digits are not grouped in threes. {_ONE_VALUE}")
    return Fraction(digits + exponent) * _SUFFIXES[suffix.lower()]


def _may_be_a_list(groups: list[str], separator: str) -> bool:
    """Reports print sizes such as 3,972 and 32,768, which people paste. 128,256 and 127,128,129 may well be lists."""
    items, whole = [int(group) for group in groups], int("".join(groups))
    if any(group.startswith("0") for group in groups):
        return False
    if all(item.bit_count() == 1 for item in items):
        return True
    if whole % 1024 == 0 or any(near.bit_count() == 1 for near in (whole - 1, whole + 1)):
        return False
    if separator == " " or all(item >= 10 and (item % 8 == 0 or item % 10 == 0) for item in items):
        return True
    steps = [later - earlier for earlier, later in itertools.pairwise(items)]
    return abs(steps[0]) <= 2 if len(steps) == 1 else min(steps) > 0 or max(steps) < 0


def _evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int(value)):
            return Fraction(value)
        # This is how a literal that is no whole number was written out.
        case ast.BinOp(left=left, op=ast.Div(), right=right):
            return _evaluate(left) / _evaluate(right)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
            return _evaluate(node.operand) * (-1 if isinstance(node.op, ast.USub) else 1)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            first, second = _evaluate(node.left), _evaluate(node.right)
            is_modest = second.denominator == 1 and 0 <= second < 64 and max(map(abs, first.as_integer_ratio())) < LIMIT
            if is_modest or not isinstance(node.op, ast.Pow | ast.LShift):
                return Fraction(_OPERATORS[type(node.op)](first, second))
    raise ValueError(node)


def size_in_words(nbytes: int) -> str:
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6)):
        if nbytes >= scale:
            return f"{nbytes / scale:,.2f} {unit}"
    return f"{nbytes:,} byte{'s' * (nbytes != 1)}"
