"""Whole ONNX models on sessions, in turns with ONNX Runtime and OpenVINO."""

import sys
from collections.abc import Iterator, Mapping
from functools import partial

from benchmarks import survey, zoo
from benchmarks.problem import WrongResult
from benchmarks.record import OURS, WRONG, Row
from kernelgen_client import Client, get_num_threads
from kernelgen_client.onnx import InferenceSession
from kernelgen_client.timing import in_turns
from kernelgen_service.cli.peers import PEERS, Run, difference, onnx_runtime

ROUNDS = 5


def lasting_client() -> Client:
    """No benchmark tunes a model into this cache, so it may outlast the run."""
    return Client(cache_dir=zoo.folder() / "cache")


def measure(_: Client, kind: str = "f32") -> Iterator[Row]:
    models = {"f32": list(zoo.MODELS.values()), "int8": zoo.QUANTISED, "survey": survey.MODELS}[kind]
    threads = get_num_threads()
    with lasting_client() as client:
        for model, path in [(model, model.path()) for model in models]:
            judge = onnx_runtime(path, threads, optimise=False)
            runs: dict[str, Run] = {OURS: partial(InferenceSession(path, client=client).run, None)}
            for name, prepare in PEERS.items():
                try:
                    runs[name] = prepare(path, threads)
                except RuntimeError as error:
                    print(f"{name} refuses {model.title}: {error}", file=sys.stderr)
            for size, feeds in model.cases.items():
                yield race(f"{model.title}, {size}", runs, judge, feeds(), model.tolerance)


def race(
    case: str, runs: Mapping[str, Run], judge: Run, feeds: zoo.Feeds, tolerance: float = 1e-3, rounds: int = ROUNDS
) -> Row:
    """Time each contender in microseconds, if its results are the judge's."""
    expected = judge(feeds)
    wrong = [name for name, run in runs.items() if difference(run(feeds), expected) > tolerance]
    if OURS in wrong:
        raise WrongResult(f"{case}: kernelgen is off by {difference(runs[OURS](feeds), expected):.2g}")
    calls = {name: partial(run, feeds) for name, run in runs.items() if name not in wrong}
    times = in_turns(calls, rounds=rounds, settle=get_num_threads() > 1)
    return {"case": case} | {name: 1e6 * time for name, time in times.items()} | dict.fromkeys(wrong, WRONG)
