"""Time each step of a model, and show its nodes, its share, and how near it comes to this machine's limits.

With more --threads than this host has, also predict the time on so many.
"""

import json
import shutil
import statistics
import sys
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from kernelgen.building.recipe import find_target
from kernelgen.config import GraphConfig
from kernelgen.config.errors import Unsupported
from kernelgen_client import ConfigError, get_num_threads, host_targets, set_num_threads
from kernelgen_client.calling.arguments import Array
from kernelgen_client.contract.frames import describe_node
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.loading.thread_count import usable_cpus
from kernelgen_client.models.program import Timing
from kernelgen_client.onnx import InferenceSession
from kernelgen_client.onnx.sources import BuildOptions
from kernelgen_client.timing import medians, take_turns, time_call, time_limit
from kernelgen_client.tuning.model import step_timings

from . import limits, prediction
from .inputs import (
    UsageError,
    add_arithmetic_options,
    add_running_options,
    arithmetic_of,
    client_of,
    is_model,
    pair,
    parse_config,
    positive,
    read_source,
    seconds,
)
from .model import GivenModel
from .text import printable, shapes, table

Figures = dict[str, Any]

_FEWEST_ROUNDS = 3
_LAYERS_NAMED = 3  # for each remark; --json has all
_COLUMNS = ["ms", "share", "GFLOP/s", "GB/s", "of limit"]


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="an ONNX file or a graph config")
    parser.add_argument("inputs", type=pair, nargs="*", metavar="NAME=FILE", help="an input; the others are made up")
    parser.add_argument("--seconds", type=seconds, default=1.0, help="to time for (default: 1)")
    parser.add_argument("--top", type=positive, metavar="N", help="list only the N slowest steps")
    parser.add_argument("--json", action="store_true", help="for scripts")
    add_arithmetic_options(parser)
    parser.add_argument("--passes", action="store_true", help="run nothing, and print the graph after each pass")
    add_running_options(parser, sizes=True)


def main(options: Namespace) -> None:
    source = read_source(options.model)
    if not is_model(source):
        raise UsageError("only an ONNX model or a graph config has steps; `kernelgen bench` times a kernel")
    model = GivenModel(source, options.inputs)
    if options.passes:
        _explain_passes(model, options)
    else:
        model.make_up_rest(dict(options.size))
        _explain_steps(model, options)


def _explain_passes(model: GivenModel, options: Namespace) -> None:
    """It needs no service, and the target need not be this host's."""
    from kernelgen.planning.plan import explain_passes, plan  # with the onnx package, which is slow to import

    target = find_target(options.target or host_targets()[0])

    def planned(given: Mapping[str, Any]) -> Artifact:
        config = parse_config(given)
        assert isinstance(config, GraphConfig)
        try:
            return Artifact({"config": config.canonical(), **plan(config, target)}, b"")
        except Unsupported as error:
            raise ConfigError(str(error)) from None

    settings = BuildOptions(dict(options.size), **arithmetic_of(options))
    source = model.prepared(planned, settings, client_of(options), [target.name])
    config = GraphConfig.model_validate(model.artifact(source, planned).manifest["config"])
    texts = explain_passes(config, target)
    if options.json:
        print(json.dumps([{"after": name, "graph": text} for name, text in texts]))
        return
    for name, text in texts:
        print(f"# after {name}\n{text}\n" if text else f"# after {name}: no change\n")


def _explain_steps(model: GivenModel, options: Namespace) -> None:
    client = client_of(options)
    predicts = (options.threads or 0) > usable_cpus()
    if predicts:
        set_num_threads(1)
    session = model.open(client, options.target, **arithmetic_of(options))
    whole, timings = _time(session, model.feeds, options.seconds)
    program = session.variants.serving(model.feeds)
    manifest = program.manifest
    machine = limits.measure(client, manifest["target"], map(_multiplied, manifest["model"]["kernels"]))
    steps = [_step(manifest, number, timing, machine) for number, timing in enumerate(timings)]
    kinds = _kinds(steps)
    total = sum(step["seconds"] for step in steps)
    for figures in (*steps, *kinds):
        _add_shares(figures, total)
    report = {
        "key": manifest["key"],
        "target": manifest["target"],
        "threads": get_num_threads(),
        "seconds": whole,
        "inputs": {name: x.shape for name, x in model.feeds.items()},
        "limits": machine._asdict(),
        "steps": sorted(steps, key=lambda step: -step["seconds"])[: options.top] if options.top else steps,
        "kinds": kinds,
        "remarks": _remarks(manifest),
    }
    if predicts:
        barrier = limits.barrier_seconds(client, manifest["target"], options.seconds / 2)
        report["prediction"] = prediction.predict(program, model.feeds, options.threads, barrier, options.seconds)
    if options.json:
        print(json.dumps(report))
        return
    _print_tables(report)
    idle = [step for step in steps if not step["turns"]]
    of_which = f", of which {len(idle)} did not run" if idle else ""
    print(f"\n{model.name}: {len(manifest['config']['nodes'])} nodes in {len(steps)} steps{of_which}")
    print(f"{shapes(model.feeds)}; {report['target']}, {report['threads']} thread(s)")
    print(f"a call takes {whole * 1e3:.3f} ms, and its steps {total * 1e3:.3f} ms when each is timed")
    narrow = "".join(f", {flops / 1e9:.0f} in {dtype}" for dtype, flops in machine.narrow_flops.items())
    arithmetic = f"{machine.flops / 1e9:.0f} GFLOP/s{narrow}"
    print(f"the limits here are {arithmetic}, and {machine.bytes / 1e9:.1f} GB/s from memory")
    if predicts:
        labels = {step["step"]: (step["kind"], _nodes(step)) for step in steps}
        print("\n" + prediction.describe(report["prediction"], labels, options.top, _width()))


