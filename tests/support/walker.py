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


def _loading(built, weights):
    model, image = built.manifest["model"], built.image
    head = words([len(image)]) + _bytes(image) + words([built.manifest["entries"]["walk"], model["registers"]])
    head += words([model["sections"]["start"], model["memory"]["arena"], model["memory"]["load"]])
    if isinstance(weights, bytes):
        return [head, words([1]), _bytes(weights)]
    return [head, words([0, model["sections"]["load"]]), *(_bytes(weights[x].tobytes()) for x in model["weights"])]


def _result(launcher, built, script):
    path = program("walker", built.manifest["arch"])
    done = subprocess.run([*launcher, path], input=b"".join(script), capture_output=True, cwd=path.parent, timeout=1800)
    assert done.returncode == 0, f"the driver ended with status {done.returncode}: {done.stderr.decode()}"
    return done.stdout


def first_output(launcher, built, weights, feeds):
    """Flat. `feeds` has arrays by name, and so has `weights`, unless it is the bytes of the arena."""
    model = built.manifest["model"]
    sections, memory, inputs = model["sections"], model["memory"], model["inputs"]
    sizes = [pair for x in inputs for pair in zip(x["shape"], feeds[x["name"]].shape, strict=True)]
    script = [
        *_loading(built, weights),
        _counted([words([free["register"], size]) for free, size in sizes if not isinstance(free, int)]),
        _counted([words([x["address"]]) + _bytes(feeds[x["name"]].tobytes()) for x in inputs]),
        words([sections["sizes"], memory["workspace"]])
        + _counted([_output(x) for x in model["outputs"] if x["given"]]),
        words([sections["run"]]) + _counted([_output(model["outputs"][0])]),
    ]
    return np.frombuffer(_result(launcher, built, script), dtype_of(model["outputs"][0]["dtype"]))


def arena(launcher, built, weights):
    """Its bytes after `load`. In place of a call, `start` runs again, which changes nothing."""
    model = built.manifest["model"]
    start, size = model["sections"]["start"], model["memory"]["arena"]
    script = words([0, 0, start, size, 0, start]), _counted([words([model["host"].index("arena"), 1, 1, size])])
    return _result(launcher, built, [*_loading(built, weights), *script])
