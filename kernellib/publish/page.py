"""The cells of an executed notebook as HTML, with nothing to fetch."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from bs4 import BeautifulSoup
from nbconvert import HTMLExporter

from kernellib.publish.prose import to_html
from kernellib.publish.runs import Run


@dataclass(frozen=True)
class Body:
    html: str
    # Each section's anchor and heading.
    sections: dict[str, str]


class _Exporter(HTMLExporter):
    folder: Path | None = None

    @jinja2.pass_context
    def markdown2html(self, context: Any, source: str) -> str:
        return to_html(source, context.get("cell", {}).get("attachments"), self.folder)


def render(run: Run) -> Body:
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
    sections: dict[str, str] = {}
    for heading in cells.select(".text_cell h2"):
        # JupyterLab's anchors, so that one link serves both.
        anchor = heading.text.replace(" ", "-")
        heading["id"] = anchor = f"{anchor}-{len(sections)}" if anchor in sections else anchor
        sections[anchor] = heading.text
    return Body(str(cells), sections)
