"""A case's arguments as people type them: numbers, ranges such as `1..100k` or `64..1M:64`, and text such as `4bit`."""

import re
import sys
from collections.abc import Iterable
from typing import Any

from kernellib.audit.model import numerals
from kernellib.audit.model.errors import UsageError

_NAMED = re.compile(r"\s*([^\W\d]\w*)\s*=(.*)", re.DOTALL)
# A case may take a kernel's whole source as an argument, and a report's first line names its arguments.
_LONGEST_TEXT = 60
_STARTS_AS_A_SIZE = re.compile(r"\s*[-+(]?\d|\s*\.\.\s*\d")
# A survey's file has lists and numbers of its own, so only on the command line are these no text.
_ALSO_AS_A_SIZE = re.compile(r"[-+(\[{ ]*\.?\d")
_UP_TO = re.compile(r"\.\.[.=]?| to ")
_FORMS = "Write NAME=4096, or NAME=1..100000 to search."


def parse_sizes(arguments: Iterable[str] | str) -> dict[str, Any]:
    """Turn the command's arguments, such as `["heads=32", "tokens=1..128k"]`, into keywords for `check`."""
    return {name: _parse_argument(name, words) for name, words in words_by_name(arguments).items()}


def words_by_name(arguments: Iterable[str] | str) -> dict[str, list[str]]:
    """A shell splits `n = 1 .. 128 K` into six arguments, which are one size."""
    pending = arguments.split() if isinstance(arguments, str) else list(arguments)
    words: dict[str, list[str]] = {}
    while pending:
        argument = pending.pop(0)
        if argument.strip().isidentifier() and pending and pending[0].lstrip().startswith("="):
            argument += pending.pop(0)
        if named := _NAMED.fullmatch(argument):
            if named[1] in words:
                raise UsageError(f"The size {named[1]} is given twice. Give one value, or a range such as 1..100000.")
            words[named[1]] = [named[2].strip()] if named[2].strip() else []
        elif words:
            words[next(reversed(words))].append(argument)
        else:
            raise UsageError(f"{argument!r} is not a size. {_FORMS}")
    return words


def parse_value(name: str, text: str) -> int | float | range | str:
    """A number or a range if the text is one, and else the text itself."""
    return _parse_if_numeric(name, text) if _STARTS_AS_A_SIZE.match(text) else text


def spell(size: Any) -> str:
    if isinstance(size, range):
        return f"{size[0]:,}..{size[-1]:,}" + (f":{size.step:,}" if size.step != 1 else "")
    if isinstance(size, str) and len(size) > _LONGEST_TEXT:
        return repr(f"{size[:_LONGEST_TEXT]}...")
    return f"{size:,}" if type(size) is int else repr(size)


def spell_all(sizes: dict[str, Any]) -> str:
    return " ".join(f"{name}={spell(size)}" for name, size in sizes.items())


def remark_on_text(sizes: dict[str, Any]) -> str:
    """For a case that raised, since a size that it got as text is a likely cause."""
    texts = {name: size for name, size in sizes.items() if isinstance(size, str) and _STARTS_AS_A_SIZE.match(size)}
    return f"\n\nThe case was given {spell_all(texts)} as text, and not as a number or a range." if texts else ""


def _parse_argument(name: str, words: list[str]) -> Any:
    text = " ".join(words)
    if not text:
        raise UsageError(f"{name} has no value. {_FORMS}")
    if quoted := re.fullmatch(r"""(["'])(.*)\1""", text):
        return quoted[2]
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.startswith("range("):
        raise UsageError(f"{name}={text} is Python. Here a range is FIRST..LAST, with both ends included.")
    is_size = _STARTS_AS_A_SIZE.match(text) or _ALSO_AS_A_SIZE.match(numerals.as_typed(text))
    value = _parse_if_numeric(name, text) if is_size else text
    if isinstance(value, str) and len(words) > 1:
        raise UsageError(f"{words[-1]!r} is not a size, and {name}={text} is no number. {_FORMS}")
    return value


def _parse_if_numeric(name: str, text: str) -> int | float | range | str:
    typed = numerals.as_typed(text)
    try:
        if ".." in typed or (" to " in typed and numerals.is_numeric(typed.replace(" to ", ":"))):
            return _parse_range(typed)
        # 2:4 is a pattern of sparsity.
        if not numerals.is_numeric(typed) or re.fullmatch(r"\d:\d", typed):
            return text
        if ":" in typed:
            raise UsageError(f"For a range, write {typed.replace(':', '..', 1)}, which includes both ends.")
        return _parse_number(typed)
    except UsageError as error:
        raise UsageError(f"{name}={text}: {error}") from None


def _parse_range(text: str) -> range:
    ends, colon, step_text = text.partition(":")
    parts = [part.strip() for part in _UP_TO.split(ends)]
    if len(parts) != 2 or not all(parts):
        raise UsageError("A range has two ends and perhaps a step, as in 1..100000 or 64..1M:64.")
    first, last = map(_parse_whole_number, parts)
    step = _parse_whole_number(step_text.strip()) if colon else 1
    if first > last:
        raise UsageError(f"The range is reversed. Put the smaller end first: {last}..{first}.")
    if step < 1:
        raise UsageError("The step must be at least 1.")
    return range(first, last + 1, step)


def _parse_whole_number(text: str) -> int:
    value = _parse_number(text)
    if not isinstance(value, int):
        raise _not_whole(text)
    return value


def _parse_number(text: str) -> int | float:
    """Only a plain decimal, such as 0.5 or 1e-6, may be a float. 1.1k is a mistake."""
    try:
        value = numerals.evaluate(text)
    except UsageError:
        raise
    except ValueError:
        raise _not_whole(text) from None
    if abs(value) >= numerals.LIMIT or (value.denominator != 1 and not numerals.is_one_literal(text)):
        raise _not_whole(text)
    return int(value) if value.denominator == 1 else float(value)


def _not_whole(text: str) -> UsageError:
    return UsageError(f"{text!r} is not a whole number below 2**63, such as 4096, 1e6, 2**31 or 128k.")


def ranged_size(sizes: dict[str, Any]) -> str | None:
    ranged = [name for name, size in sizes.items() if isinstance(size, range)]
    if len(ranged) > 1:
        raise UsageError(f"Only one size can be a range, but {' and '.join(ranged)} are. Give the others one value.")
    for name in ranged:
        if not sizes[name] or sizes[name].step < 0:
            raise UsageError(f"{name}={sizes[name]} is empty or reversed. Put the smaller end first.")
        if (sizes[name].stop - sizes[name].start) // sizes[name].step >= sys.maxsize:
            raise UsageError(f"{name}={sizes[name]} holds too many sizes. It must hold fewer than 2**63.")
    return ranged[0] if ranged else None
