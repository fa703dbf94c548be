"""An outline as text, with colours for a terminal."""

import textwrap

from rich.text import Text

from kernellib.audit.report.outline import Outline, Row, Section

_COLOURS = {"fault": "red", "warning": "yellow", "undecided": "yellow", "clean": "green"}
_WIDTH = 110
_LABEL_WIDTH = 13
# What the audit covered matters less than what it found.
_QUIET = ("audited", "tried", "masked")


def styled(outline: Outline) -> Text:
    text = Text.assemble(
        (outline.verdict.upper(), f"bold {_COLOURS[outline.verdict]}"), "  ", (outline.headline, "bold"), "\n"
    )
    for row in outline.scope:
        _add_row(text, row, "")
    for section in outline.sections:
        _add_section(text, section)
    text.append("\n")
    for row in outline.rows:
        _add_row(text, row, "dim" if row[0] in _QUIET else "")
    for outcome, sizes in outline.sizes:
        _add_row(text, (f"  {outcome}", sizes), "dim")
    text.rstrip()
    return text


def _add_section(text: Text, section: Section) -> None:
    text.append(f"\n{section.label}", f"bold {_COLOURS[section.tone]}")
    text.append(" (warning)" if section.tone == "warning" else "")
    text.append(f" in {section.kernel}" if section.kernel else "")
    text.append(f", {section.place}\n" if section.place else "\n")
    text.append(textwrap.fill(section.message, _WIDTH, initial_indent="  ", subsequent_indent="  ") + "\n")
    if section.excerpt:
        text.append("\n")
        for number, line in section.excerpt.items():
            blamed = number == section.line
            text.append(f"  {'>' if blamed else ' '} {number:>4} | {line}\n", "bold" if blamed else "dim")
        text.append("\n" if section.rows else "")
    for row in section.rows:
        _add_row(text, row, "bold" if row[0] == "fix" else "")


def _add_row(text: Text, row: Row, style: str) -> None:
    label, content = row
    lines = textwrap.wrap(content, _WIDTH - _LABEL_WIDTH, break_long_words=False, break_on_hyphens=False)
    text.append(f"  {label:<{_LABEL_WIDTH}}", "dim")
    text.append(f"\n  {'':<{_LABEL_WIDTH}}".join(lines) + "\n", style)
