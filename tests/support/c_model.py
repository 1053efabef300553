"""Runs a model's object in a C program, through model.c."""

import io
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support import needs
from support.driver import words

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
