"""What only the kernel's source can say, because the compiler left no trace of it. It changes no verdict."""

import linecache
import re

from kernellib.audit.model.records import SourceLine

_WIDE_TYPE = re.compile(r"int64|long long|size_t", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"(\w+) *[-+*]?=(?!=)(.*)")
_MAX_LINES_BACK = 30


def late_cast(blamed: SourceLine, reader: SourceLine) -> int | None:
    """The line that widens the wrapped value, if there is one. In PTX it looks like any other extension."""
    text = linecache.getline(blamed.file, blamed.line)
    if _WIDE_TYPE.search(text):
        return blamed.line
    assignment = _ASSIGNMENT.search(text)
    if assignment is None or reader.file != blamed.file:
        return None
    for line in range(blamed.line + 1, reader.line + 1):
        later = linecache.getline(blamed.file, line)
        if _WIDE_TYPE.search(later) and assignment[1] in re.findall(r"\w+", later):
            return line
    return None


def product_used_by(use: SourceLine) -> SourceLine | None:
    """The nearest line above that multiplies to make a name used here, unless this line multiplies itself."""
    text = linecache.getline(use.file, use.line)
    if "*" in text:
        return None
    names = set(re.findall(r"\w+", text))
    for line in range(use.line - 1, use.line - _MAX_LINES_BACK, -1):
        assignment = _ASSIGNMENT.search(linecache.getline(use.file, line))
        if assignment is not None and assignment[1] in names and "*" in assignment[2]:
            return SourceLine(use.file, line)
    return None
