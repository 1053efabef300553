"""What a model costs before it runs at speed: its first build, a warm start, and memory, beside ONNX Runtime's."""

import compileall
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import kernelgen_client
from benchmarks import zoo
from benchmarks.record import OURS, Row
from benchmarks.startup import new_process
from kernelgen_client import Client

ROUNDS = 3
MODULES = {OURS: "kernelgen_client.onnx", "ONNX Runtime": "onnxruntime"}
FIRST_RESULT = """
import numpy, {module} as runtime
runtime.InferenceSession({model!r}).run(None, dict(numpy.load({feeds!r})))
"""


def measure(_: Client) -> Iterator[Row]:
    compileall.compile_dir(kernelgen_client.__path__[0], quiet=2)  # as pip does at an install
    for model, path in [(model, model.path()) for model in zoo.MODELS.values()]:
        size, feeds = next(iter(model.cases.items()))
        yield {"model": f"{model.title}, {size}"} | _figures(path, feeds())


def first_result(runtime: str, model: Path, feeds: zoo.Feeds, folder: str) -> str:
    """Return a program that opens the model on that runtime and runs it once. The feeds are saved in the folder."""
    file = f"{folder}/feeds.npz"
    np.savez(file, allow_pickle=False, **feeds)
    return FIRST_RESULT.format(module=MODULES[runtime], model=str(model), feeds=file)


def _figures(model: Path, feeds: zoo.Feeds) -> Row:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        programs = {name: first_result(name, model, feeds, cache) for name in MODULES}
        cold, _ = new_process(programs[OURS], cache)
        rounds = [{name: new_process(code, cache) for name, code in programs.items()} for _ in range(ROUNDS)]
    row: Row = {"first build, s": cold}
    for place, (figure, unit) in enumerate((("warm start", "s"), ("peak memory", "MB"))):
        ours, theirs = (statistics.median(each[name][place] for each in rounds) for name in MODULES)
        row |= {f"{figure}, {unit}": ours, f"ONNX Runtime's, {unit}": theirs}
    return row
