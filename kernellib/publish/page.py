"""The cells of an executed notebook as HTML, with nothing to fetch."""

import copy
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from bs4 import BeautifulSoup, Tag
from nbconvert import HTMLExporter

from kernellib.publish.prose import to_html
from kernellib.publish.runs import Run

# What fits across a phone of 360 px in a table's 13 px type. The padding of a column takes the room of two characters.
_PHONE_CHARACTERS, _COLUMN_PADDING = 42, 2


class _Exporter(HTMLExporter):
    folder: Path | None = None

    @jinja2.pass_context
    def markdown2html(self, context: Any, source: str) -> str:
        return to_html(source, context.get("cell", {}).get("attachments"), self.folder)


def render(run: Run) -> str:
    notebook = copy.deepcopy(run.notebook)
    if run.failed_cell is not None:
        # nbconvert turns tags into classes.
        notebook.cells[run.failed_cell].metadata.tags.append("failed-here")
        for cell in notebook.cells[run.failed_cell + 1 :]:
            if cell.cell_type == "code" and cell.execution_count is None:
                cell.metadata.tags.append("not-run")
    exporter = _Exporter(template_name="basic", exclude_input_prompt=True, exclude_output_prompt=True)
    exporter.folder = run.folder
    cells = BeautifulSoup(exporter.from_notebook_node(notebook)[0], "html.parser")
    for cell in cells.select(".celltag_failed-here"):
        cell["id"] = "failure"
    for figure in cells.select(".output_png img"):
        # On a phone, a tap enlarges a figure and the next one shrinks it, with no script.
        figure.wrap(cells.new_tag("label", attrs={"class": "zoom"}))
        figure.insert_before(cells.new_tag("input", attrs={"type": "checkbox", "hidden": ""}))
    for table in cells.select("table:not(.kl-explorer *, .kl-audit *)"):
        _mark_if_wide(table, cells)
    _list_sections(cells)
    return str(cells)


def _mark_if_wide(table: Tag, page: BeautifulSoup) -> None:
    """Prepare a plain table for the phone's layout, if its columns would not fit even with a word on each line."""
    rows = [row.select("th, td") for row in table.select("tr")]
    if len(table.select("thead tr")) != 1 or len({len(row) for row in rows}) != 1:
        return
    columns = list(zip(*rows, strict=True))
    longest_words = [max((len(word) for cell in column for word in cell.text.split()), default=0) for column in columns]
    if sum(longest_words) + _COLUMN_PADDING * len(columns) > _PHONE_CHARACTERS:
        table["class"] = " ".join([*filter(None, table.get_attribute_list("class")), "wide"])
        for heading, *values in columns:
            for value in values:
                value["data-heading"] = heading.text
                # A long name then breaks between its words, and not inside a number at its end.
                for text in list(value.strings):
                    first, *rest = re.split(r"(?<=[/_])(?=[^\W\d])", text)
                    text.replace_with(first, *(part for piece in rest for part in (page.new_tag("wbr"), piece)))


def _list_sections(cells: BeautifulSoup) -> None:
    links = cells.new_tag("nav", attrs={"class": "sections", "aria-label": "On this page"})
    anchors: set[str] = set()
    for heading in cells.select(".text_cell h2"):
        # JupyterLab's anchors, so that one link serves both.
        anchor = heading.text.replace(" ", "-")
        heading["id"] = anchor = f"{anchor}-{len(anchors)}" if anchor in anchors else anchor
        anchors.add(anchor)
        link = cells.new_tag("a", href=f"#{quote(anchor)}")
        link.string = heading.text
        links.append(link)
    if not anchors:
        return
    if title := cells.select_one(".text_cell h1"):
        title.insert_after(links)
    else:
        cells.insert(0, links)
