"""A compiled model file: a new process's first result, the memory of four workers, and the cost of more targets."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import onnx

import kernelgen_client
from benchmarks import zoo
from benchmarks.problem import WrongResult
from benchmarks.record import Row
from benchmarks.startup import new_process
from benchmarks.timing import in_turns
from kernelgen_client import Client, host_targets
from kernelgen_client.onnx import InferenceSession, compile_model
from kernelgen_client.onnx.session import BUILD_TIMEOUT
from kernelgen_service.cli.peers import Run, difference, onnx_runtime
from kernelgen_service.signing import Signer

WORKERS, ROUNDS, TOLERANCE = 4, 9, 1e-3
FIRST_RESULT = """
import os
os.environ.update({settings!r})
import numpy, {module} as runtime
options = runtime.SessionOptions()
options.intra_op_num_threads = 1
session = runtime.InferenceSession({model!r}, options)
feeds = {{name: numpy.array(x) for name, x in {feeds!r}.items()}}
session.run(None, feeds)
"""
# The tokens lie all over the embedding table, so that a worker that maps it has touched nearly all of it.
SERVING = """
for seed in range(16):
    session.run(None, feeds | {"input_ids": numpy.random.default_rng(seed).integers(30522, size=(1, 128))})
print(flush=True)
input()
"""
COMPILING = """
from kernelgen_client.onnx import compile_model
compile_model({model!r}, {path!r}, targets={targets!r}, weights={weights!r})
"""
_OURS, _THEIRS = "kernelgen_client.onnx", "onnxruntime"


def workers(_: Client) -> Iterator[Row]:
    compileall.compile_dir(kernelgen_client.__path__[0], quiet=2)  # as pip does at an install
    model, feeds, cache = zoo.LARGE.path(), next(iter(zoo.LARGE.cases.values()))(), str(zoo.folder() / "cache")
    signer, client = Signer.parse(b"A" * 43 + b"=", "a key"), Client(cache_dir=cache, timeout=BUILD_TIMEOUT)
    with tempfile.TemporaryDirectory(dir=zoo.folder()) as folder:  # /tmp may be memory, and not a disk
        file, whole = Path(folder, "model.kgm"), Path(folder, "whole.onnx")
        compile_model(model, file, client=client, sign=signer.sign)
        onnx.save(onnx.load(model), whole)
        lists = {name: x.tolist() for name, x in feeds.items()}
        os.sync()
        contenders = {
            "a .kgm file, signatures checked": (_OURS, file, {"KERNELGEN_PUBLIC_KEY": signer.public_key}),
            "a session from ONNX, warm cache": (_OURS, model, {"KERNELGEN_CACHE_DIR": cache}),
            "ONNX Runtime, one file": (_THEIRS, whole, {}),
            "ONNX Runtime, external data": (_THEIRS, model, {}),
        }
        programs = {
            name: FIRST_RESULT.format(module=module, model=str(path), settings=settings, feeds=lists)
            for name, (module, path, settings) in contenders.items()
        }
        starts = [{name: _first_result(code) for name, code in programs.items()} for _ in range(ROUNDS)]
        memory = {name: _proportional_size(code) for name, code in programs.items()}
        runs: dict[str, Run] = {
            name: partial(InferenceSession(path, client=client).run, None) if module == _OURS else onnx_runtime(path, 1)
            for name, (module, path, _) in contenders.items()
        }
        (mapped,), (built,), expected, _other = (run(feeds) for run in runs.values())
        if mapped.tobytes() != built.tobytes() or difference([mapped], expected) > TOLERANCE:
            raise WrongResult("the file's result is not the session's, or not ONNX Runtime's")
        calls = in_turns({name: partial(run, feeds) for name, run in runs.items()})
    first = {name: statistics.median(each[name] for each in starts) for name in programs}
    for name in programs:
        yield {
            "DistilBERT": name,
            "first result, s": first[name],
            "of one file's time": first[name] / first["ONNX Runtime, one file"],
            f"{WORKERS} workers, MB": memory[name],
            "of one file's memory": memory[name] / memory["ONNX Runtime, one file"],
            "a call, ms": 1e3 * calls[name],
        }


def _first_result(code: str) -> float:
    """Seconds from the start of a process, without the time that it takes to exit."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-P", "-c", f"{code}print(flush=True)"], stdout=subprocess.PIPE) as process:
        _await(process)
        return time.perf_counter() - start


def _await(process: subprocess.Popen[bytes]) -> None:
    if not (process.stdout and process.stdout.readline()):
        raise RuntimeError("a worker failed")


def _proportional_size(code: str) -> float:
    """In MB, of all workers while they live side by side. A shared page counts once."""
    with ExitStack() as stack:
        commands = [[sys.executable, "-P", "-c", code + SERVING]] * WORKERS
        running = [
            stack.enter_context(subprocess.Popen(x, stdin=subprocess.PIPE, stdout=subprocess.PIPE)) for x in commands
        ]
        for process in running:
            stack.callback(process.kill)
        for process in running:
            _await(process)
        sums = (Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in running)
        return sum(int(text.split("Pss:")[1].split()[0]) for text in sums) * 1024 / 1e6


def targets(_: Client) -> Iterator[Row]:
    """Times and memory are the compiling process's, once the cache has the code."""
    model, cache, own = zoo.LARGE.path(), str(zoo.folder() / "cache"), host_targets()[0]
    several = ["avx2", "avx512_vnni", "neon", "neon_dot"]
    with tempfile.TemporaryDirectory(dir=zoo.folder()) as folder:
        for weights in (None, "s8"):
            for names in ([own], several):
                path = Path(folder, "model.kgm")
                code = COMPILING.format(model=str(model), path=str(path), targets=names, weights=weights)
                new_process(code, cache)
                seconds, peak = new_process(code, cache)
                yield {
                    "weights": weights or "f32",
                    "targets": ", ".join(names),
                    "file, MB": path.stat().st_size / 1e6,
                    "compiling, s": seconds,
                    "its peak memory, MB": peak,
                }
