"""Source code, diffs and tables for a notebook, always taken from the real thing."""

import difflib
import html
import inspect
import re
import textwrap
import tokenize
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.style import Style
from pygments.token import Comment, Generic, Keyword, Name, Number, String
from rich.table import Table

from kernellib.viz.fragments import Fragment, render

# With any unit, as in "8.59 GB".
_NUMBER = re.compile(r"(-?[\d,.]+ ?\S*)?")


class _Style(Style):
    """The colours of JupyterLab's theme, and where there is none, light ones. Pygments allows no space in a colour."""

    background_color = "var(--jp-layout-color0,#fff)"
    line_number_color = "#7b8794"
    styles: ClassVar = {
        Keyword: "bold var(--jp-mirror-editor-keyword-color,#008000)",
        Name.Builtin: "var(--jp-mirror-editor-builtin-color,#008000)",
        Name.Function: "var(--jp-mirror-editor-def-color,#00f)",
        Comment: "italic var(--jp-mirror-editor-comment-color,#3d7b7b)",
        String: "var(--jp-mirror-editor-string-color,#ba2121)",
        Number: "var(--jp-mirror-editor-number-color,#666)",
        Generic.Inserted: "var(--jp-mirror-editor-keyword-color,#008000)",
        Generic.Deleted: "var(--jp-mirror-editor-string-color,#ba2121)",
    }


def source(definition: Any, start: str = "", stop: str = "", *, after: str = "") -> Fragment:
    """The source of a function, kernel or class, from the first line with `start` to the next one with `stop`.

    With `after`, it starts below the line with that text, so that one stage of a kernel follows another.
    """
    lines, first_number = lines_of(definition, start, stop, after=after)
    return listing(textwrap.dedent("".join(lines)), "python", first_number)


def sources(*definitions: Any) -> Fragment:
    """Several whole definitions, such as the helpers of a stage."""
    listings = [source(definition) for definition in definitions]
    return Fragment("".join(each.html for each in listings), "\n".join(each.summary for each in listings))


def lines_of(definition: Any, start: str = "", stop: str = "", *, after: str = "") -> tuple[list[str], int]:
    """The lines that `source` shows, and the number of the first in its file."""
    # A Triton kernel keeps its Python function in `fn`, and an autotuner keeps the kernel there.
    while hasattr(definition, "fn"):
        definition = definition.fn
    lines, first_number = inspect.getsourcelines(definition)
    first = _find(start, lines, _end_of_statement(lines, _find(after, lines, 0)) + 1 if after else 0)
    last = _end_of_statement(lines, _find(stop, lines, first)) if stop else len(lines) - 1
    return lines[first : last + 1], first_number + first


def _end_of_statement(lines: Sequence[str], number: int) -> int:
    """A stage does not end inside a pair of brackets."""
    ends = (each for each in tokenize.generate_tokens(iter(lines).__next__) if each.type == tokenize.NEWLINE)
    if lines[number].lstrip().startswith("#"):
        return number
    return next(each.start[0] - 1 for each in ends if each.start[0] > number)


def diff(before: str, after: str, context: int = 2) -> Fragment:
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=context)
    return listing("\n".join(list(lines)[3:]), "diff")


def table(rows: Sequence[Mapping[str, object]], caption: str = "") -> Fragment:
    """The keys of the first row are the headings. Numbers stand on the right, and words on the left."""
    columns = zip(*(row.values() for row in rows), strict=True)
    sides = ["right" if all(_NUMBER.fullmatch(str(cell)) for cell in column) else "left" for column in columns]
    return render("table.html", "\n".join(map(str, rows)), rows=rows, sides=sides, caption=caption)


def from_rich(parts: Iterable[object]) -> Fragment:
    """The tables and lines that a command prints, as HTML, which can follow the width of the page."""
    fragments = []
    for part in parts:
        if isinstance(part, Table):
            headings = [str(column.header) for column in part.columns]
            rows = zip(*(map(str, column.cells) for column in part.columns), strict=True)
            fragments.append(table([dict(zip(headings, row, strict=True)) for row in rows]))
        else:
            fragments.append(Fragment(f"<p>{html.escape(str(part))}</p>", str(part)))
    return Fragment("\n".join(it.html for it in fragments), "\n".join(it.summary for it in fragments))


def _find(text: str, lines: Sequence[str], start: int) -> int:
    for number in range(start, len(lines)):
        if text in lines[number] and lines[number].strip():
            return number
    raise ValueError(f"the source has no line with {text!r}")


def listing(text: str, language: str, first_number: int | None = None) -> Fragment:
    formatter = HtmlFormatter(
        style=_Style,
        noclasses=True,
        linenos="inline" if first_number else False,
        linenostart=first_number or 1,
        cssclass="kl-source",
        cssstyles="color: var(--jp-content-font-color1, #1f2933); overflow-x: auto; padding: 8px 10px; "
        "border: 1px solid var(--jp-border-color1, #cbd2d9); border-radius: 6px",
        # Only the padded box scrolls. Glyphs reach a pixel below the last line, which would give the text a scrollbar.
        prestyles="margin: 0; overflow: visible; color: inherit; background: none; white-space: pre; font-size: 12px",
    )
    return Fragment(highlight(text, get_lexer_by_name(language), formatter), text)
