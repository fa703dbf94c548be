"""Figures of a paged KV cache: who owns each page, a table's bytes as two types, and each worker's share."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from kernellib.viz.style import BLUE, GREEN, GREY, INK, ORANGE, PALE, PURPLE, RED, SKY, new_figure, picture

REQUEST_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, SKY)


def _colour(request: int) -> str:
    return REQUEST_COLOURS[request % len(REQUEST_COLOURS)]


@picture
def draw_pages(pages: Sequence[Sequence[int]], last_page_len: Sequence[int], page_size: int, n_pages: int) -> Figure:
    """`pages` has each request's page numbers, in order."""
    used = sum(map(len, pages))
    figure = new_figure(f"{len(pages)} requests own {used} of {n_pages} pages; only the last of each may be short", 3.4)
    axes = figure.subplots()
    axes.bar(range(n_pages), 1, 0.86, color=PALE)
    at = (n_pages - used) / 2
    for request, (owned, last) in enumerate(zip(pages, last_page_len, strict=True)):
        colour = _colour(request)
        axes.text(at + (len(owned) - 1) / 2, 2.5, f"request {request}", ha="center", color=colour, weight="bold")
        for number, page in enumerate(owned):
            tokens = last if number == len(owned) - 1 else page_size
            axes.add_patch(Rectangle((at - 0.43, 2), 0.86, 0.4, facecolor="white", edgecolor=colour, linewidth=1.5))
            axes.text(at, 2.2, str(page), ha="center", va="center")
            axes.plot([at, page], [2, 1], color=colour, linewidth=0.9)
            axes.bar(page, tokens / page_size, 0.86, color=colour)
            if tokens < page_size:
                axes.text(page, min(tokens / page_size + 0.03, 0.84), f"{tokens}/{page_size}", ha="center", va="bottom")
            at += 1
    axes.set_yticks([0.5, 2.2], ["the cache", "indices"])
    axes.set(xticks=range(n_pages), xlabel="page, filled to its number of tokens", ylim=(0, 2.75))
    axes.spines["left"].set_visible(False)
    axes.tick_params(length=0)
    return figure


@picture
def draw_words(memory: bytes, meant: Sequence[int], read: Sequence[int]) -> Figure:
    """An int64 vector's bytes, the numbers that they are, and the int32 words that a kernel takes from them."""
    wrong = sum(a != b for a, b in zip(meant, read, strict=True))
    figure = new_figure(f"Read as int32, {wrong} of {len(meant)} int64 lengths are wrong, and nothing faults", 2.6)
    axes = figure.subplots()
    for at, byte in enumerate(memory):
        _box(axes, at, 1, 1, f"{byte:02x}", _colour(at // 8), INK if byte else GREY, size=min(9, 300 / len(memory)))
    for request, (right, got) in enumerate(zip(meant, read, strict=True)):
        _box(axes, 8 * request, 8, 0, f"request {request}: {right}", _colour(request), INK)
        mark, ink = ("", INK) if got == right else (" ✗", RED)
        _box(axes, 4 * request, 4, 2, f"request {request}:\n{got}{mark}", _colour(request), ink)
    axes.text(6 * len(meant), 2, "never read", ha="center", va="center", color=GREY)
    axes.set_yticks(range(3), ["as written, int64", "bytes", "as read, int32"])
    axes.set(xticks=range(0, len(memory) + 1, 4), xlim=(0, len(memory)), ylim=(2.55, -0.5))
    axes.set_xlabel("byte of last_page_len")
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)
    return figure


def _box(axes: Axes, left: int, width: int, row: int, text: str, colour: str, ink: str, size: float = 9) -> None:
    axes.add_patch(Rectangle((left + 0.06, row - 0.42), width - 0.12, 0.84, facecolor=(colour, 0.2), edgecolor=colour))
    axes.text(left + width / 2, row, text, ha="center", va="center", color=ink, size=size)


@picture
def draw_damage(lengths: Sequence[int], attended: Sequence[int], errors: Sequence[float]) -> Figure:
    """Each request's true length, the tokens that the kernel took, and the relative error of its output."""
    title = f"{sum(error > 0 for error in errors)} of {len(errors)} outputs are wrong, by up to {max(errors):.0%}"
    figure = new_figure(title, 1.5 + 0.35 * len(lengths))
    tokens, outputs = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    rows = range(len(lengths))
    kept = [min(pair) for pair in zip(lengths, attended, strict=True)]
    tokens.barh(rows, kept, 0.6, color=BLUE, label="attended")
    marks = [(lengths, "dropped", RED, "////"), (attended, "stale, yet read", ORANGE, "xxxx")]
    for ends, label, colour, hatch in marks:
        if marked := [(row, ends[row] - kept[row], kept[row]) for row in rows if ends[row] > kept[row]]:
            places, widths, starts = zip(*marked, strict=True)
            tokens.barh(places, widths, 0.6, starts, color="white", edgecolor=colour, hatch=hatch, label=label)
    tokens.set_yticks(rows, [f"request {row}" for row in rows])
    tokens.set(xlabel="token", ylim=(len(lengths) - 0.5, -0.5))
    labels = [f"{error:.0%}" + ("" if count else ", all zeros") for error, count in zip(errors, attended, strict=True)]
    outputs.bar_label(outputs.barh(rows, errors, 0.6, color=RED), labels, padding=4)
    outputs.set(xlabel="relative L2 error of the output", xlim=(0, 1.5 * max(*errors, 0.1)))
    outputs.xaxis.set_major_formatter("{x:.0%}")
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
