"""A figure of where an engine's decode step spends its time on the GPU, without and with the plugin."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from kernellib.viz.style import BLUE, GREEN, GREY, ORANGE, PALE, PURPLE, RED, new_figure, picture

Microseconds = Mapping[str, float]
# The first two jobs are those that the plugin does not replace.
PAINTS = ((PALE, ""), (GREY, ""), (BLUE, ""), (GREEN, "//"), (ORANGE, "\\\\"), (PURPLE, ".."), (RED, "xx"))


@picture
def draw_steps(steps: Mapping[str, tuple[Microseconds, Microseconds]], device: str) -> Figure:
    """For each named case, a step's time by job, before and after."""
    shares = [sum(after.values()) / sum(before.values()) for before, after in steps.values()]
    title = f"With the plugin, a step's kernels take {min(shares):.0%} to {max(shares):.0%} as long, on an {device}"
    figure = new_figure(title, 1.1 + 1.3 * len(steps))
    panels = figure.subplots(len(steps), squeeze=False)[:, 0]
    for axes, (case, sides) in zip(panels, steps.items(), strict=True):
        ends = [0.0, 0.0]
        for job, (colour, hatch) in zip(sides[0], PAINTS, strict=False):
            times = [side[job] for side in sides]
            bars = axes.barh(["vLLM", "with the plugin"], times, left=ends, color=colour, hatch=hatch, label=job)
            ends = [end + time for end, time in zip(ends, times, strict=True)]
        axes.bar_label(bars, [f"{end:,.0f}" for end in ends], padding=4)
        axes.set(title=case, xlim=(0, 1.08 * max(ends)), ylim=(1.5, -0.5))
        axes.xaxis.set_major_formatter("{x:,.0f}")
    panels[-1].set_xlabel("microseconds of kernels in one decode step")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(PAINTS))
    return figure
