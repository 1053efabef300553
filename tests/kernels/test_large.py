"""Offsets are 64-bit, and the size of a problem shows neither in the code nor in a thread's scratch."""

import mmap

import numpy as np
import pytest

from kernelgen.config import parse
from kernelgen.reference import example, mismatch
from support.kernels import build, load, recipe

FAR = 2**32 + 3  # elements
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # named from Python 3.13


def sparse(count, dtype):
    """Address space, of which only the pages that are touched take memory."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize, flags), dtype)


def spread_out(matrix):
    """A copy whose rows reach more than 2**32 elements apart."""
    stride = FAR // 2
    memory = sparse(len(matrix) * stride, matrix.dtype)
    view = memory.reshape(-1, stride)[:, : matrix.shape[1]]
    view[...] = matrix
    return view


@pytest.mark.parametrize("transposed", [False, True])
def test_strides_beyond_32_bits(transposed):
    operand = {"strided": True, "transposed": transposed}
    config = {"op": "matmul", "m": 3, "n": 4, "k": 5, "src": operand, "weights": operand, "dst": operand}
    config["post_ops"] = ["sum", {"op": "mul", "arg": "x", "strided": True}]
    arguments = example(parse(config))
    dst = load(config)(**{name: spread_out(value) for name, value in arguments.items()})
    assert mismatch(parse(config), arguments, {"dst": dst}) is None


def test_block_offsets_beyond_32_bits():
    src, weights = sparse(FAR + 1, np.float32), sparse(FAR + 1, np.float32)
    src[0], src[FAR], weights[0], weights[FAR] = 2, 3, 5, 7
    kernel = load({"op": "brgemm", "m": 1, "n": 1, "k": 1, "addressing": "offset"})
    dst = kernel(src, weights, src_offsets=np.array([FAR, 0]), weights_offsets=np.array([0, FAR]))
    assert dst.item() == 3 * 5 + 2 * 7


@pytest.mark.parametrize(
    "fields",
    [
        {"op": "matmul", "bias": "f32", "post_ops": ["gelu"]},
        {"op": "matmul", "src": {"quantize": 32}, "weights": {"dtype": "u4", "const": True, "scale": "channel"}},
        {"op": "brgemm", "src": "u8", "weights": "s8"},
    ],
    ids=["f32", "u4", "brgemm"],
)
def test_code_does_not_grow_with_the_shape(fields):
    sizes = [build(recipe(fields | dict.fromkeys("mnk", side))).manifest["code_size"] for side in (2_111, 1_000_127)]
    assert sizes[1] < 1.5 * sizes[0] and sizes[1] < 100_000


def test_rows_in_several_stripes():
    config = {"op": "matmul", "batch": 2, "m": None, "n": 130, "k": 400, "weights": {"const": True}}
    arguments = example(parse(config), m=701)
    assert mismatch(parse(config), arguments, {"dst": load(config)(**arguments)}) is None
