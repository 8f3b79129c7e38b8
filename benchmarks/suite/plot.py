"""The plot of all timings."""

from __future__ import annotations

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from .results import Table, format_cell

_COLOURS = {"ours": "#0072b2", "default": "#999999", "tuned": "#e69f00"}


def draw_figure(tables: Sequence[Table], title: str) -> Figure:
    heights = [len(table.timings) + 3 for table in tables] or [1]
    figure = Figure((11, 1 + 0.22 * sum(heights)), layout="constrained")
    figure.suptitle(f"{title}\nblue: headtally; grey: stock defaults; orange: stock, tuned")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for axes, table in zip(panels, tables, strict=False):
        _draw_timings(axes, table)
    panels[-1].set_xlabel(
        "milliseconds per megapixel, from file to count: warm, and first pass (ring)"
    )
    return figure


def _draw_timings(axes: Axes, table: Table) -> None:
    """Draw dots: bar lengths are meaningless on a logarithmic axis."""
    for index, timing in enumerate(table.timings):
        if not timing.error:
            cost, colour = timing.get_warm_spread(1e9 / timing.pixels), _COLOURS[timing.kind]
            axes.plot([cost.low, cost.high], [index, index], color=colour)
            axes.plot(cost.median, index, "o", color=colour)
            first = 1e9 * timing.passes[0] / timing.pixels
            axes.plot(first, index, "o", color=colour, fillstyle="none")
            end = (max(first, cost.high), index)
            axes.annotate(format_cell(cost.median), end, (7, -3), textcoords="offset points")
    names = [t.name.replace("`", "") + " (not timed)" * bool(t.error) for t in table.timings]
    axes.set_yticks(range(len(names)), names)
    axes.set(xscale="log", ylim=(len(names) - 0.5, -0.5), title=table.title)
    axes.margins(x=0.12)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="y", alpha=0.3)
