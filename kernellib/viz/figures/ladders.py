"""A speed ladder's floor, rungs and figure, from the times that `kernellib bench FAMILY_ladder` stores."""

import difflib
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from kernellib.viz import text
from kernellib.viz.fragments import Fragment, render
from kernellib.viz.style import BLUE, INK, SKY, new_figure, picture

Times = Mapping[str, Any]
# When a smaller share of a rung's lines survives, a diff is harder to read than the new code.
LEAST_SHARE_FOR_A_DIFF = 0.3


def floor_table(times: Times) -> Fragment:
    bytes_per_us = times["copy_tb_per_s"] * 1e6
    counts = {**times["bytes"], "in all: the floor": sum(times["bytes"].values())}
    rows = [
        {"what must move": label, "bytes": f"{count:,}", "time": f"{count / bytes_per_us:,.1f} µs"}
        for label, count in counts.items()
    ]
    rate = f"An {times['device']} was measured to copy {times['copy_tb_per_s']:.2f} TB a second."
    return text.table(rows, caption=f"{times['problem']}. {rate}")


def rung_card(
    times: Times,
    number: int,
    *,
    idea: str,
    before: str,
    after: str,
    error_name: str,
    errors: Mapping[str, float],
    tolerance: float,
    live: bool,
) -> Fragment:
    """`before` and `after` are the sources of the rung below and of this one. `errors` says where each was seen."""
    rung = times["rungs"][number - 1]
    time = f"{rung['us']:,.1f} µs, which is {rung['us'] / times['floor_us']:,.2f} times the floor"
    if number > 1:
        time += f" and {times['rungs'][number - 2]['us'] / rung['us']:,.2f} times as fast as rung {number - 1}"
    time += f". It was measured {'just now' if live else 'earlier'} on an {times['device']}."
    seen = ", and ".join(f"{error:.2g} {where}" for where, error in errors.items())
    check = f"The {error_name} against the reference is {seen}. The limit is {tolerance:g}."
    shared = difflib.SequenceMatcher(a=before.splitlines(), b=after.splitlines()).ratio()
    code = text.diff(before, after) if shared >= LEAST_SHARE_FOR_A_DIFF else text.listing(after, "python")
    heading = f"Rung {number}: {rung['name']}"
    return render(
        "rung.html",
        f"{heading}. {time}",
        heading=heading,
        idea=idea,
        code=code.html if after else "",
        time=time,
        check=check,
    )


@picture
def draw_ladder(times: Times) -> Figure:
    microseconds = [rung["us"] for rung in times["rungs"]]
    floor, last = times["floor_us"], microseconds[-1]
    title = f"The last rung is {microseconds[0] / last:,.1f} times as fast as the first"
    figure = new_figure(f"{title}, and takes {last / floor:,.2f} times the floor", 1.35 + 0.4 * len(microseconds))
    axes = figure.subplots()
    axes.set_title(f"{times['problem']}, on an {times['device']}", wrap=True)
    names = [f"{number}. {rung['name']}" for number, rung in enumerate(times["rungs"], 1)]
    bars = axes.barh(names, microseconds, 0.62, color=[SKY] * (len(names) - 1) + [BLUE])
    axes.bar_label(bars, [f"{time:,.1f} µs" for time in microseconds], padding=4)
    axes.axvline(floor, color=INK, linewidth=1, linestyle="--", label=f"the floor, {floor:,.1f} µs")
    axes.set(xlabel="microseconds", xlim=(0, 1.14 * max(microseconds)))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    return figure
