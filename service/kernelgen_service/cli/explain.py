"""Time each step of a model, and show its nodes, its share, and how near it comes to this machine's limits."""

import json
import shutil
import statistics
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from kernelgen_client import get_num_threads
from kernelgen_client.calling.arguments import Array
from kernelgen_client.models.frames import describe_node
from kernelgen_client.models.program import Timing
from kernelgen_client.onnx import InferenceSession
from kernelgen_client.tuning.contest import time_calls

from . import limits
from .inputs import (
    UsageError,
    add_running_options,
    client_of,
    compression,
    is_model,
    pair,
    positive,
    read_source,
    seconds,
)
from .model import Model
from .text import printable, shapes, table

Figures = dict[str, Any]

_FEWEST_RUNS, _MOST_RUNS = 3, 200
_COLUMNS = ["ms", "share", "GFLOP/s", "GB/s", "of limit"]


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="an ONNX file or a graph config")
    parser.add_argument("inputs", type=pair, nargs="*", metavar="NAME=FILE", help="an input; the others are made up")
    parser.add_argument("--seconds", type=seconds, default=1.0, help="to time for (default: 1)")
    parser.add_argument("--top", type=positive, metavar="N", help="list only the N slowest steps")
    parser.add_argument("--json", action="store_true", help="for scripts")
    parser.add_argument("--weights", metavar="TYPE", help="compress the linear layers, as in compile")
    add_running_options(parser, sizes=True)


def main(options: Namespace) -> None:
    if not is_model(source := read_source(options.model)):
        raise UsageError("only an ONNX model or a graph config has steps; `kernelgen bench` times a kernel")
    model = Model(source, options.inputs)
    model.make_up_rest(dict(options.size))
    client = client_of(options)
    session = model.open(client, options.target, weights=compression(options.weights))
    whole, timings = _time(session, model.feeds, options.seconds)
    manifest = session.variants.serving(model.feeds).manifest
    machine = limits.measure(client, manifest["target"], map(_multiplied, manifest["model"]["kernels"]))
    steps = [_step(manifest, number, timing, machine) for number, timing in enumerate(timings)]
    total = sum(step["seconds"] for step in steps)
    kinds = _kinds(steps)
    for figures in (*steps, *kinds):
        least, took = figures["limit_seconds"], figures["seconds"]
        figures |= {"share": took and took / total, "of_limit": least / took if least is not None and took else None}
    report = {"key": manifest["key"], "target": manifest["target"], "threads": get_num_threads(), "seconds": whole}
    report |= {"inputs": {name: x.shape for name, x in model.feeds.items()}, "limits": machine._asdict()}
    listed = sorted(steps, key=lambda step: -step["seconds"])[: options.top] if options.top else steps
    report |= {"steps": listed, "kinds": kinds, "remarks": _remarks(manifest)}
    if options.json:
        print(json.dumps(report))
        return
    _print_tables(report)
    for text, labels in report["remarks"].items():
        print(printable(f"{len(labels)} layer(s) {text}: {', '.join(labels)}"))
    nodes, idle = len(manifest["config"]["nodes"]), sum(not step["turns"] for step in steps)
    print(f"\n{model.name}: {nodes} nodes in {len(steps)} steps" + f", of which {idle} did not run" * bool(idle))
    print(f"{shapes(model.feeds)}; {report['target']}, {report['threads']} thread(s)")
    print(f"a call takes {whole * 1e3:.3f} ms, and its steps {total * 1e3:.3f} ms when each is timed")
    narrow = "".join(f", {flops / 1e9:.0f} in {dtype}" for dtype, flops in machine.narrow_flops.items())
    print(
        f"the limits here are {machine.flops / 1e9:.0f} GFLOP/s{narrow}, and {machine.bytes / 1e9:.1f} GB/s from memory"
    )


