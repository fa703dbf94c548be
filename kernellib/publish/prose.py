"""A notebook's Markdown as HTML, with its maths as MathML, which a browser shows without scripts."""

import html
import re
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath


class _Renderer(IPythonRenderer):
    def inline_math(self, body: str) -> str:
        return _mathml(body, "inline")

    def block_math(self, body: str) -> str:
        return _mathml(body, "block")

    def latex_environment(self, name: str, body: str) -> str:
        return _mathml(rf"\begin{{{name}}}{body}\end{{{name}}}", "block")

    def link(self, text: str, url: str, title: str | None = None) -> str:
        """A link to the notebook next door leads to its report."""
        return super().link(text, re.sub(r"^(?:\./)?([^/:]+)\.ipynb(?=#|$)", r"\1.html", url), title)


def to_html(markdown: str, attachments: dict[str, dict[str, str]] | None = None, folder: Path | None = None) -> str:
    pictures: dict[str, Any] = {"embed_images": True, "path": str(folder)} if folder else {}
    renderer = _Renderer(escape=False, exclude_anchor_links=True, attachments=attachments, **pictures)
    return MarkdownWithMath(renderer=renderer).render(markdown)


def _mathml(latex: str, display: str) -> str:
    try:
        return convert(latex, display=display)
    except Exception:  # latex2mathml's errors share no base class, and a typo in a formula must not cost the report.
        return f"<code>{html.escape(latex)}</code>"