def _time(session: InferenceSession, feeds: Mapping[str, Array], seconds: float) -> tuple[float, list[Timing]]:
    """Return the median times of a whole call and of each step."""
    measures: list[Callable[[], Any]] = [
        partial(time_call, partial(session.run, None, feeds), burst_seconds=0),
        partial(step_timings, session, feeds),
    ]
    wholes, runs = take_turns(measures, time_limit(seconds), _FEWEST_ROUNDS)
    step_seconds = medians([timing.seconds for timing in run] for run in runs)
    steps = [timing._replace(seconds=took) for timing, took in zip(runs[0], step_seconds, strict=True)]
    return statistics.median(wholes), steps


def _multiplied(kernel: Mapping[str, Any] | None) -> str:
    return str((kernel or {}).get("multiplies", "f32"))


def _step(manifest: Mapping[str, Any], number: int, timing: Timing, machine: limits.Limits) -> Figures:
    nodes = manifest["config"]["nodes"]
    step = manifest["model"]["steps"][number]
    kernel = manifest["model"]["kernels"][step["kernel"]]
    flops = timing.flops
    traffic = timing.bytes
    least = bound = None
    if flops is not None and traffic is not None:
        least, bound = machine.seconds(flops, traffic, _multiplied(kernel))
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


def _add_shares(figures: Figures, total: float) -> None:
    """Add the share of all steps' time, and of the machine's limit."""
    took = figures["seconds"]
    least = figures["limit_seconds"]
    figures["share"] = took / total if took else 0.0
    figures["of_limit"] = least / took if took and least is not None else None


def _remarks(manifest: Mapping[str, Any]) -> dict[str, list[str]]:
    """Group the layers by what the compiler says of their precision, their padding or their compression."""
    layers = defaultdict[str, list[str]](list)
    for remark in manifest["model"]["remarks"]:
        layers[remark["text"]].append(describe_node(manifest["config"], remark["node"]))
    return layers


def _kinds(steps: Sequence[Figures]) -> list[Figures]:
    """Sum the steps that ran by kind, slowest first. Work that is unknown in one step is unknown in the sum."""
    groups = defaultdict[str, list[Figures]](list)
    for step in steps:
        if step["turns"]:
            groups[step["kind"]].append(step)

    def total(group: list[Figures], field: str) -> Any:
        return None if any(step[field] is None for step in group) else sum(step[field] for step in group)

    fields = "seconds", "flops", "bytes", "limit_seconds"
    kinds = [{"kind": kind, "steps": len(x), **{name: total(x, name) for name in fields}} for kind, x in groups.items()]
    return sorted(kinds, key=lambda kind: -kind["seconds"])


def _width() -> int | None:
    return max(shutil.get_terminal_size().columns, 80) if sys.stdout.isatty() else None


def _print_tables(report: Figures) -> None:
    rows = [[str(x["step"]), x["kind"], *_cells(x), _nodes(x)] for x in report["steps"] if x["turns"]]
    print(table([["step", "kind", *_COLUMNS, "nodes"], *rows], "><>>>>><", _width()), end="\n\n")
    rows = [[str(x["steps"]), x["kind"], *_cells(x)] for x in report["kinds"]]
    print(table([["steps", "kind", *_COLUMNS], *rows], "><>>>>>"))
    for text, labels in report["remarks"].items():
        others = f" and {len(labels) - _LAYERS_NAMED} more" if len(labels) > _LAYERS_NAMED else ""
        print(printable(f"{len(labels)} layer(s) {text}: {', '.join(labels[:_LAYERS_NAMED])}{others}"))


def _cells(figures: Figures) -> list[str]:
    took = figures["seconds"]
    near = figures["of_limit"]
    rates = [f"{figures[work] / took / 1e9:.1f}" if figures[work] and took else "" for work in ("flops", "bytes")]
    return [f"{took * 1e3:.3f}", f"{figures['share']:.1%}", *rates, "" if near is None else f"{near:.0%}"]


def _nodes(step: Figures) -> str:
    """List the operators of a step's nodes, and the last node's name."""
    words = [node["op"] for node in step["nodes"]]
    if step["nodes"]:
        last = step["nodes"][-1]
        words.append(f"({last['name']})" if last["name"] else f"(#{last['index']})")
    if step["turns"] > 1:
        words.insert(0, f"{step['turns']} times:")
    return printable(" ".join(words))
