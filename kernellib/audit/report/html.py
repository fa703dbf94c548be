"""An outline as HTML. The template escapes everything, and loads nothing."""

import math

import jinja2

from kernellib.audit.report.outline import Outline

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("kernellib.audit.report", "."),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
# A narrower range reads better on a linear axis.
_LOG_FROM_RATIO = 100
# The percentages of the axis that the labels of its ends leave free on a phone.
_ROOM = (14, 76)


def page(outline: Outline) -> str:
    return _render(outline, whole_page=True)


def fragment(outline: Outline) -> str:
    return _render(outline, whole_page=False)


def _render(outline: Outline, whole_page: bool) -> str:
    marks, ends, decades = [], [], []
    if len(outline.tried) > 1:
        first, last = min(outline.tried), max(outline.tried)
        logarithmic = first >= 0 and last > _LOG_FROM_RATIO * max(first, 1)
        scale = math.log1p if logarithmic else float

        def percent(size: int) -> float:
            return round(100 * (scale(size) - scale(first)) / (scale(last) - scale(first)), 2)

        marks = [(percent(size), size, outcome) for size, outcome in outline.tried.items()]
        ends = [(0, first), (100, last)]
        powers = range(1, len(str(last)), 1 + len(str(last)) // 8) if logarithmic else ()
        decades = [(percent(10**power), power) for power in powers if _ROOM[0] < percent(10**power) < _ROOM[1]]
    return _TEMPLATES.get_template("report.html").render(
        outline=outline, marks=marks, ends=ends, decades=decades, whole_page=whole_page
    )
