"""A compiled model file: a new process's first result, the memory of four workers, and the cost of more targets."""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import kernelgen_client
from benchmarks import zoo
from benchmarks.models import lasting_client
from benchmarks.problem import WrongResult
from benchmarks.record import Row, Unavailable
from benchmarks.startup import new_process
from kernelgen_client import Client, host_targets
from kernelgen_client.calling.arguments import Array
from kernelgen_client.onnx import compile_model
from kernelgen_client.timing import in_turns
from kernelgen_service.cli.peers import difference
from kernelgen_service.signing import Signer

WORKERS = 4
ROUNDS = 9
TOLERANCE = 1e-3
TOKENS = 128
WIDTH = 768
# They lie all over the embedding table, so that a worker that maps it has touched nearly all of it.
TEXTS = np.random.default_rng(0).integers(30522, size=(16, TOKENS))
WORKER = """
import sys, numpy, {module} as runtime
options = runtime.SessionOptions()
options.intra_op_num_threads = 1
session = runtime.InferenceSession(sys.argv[1], options)
while text := sys.stdin.buffer.read(8 * {tokens}):
    ids = numpy.frombuffer(text, numpy.int64)[None]
    sys.stdout.buffer.write(session.run(None, dict(input_ids=ids, attention_mask=numpy.ones_like(ids)))[0].data)
    sys.stdout.flush()
"""
COMPILING = """
from kernelgen_client.onnx import compile_model
compile_model({model!r}, {path!r}, targets={targets!r}, weights={weights!r})
"""
_BASELINE = "ONNX Runtime, one file"

Command = list[str | Path]


class Worker(NamedTuple):
    """A process that answers each text's token ids with the model's output."""

    pid: int
    ask: Callable[[Array], bytes]


@contextmanager
def _started(command: Command) -> Iterator[Worker]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(ids: Array) -> bytes:
            assert process.stdin and process.stdout
            os.write(process.stdin.fileno(), ids.tobytes())
            if not (answer := process.stdout.read(4 * TOKENS * WIDTH)):
                raise RuntimeError("a worker failed")
            return answer

        yield Worker(process.pid, ask)


def workers(_: Client) -> Iterator[Row]:
    if not shutil.which("cc"):
        raise Unavailable("there is no C compiler")
    compileall.compile_dir(kernelgen_client.__path__[0], quiet=2)  # as pip does at an install
    model = zoo.LARGE.path()
    with tempfile.TemporaryDirectory(dir=zoo.folder()) as folder:  # /tmp may be memory, and not a disk
        commands = _contenders(model, Path(folder))
        os.sync()
        calls = _calls(commands)
        starts = [{name: _first_result(command) for name, command in commands.items()} for _ in range(ROUNDS)]
        memory = {name: _proportional_size(command) for name, command in commands.items()}
    first = {name: statistics.median(each[name] for each in starts) for name in commands}
    for name in commands:
        yield {
            "DistilBERT": name,
            "first result, s": first[name],
            "of one file's time": first[name] / first[_BASELINE],
            f"{WORKERS} workers, MB": memory[name],
            "of one file's memory": memory[name] / memory[_BASELINE],
            "a call, ms": 1e3 * calls[name],
        }


def _contenders(model: Path, folder: Path) -> dict[str, Command]:
    def python(module: str, path: Path, *settings: str) -> Command:
        return ["env", *settings, sys.executable, "-P", "-c", WORKER.format(module=module, tokens=TOKENS), path]

    file = folder / "model.kgm"
    whole = folder / "whole.onnx"
    signer = Signer.parse(b"A" * 43 + b"=", "a key")
    with lasting_client() as client:
        compile_model(model, file, targets=host_targets()[:1], client=client, sign=signer.sign)
    onnx.save(onnx.load(model), whole)
    run = partial(subprocess.run, cwd=folder, check=True)
    source = Path(__file__).with_suffix(".c")
    run([sys.executable, "-m", "kernelgen_service", "build", file, "--prefix", "model"])
    run(["cc", "-O2", "-pthread", "-I.", f"-DTOKENS={TOKENS}", source, "model.o", "-o", "worker"])
    ours = partial(python, "kernelgen_client.onnx")
    return {
        "a .kgm file, signatures checked": ours(file, f"KERNELGEN_PUBLIC_KEY={signer.public_key}"),
        "a C program": [folder / "worker", file],
        "a session from ONNX, warm cache": ours(model, f"KERNELGEN_CACHE_DIR={client.cache_dir}"),
        _BASELINE: python("onnxruntime", whole),
        "ONNX Runtime, external data": python("onnxruntime", model),
    }


def _calls(commands: Mapping[str, Command]) -> dict[str, float]:
    """Time a call of each worker, if the results are right. All run on one CPU, as two may differ in pace."""
    with ExitStack() as stack:
        running = {name: stack.enter_context(_started(command)) for name, command in commands.items()}
        file, program, session, *peers = (worker.ask(TEXTS[0]) for worker in running.values())
        ours, *theirs = ([np.frombuffer(answer, np.float32)] for answer in (session, *peers))
        if not file == program == session or any(difference(ours, each) > TOLERANCE for each in theirs):
            raise WrongResult("the file, the C program and the session differ in their bits, or from ONNX Runtime")
        for worker in running.values():
            os.sched_setaffinity(worker.pid, [min(os.sched_getaffinity(0))])
        return in_turns({name: partial(worker.ask, TEXTS[0]) for name, worker in running.items()})


def _first_result(command: Command) -> float:
    """Return the seconds from the start of a process, without the time that it takes to exit."""
    start = time.perf_counter()
    with _started(command) as worker:
        worker.ask(TEXTS[0])
        return time.perf_counter() - start


def _proportional_size(command: Command) -> float:
    """Return the MB that all workers take while they live side by side. A shared page counts once."""
    with ExitStack() as stack:
        running = [stack.enter_context(_started(command)) for _ in range(WORKERS)]
        for worker in running:
            for ids in TEXTS:
                worker.ask(ids)
        sums = (Path(f"/proc/{worker.pid}/smaps_rollup").read_text() for worker in running)
        return sum(int(text.split("Pss:")[1].split()[0]) for text in sums) * 1024 / 1e6


def targets(_: Client) -> Iterator[Row]:
    """Times and memory are the compiling process's, once the cache has the code."""
    model = zoo.LARGE.path()
    cache = str(zoo.folder() / "cache")
    own = host_targets()[0]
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
