"""The overflow threshold of any kernel: an offset against the index or the size that makes it grow."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kernellib.audit.model.findings import LaneTrace
from kernellib.audit.report.report import Report
from kernellib.limits import Limit
from kernellib.viz.drawing.growth import Growth, growth_of
from kernellib.viz.style import BLUE, GREY, INK, PALE, PURPLE, new_figure, picture

__all__ = ["draw_offsets"]

# The colour of a wrapped lane, dark enough for text.
_DARK_PURPLE = "#8f3f6f"
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


@picture
def draw_offsets(
    source: Limit | Report | Mapping[int, LaneTrace] | None, index_name: str | None = None, title: str | None = None
) -> Figure:
    """An offset against an index, with the first that fails and what the offset becomes there.

    `source` is the result of `limits.index_limit`, the report of a search by `audit.check`, or a trace for each of
    several indices. `index_name` is the unit, such as "slot". For a report it defaults to the size that was searched.
    """
    is_size = isinstance(source, Report)
    unit = index_name or (source.search.name if isinstance(source, Report) and source.search else "index")
    growth = growth_of(source, unit)
    first, into = growth.first_failing, f" into {growth.tensor}" if growth.tensor else ""
    if first is None:
        figure = new_figure(title or f"No offset{into} wraps", 3.6)
        _draw_whole(figure.subplots(), growth, unit, has_size=False)
        return figure
    where = f"{unit} = {first:,}" if is_size else f"{unit} {first:,}"
    width = f"An {source.index_type}".replace("An u", "A u") if isinstance(source, Limit) else "The"
    found = f"{width} offset{into} {'wraps from' if growth.is_exact else 'has wrapped by'} {where}"
    figure = new_figure(title or f"{found}, at {_size(growth.gigabytes or 0)}", 3.8)
    whole, zoom = figure.subplots(1, 2, width_ratios=[5, 3])
    _draw_whole(whole, growth, unit, has_size=True)
    _draw_close_up(zoom, growth, unit)
    return figure


def _draw_whole(axes: Axes, growth: Growth, unit: str, has_size: bool) -> None:
    first = growth.first_failing
    # A search also tries sizes far beyond the threshold, which would squeeze the rest into a corner.
    known = {index: it for index, it in growth.offsets.items() if not first or index <= max(3 * first, first + 4)}
    indices, exact = np.array(list(known), dtype=float), np.array(list(known.values()), dtype=float)
    scale, scale_name = _scale(max(exact.max(), growth.limit))
    dots = {"marker": "o", "markersize": 2.5} if growth.tensor else {}
    axes.plot(indices, exact / scale, color=BLUE, linewidth=2, label="exact", **dots)  # type: ignore[arg-type]
    axes.axhline(growth.limit / scale, color=INK, linewidth=0.8, linestyle=":")
    axes.annotate(_power(growth.limit), (0, growth.limit / scale), (4, 3), ("axes fraction", "data"), "offset points")
    lowest = min(growth.limit - growth.period, 0) if first is not None else 0
    if first is not None and growth.fault is not None:
        _draw_wrapped(axes, growth, indices, exact, scale)
        axes.plot([first] * 2, np.divide(growth.fault, scale), color=GREY, linewidth=0.8)
        axes.plot(first, growth.fault[1] / scale, "X", color=PURPLE, markersize=8, markeredgecolor=_DARK_PURPLE)
        label, place = f"{unit} = {first:,}", (first, growth.fault[1] / scale)
        axes.annotate(
            label, place, (-8, 2), textcoords="offset points", ha="right", fontweight="bold", parse_math=False
        )
        axes.legend(loc="upper left")
    if lowest < 0:
        axes.axhspan(1.15 * lowest / scale, 0, color=PALE, alpha=0.6, linewidth=0)
        axes.annotate("before the tensor", (0, 0), (4, -12), ("axes fraction", "data"), "offset points", color=GREY)
    top = max(exact.max() * 1.08, growth.limit * (1.7 if first is not None else 1.15))
    axes.set_ylim(min(1.15 * lowest, -0.04 * top) / scale, top / scale)
    axes.set_xlabel(unit, parse_math=False)
    axes.set_ylabel(f"offset of {growth.subject}" + f"\n({scale_name} of elements)" * (scale > 1), parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    if has_size and len(known) > 1 and (np.diff(exact) >= 0).all():
        _add_sizes(axes, indices, exact * growth.itemsize)


def _draw_wrapped(axes: Axes, growth: Growth, indices: np.ndarray, exact: np.ndarray, scale: float) -> None:
    assert growth.first_failing is not None
    fine = np.linspace(growth.first_failing, indices[-1], 400)
    offsets = np.interp(fine, indices, exact)
    computed = np.array([growth.wrapped(offset) for offset in offsets])
    computed[np.append(False, np.diff(computed) < -growth.period / 2) | (offsets < growth.limit)] = np.nan
    axes.plot(fine, computed / scale, color=PURPLE, linewidth=2, linestyle="--", label="wrapped")
    if (computed > 0.1 * growth.limit).any():
        end = (fine[-1], np.nanmax(computed) / scale)
        text = "back inside the tensor,\nat the wrong place"
        axes.annotate(text, end, (0, 4), textcoords="offset points", ha="right", color=_DARK_PURPLE, fontsize=8.5)


def _add_sizes(axes: Axes, indices: np.ndarray, nbytes: np.ndarray) -> None:
    """Round sizes along the top, at the indices that reach them."""
    scale, name = next((it for it in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if nbytes[-1] >= it[0]), (1, "bytes"))
    sizes = np.array(MaxNLocator(5).tick_values(0, nbytes[-1] / scale))
    sizes = sizes[(sizes * scale >= nbytes[0]) & (sizes * scale <= nbytes[-1])]
    top = axes.secondary_xaxis("top")
    top.set_xticks(np.interp(sizes * scale, nbytes, indices), [f"{size:,g}" for size in sizes])
    top.set_xlabel(f"size of the tensor ({name})")


def _draw_close_up(axes: Axes, growth: Growth, unit: str) -> None:
    first = growth.first_failing
    assert first is not None
    assert growth.fault is not None
    before = [index for index in growth.offsets if index < first][-1:]
    indices = [*before, first]
    heights = [growth.offsets[index] - growth.limit for index in before] + [growth.fault[0] - growth.limit]
    reach = max(*map(abs, heights), 1)
    axes.axhline(0, color=INK, linewidth=0.8, linestyle=":")
    axes.annotate(_power(growth.limit), (0, 0), (4, 3), ("axes fraction", "data"), "offset points")
    for place, (index, height) in enumerate(zip(indices, heights, strict=True)):
        fails = index == first
        axes.plot(place, height, "X" if fails else "o", color=PURPLE if fails else BLUE, markersize=9, zorder=3)
        text = f"{growth.fault[0]:,}\nbecomes {growth.fault[1]:,}" if fails else f"{growth.offsets[index]:,}"
        text += "" if fails else " fits" if height < 0 else ",\nbut no lane wraps"
        shift, side = ((0, 9), "bottom") if fails else ((0, -9), "top")
        axes.annotate(text, (place, height), shift, textcoords="offset points", ha="center", va=side)
    axes.set(xlim=(-0.7, len(indices) - 0.2), ylim=(-1.6 * reach, 1.9 * reach), yticks=[])
    axes.set_title("The last good and the first bad" if before else "The first bad")
    axes.set_xticks(range(len(indices)), [f"{index:,}" for index in indices])
    axes.set_xlabel(unit, parse_math=False)
    axes.spines["left"].set_visible(False)


def _scale(largest: float) -> tuple[float, str]:
    names = ((1e18, "quintillions"), (1e12, "trillions"), (1e9, "billions"), (1e6, "millions"))
    return next((each for each in names if largest >= each[0]), (1, ""))


def _power(number: int) -> str:
    return "2" + str(number.bit_length() - 1).translate(_SUPERSCRIPTS) if number.bit_count() == 1 else f"{number:,}"


def _size(gigabytes: float) -> str:
    return f"{gigabytes:,.2f} GB" if gigabytes >= 0.1 else f"{gigabytes * 1e9:,.0f} bytes"
