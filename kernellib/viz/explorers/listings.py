"""A compiled kernel as the PTX view shows it, and what differs between two versions of one."""

import difflib
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest


@dataclass(frozen=True)
class Row:
    """One line of a kernel, or of a helper that it calls."""

    function: str
    file: str
    line: int
    text: str


@dataclass(frozen=True)
class Statement:
    """An instruction or a label. `rows` holds the line that it came from, and then the calls that inlined that line."""

    text: str
    rows: tuple[int, ...] = ()
    is_label: bool = False
    # "load" or "store", if it touches global memory, and the bytes that one thread moves. A bulk copy has width 0.
    operation: str | None = None
    width: int = 0


@dataclass(frozen=True)
class Compiled:
    """Counts are of instructions in the text, so a loop's body counts once."""

    kernel: str
    arch: str
    grid: tuple[int, int, int]
    threads: int
    # For each thread, as ptxas allots them.
    registers: int
    spill_bytes: int
    # For each program: what the PTX declares and what the launch asks for.
    shared_bytes: int
    assembler: str
    ptx: str = field(repr=False)
    rows: tuple[Row, ...] = field(repr=False)
    statements: tuple[Statement, ...] = field(repr=False)

    @property
    def instructions(self) -> int:
        return sum(not each.is_label for each in self.statements)

    @property
    def loads(self) -> dict[int, int]:
        """How many global loads there are of each width, in bytes for one thread."""
        return self.widths("load")

    @property
    def stores(self) -> dict[int, int]:
        return self.widths("store")

    def widths(self, operation: str, row: int | None = None) -> dict[int, int]:
        chosen = self.statements if row is None else self.by_row[row]
        return dict(sorted(Counter(each.width for each in chosen if each.operation == operation).items(), reverse=True))

    def instructions_of(self, text: str) -> list[str]:
        """The instructions of the source lines that contain `text`, with those of the helpers that they call."""
        rows = {number for number, row in enumerate(self.rows) if text in row.text}
        if not rows:
            raise ValueError(f"the source of {self.kernel} has no line with {text!r}")
        return [each.text for each in self.statements if rows.intersection(each.rows)]

    @cached_property
    def by_row(self) -> list[list[Statement]]:
        found: list[list[Statement]] = [[] for _ in self.rows]
        for statement in self.statements:
            for row in statement.rows:
                found[row].append(statement)
        return found


@dataclass(frozen=True)
class Change:
    """A line that was edited, or that became other instructions. A side is None where it has no such line."""

    row_before: int | None
    row_after: int | None
    before: int
    after: int
    is_edited: bool


def changes_by_line(before: Compiled, after: Compiled) -> list[Change]:
    """The edited lines come first, and then those whose count moved most."""
    changes = []
    for old, new in _pairs(before, after):
        counts = [0 if row is None else len(side.by_row[row]) for side, row in ((before, old), (after, new))]
        if old is None or new is None:
            changed = edited = any(counts)
        else:
            edited = before.rows[old].text.strip() != after.rows[new].text.strip()
            resized = any(before.widths(each, old) != after.widths(each, new) for each in ("load", "store"))
            changed = edited or resized or counts[0] != counts[1]
        if changed:
            changes.append(Change(old, new, counts[0], counts[1], edited))
    return sorted(changes, key=lambda each: (not each.is_edited, -abs(each.after - each.before)))


def _pairs(before: Compiled, after: Compiled) -> list[tuple[int | None, int | None]]:
    """Lines are matched by their text within a function, since an edit moves the lines below it."""
    sides: list[dict[str, list[int]]] = [{}, {}]
    for side, compiled in zip(sides, (before, after), strict=True):
        for number, row in enumerate(compiled.rows):
            # The kernel itself may have been renamed.
            side.setdefault("" if row.function == compiled.rows[0].function else row.function, []).append(number)
    pairs: list[tuple[int | None, int | None]] = []
    for function in sides[1] | sides[0]:
        old, new = (side.get(function, []) for side in sides)
        texts = [before.rows[row].text.strip() for row in old], [after.rows[row].text.strip() for row in new]
        for _, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, *texts, False).get_opcodes():
            pairs += zip_longest(old[old_start:old_end], new[new_start:new_end])
    return pairs
