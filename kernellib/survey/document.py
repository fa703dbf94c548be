"""The text of a survey's file, as TOML. What is wrong with it is said in the terms of what the user typed."""

import re
import tomllib
from pathlib import Path
from typing import Any

from kernellib.audit.api import UsageError, similar_file

_STRING_OR_COMMENT = re.compile(r""" "[^"]*" | (?<!\d)'[^']*' | \#.* """, re.VERBOSE)
_BARE_VALUE = re.compile(r"""([\w-]+)\s*=\s*([^\s"{\[][^{}]*?)\s*(?=,\s*[\w-]+\s*=|,?\s*}|$)""")
_CURLY_QUOTES = "“”„\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}"


class PaddedFloat(float):
    """Such as 128.000, which is a float to TOML and a whole number in much of Europe."""

    def __str__(self) -> str:
        return f"{self:.3f}"


def read_document(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text, parse_float=_number)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.{similar_file(path)}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1]
        raise UsageError(f"{path}: {error}.{_hint(line)}") from None


def _number(text: str) -> int | float:
    """TOML calls 1e6 a float, and people mean a size by it."""
    if re.fullmatch(r"[1-9]\d{0,2}\.\d\d0", text):
        return PaddedFloat(text)
    value = float(text)
    return int(value) if "e" in text.lower() and value.is_integer() else value


def _hint(line: str) -> str:
    if line.lstrip().startswith("```"):
        return " That line is a fence from a Markdown page. Delete it, and the one that closes it."
    code = _STRING_OR_COMMENT.sub(lambda match: "" if match[0].startswith("#") else '""', line)
    if unusual := re.search(r"[^\S \t]|\N{ZERO WIDTH SPACE}|\N{ZERO WIDTH NO-BREAK SPACE}", code):
        return f" That line holds the invisible character U+{ord(unusual[0]):04X}. Type a space in its place."
    for key, value in _BARE_VALUE.findall(code):
        try:
            tomllib.loads(f"{key} = {value}")
        except tomllib.TOMLDecodeError:
            if value.lower() in ("true", "false"):
                return f" TOML writes {value.lower()} in small letters."
            quoted = f'{key} = "{value.strip(_CURLY_QUOTES)}"'
            return f" Ranges, text and sizes such as 128k need straight quotes: write {quoted}."
    return ""
