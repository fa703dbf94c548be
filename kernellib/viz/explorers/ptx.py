"""A kernel's source beside its PTX, linked line by line."""

import base64
import math
import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from kernellib.viz.explorers.listings import Change, Compiled, Statement, changes_by_line
from kernellib.viz.fragments import Fragment, render

_MOST_CHANGES = 6
# Without scripts, the page has this many lines of the source and of the PTX, around the line that it opens at.
_FIRST_FRAME_LINES = 18


def explore_ptx(
    after: Compiled, before: Compiled | None = None, at: str | None = None, others: Sequence[str] = ()
) -> Fragment:
    """It opens at the first line with the text `at`, or else at the edit, or else at the line that loads most."""
    changes = changes_by_line(before, after) if before else []
    versions = [_version(after, {each.row_after: each for each in changes})]
    if before:
        versions.append(_version(before, {each.row_before: each for each in changes}))
    row = _opening_row(after, changes, at)
    headline, figures = _headline(after, before), _figures(after, before)
    lines = [headline, *(f"{name}: {' -> '.join(values)}" for name, values in figures.items())]
    own = [number for number, each in enumerate(after.statements) if row in each.rows]
    first_row = max(0, (row or 0) - _FIRST_FRAME_LINES // 2)
    return render(
        "ptx.html",
        "\n".join(lines),
        data={"versions": versions},
        headline=headline,
        figures=figures,
        after=after,
        before=before,
        others=others,
        changes=[_describe(each, before, after) for each in changes[:_MOST_CHANGES]] if before else [],
        n_changes=len(changes),
        row=row,
        first_rows=range(first_row, min(len(after.rows), first_row + _FIRST_FRAME_LINES)),
        first_statements=own[:_FIRST_FRAME_LINES] if own else range(min(len(after.statements), _FIRST_FRAME_LINES)),
        n_own=len(own),
    )


def _opening_row(compiled: Compiled, changes: Sequence[Change], at: str | None) -> int | None:
    linked = [row for row, statements in enumerate(compiled.by_row) if statements]
    if at is not None:
        if not (named := [row for row in linked if at in compiled.rows[row].text]):
            raise ValueError(f"no line of {compiled.kernel} with {at!r} became an instruction")
        return named[0]
    changed = [each.row_after for each in changes if each.row_after in linked]
    loaded = {row: sum(width * n for width, n in compiled.widths("load", row).items()) for row in linked}
    return changed[0] if changed else max(loaded, key=loaded.__getitem__, default=None)


def _version(compiled: Compiled, changes: dict[int | None, Change]) -> dict[str, Any]:
    rows = []
    for number, row in enumerate(compiled.rows):
        change, count = changes.get(number), len(compiled.by_row[number])
        above = compiled.rows[number - 1]
        starts = number == 0 or (row.function, row.line) != (above.function, above.line + 1)
        rows.append(
            {
                "line": row.line,
                "text": row.text,
                "count": count,
                "heading": f"{row.function}, {Path(row.file).name}" if starts else "",
                "change": f"{change.after - change.before:+,}" if change and change.after != change.before else "",
                "edited": bool(change and change.is_edited),
                "says": _sentence(compiled, number) if count else "",
            }
        )
    chains = {chain: number for number, chain in enumerate(dict.fromkeys(each.rows for each in compiled.statements))}
    # Unrolled PTX repeats itself, and shrinks to about a sixth.
    text = zlib.compress("\n".join(each.text for each in compiled.statements).encode(), 9)
    return {
        "rows": [{key: value for key, value in row.items() if value} for row in rows],
        "chains": list(chains),
        "runs": [[chains[chain], len(list(run))] for chain, run in groupby(each.rows for each in compiled.statements)],
        "text": base64.b64encode(text).decode(),
    }


def _sentence(compiled: Compiled, row: int) -> str:
    statements, source = compiled.by_row[row], compiled.rows[row]
    sentence = f"Line {source.line} of {source.function} became {_count(len(statements), 'instruction')}: "
    sentence += _commonest(statements) + "."
    for operation in ("load", "store"):
        if widths := compiled.widths(operation, row):
            sentence += f" Global {operation}s: {_spell_widths(widths)}."
    return sentence


def _commonest(statements: Sequence[Statement]) -> str:
    words = (each.text.split()[each.text.startswith("@")] for each in statements)
    common = Counter(word.partition(".")[0].rstrip(";") for word in words).most_common()
    rest = sum(count for _, count in common[4:])
    return ", ".join(f"{count:,} {name}" for name, count in common[:4]) + (f" and {rest:,} more" if rest else "")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _spell_widths(widths: dict[int, int]) -> str:
    parts = [
        f"{count:,} \N{MULTIPLICATION SIGN} " + (f"{width} B" if width else "bulk") for width, count in widths.items()
    ]
    return ", ".join(part.replace(" ", "\N{NO-BREAK SPACE}") for part in parts) or "none"


def _figures(after: Compiled, before: Compiled | None) -> dict[str, list[str]]:
    """Each figure once, or before and after where it changed."""
    sides = [
        {
            "Registers a thread": f"{each.registers:,}",
            "Spilled": _count(each.spill_bytes, "byte"),
            "Shared memory": _count(each.shared_bytes, "byte"),
            "PTX instructions": f"{each.instructions:,}",
            "Launch": f"{_count(math.prod(each.grid), 'program')} of {each.threads:,} threads",
            "Global loads": _spell_widths(each.loads),
            "Global stores": _spell_widths(each.stores),
        }
        for each in ([before] if before else []) + [after]
    ]
    return {name: list(dict.fromkeys(side[name] for side in sides)) for name in sides[0]}


def _headline(after: Compiled, before: Compiled | None) -> str:
    kernel = f"{after.kernel} for {after.arch}"
    if before is None:
        return f"{kernel} has {_count(after.instructions, 'PTX instruction')} and {after.registers} registers a thread."
    if [each.text for each in before.statements] == [each.text for each in after.statements]:
        return f"The change leaves every instruction of {kernel} as it was."
    counts, registers = _move(before.instructions, after.instructions), _move(before.registers, after.registers)
    return f"With the change, the PTX instructions of {kernel} {counts}, and its registers {registers}."


def _move(before: int, after: int) -> str:
    return f"stay at {after:,}" if before == after else f"go from {before:,} to {after:,}"


def _describe(change: Change, before: Compiled, after: Compiled) -> dict[str, object]:
    gone = change.row_after is None
    row = before.rows[change.row_before or 0] if change.row_after is None else after.rows[change.row_after]
    mark = "removed" if gone else "new" if change.row_before is None else "edited" if change.is_edited else ""
    return {"line": row.line, "text": row.text.strip(), "mark": mark, "before": change.before, "after": change.after}
