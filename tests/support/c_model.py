"""Builds a model's object, and runs it in a C program, through model.c, or as a shared library."""

import ctypes
import io
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from kernelgen_service.cli import main
from support import needs
from support.driver import words
from support.services import shared

DRIVER = Path(__file__).with_name("model.c")
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]


class Transcript(NamedTuple):
    target: str
    results: list  # for each call its outputs, or its status and message
    shared_phases: int  # that went to the caller's threads


def link(folder, arch, *flags, source=DRIVER):
    """With net.o and net.h in that folder."""
    command = [needs.program(f"{arch}-linux-gnu-gcc"), "-O1", "-pthread", "-I.", *STRICT, *flags, source, "net.o"]
    done = subprocess.run([*command, "-o", "net"], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return folder / "net"


def converse(command, calls, dtypes):
    """Each call is a list of arrays, and `dtypes` are the outputs'."""
    script = [words([len(calls)])]
    for arrays in calls:
        script += [words([x.ndim, *x.shape, x.nbytes]) + x.tobytes() for x in arrays]
        script.append(words([np.dtype(dtype).itemsize for dtype in dtypes]))
    done = subprocess.run(list(map(str, command)), input=b"".join(script), capture_output=True, timeout=1800)
    if done.returncode:
        raise RuntimeError(f"status {done.returncode}: {done.stderr.decode()}")
    stream = io.BytesIO(done.stdout)

    def word():
        return int.from_bytes(stream.read(8), "little")

    def output(dtype):
        shape = np.frombuffer(stream.read(word()), np.int64)
        return np.frombuffer(stream.read(word()), dtype).reshape(shape)

    def result():
        return (status, stream.read(word()).decode()) if (status := word()) else list(map(output, dtypes))

    return Transcript(stream.read(word()).decode(), [result() for _ in calls], word())


def build(model, folder, targets, *more):
    folder.mkdir(exist_ok=True)
    path = model if isinstance(model, Path) else folder / "net.onnx"
    if path is not model:
        onnx.save(model, path)
    files = [f"--output={folder}/net.{suffix}" for suffix in ("o", "h", "kgm")]
    service = ["--url", shared().url, "--cache-dir", str(folder / "cache")]
    assert main(["build", str(path), "--target", ",".join(targets), "--prefix", "net", *files, *service, *more]) == 0
    return folder


class Library:
    """The object as a shared library, for calls that are easier to get wrong from Python."""

    def __init__(self, folder, *more):
        command = [needs.program("gcc"), "-shared", "-pthread", "-Wl,-z,defs,--fatal-warnings", "net.o", "-o", "net.so"]
        subprocess.run([*command, *more], cwd=folder, check=True)
        self._library, self.weights = ctypes.CDLL(folder / "net.so", use_errno=True), bytes(folder / "net.kgm")
        self._library.net_message.restype = ctypes.c_char_p

    def __getattr__(self, name):
        def argument(x):
            x = x.ctypes.data if isinstance(x, np.ndarray) else x
            return ctypes.c_int64(int(x)) if isinstance(x, int | np.integer) else x

        return lambda *arguments: self._library[f"net_{name}"](*map(argument, arguments))

    def handle(self, name, *arguments):
        result = np.zeros(1, np.int64)
        assert getattr(self, name)(result, *arguments) == 0
        return result[0]

    def explain(self, context, status):
        return status, self._library.net_message(ctypes.c_int64(context), status).decode()


def tensors(arrays):
    return np.array([[x.ctypes.data, x.ndim, *x.shape, *[0] * (16 - x.ndim)] for x in arrays])


def first_output(library, context, arrays):
    outputs = np.zeros((2, 18), np.int64)
    assert library.run(context, tensors(arrays), outputs, None, 0) == 0
    return ctypes.string_at(int(outputs[0, 0]), int(4 * outputs[0, 2] * outputs[0, 3]))
