"""HTML that a notebook shows inline: it carries its own data, style and script, and loads nothing."""

from dataclasses import dataclass

import jinja2

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("kernellib.viz"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["thousands"] = "{:,}".format


@dataclass(frozen=True, repr=False)
class Fragment:
    html: str
    summary: str

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return self.summary


def render(template: str, summary: str, **context: object) -> Fragment:
    """Fill a file of `templates/`. Every value is escaped; `summary` stands in where HTML cannot be shown."""
    return Fragment(_templates.get_template(template).render(context, summary=summary), summary)
