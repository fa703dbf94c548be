"""An outline as HTML. The template escapes everything, and loads nothing."""

import math

import jinja2

from kernellib.audit.rendering.outline import Outline

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("kernellib.audit.rendering", "."),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
# A narrower range reads better on a linear axis.
_LOG_FROM_RATIO = 100


def page(outline: Outline) -> str:
    return _render(outline, whole_page=True)


def fragment(outline: Outline) -> str:
    return _render(outline, whole_page=False)


def _render(outline: Outline, whole_page: bool) -> str:
    marks, ticks = [], []
    if len(outline.tried) > 1:
        first, last = min(outline.tried), max(outline.tried)
        logarithmic = first >= 0 and last > _LOG_FROM_RATIO * max(first, 1)
        scale = math.log1p if logarithmic else float

        def percent(size: int) -> float:
            return round(100 * (scale(size) - scale(first)) / (scale(last) - scale(first)), 2)

        marks = [(percent(size), size, outcome) for size, outcome in outline.tried.items()]
        decades = [10**power for power in range(0, len(str(last)), 1 + len(str(last)) // 8)] if logarithmic else []
        between = [size for size in decades if 10 < percent(size) < 85]
        ticks = [(percent(size), size) for size in (first, *between, last)]
    return _TEMPLATES.get_template("report.html").render(
        outline=outline, marks=marks, ticks=ticks, whole_page=whole_page
    )
