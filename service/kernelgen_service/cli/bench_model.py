"""`kernelgen bench` of a model: each level's time and error, beside those of the installed runtimes."""

import json
import re
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelgen_client import get_num_threads
from kernelgen_client.calling.arguments import Array
from kernelgen_client.kgm.index import Index
from kernelgen_client.kgm.layout import Reader
from kernelgen_client.onnx import InferenceSession
from kernelgen_client.onnx.sources import PRECISIONS, BuildOptions
from kernelgen_client.timing import in_turns

from . import peers
from .as_onnx import as_onnx
from .inputs import UsageError, arithmetic_of, client_of
from .model import GivenModel
from .text import printable, shapes, table

_JUDGE = "ONNX Runtime"
_LONGEST_CAUSE = 200
_TOLERANCE = 1e-3
_UNRELATED = 0.5  # a result that differs by more is not that of the same model
_SPREADS = 3  # how many times further than the peers a quantised model's result may be from the judge's
_QUANTISING = re.compile("Quantize|QLinear|Integer|NBits|QAttention|QGemm")  # in an operator's name
_SHOWN_AS = {"OpenVINO": "OpenVINO in f32"}


class _Contender(NamedTuple):
    run: peers.Run
    error: float


class _Judge:
    """Holds results to ONNX Runtime's with its optimisations off or, if that cannot run the model, to our first."""

    def __init__(self, file: Path | bytes, feeds: Mapping[str, Array], first: Sequence[Array], skips: bool) -> None:
        self._feeds = feeds
        self.skipped = [_skipped_positions(result, feeds) if skips else None for result in first]
        self.unchecked = ""  # the reason why ONNX Runtime is not the judge
        try:
            self._expected = self._with_zeros(peers.onnx_runtime(file, get_num_threads(), optimise=False)(feeds))
        except Exception as error:  # its exceptions have no common base
            self.unchecked = _cause(error)
            self._expected = list(first)

    def _with_zeros(self, results: Sequence[Array]) -> list[Array]:
        pairs = zip(results, self.skipped, strict=True)
        return [x if hidden is None else _zeroed(x, hidden) for x, hidden in pairs]

    def judged(self, run: peers.Run) -> _Contender:
        return _Contender(run, peers.difference(self._with_zeros(run(self._feeds)), self._expected))


def bench(source: Any, compiled: Path | None, options: Namespace) -> None:
    """With a `compiled` file of the model, that is timed in place of the levels."""
    model = GivenModel(source, options.inputs)
    tolerance = _TOLERANCE if options.tolerance is None else options.tolerance
    arithmetic = arithmetic_of(options)
    if not options.samples:
        arithmetic.pop("tolerance", None)
    BuildOptions(**arithmetic)  # which refuses bad options before anything is built
    if compiled:
        model.config = model.config | {"sizes": _sizes_of(compiled, model)}
    model.make_up_rest(dict(options.size))
    client = client_of(options)
    threads = get_num_threads()

    start = time.perf_counter()
    if compiled:
        session = InferenceSession(compiled, client=client, target=options.target, **arithmetic)
        label, others = printable(compiled.name), {}
    else:
        (label, exact), *rest = _levels(arithmetic).items()
        session, others = model.open(client, options.target, **exact), dict(rest)
    manifest = session.variants.program(model.feeds).manifest
    ready = time.perf_counter() - start

    outputs = model.config["outputs"]
    file = source if isinstance(source, Path) else as_onnx(model.config, model.weights)
    judge = _Judge(file, model.feeds, session.run(outputs, model.feeds), manifest["config"].get("padding") == "skip")
    ours = {label: judge.judged(_call_of(session, outputs))}
    theirs, left_out = _peers(file, judge, max(tolerance, _UNRELATED))
    verdict = _verdict(manifest["config"], ours[label].error, theirs, judge, tolerance)
    for name, arguments in others.items():
        ours[name] = judge.judged(_call_of(model.open(client, options.target, **arguments), outputs))

    named = {f"kernelgen, {name}": x for name, x in ours.items()} | theirs
    calls = {name: partial(x.run, model.feeds) for name, x in named.items()}
    seconds = in_turns(calls, rounds=5, seconds=options.seconds, settle=threads > 1)
    if options.json:
        levels = {name: {"seconds": seconds[f"kernelgen, {name}"], "error": x.error} for name, x in ours.items()}
        figures = {
            "key": manifest["key"],
            "target": manifest["target"],
            "threads": threads,
            "seconds": levels[label]["seconds"],
            "inputs": {name: x.shape for name, x in model.feeds.items()},
            "ready_seconds": ready,
            "difference": None if judge.unchecked else ours[label].error,
            "levels": levels,
            "peers": {name: seconds[name] for name in theirs},
            "peer_errors": {name: x.error for name, x in theirs.items()},
            "left_out": left_out,
        }
        print(json.dumps(figures))
        return
    nodes = len(manifest["config"]["nodes"])
    steps = len(manifest["model"]["steps"])
    print(f"{model.name}: {nodes} nodes in {steps} steps for {manifest['target']}, ready in {ready:.2f} s")
    print(f"{shapes(model.feeds)}; {threads} thread(s)")
    print(f"the result is {verdict}")
    print(_table(named, seconds, min((seconds[name] for name in theirs), default=None)))
    _print_notes(left_out, judge, sorted(model.feeds.keys() - dict(options.inputs).keys()))


