"""A folder of reports, each a single file, with an index and links from one to the next."""

import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import jinja2
from pygments.formatters import HtmlFormatter

from kernellib.publish import page
from kernellib.publish._paths import without_local_paths
from kernellib.publish._scratch import scratch
from kernellib.publish.running import reading_order
from kernellib.publish.runs import Run
from kernellib.publish.summary import Summary
from kernellib.viz.fragments import Fragment

INDEX = "index.html"
_GENERATOR = '<meta name="generator" content="kernellib">'
_NEIGHBOURS = re.compile(r'<nav class="neighbours".*?</nav>(?=\s*</footer>\s*</body>\s*</html>\s*\Z)', re.DOTALL)

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("kernellib.publish"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals["generator"] = _GENERATOR


def prepare(folder: Path, names: Sequence[str]) -> None:
    """Before anything runs, make sure that the reports can be written, and that no other page is lost by it."""
    if len(set(names)) < len(names):
        raise ValueError("two of the notebooks have the same name, so one report would replace the other")
    if Path(INDEX).stem in names:
        raise ValueError(f"the report of index.ipynb would replace the site's {INDEX}; rename the notebook")
    if (folder / INDEX).exists() and _GENERATOR not in _read(folder / INDEX):
        raise ValueError(f"{folder / INDEX} is not kernellib's, and would be replaced; choose another --out")
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def publish(folder: Path, runs: Iterable[Run], explorer: Fragment) -> None:
    """Add the runs to the reports that `folder` has. Nothing is written until every page is ready."""
    pages = {path.name: _read(path) for path in folder.glob("*.html") if path.is_file()}
    pages |= {f"{run.name}.html": _report(without_local_paths(run)) for run in runs}
    names = sorted(sorted(pages), key=reading_order)
    summaries = {name: summary for name in names if (summary := Summary.in_page(pages[name]))}
    order = [None, *summaries.items(), None]
    ready = {}
    for before, name, after in zip(order, summaries, order[2:], strict=False):
        links = _templates.get_template("neighbours.html").render(before=before, after=after)
        ready[name] = _NEIGHBOURS.sub(links.replace("\\", r"\\"), pages[name])
    ready[INDEX] = _templates.get_template("index.html").render(summaries=summaries, explorer=explorer)
    with scratch(inside=folder) as staging:
        for name, html in ready.items():
            (staging.folder / name).write_text(html, encoding="utf-8")
        for name in ready:
            (staging.folder / name).replace(folder / name)


def _report(run: Run) -> str:
    code_css = HtmlFormatter().get_style_defs(".highlight")
    template = _templates.get_template("report.html")
    return template.render(run=run, summary=Summary.of(run), body=page.render(run), code_css=code_css)


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")
