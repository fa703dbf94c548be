"""One look for every figure, and the way that a notebook shows and saves one."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec

from kernellib.audit.model.findings import LaneState

# Explorers take their colours from here, and must work without matplotlib. So it is loaded by the first figure.
if TYPE_CHECKING:
    from matplotlib.figure import Figure

Arguments = ParamSpec("Arguments")

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, SKY, GREEN, ORANGE, RED, PURPLE = "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00", "#cc79a7"
INK, GREY, PALE = "#1f2933", "#7b8794", "#e4e7eb"
WIDTH_INCHES = 9.0


@dataclass(frozen=True)
class Mark:
    label: str
    colour: str
    hatch: str = ""


# The five states of a lane, from the mildest to the gravest. templates/scene.css paints the same marks.
MARKS: dict[LaneState, Mark] = {
    "live": Mark("live", BLUE),
    "masked": Mark("masked, in range", GREY, "..."),
    "masked-out-of-range": Mark("masked, out of range", ORANGE, "///"),
    "out-of-range": Mark("live, out of range", RED, "xxx"),
    "wrapped": Mark("wrapped", PURPLE, "\\\\\\"),
}
# Light colours that tell programs or warps apart. None of them is the colour of a state.
TINTS = ("#a6d3f0", "#a5dcc6", "#f3e59a", "#cfc3ee", "#f5c9b0", "#c9dd9a", "#9fdde2")
# The plain colour of each paint, for a page that may show no hatching.
COLOURS: dict[str, str] = {
    **{state: mark.colour for state, mark in MARKS.items()},
    **{f"{kind}-{number}": tint for kind in ("tint", "shared") for number, tint in enumerate(TINTS)},
    "tensor": PALE,
    "chosen": BLUE,
    "clash": RED,
}

SETTINGS: dict[Any, Any] = {
    "figure.constrained_layout.use": True,
    "figure.dpi": 130,
    "figure.titlesize": 12,
    "figure.titleweight": "bold",
    "font.size": 9.5,
    "text.color": INK,
    "axes.edgecolor": GREY,
    "axes.labelcolor": INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.axisbelow": True,
    "grid.color": PALE,
    "xtick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.color": GREY,
    "ytick.labelcolor": INK,
    "legend.frameon": False,
    "hatch.linewidth": 0.7,
}


class Picture:
    """A finished figure. It shows itself in a notebook, with its title as the alternative text."""

    def __init__(self, figure: Figure) -> None:
        self.figure = figure
        png = io.BytesIO()
        figure.savefig(png, format="png", metadata={"Software": None})
        self._png = png.getvalue()

    @property
    def title(self) -> str:
        return self.figure.get_suptitle().replace("\n", " ")

    def save(self, folder: str | Path | None, name: str) -> Picture:
        """Write `name`.png into `folder`, unless there is none."""
        if folder:
            Path(folder).mkdir(parents=True, exist_ok=True)
            (Path(folder) / f"{name}.png").write_bytes(self._png)
        return self

    def _repr_png_(self) -> tuple[bytes, dict[str, str]]:
        return self._png, {"alt": self.title}


def picture(draw: Callable[Arguments, Figure]) -> Callable[Arguments, Picture]:
    """Draw in the project's style without touching the reader's matplotlib settings."""

    @wraps(draw)
    def styled(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Picture:
        import matplotlib

        with matplotlib.rc_context(SETTINGS):
            return Picture(draw(*arguments, **keywords))

    return styled


def new_figure(conclusion: str, height_inches: float) -> Figure:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(WIDTH_INCHES, height_inches))
    figure.suptitle(wrap_title(conclusion), x=0.008, ha="left", parse_math=False)
    return figure


def wrap_title(title: str) -> str:
    """About 90 bold letters fit across a figure."""
    return "\n".join(textwrap.fill(line, 90) for line in title.split("\n"))
