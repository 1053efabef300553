"""`kernelgen bench` of a model checks it against ONNX Runtime, and times it in turns with the installed runtimes."""

import json
import time
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kernelgen_client import get_num_threads
from kernelgen_client.calling.arguments import Array
from kernelgen_client.timing import in_turns

from . import peers
from .as_onnx import as_onnx
from .inputs import UsageError, client_of
from .model import GivenModel
from .text import printable, shapes, table

_JUDGE = "ONNX Runtime"
_LONGEST_CAUSE = 200


def bench(source: Any, options: Namespace) -> None:
    model = GivenModel(source, options.inputs)
    model.make_up_rest(dict(options.size))
    client = client_of(options)
    start = time.perf_counter()
    session = model.open(client, options.target)
    manifest = session.variants.program(model.feeds).manifest
    ready = time.perf_counter() - start
    results = session.run(None, model.feeds)
    threads = get_num_threads()

    file = source if isinstance(source, Path) else as_onnx(model.config, model.weights)
    difference = None
    unchecked = ""  # the reason why the result could not be checked
    try:
        expected = peers.onnx_runtime(file, threads, optimise=False)(model.feeds)
    except Exception as error:  # its exceptions have no common base
        unchecked = _cause(error)
    else:
        difference = peers.difference(results, expected)
        if difference > options.tolerance:
            raise UsageError(
                f"the result is wrong: it differs from {_JUDGE}'s by {difference:.2g}, and --tolerance is "
                f"{options.tolerance:g}. A model that draws random numbers, or quantises, needs a larger one"
            )
    runs, left_out = _contenders(file, model, results, options.tolerance)
    runs = {"kernelgen": partial(session.run, None), **runs}
    calls = {name: partial(run, model.feeds) for name, run in runs.items()}
    theirs = in_turns(calls, rounds=5, seconds=options.seconds, settle=threads > 1)
    ours = theirs.pop("kernelgen")

    if options.json:
        figures = {"key": manifest["key"], "target": manifest["target"], "threads": threads, "seconds": ours}
        figures |= {"inputs": {name: x.shape for name, x in model.feeds.items()}, "ready_seconds": ready}
        print(json.dumps(figures | {"difference": difference, "peers": theirs, "left_out": left_out}))
        return
    nodes = len(manifest["config"]["nodes"])
    steps = len(manifest["model"]["steps"])
    print(f"{model.name}: {nodes} nodes in {steps} steps for {manifest['target']}, ready in {ready:.2f} s")
    print(f"{shapes(model.feeds)}; {threads} thread(s)")
    verdict = f"not checked: {_JUDGE} {unchecked}" if unchecked else f"correct: within {difference:.1e} of {_JUDGE}'s"
    print(f"the result is {verdict}")
    rows = [[name, f"{took * 1e3:.3f} ms", f"{took / ours:.2f} x kernelgen's time"] for name, took in theirs.items()]
    print(table([["kernelgen", f"{ours * 1e3:.3f} ms", ""], *rows], "<>>"))
    for name, cause in left_out.items():
        if not (unchecked and name == _JUDGE):
            print(f"{name} {cause}")


def _contenders(
    file: Path | bytes, model: GivenModel, results: Sequence[Array], tolerance: float
) -> tuple[dict[str, peers.Run], dict[str, str]]:
    """Return the peers that give these results, and why each other one is left out."""
    runs = {}
    left_out = {}
    for name, prepare in peers.PEERS.items():
        try:
            run = prepare(file, get_num_threads())
            difference = peers.difference(run(model.feeds), results)
        except Exception as error:
            left_out[name] = _cause(error)
            continue
        if difference <= tolerance:
            runs[name] = run
        else:
            left_out[name] = f"is not timed: its result differs by {difference:.2g}"
    return runs, left_out


def _cause(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return "is not installed"
    return f"cannot run it: {printable(' '.join(str(error).split())[:_LONGEST_CAUSE])}"
