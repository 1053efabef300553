"""Small kernels, one for each kind of argument, to test the client with."""

import functools

import numpy as np

from kernelgen import reference
from kernelgen.config import parse
from support import kernels

F32 = functools.partial(np.zeros, dtype=np.float32)
STRIDED = {"strided": True}
CONFIGS = {
    "plain": {"op": "matmul", "m": None, "n": 6, "k": 4, "bias": "f32"},
    "square": {"op": "matmul", "m": 4, "n": 4, "k": 4, "post_ops": [{"op": "add", "arg": "self"}]},
    "strided": {"op": "matmul", "batch": None, "m": None, "n": None, "k": None}
    | dict.fromkeys(("src", "weights", "dst"), STRIDED),
    "sum": {"op": "matmul", "m": 3, "n": 6, "k": 4, "post_ops": [{"op": "sum"}]},
    "int8": {
        "op": "matmul", "m": None, "n": 6, "k": 4,
        "src": {"dtype": "u8", "scale": "tensor", "zero_point": "tensor"},
        "weights": {"dtype": "s8", "const": True, "scale": "channel"},
    },
    "bf16": {"op": "matmul", "m": 3, "n": 6, "k": 4, "src": "bf16", "weights": "f8_e4m3", "dst": "bf16"},
    "list": {"op": "brgemm", "m": 3, "n": 6, "k": 4, "addressing": "address"},
    "offset": {"op": "brgemm", "m": 3, "n": 6, "k": 4, "addressing": "offset"},
    "two outputs": {"op": "rnn_postgemm", "batch": None, "hidden": 5, "copy": True},
}  # fmt: skip


@functools.cache
def load(name):
    return kernels.load(CONFIGS[name])


def example(name, **sizes):
    return reference.example(parse(CONFIGS[name]), **sizes)


def assert_right(name, arguments, dst):
    assert reference.mismatch(parse(CONFIGS[name]), arguments, {"dst": np.asarray(dst)}) is None


def without(arguments, *names):
    return {name: value for name, value in arguments.items() if name not in names}
