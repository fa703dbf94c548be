"""One look for every figure, and the way that a notebook shows and saves one."""

import io
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec

import matplotlib
from matplotlib.figure import Figure

Arguments = ParamSpec("Arguments")

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, SKY, GREEN, ORANGE, RED, PURPLE = "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00", "#cc79a7"
INK, GREY, PALE = "#1f2933", "#7b8794", "#e4e7eb"
WIDTH_INCHES = 9.0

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

    def save(self, folder: str | Path | None, name: str) -> "Picture":
        """Write `name`.png into `folder`, unless there is none."""
        if folder:
            Path(folder).mkdir(parents=True, exist_ok=True)
            (Path(folder) / f"{name}.png").write_bytes(self._png)
        return self

    def _repr_png_(self) -> tuple[bytes, dict[str, str]]:
        return self._png, {"alt": self.figure.get_suptitle()}


def picture(draw: Callable[Arguments, Figure]) -> Callable[Arguments, Picture]:
    """Draw in the project's style without touching the reader's matplotlib settings."""

    @wraps(draw)
    def styled(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Picture:
        with matplotlib.rc_context(SETTINGS):
            return Picture(draw(*arguments, **keywords))

    return styled


def new_figure(conclusion: str, height_inches: float) -> Figure:
    figure = Figure(figsize=(WIDTH_INCHES, height_inches))
    figure.suptitle(conclusion, x=0.008, ha="left", parse_math=False)
    return figure
