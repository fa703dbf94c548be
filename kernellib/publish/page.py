"""An executed notebook as one HTML file, with its maths as MathML and nothing to fetch."""

import re
from pathlib import Path
from typing import Any

import nbformat
from latex2mathml.converter import convert
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from pygments.formatters import HtmlFormatter

TEMPLATES = Path(__file__).with_name("templates")


class _MathRenderer(IPythonRenderer):
    def inline_math(self, body: str) -> str:
        return convert(body)

    def block_math(self, body: str) -> str:
        return convert(body, display="block")


class _Exporter(HTMLExporter):
    def markdown2html(self, source: str) -> str:
        return MarkdownWithMath(renderer=_MathRenderer(escape=False, exclude_anchor_links=True)).render(source)


def render(executed: Path, passed: bool) -> str:
    notebook = nbformat.read(executed, as_version=4)
    exporter = _Exporter(
        template_name="basic",
        template_file="report.html.j2",
        extra_template_paths=[str(TEMPLATES)],
        exclude_input_prompt=True,
        exclude_output_prompt=True,
    )
    details = {
        "title": _title(notebook) or executed.stem,
        "passed": passed,
        "date": notebook.metadata.papermill.start_time[:10],
        "code_css": HtmlFormatter().get_style_defs(".highlight"),
    }
    page, _ = exporter.from_notebook_node(notebook, resources={"report": details})
    return page


def _title(notebook: Any) -> str | None:
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    heading = re.search(r"^# (.+)", prose, re.MULTILINE)
    return heading[1] if heading else None