def _call_of(session: InferenceSession, outputs: Sequence[str]) -> peers.Run:
    """A compiled file may have more outputs than its model."""
    return partial(session.run, outputs if len(session.get_outputs()) > len(outputs) else None)


def _levels(arithmetic: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The sessions to time, by their labels, with their arguments. The first is in f32, with the model's own types."""
    plain = {name: x for name, x in arithmetic.items() if name == "padding"}
    sessions = {"highest": plain | {"precision": "highest"}}
    weights = arithmetic.get("weights")
    suffix = printable(f", weights {weights if isinstance(weights, str) else json.dumps(weights)}") if weights else ""
    if "cache" in arithmetic:
        suffix += f", cache {arithmetic['cache']}"
    if "tolerance" in arithmetic:
        sessions["high"] = plain | {"precision": "high"}
        sessions[f"tolerance {arithmetic['tolerance']:g}{suffix}"] = dict(arithmetic)
    elif "mix" in arithmetic:
        sessions[f"{arithmetic.get('precision', 'highest')} with the mix{suffix}"] = dict(arithmetic)
    else:
        for level in [arithmetic["precision"]] if "precision" in arithmetic else PRECISIONS:
            sessions[level + suffix] = {**arithmetic, "precision": level}
    return sessions


def _sizes_of(compiled: Path, model: GivenModel) -> Any:
    """The sizes that the file was compiled for, if it has the model's inputs and outputs."""
    index = Index.decode(Reader(compiled))
    inputs = {x["name"] for x in model.config.get("inputs", ())}
    if index.inputs.declared.keys() != inputs or not set(model.outputs) <= set(index.outputs):
        raise UsageError(f"{compiled} has other inputs or outputs than {model.name}, so it was not compiled from that")
    return index.settings.get("sizes", {})


def _peers(file: Path | bytes, judge: _Judge, most_error: float) -> tuple[dict[str, _Contender], dict[str, str]]:
    """Return the peers that give the model's results, and why each other one is left out."""
    found = {}
    left_out = {}
    for name, prepare in {**peers.PEERS, **peers.AS_INSTALLED}.items():
        try:
            contender = judge.judged(prepare(file, get_num_threads()))
        except Exception as error:
            left_out[name] = _cause(error)
            continue
        if contender.error <= most_error:
            found[name] = contender
        else:
            left_out[name] = f"is not timed: its result differs by {contender.error:.2g}"
    return found, left_out


def _verdict(
    config: Mapping[str, Any], error: float, theirs: Mapping[str, _Contender], judge: _Judge, tolerance: float
) -> str:
    """Says whether the result of the build with this config is right. Raises if it is wrong."""
    if judge.unchecked:
        return f"not checked: {_JUDGE} {judge.unchecked}"
    where = " at the real positions" if any(hidden is not None for hidden in judge.skipped) else ""
    within = f"within {error:.1e} of {_JUDGE}'s{where}"
    if error <= tolerance:
        return f"correct: {within}"
    if rounding := [name for name in ("precision", "mix", "compress") if name in config]:
        if error <= _UNRELATED:
            return f"rounded, as its {' and '.join(f'`{name}`' for name in rounding)} asked: {within}"
        advice = "Even a rounded result is closer: is it the same model?"
    elif any(_QUANTISING.search(node["op"]) for node in config["nodes"]):
        # One last bit may change a code, so no two runtimes agree on a quantised model.
        spread = max((x.error for name, x in theirs.items() if name in peers.PEERS), default=0)
        if error <= _SPREADS * spread:
            return f"correct for a quantised model: {within}, from which the peers differ by up to {spread:.1e}"
        if theirs.keys() <= {_JUDGE} and error <= _UNRELATED:
            return f"not judged: it is {within}, and no other runtime shows how far a quantised model's results spread"
        advice = f"The model is quantised, but the peers differ by only {spread:.2g}"
    else:
        advice = "A model that draws random numbers needs a larger one"
    raise UsageError(
        f"the result is wrong: it differs from {_JUDGE}'s by {error:.2g}, and --tolerance is {tolerance:g}. {advice}"
    )


def _table(contenders: Mapping[str, _Contender], seconds: Mapping[str, float], best_peer: float | None) -> str:
    rows = [["", "ms", "error", "speed over the fastest peer" if best_peer else ""]]
    for name, took in seconds.items():
        speed = f"{best_peer / took:.2f} x" if best_peer else ""
        rows.append([_SHOWN_AS.get(name, name), f"{took * 1e3:.3f}", f"{contenders[name].error:.1e}", speed])
    return table(rows, "<>>>")


def _print_notes(left_out: Mapping[str, str], judge: _Judge, made_up: Sequence[str]) -> None:
    said = {_JUDGE: judge.unchecked, **dict.fromkeys(peers.AS_INSTALLED, left_out.get("OpenVINO"))}
    for name, cause in left_out.items():
        if cause != said.get(name):
            print(f"{name} {cause}")
    reference = "the first row" if judge.unchecked else f"{_JUDGE} with its optimisations off"
    print(f"errors are relative RMS, against {reference}")
    if made_up:
        print(printable(f"errors depend on the inputs, and these were made up: {', '.join(made_up)}"))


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


def _cause(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return "is not installed"
    return f"cannot run it: {printable(' '.join(str(error).split())[:_LONGEST_CAUSE])}"
