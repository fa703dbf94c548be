"""The result of a check, as a table with a row for each part of it."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from kernellib.viz.fragments import Fragment, render


@dataclass(frozen=True)
class Part:
    """In a paragraph, what follows a line break is source code."""

    name: str
    verdict: str
    paragraphs: tuple[str, ...]
    # A whole report, which is shown unless this part passed. Its HTML is already escaped.
    report_html: str = ""
    report_text: str = ""


def show_check(subject: str, parts: Sequence[Part]) -> Fragment:
    lines = [f"Check of {subject}"]
    for part in parts:
        lines.append(f"{part.name}: {part.verdict}".removesuffix(": "))
        body = part.report_text if part.report_text and part.verdict != "passed" else "\n".join(part.paragraphs)
        lines.append(textwrap.indent(body, "  "))
    return render("check.html", "\n".join(lines), subject=subject, parts=parts)
