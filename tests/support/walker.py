"""Runs a built graph in another process, through walker.c: on any architecture."""

import math
import subprocess

import numpy as np

from kernelgen_client.models.tensors import dtype_of
from support.driver import program, words


def _bytes(data):
    return words([len(data)]) + data


def _counted(parts):
    return words([len(parts)]) + b"".join(parts)


def _output(output):
    free = [size["register"] for size in output["shape"] if not isinstance(size, int)]
    factor = dtype_of(output["dtype"]).itemsize * math.prod(size for size in output["shape"] if isinstance(size, int))
    return words([output["address"], factor, len(free), *free])


def first_output(launcher, built, weights, feeds):
    """Flat. `weights` and `feeds` are arrays by name."""
    model, image = built.manifest["model"], built.image
    sections, memory, inputs = model["sections"], model["memory"], model["inputs"]
    sizes = [pair for x in inputs for pair in zip(x["shape"], feeds[x["name"]].shape, strict=True)]
    script = [
        words([len(image)]) + _bytes(image) + words([built.manifest["entries"]["walk"], model["registers"]]),
        words([sections["start"], memory["arena"], memory["load"], sections["load"]]),
        *(_bytes(weights[name].tobytes()) for name in model["weights"]),
        _counted([words([free["register"], size]) for free, size in sizes if not isinstance(free, int)]),
        _counted([words([x["address"]]) + _bytes(feeds[x["name"]].tobytes()) for x in inputs]),
        words([sections["sizes"], memory["workspace"]])
        + _counted([_output(x) for x in model["outputs"] if x["given"]]),
        words([sections["run"]]) + _counted([_output(model["outputs"][0])]),
    ]
    path = program("walker", built.manifest["arch"])
    done = subprocess.run([*launcher, path], input=b"".join(script), capture_output=True, cwd=path.parent, timeout=1800)
    assert done.returncode == 0, f"the driver ended with status {done.returncode}: {done.stderr.decode()}"
    return np.frombuffer(done.stdout, dtype_of(model["outputs"][0]["dtype"]))