def _time(session: InferenceSession, feeds: Mapping[str, Array], budget: float) -> tuple[float, list[Timing]]:
    """The medians of a whole call and of each step."""
    wholes, runs, end = list[float](), list[list[Timing]](), time.perf_counter() + budget
    while len(runs) < _FEWEST_RUNS or (len(runs) < _MOST_RUNS and time.perf_counter() < end):
        wholes.append(time_calls(lambda: session.run(None, feeds), 1))
        runs.append([])
        session.variants.run(feeds, runs[-1])
    steps = [step[0]._replace(seconds=statistics.median(x.seconds for x in step)) for step in zip(*runs, strict=True)]
    return statistics.median(wholes), steps


def _multiplied(kernel: Mapping[str, Any] | None) -> str:
    return str((kernel or {}).get("multiplies", "f32"))


def _step(manifest: Mapping[str, Any], number: int, timing: Timing, machine: limits.Limits) -> Figures:
    model, nodes = manifest["model"], manifest["config"]["nodes"]
    step = model["steps"][number]
    flops, traffic = (None if work is None else work * timing.turns for work in (timing.flops, timing.bytes))
    kernel = model["kernels"][step["kernel"]]
    least, bound = (
        (None, None) if flops is None or traffic is None else machine.seconds(flops, traffic, _multiplied(kernel))
    )
    return {
        "step": number,
        "kind": step["kind"],
        "kernel": kernel["key"],
        "nodes": [{"index": x, "op": nodes[x]["op"], "name": nodes[x].get("name", "")} for x in step["nodes"]],
        "turns": timing.turns,
        "seconds": timing.seconds,
        "flops": flops,
        "bytes": traffic,
        "limit_seconds": least,
        "bound": bound,
    }


def _remarks(manifest: Mapping[str, Any]) -> dict[str, list[str]]:
    """The layers that are not compressed as asked, by the reason."""
    layers = defaultdict[str, list[str]](list)
    for remark in manifest["model"]["remarks"]:
        layers[remark["text"]].append(describe_node(manifest["config"], remark["node"]))
    return layers


def _kinds(steps: Sequence[Figures]) -> list[Figures]:
    """Sums over the steps that ran, slowest first. Work that is unknown in one step is unknown in the sum."""
    groups = defaultdict[str, list[Figures]](list)
    for step in steps:
        if step["turns"]:
            groups[step["kind"]].append(step)

    def total(group: list[Figures], field: str) -> Any:
        return None if any(step[field] is None for step in group) else sum(step[field] for step in group)

    fields = "seconds", "flops", "bytes", "limit_seconds"
    kinds = [{"kind": kind, "steps": len(x), **{name: total(x, name) for name in fields}} for kind, x in groups.items()]
    return sorted(kinds, key=lambda kind: -kind["seconds"])


def _print_tables(report: Figures) -> None:
    rows = [[str(x["step"]), x["kind"], *_cells(x), _nodes(x)] for x in report["steps"] if x["turns"]]
    width = max(shutil.get_terminal_size().columns, 80) if sys.stdout.isatty() else None
    print(table([["step", "kind", *_COLUMNS, "nodes"], *rows], "><>>>>><", width), end="\n\n")
    rows = [[str(x["steps"]), x["kind"], *_cells(x)] for x in report["kinds"]]
    print(table([["steps", "kind", *_COLUMNS], *rows], "><>>>>>"))


def _cells(figures: Figures) -> list[str]:
    took, near = figures["seconds"], figures["of_limit"]
    rates = [f"{figures[work] / took / 1e9:.1f}" if figures[work] and took else "" for work in ("flops", "bytes")]
    return [f"{took * 1e3:.3f}", f"{figures['share']:.1%}", *rates, "" if near is None else f"{near:.0%}"]


def _nodes(step: Figures) -> str:
    """Their operators, and the last one's name."""
    ops, last = " ".join(node["op"] for node in step["nodes"]), step["nodes"][-1:]
    names = [f"({node['name'] or '#' + str(node['index'])})" for node in last]
    return printable(" ".join([f"{step['turns']} times:"] * (step["turns"] > 1) + [ops, *names]))
