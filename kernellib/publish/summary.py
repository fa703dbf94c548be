"""What the index says of a run. Each report carries its own, so that a later run can list it without running it."""

import html
import json
import re
from dataclasses import asdict, dataclass
from typing import Any

from bs4 import BeautifulSoup

from kernellib.publish.parameters import INJECTED_TAG, assignments, changed
from kernellib.publish.prose import to_html
from kernellib.publish.runs import Run

_FAILURE_CHARACTERS = 300


@dataclass(frozen=True)
class Summary:
    title: str
    finding: str
    # A PNG in base64.
    picture: str | None
    date: str
    seconds: int
    device: str
    versions: str
    failure: str | None
    # Those that differ from the notebook's defaults, such as "length = 200".
    parameters: list[str]

    @classmethod
    def of(cls, run: Run) -> "Summary":
        """The picture is the first of the cell whose id or tag is `cover`, or else the notebook's first.

        A figure's title states its conclusion, so that is the finding. Failing that, the opening sentence is.
        """
        cells, timing = run.notebook.cells, run.notebook.metadata.papermill
        markdown = [to_html(cell.source, cell.get("attachments")) for cell in cells if cell.cell_type == "markdown"]
        prose = BeautifulSoup("".join(markdown), "html.parser")
        picture, conclusion = _cover(cells)
        opening = re.split(r"(?<=[.!?]) ", " ".join(prose.p.text.split()))[0] if prose.p else ""
        return cls(
            title=prose.h1.text if prose.h1 else run.name,
            finding=" ".join(conclusion.split()) or opening,
            picture=picture,
            date=timing.start_time[:16].replace("T", " ") + " UTC",
            seconds=round(timing.duration),
            device=run.device,
            versions=run.versions,
            failure=run.failure and run.failure.splitlines()[0][:_FAILURE_CHARACTERS],
            parameters=changed(run.notebook),
        )

    def as_tag(self) -> str:
        return f'<meta name="kernellib-summary" content="{html.escape(json.dumps(asdict(self)))}">'

    @classmethod
    def in_page(cls, page: str) -> "Summary | None":
        """None for a page that is not a report."""
        tag = re.search(r'<meta name="kernellib-summary" content="([^"]*)">', page)
        if not tag:
            return None
        try:
            stored = json.loads(html.unescape(tag[1]))
            if "parameters" not in stored:
                stored["parameters"] = _parameters_in(page)
            return cls(**stored)
        except (ValueError, TypeError):
            return None


def _parameters_in(page: str) -> list[str]:
    """A report of release 0.1.0 has them only in its injected cell."""
    cell = BeautifulSoup(page, "html.parser").select_one(f".celltag_{INJECTED_TAG} .input_area")
    return assignments(cell.text) if cell else []


def _cover(cells: list[Any]) -> tuple[str | None, str]:
    for cell in sorted(cells, key=lambda cell: "cover" not in (cell.get("id"), *cell.metadata.get("tags", ()))):
        for output in cell.get("outputs", ()):
            if "image/png" in output.get("data", {}):
                return output.data["image/png"], output.metadata.get("image/png", {}).get("alt", "")
    return None, ""
