"""Source code, diffs and tables for a notebook, always taken from the real thing."""

import difflib
import inspect
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.style import Style
from pygments.token import Comment, Generic, Keyword, Name, Number, String

from kernellib.viz.explorer import Fragment, render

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


def source(definition: Any, start: str = "", stop: str = "") -> Fragment:
    """The source of a function, kernel or class, from the first line with `start` to the next one with `stop`."""
    # A Triton kernel keeps its Python function in `fn`.
    lines, first_number = inspect.getsourcelines(getattr(definition, "fn", definition))
    first = _find(start, lines, 0)
    last = _find(stop, lines, first) if stop else len(lines) - 1
    return listing(textwrap.dedent("".join(lines[first : last + 1])), "python", first_number + first)


def diff(before: str, after: str, context: int = 2) -> Fragment:
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=context)
    return listing("\n".join(list(lines)[3:]), "diff")


def table(rows: Sequence[Mapping[str, object]], caption: str = "") -> Fragment:
    """The keys of the first row are the headings. Numbers stand on the right, and words on the left."""
    columns = zip(*(row.values() for row in rows), strict=True)
    sides = ["right" if all(_NUMBER.fullmatch(str(cell)) for cell in column) else "left" for column in columns]
    return render("table.html", "\n".join(map(str, rows)), rows=rows, sides=sides, caption=caption)


def _find(text: str, lines: Sequence[str], start: int) -> int:
    for number in range(start, len(lines)):
        if text in lines[number]:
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
        prestyles="margin: 0; color: inherit; background: none; white-space: pre; font-size: 12px",
    )
    return Fragment(highlight(text, get_lexer_by_name(language), formatter), text)
