"""`kernelgen bench` of a model checks it against ONNX Runtime, and times it in turns with the installed runtimes."""

import json
import time
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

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
    session = model.open(client, options.target, padding=options.padding)
    manifest = session.variants.program(model.feeds).manifest
    ready = time.perf_counter() - start
    results = session.run(None, model.feeds)
    threads = get_num_threads()
    skips = manifest["config"].get("padding") == "skip"
    skipped = [_skipped_positions(result, model.feeds) if skips else None for result in results]

    def with_zeros(theirs: Sequence[Array]) -> list[Array]:
        return [x if hidden is None else _zeroed(x, hidden) for x, hidden in zip(theirs, skipped, strict=True)]

    file = source if isinstance(source, Path) else as_onnx(model.config, model.weights)
    difference = None
    unchecked = ""  # the reason why the result could not be checked
    try:
        expected = peers.onnx_runtime(file, threads, optimise=False)(model.feeds)
    except Exception as error:  # its exceptions have no common base
        unchecked = _cause(error)
    else:
        difference = peers.difference(results, with_zeros(expected))
        if difference > options.tolerance:
            raise UsageError(
                f"the result is wrong: it differs from {_JUDGE}'s by {difference:.2g}, and --tolerance is "
                f"{options.tolerance:g}. A model that draws random numbers, or quantises, needs a larger one"
            )
    runs, left_out = _contenders(
        file, model, lambda theirs: peers.difference(with_zeros(theirs), results), options.tolerance
    )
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
    where = " at the real positions" if any(hidden is not None for hidden in skipped) and not unchecked else ""
    print(f"the result is {verdict}{where}")
    rows = [[name, f"{took * 1e3:.3f} ms", f"{took / ours:.2f} x kernelgen's time"] for name, took in theirs.items()]
    print(table([["kernelgen", f"{ours * 1e3:.3f} ms", ""], *rows], "<>>"))
    for name, cause in left_out.items():
        if not (unchecked and name == _JUDGE):
            print(f"{name} {cause}")


def _skipped_positions(result: Array, feeds: Mapping[str, Array]) -> Array | None:
    """Find the `[batch, length]` positions at which a result is 0, if some input marks exactly those as padding.

    A mask has one value there, which it has nowhere else. Other zeros are judged like any result.
    """
    if result.ndim < 2:
        return None
    is_zero = np.asarray(~result.any(tuple(range(2, result.ndim))))
    if is_zero.all() or not is_zero.any():
        return None
    masks = (x for x in feeds.values() if x.shape == is_zero.shape)
    return is_zero if any(np.array_equal(x == x[is_zero][0], is_zero) for x in masks) else None


def _zeroed(array: Array, positions: Array) -> Array:
    array = array.copy()
    if array.shape[:2] == positions.shape:
        array[positions] = 0
    return array


def _contenders(
    file: Path | bytes, model: GivenModel, difference_of: Callable[[Sequence[Array]], float], tolerance: float
) -> tuple[dict[str, peers.Run], dict[str, str]]:
    """Return the peers that give our results, and why each other one is left out."""
    runs = {}
    left_out = {}
    for name, prepare in peers.PEERS.items():
        try:
            run = prepare(file, get_num_threads())
            difference = difference_of(run(model.feeds))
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
