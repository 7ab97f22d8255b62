"""The README's chart: a bar for each system's median rate, and a whisker over its repeats."""

# mypy: disable-error-code="import-not-found"

import statistics
from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .report import figure
from .results import Series
from .systems.bare import BareLoop
from .systems.pool import GpuWorkers

_COLOURS = {GpuWorkers.name: "#1a7f64", BareLoop.name: "#d5dae0"}
_PEER_COLOUR = "#8c98a5"
_INK = "#24292f"
_BAR_INCHES = 0.36


def draw(path: Path, panels: Mapping[str, Series], caption: str) -> None:
    """One panel a row, all on one scale. The file's suffix chooses SVG or PNG."""
    heights = [len(series) for series in panels.values()]
    longest = max(max(values) for series in panels.values() for values in series.values())
    with rc_context({"text.color": _INK, "font.size": 10, "svg.hashsalt": "gpuworkers"}):
        chart = Figure(figsize=(8, _BAR_INCHES * (sum(heights) + len(heights) + 1)), layout="constrained")
        column = chart.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (title, series) in zip(column, panels.items(), strict=True):
            _panel(axes, f"{title} (items a second)", series, longest)
        chart.supxlabel(caption, fontsize=8, color="#57606a")
        chart.savefig(path, dpi=160, facecolor="white")


def _panel(axes: Axes, title: str, series: Series, longest: float) -> None:
    ranked = sorted(series, key=lambda name: statistics.median(series[name]))
    for place, name in enumerate(ranked):
        values, median = series[name], statistics.median(series[name])
        axes.barh(place, median, height=0.7, color=_COLOURS.get(name, _PEER_COLOUR))
        axes.plot([min(values), max(values)], [place, place], color=_INK, linewidth=1)
        weight = "bold" if name == GpuWorkers.name else "normal"
        axes.text(max(values) + longest / 100, place, figure(median), va="center", weight=weight)
    axes.set(xlim=(0, 1.1 * longest), ylim=(-0.5, len(ranked) - 0.5), xticks=[])
    axes.set_yticks(range(len(ranked)), ranked, color=_INK)
    axes.set_title(title, loc="left", fontsize=10, weight="bold")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
