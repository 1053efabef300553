"""The chart of every comparison: a dot for each case, with losses in red."""

from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from benchmarks.record import Record
from benchmarks.speedups import measured, speedups, threads_text
from benchmarks.suites import SUITES

WIN = "#1f6fb5"
LOSS = "#d62728"
INK = "#222222"
_DOT: dict[str, Any] = {"marker": "o", "markersize": 5.5, "linestyle": "", "alpha": 0.8, "markeredgewidth": 0}
_MEAN: dict[str, Any] = {"marker": "|", "markersize": 16, "linestyle": "", "markeredgewidth": 2, "color": INK}
_TICKS = 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64


def draw(make: Callable[[], Figure], path: Path) -> None:
    """The suffix chooses the format. The same figure gives the same SVG."""
    with matplotlib.rc_context({"svg.hashsalt": "kernelgen", "svg.fonttype": "none", "font.size": 9.5}):
        make().savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def figure(record: Record) -> Figure:
    panels: dict[int, dict[str, list[float]]] = {}
    for suite in SUITES:
        for threads, rows in measured(record, suite).items():
            if values := speedups(rows):
                panels.setdefault(threads, {})[suite] = values
    result = Figure((9.5, 5.4), layout="constrained")
    result.suptitle("kernelgen's speed over the fastest other library's", fontweight="bold")
    if not panels:
        result.text(0.5, 0.5, "Not measured", ha="center")
        return result
    every = [value for panel in panels.values() for values in panel.values() for value in values]
    row_of_axes = result.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (threads, panel) in zip(row_of_axes, sorted(panels.items()), strict=True):
        _frame(axes, threads_text(threads), min(0.5, *every) / 1.15, max(2, *every) * 1.15)
        for place, suite in enumerate(SUITES):
            if suite in panel:
                _suite(axes, place, panel[suite])
    keys: dict[str, dict[str, Any]] = {
        "a case that kernelgen wins": _DOT | {"color": WIN},
        f"one that it loses ({sum(value < 1 for value in every)} of {len(every)})": _DOT | {"color": LOSS},
        "geometric mean": _MEAN | {"markersize": 11},
    }
    handles = [Line2D([], [], label=label, **style) for label, style in keys.items()]
    result.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return result


def _frame(axes: Axes, title: str, low: float, high: float) -> None:
    axes.set(title=title, xscale="log")
    axes.set_xticks(_TICKS, [f"{tick}×" for tick in _TICKS])
    axes.set_yticks(range(len(SUITES)), [suite.title for suite in SUITES.values()])
    axes.set(xlim=(low, high), ylim=(len(SUITES) - 0.5, -1.1))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.grid(axis="x", color="#dddddd", linewidth=0.6)
    axes.axvspan(low, 1, color=LOSS, alpha=0.08, linewidth=0)
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.text(0.96, -0.85, "slower", color=LOSS, ha="right", va="center")
    axes.text(1.04, -0.85, "faster", color=WIN, va="center")


def _suite(axes: Axes, place: int, values: list[float]) -> None:
    for index, value in enumerate(values):
        spread = 0.4 * ((index + 0.5) / len(values) - 0.5)  # so that equal values do not hide one another
        axes.plot(value, place + spread, color=LOSS if value < 1 else WIN, zorder=3 if value < 1 else 2, **_DOT)
    mean = geometric_mean(values)
    axes.plot(mean, place, **_MEAN)
    label = f"{mean:.2f}×"
    axes.annotate(label, (mean, place), (-1, 10), textcoords="offset points", color=INK, size=8.5, weight="bold")
