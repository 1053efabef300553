"""The chart of time against error: a panel for each case, with the speedups written in it and losses in red."""

import math
from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from benchmarks.chart import INK, LOSS, WIN
from benchmarks.levels import PROMISES, WITH_S8, Point, by_case, misses_promise, speedup
from benchmarks.record import Record
from benchmarks.speedups import threads_text

_COLUMNS = 3
_LEAST_ERROR, _MOST_ERROR = 1e-7, 1.0  # any other is drawn at the edge
_ONNX_RUNTIME, _OPENVINO = "#777777", "#e08a00"
_HOLLOW: dict[str, Any] = {"markerfacecolor": "none", "markeredgewidth": 1.4, "markersize": 8}
_STYLES: dict[str, dict[str, Any]] = {
    "highest": {"marker": "o", "color": WIN},
    "high": {"marker": "s", "color": WIN},
    "medium": {"marker": "D", "color": WIN, "markersize": 5},
    "low": {"marker": "v", "color": WIN, "markersize": 7},
    WITH_S8: {"marker": "x", "color": WIN, "markeredgewidth": 1.6},
    "ONNX Runtime": {"marker": "o", "color": _ONNX_RUNTIME, **_HOLLOW},
    "ONNX Runtime, int8 file": {"marker": "v", "color": _ONNX_RUNTIME, **_HOLLOW},
    "OpenVINO": {"marker": "o", "color": _OPENVINO, **_HOLLOW},
    "OpenVINO as installed": {"marker": "D", "color": _OPENVINO, **_HOLLOW},
    "OpenVINO, int8 file": {"marker": "v", "color": _OPENVINO, **_HOLLOW},
}
_LABELS = {level: f'kernelgen, "{level}"' for level in PROMISES}
_LABELS |= {WITH_S8: f"kernelgen, {WITH_S8}", "OpenVINO": "OpenVINO in f32"}


def figure(record: Record, threads: int) -> Figure:
    result = Figure((9.5, 6.6), layout="constrained")
    part = record[f"frontier-{threads}"]
    result.suptitle(f"Time against error on {threads_text(threads)}: lower is faster", fontweight="bold")
    cases = by_case(part["rows"])
    panels = list(result.subplots(math.ceil(len(cases) / _COLUMNS), _COLUMNS, squeeze=False).flat)
    for axes, (case, points) in zip(panels, cases.items(), strict=False):
        _panel(axes, case, points)
    for axes in panels[len(cases) :]:
        axes.remove()
    handles = [Line2D([], [], label=_LABELS.get(who, who), linestyle="", **style) for who, style in _STYLES.items()]
    caption = (
        "Each speedup is over the fastest peer that keeps the level's promise or, for low, runs an int8 file.\n"
        f"Losses are red. {part['cpu']}, target {part['target']}"
    )
    layout: dict[str, Any] = {"loc": "outside lower center", "ncols": 5, "columnspacing": 1, "fontsize": 8.5}
    result.legend(handles=handles, frameon=False, title=caption, **layout)
    return result


def _place(point: Point) -> tuple[float, float]:
    return min(max(point.error, _LEAST_ERROR), _MOST_ERROR), point.ms


def _panel(axes: Axes, case: str, points: Mapping[str, Point]) -> None:
    axes.set(title=case, xscale="log", xlabel="relative error", ylabel="ms")
    axes.set(xlim=(_LEAST_ERROR / 2, _MOST_ERROR * 2), ylim=(0, 1.12 * max(point.ms for point in points.values())))
    axes.set_xticks([1e-6, 1e-4, 1e-2, 1], ["1e-6", "1e-4", "0.01", "1"])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#eeeeee", linewidth=0.6)
    levels = [level for level in PROMISES if level in points]
    axes.plot(*zip(*(_place(points[level]) for level in levels), strict=True), color=WIN, linewidth=1)
    for who, point in points.items():
        axes.plot(*_place(point), linestyle="", **_STYLES[who])
    for line, level in enumerate(reversed(levels)):
        ratio = speedup(points, level)
        text = f"{level} {ratio:.2f}×" if ratio else f"{level}: no peer"
        if misses_promise(points, level):
            text += f", error over {PROMISES[level]:g}"
        is_loss = (ratio or 1) < 1 or misses_promise(points, level)
        axes.text(0.03, 0.03 + 0.075 * line, text, transform=axes.transAxes, color=LOSS if is_loss else INK, size=8.5)
