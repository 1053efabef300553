"""The record as Markdown tables, and their places in a page."""

import re
from collections import defaultdict
from collections.abc import Mapping
from statistics import geometric_mean
from typing import Any

from benchmarks import levels
from benchmarks.parts import select
from benchmarks.record import OURS, UNPADDED, WRONG, Record, Row
from benchmarks.speedups import measured, outcome, speedups, threads_text
from benchmarks.suites import SUITES

NOT_MEASURED = "Not measured."
_SPELLING = {"onnxruntime_genai": "ONNX Runtime GenAI", "llama_cpp": "llama-cpp-python"}
_SPELLING |= {"faster_whisper": "faster-whisper", "ctranslate2": "CTranslate2"}
_SPELLING |= {"numpy": "NumPy", "torch": "PyTorch", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
_MODEL_PARTS = {
    "models": "f32 transformers, convnets and speech",
    "survey": "other f32 families",
    "quantised": "int8 MiniLM, ResNet-50 and MobileNetV2",
    "decoder": "SmolLM2-135M in 4 bits",
}
_MARKED = re.compile(r"(<!-- record: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def fill(page: str, record: Record) -> str:
    """Put the current table of that name between each `<!-- record: NAME -->` and its `<!-- end -->`."""
    return _MARKED.sub(lambda match: f"{match[1]}{table(record, match[2])}\n{match[3]}", page)


def table(record: Record, name: str) -> str:
    if name == "summary":
        return markdown(_summary(record, {name: suite.title for name, suite in SUITES.items()}))
    if name == "setup":
        return _setup(record)
    if name == "headline":
        return markdown(_summary(record, _MODEL_PARTS))
    if name in ("models", "quantised", "survey"):
        return markdown(_models(record, name))
    if name == "frontier":
        return markdown(_frontier(record))
    if name == "frontier-headline":
        return markdown(_frontier_headline(record))
    if name == "decoder":
        return markdown(_decoder(record))
    if name == "classical":
        return markdown(_classical(record))
    if name == "batches":
        return markdown(_batches(record))
    if name == "batches-headline":
        return _batches_headline(record)
    if name.endswith("-windows"):
        return markdown(_by_window(record, name.removesuffix("-windows")))
    if name.endswith("-range"):
        return markdown(_ranges(_rows(record, name.removesuffix("-range"))))
    if name in SUITES:
        return markdown(_comparison(record, name))
    return markdown(_rows(record, name))


def _rows(record: Record, name: str) -> list[Row]:
    if not select(name):
        raise ValueError(f"there is no table named {name}")
    return [row for part in select(name) if part in record for row in record[part]["rows"]]


def _ranges(rows: list[Row]) -> list[Row]:
    """A row for each column of ratios, with its range over all the cases. Times and counts are left out."""
    ratios = defaultdict(list)
    for row in rows:
        for column, value in row.items():
            if isinstance(value, float) and not column.endswith("µs"):
                ratios[column].append(value)
    return [
        {"ratio": name, "cases": len(x), "lowest": min(x), "geometric mean": geometric_mean(x), "highest": max(x)}
        for name, x in ratios.items()
    ]


def markdown(rows: list[Row]) -> str:
    if not rows:
        return NOT_MEASURED
    columns = list(dict.fromkeys(column for row in rows for column in row))
    rule = ["---" if all(isinstance(row.get(column, ""), str) for row in rows) else "--:" for column in columns]
    formats = {column: _times if column.startswith("×") else _cell for column in columns}
    body = [[formats[column](row.get(column, "")) for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (columns, rule, *body))


def _cell(value: Any) -> str:
    if isinstance(value, float):
        if abs(value) >= 99.95 or value == 0:
            return f"{value:,.0f}"
        return f"{value:.1f}" if abs(value) >= 9.995 else f"{value:.2f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _times(speedup: float | str) -> str:
    """A loss is bold."""
    if isinstance(speedup, str):  # an empty cell
        return speedup
    return f"**{speedup:.2f}×**" if speedup < 1 else f"{speedup:.2f}×"


def _mean_and_worst(values: list[float]) -> str:
    return f"{_times(geometric_mean(values))}, worst {_times(min(values))}"


def _summary(record: Record, titles: dict[str, str]) -> list[Row]:
    """A row for each of these suites, with its speedups on each number of threads."""
    rows = []
    for name, title in titles.items():
        row = {}
        for threads, cases in measured(record, name).items():
            if values := speedups(cases):
                row[threads_text(threads)] = _mean_and_worst(values)
        if row:
            rows.append({"suite": title, threads_text(1): ""} | row)
    return rows


def _by_window(record: Record, suite: str) -> list[Row]:
    """A row for each window and stride in a suite of convolutions, whose cases begin as `depthwise 3×3/2 1×96×112²`."""
    merged: dict[str, Row] = defaultdict(dict)
    for threads, rows in measured(record, suite).items():
        windows = defaultdict(list)
        for row in rows:
            windows[re.split(r" \d+×\d+×", row["case"])[0]].append(row)
        for window, layers in windows.items():
            if values := speedups(layers):
                merged[window] |= {"layers": len(values), threads_text(threads): _mean_and_worst(values)}
    return [{"window": window} | row for window, row in merged.items()]


def _comparison(record: Record, suite: str) -> list[Row]:
    merged: dict[str, Row] = defaultdict(dict)
    for threads, rows in measured(record, suite).items():
        for row in rows:
            found = outcome(row)
            wrong = [name for name, time in row.items() if time == WRONG]
            verdict = f"{_times(found.speedup)} {found.peer}" if found else "no peer"
            merged[row["case"]] |= {
                f"{threads_text(threads)}, µs": row[OURS],
                f"speedup on {threads}": verdict + (f" (wrong: {', '.join(wrong)})" if wrong else ""),
            }
    return [{"case": case} | row for case, row in merged.items()]


def _models(record: Record, name: str) -> list[Row]:
    """A row for each model, with every library's time on one thread, and only kernelgen's on more."""
    merged: dict[str, Row] = defaultdict(dict)
    for threads, rows in measured(record, name).items():
        for row in rows:
            line = merged[row["case"]]
            if threads == 1:
                line |= {f"{who}, ms": _milliseconds(time) for who, time in row.items() if who != "case"}
                line["speedup"] = _verdict(row)
            else:
                line[f"{threads_text(threads)}, ms"] = _milliseconds(row[OURS])
                line[f"speedup on {threads}"] = _verdict(row)
    return [{"model": model} | line for model, line in merged.items()]


def _frontier(record: Record) -> list[Row]:
    """A row for each contender and number of threads, and a column for each case."""
    merged: dict[tuple[int, str], Row] = defaultdict(dict)
    for threads, rows in measured(record, "frontier").items():
        for case, points in levels.by_case(rows).items():
            for who in points:
                merged[threads, who][case] = _point(points, who)
    return [
        {"ms (error)": f"`{who}`" if who in levels.OUR_POINTS else who, "threads": threads} | row
        for (threads, who), row in merged.items()
    ]


def _point(points: Mapping[str, levels.Point], who: str) -> str:
    """The time and the error, with a level's speedup. An error beyond its promise is bold."""
    time, error = _cell(points[who].ms), f"{points[who].error:.0e}"
    if who not in levels.PROMISES:
        return f"{time} ({error})"
    if levels.misses_promise(points, who):
        error = f"**{points[who].error:.1e}**"
    return f"{time} ({error}), {_times(levels.speedup(points, who) or 'no peer')}"


def _frontier_headline(record: Record) -> list[Row]:
    """A row for each level, with its largest error and its speedups."""
    merged: dict[str, Row] = defaultdict(dict)
    for threads, rows in measured(record, "frontier").items():
        cases = levels.by_case(rows).values()
        for level in levels.PROMISES:
            if ratios := [ratio for points in cases if (ratio := levels.speedup(points, level))]:
                error = max(points[level].error for points in cases if level in points)
                merged[level] |= {"largest error": f"{error:.1e}", threads_text(threads): _mean_and_worst(ratios)}
    return [{"`precision`": f'`"{level}"`'} | row for level, row in merged.items()]


def _classical(record: Record) -> list[Row]:
    """A row for each model. For each size of call it has kernelgen's time on one thread, and the speedups."""
    merged: dict[str, Row] = defaultdict(dict)
    for threads, rows in measured(record, "classical").items():
        for found in filter(None, map(outcome, rows)):
            model, size = found.case.split("; ")
            if threads == 1:
                merged[model][f"{size}, µs"] = found.ours
            merged[model][f"× {size}, {threads_text(threads)}"] = found.speedup
    return [{"model": model} | row for model, row in merged.items()]


def _decoder(record: Record) -> list[Row]:
    return [
        {"tokens a second": row["case"], "threads": threads}
        | {who: 1e6 / time for who, time in row.items() if who != "case"}
        | {"speedup": _verdict(row)}
        for threads, rows in measured(record, "decoder").items()
        for row in rows
    ]


def _beside(row: Row, *, unpadded: bool) -> Row:
    """Keep only the peers that got each text alone, or else only those that got the padded batch."""
    return {who: x for who, x in row.items() if who in ("case", OURS) or who.endswith(UNPADDED) == unpadded}


def _batches(record: Record) -> list[Row]:
    return [
        {"batch": row["case"], "threads": threads}
        | {f"{who}, ms": _milliseconds(time) for who, time in row.items() if who != "case"}
        | {"speedup": _verdict(_beside(row, unpadded=False))}
        | {"over unpadded": _verdict(_beside(row, unpadded=True))}
        for threads, rows in measured(record, "batches").items()
        for row in rows
    ]


def _batches_headline(record: Record) -> str:
    """The README's summary. It names the machine, which need not be that of the other models."""
    by_threads = measured(record, "batches")
    if not by_threads:
        return NOT_MEASURED
    summary = []
    for unpadded, title in ((False, "the same padded batch"), (True, "each text alone, unpadded")):
        line = {"the others are given": title}
        for threads, rows in by_threads.items():
            if values := speedups([_beside(row, unpadded=unpadded) for row in rows]):
                line[threads_text(threads)] = _mean_and_worst(values)
        summary.append(line)
    machines = dict.fromkeys(record[part]["cpu"] for part in select("batches") if part in record)
    text = f"{markdown(summary)}\n\nMeasured on {'; '.join(machines)}."
    if rows := _rows(record, "batches-memory"):
        largest = rows[-1]
        text += (
            f" A process that runs {largest['texts']} texts of {largest['tokens']} tokens through MiniLM peaks at"
            f" {_cell(largest['peak memory, MB'])} MB, of which the output is {_cell(largest['its output, MB'])} MB."
        )
    return text


def _milliseconds(microseconds: float | str) -> float | str:
    """Two decimals are too few for the shortest."""
    if isinstance(microseconds, str):
        return microseconds
    return f"{microseconds / 1e3:.3f}" if microseconds < 1e3 else microseconds / 1e3


def _verdict(row: Row) -> str:
    return _times(found.speedup) if (found := outcome(row)) else "no peer"


def _setup(record: Record) -> str:
    """A line for each machine and day. The one with the most parts comes first; the others name theirs."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name, part in record.items():
        groups[f"{part['cpu']}, target `{part['target']}`, on {part['date']}"].append(name)
    lines: list[str] = []
    for machine, names in sorted(groups.items(), key=lambda group: -len(group[1])):
        versions = dict.fromkeys(
            (_SPELLING.get(library, library), version)
            for name in names
            for library, version in record[name]["versions"].items()
        )
        libraries = ", ".join(f"{library} {version or 'not installed'}" for library, version in versions)
        parts = f" ({', '.join(names)})" if lines else ""
        lines.append(f"- {machine}{parts}: {libraries}.")
    return "\n".join(lines) or NOT_MEASURED
