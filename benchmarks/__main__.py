"""Measure, store the figures, and redraw the chart and the tables from them."""

import argparse
import sys
import time
import traceback
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks import record, tables, worker
from benchmarks.parts import PARTS, select
from benchmarks.record import Record, Unavailable

ROOT = Path(__file__).parents[1]
RECORD = "benchmarks/record.json"
CHART = "docs/performance.svg"
FRONTIER_CHARTS = {1: "docs/frontier.svg", 2: "docs/frontier-2.svg"}  # by the number of threads
PAGES = ("docs/performance.md", "docs/numerics.md", "README.md")


def publish(figures: Record, root: Path) -> None:
    from benchmarks import chart, frontier_chart  # only these need Matplotlib

    for page in PAGES:
        (root / page).write_text(tables.fill((root / page).read_text("utf-8"), figures), "utf-8")
    chart.draw(partial(chart.figure, figures), root / CHART)
    for threads, path in FRONTIER_CHARTS.items():
        if f"frontier-{threads}" in figures:
            chart.draw(partial(frontier_chart.figure, figures, threads), root / path)


def _options(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=f"parts: {' '.join(PARTS)}")
    parser.add_argument("parts", nargs="*", metavar="PART", help="all by default; f32 stands for f32-1 and f32-2")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--dry-run", action="store_true", help="print the figures and change no file")
    mode.add_argument("--redraw", action="store_true", help="measure nothing")
    options = parser.parse_args(argv)
    for name in options.parts:
        if not select(name):
            parser.error(f"there is no part named {name}; the parts are {' '.join(PARTS)}")
    if options.redraw and options.parts:
        parser.error("--redraw takes no parts")
    if not options.dry_run and not find_spec("matplotlib"):
        parser.error("the chart needs Matplotlib: install the benchmarks extra, or pass --dry-run")
    return options


def main(argv: list[str] | None = None, root: Path = ROOT) -> int:
    options = _options(argv)
    figures = record.load(root / RECORD)
    failed = []
    names = dict.fromkeys(part for name in options.parts or PARTS for part in select(name))
    for name in [] if options.redraw else names:
        start = time.monotonic()
        try:
            figures[name] = worker.measure(name)
        except Unavailable as reason:
            print(f"{name} is left out: {reason}\n", file=sys.stderr)
            continue
        except Exception:  # the other parts still run
            traceback.print_exc()
            failed.append(name)
            continue
        suite, _, ending = name.partition("-")
        is_thread_count = ending.isdecimal()
        shown = tables.table({name: figures[name]}, suite if is_thread_count else name)
        print(f"{name}, in {time.monotonic() - start:.0f} s\n{shown}\n", flush=True)
        if not options.dry_run:
            record.save({part: figures[part] for part in PARTS if part in figures}, root / RECORD)
    if not options.dry_run:
        publish(record.load(root / RECORD), root)
    if failed:
        print(f"failed, and not recorded: {' '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
