"""Figures of a paged KV cache: who owns each page, a table's bytes as two types, and each worker's share."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from kernellib.viz.style import BLUE, GREEN, GREY, INK, ORANGE, PALE, PURPLE, RED, SKY, new_figure, picture

REQUEST_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, SKY)
# A figure has room for a label in each of this many columns and rows. Beyond that, the cells shrink and have none.
LABELLED_COLUMNS, LABELLED_ROWS = 24, 16
ROW_INCHES = 0.32
# The bytes of a table are drawn in lines of this many int64 entries, and in no more than this many lines.
ENTRIES_PER_LINE, MAX_LINES = 4, 4


def _colour(request: int) -> str:
    return REQUEST_COLOURS[request % len(REQUEST_COLOURS)]


@picture
def draw_pages(pages: Sequence[Sequence[int]], last_page_len: Sequence[int], page_size: int, n_pages: int) -> Figure:
    """`pages` has each request's page numbers, in order."""
    owned = [
        (request, place, page, last if place == len(row) - 1 else page_size)
        for request, (row, last) in enumerate(zip(pages, last_page_len, strict=True))
        for place, page in enumerate(row)
    ]
    requests, places, numbers, tokens = np.array(owned).T
    colours, shares = [_colour(request) for request in requests], tokens / page_size
    columns = max(min(n_pages, LABELLED_COLUMNS), math.isqrt(2 * n_pages))
    cache_rows, longest = -(-n_pages // columns), max(map(len, pages))
    heights = [ROW_INCHES * min(rows, LABELLED_ROWS) + 0.1 for rows in (len(pages), cache_rows)]
    owners = "1 request owns" if len(pages) == 1 else f"{len(pages):,} requests own"
    title = f"{owners} {len(owned):,} of {n_pages:,} pages, and only a request's last page may be partly full"
    figure = new_figure(title, 1.7 + sum(heights))
    table, cache = figure.subplots(2, height_ratios=heights)

    _fill_cells(table, places, requests, shares, colours)
    table.set(title="Each request's pages, as indices lists them", xlabel="place in the request's list")
    table.set(xlim=(-0.5, max(longest, min(columns, LABELLED_COLUMNS)) - 0.5))
    _label_requests(table, len(pages))
    if longest <= LABELLED_COLUMNS and len(pages) <= LABELLED_ROWS:
        for request, place, page, _ in owned:
            table.text(place, request, str(page), ha="center", va="center", size=8.5)

    free = np.setdiff1d(np.arange(n_pages), numbers)
    _fill_cells(cache, free % columns, free // columns, np.ones(len(free)), [PALE] * len(free))
    _fill_cells(cache, numbers % columns, numbers // columns, shares, colours)
    cache.set(title="The cache, with each page filled to its number of tokens", xlabel="page")
    cache.set(xlim=(-0.5, columns - 0.5), ylim=(cache_rows - 0.5, -0.5))
    lines = range(0, cache_rows, -(-cache_rows // LABELLED_ROWS))
    cache.set_yticks(lines, [f"{line * columns:,} +" if cache_rows > 1 else "" for line in lines])
    if columns <= LABELLED_COLUMNS and cache_rows <= LABELLED_ROWS:
        cache.set_title("The cache, with each page filled to its number of tokens and labelled with its request")
        for request, _, page, _ in owned:
            cache.text(page % columns, page // columns, f"r{request}", ha="center", va="center", size=8.5)
    for axes in (table, cache):
        axes.xaxis.set_major_locator(MaxNLocator(LABELLED_COLUMNS // 2 + 4, steps=[1, 2, 5, 10], integer=True))
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
    return figure


def _fill_cells(axes: Axes, columns: np.ndarray, rows: np.ndarray, shares: np.ndarray, colours: Sequence[str]) -> None:
    """Outline a cell at each place, and fill this share of it from the left."""

    def outlines(widths: np.ndarray) -> list[np.ndarray]:
        left, top, bottom = columns - 0.45, rows - 0.42, rows + 0.42
        corners = [(left, top), (left + 0.9 * widths, top), (left + 0.9 * widths, bottom), (left, bottom)]
        return list(np.array(corners).transpose(2, 0, 1))

    axes.add_collection(PolyCollection(outlines(shares), facecolors=[(each, 0.45) for each in colours], linewidths=0))
    axes.add_collection(PolyCollection(outlines(np.ones_like(shares)), facecolors="none", edgecolors=colours))


def _label_requests(axes: Axes, count: int) -> None:
    rows = range(0, count, -(-count // LABELLED_ROWS))
    axes.set_yticks(rows, [f"request {row}" for row in rows])
    axes.set_ylim(count - 0.5, -0.5)


@picture
def draw_words(memory: bytes, meant: Sequence[int], read: Sequence[int]) -> Figure:
    """An int64 vector's bytes, the numbers that they are, and the int32 words that a kernel takes from them."""
    wrong = sum(a != b for a, b in zip(meant, read, strict=True))
    lines, line_bytes = min(-(-len(meant) // ENTRIES_PER_LINE), MAX_LINES), 8 * min(len(meant), ENTRIES_PER_LINE)
    title = f"Read as int32, {wrong} of {len(meant)} int64 lengths are wrong, and nothing faults"
    figure = new_figure(title, 0.9 + 1.7 * lines)
    for line, axes in enumerate(figure.subplots(lines, squeeze=False)[:, 0]):
        start = line * line_bytes
        end = min(start + line_bytes, len(memory))
        for at in range(start, end):
            _box(axes, at, 1, 1, f"{memory[at]:02x}", _colour(at // 8), INK if memory[at] else GREY)
        for request in range(start // 8, end // 8):
            _box(axes, 8 * request, 8, 0, f"request {request}: {meant[request]}", _colour(request), INK)
        for request in range(start // 4, min(end // 4, len(read))):
            mark, ink = ("", INK) if read[request] == meant[request] else (" ✗", RED)
            _box(axes, 4 * request, 4, 2, f"request {request}:\n{read[request]}{mark}", _colour(request), ink)
        if (unread := max(start, 4 * len(read))) < end:
            axes.text((unread + end) / 2, 2, "never read", ha="center", va="center", color=GREY)
        axes.set_yticks(range(3), ["as written, int64", "bytes", "as read, int32"])
        axes.set(xticks=range(start, end + 1, 4), xlim=(start, start + line_bytes), ylim=(2.55, -0.5))
        axes.spines["left"].set_visible(False)
        axes.tick_params(axis="y", length=0)
    shown = f" (the first {end} of {len(memory):,})" if end < len(memory) else ""
    axes.set_xlabel(f"byte of last_page_len{shown}")
    return figure


def _box(axes: Axes, left: int, width: int, row: int, text: str, colour: str, ink: str) -> None:
    axes.add_patch(Rectangle((left + 0.06, row - 0.42), width - 0.12, 0.84, facecolor=(colour, 0.2), edgecolor=colour))
    axes.text(left + width / 2, row, text, ha="center", va="center", color=ink, size=9)


@picture
def draw_damage(lengths: Sequence[int], attended: Sequence[int], errors: Sequence[float]) -> Figure:
    """Each request's true length, the tokens that the kernel took, and the relative error of its output."""
    title = f"{sum(error > 0 for error in errors)} of {len(errors)} outputs are wrong, by up to {max(errors):.0%}"
    figure = new_figure(title, 1.5 + ROW_INCHES * min(len(lengths), LABELLED_ROWS))
    tokens, outputs = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    rows = range(len(lengths))
    kept = [min(pair) for pair in zip(lengths, attended, strict=True)]
    tokens.barh(rows, kept, 0.6, color=BLUE, label="attended")
    marks = [(lengths, "dropped", RED, "////"), (attended, "stale, yet read", ORANGE, "xxxx")]
    for ends, label, colour, hatch in marks:
        if marked := [(row, ends[row] - kept[row], kept[row]) for row in rows if ends[row] > kept[row]]:
            places, widths, starts = zip(*marked, strict=True)
            tokens.barh(places, widths, 0.6, starts, color="white", edgecolor=colour, hatch=hatch, label=label)
    _label_requests(tokens, len(lengths))
    tokens.set_xlabel("token")
    labels = [f"{error:.0%}" + ("" if count else ", all zeros") for error, count in zip(errors, attended, strict=True)]
    bars = outputs.barh(rows, errors, 0.6, color=RED)
    if len(lengths) <= LABELLED_ROWS:
        outputs.bar_label(bars, labels, padding=4)
    outputs.set(xlabel="relative L2 error of the output", xlim=(0, 1.6 * max(*errors, 0.1)))
    outputs.xaxis.set_major_formatter("{x:.0%}")
    outputs.locator_params(axis="x", nbins=4)
    figure.legend(loc="outside lower left", ncols=3)
    return figure


@picture
def draw_shares(lengths: Sequence[int], shares: Sequence[Sequence[tuple[int, int]]]) -> Figure:
    """`shares` has each worker's segments, as (request, tokens)."""
    longest = max(sum(tokens for _, tokens in share) for share in shares)
    figure = new_figure(f"The busiest worker reads {longest:,} tokens; the longest request has {max(lengths):,}", 3)
    whole, cut = figure.subplots(1, 2, sharey=True, width_ratios=[1, 2])
    whole.bar(range(len(lengths)), lengths, color=[_colour(request) for request in range(len(lengths))])
    whole.set(title="A worker for each request", xlabel="request", ylabel="tokens")
    whole.yaxis.set_major_formatter("{x:,.0f}")
    whole.locator_params(axis="x", integer=True)
    for worker, share in enumerate(shares):
        start = 0
        for request, tokens in share:
            cut.bar(worker, tokens, bottom=start, color=_colour(request))
            start += tokens
    cut.set(title="Laid end to end, and cut equally", xlabel="worker")
    cut.locator_params(axis="x", integer=True)
    return figure
