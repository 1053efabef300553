"""Time against error: each level of `precision`, beside the other runtimes on the same file and on its int8 form."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import zoo
from benchmarks.levels import PROMISES, WITH_S8
from benchmarks.models import lasting_client
from benchmarks.problem import WrongResult
from benchmarks.record import Row
from kernelgen_client import Client, get_num_threads
from kernelgen_client.onnx import InferenceSession
from kernelgen_client.timing import in_turns
from kernelgen_service.cli.peers import AS_INSTALLED, PEERS, Run, difference, onnx_runtime

ROUNDS, SECONDS = 3, 3  # at least, for each case
_OPTIONS: dict[str, dict[str, Any]] = {level: {"precision": level} for level in PROMISES} | {WITH_S8: {"weights": "s8"}}


class Subject(NamedTuple):
    name: str  # in the zoo
    sizes: Sequence[str]


SUBJECTS = [
    Subject("minilm", ["1 × 16 tokens", "1 × 128 tokens", "1 × 512 tokens"]),
    Subject("dinov2", ["1 image"]),
    Subject("whisper_encoder", ["30 s"]),
    Subject("resnet50", ["1 image"]),
]


def measure(_: Client, subjects: Sequence[Subject] = SUBJECTS) -> Iterator[Row]:
    """Yields a row for each case and contender."""
    with lasting_client() as client:
        for name, sizes in subjects:
            model = zoo.MODELS[name]
            path = model.path()
            judge = onnx_runtime(path, get_num_threads(), optimise=False)
            sessions = {who: InferenceSession(path, client=client, **options) for who, options in _OPTIONS.items()}
            runs: dict[str, Run] = {who: partial(session.run, None) for who, session in sessions.items()}
            runs |= _peers(path, zoo.IN_INT8[name].path())
            for size in sizes:
                yield from race(f"{model.title}, {size}", runs, judge, model.cases[size]())


def _peers(path: Path, in_int8: Path) -> dict[str, Run]:
    wanted = [(name, prepare, path) for name, prepare in {**PEERS, **AS_INSTALLED}.items()]
    wanted += [(f"{name}, int8 file", prepare, in_int8) for name, prepare in PEERS.items()]
    runs = {}
    for name, prepare, file in wanted:
        try:
            runs[name] = prepare(file, get_num_threads())
        except RuntimeError as error:
            print(f"{name} refuses {file}: {error}", file=sys.stderr)
    return runs


def race(case: str, runs: Mapping[str, Run], judge: Run, feeds: zoo.Feeds) -> Iterator[Row]:
    expected = judge(feeds)
    errors = {who: difference(run(feeds), expected) for who, run in runs.items()}
    if errors["highest"] > PROMISES["highest"]:
        raise WrongResult(f"{case}: kernelgen is off by {errors['highest']:.2g}")
    calls = {who: partial(run, feeds) for who, run in runs.items() if errors[who] < float("inf")}
    times = in_turns(calls, rounds=ROUNDS, seconds=SECONDS, settle=get_num_threads() > 1)
    for who, time in times.items():
        yield {"case": case, "who": who, "ms": 1e3 * time, "error": errors[who]}
