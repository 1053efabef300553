"""The channel shuffle beside a copy of the same bytes, on one thread. The shapes are ShuffleNet's, and a few harder."""

import ctypes
import math
import statistics
import timeit
from functools import partial
from typing import Any

import numpy as np

from kernelgen_client import Client, set_num_threads

ROUNDS, BYTES_A_ROUND = 21, 20 << 20
SIZES = {"f32": np.float32, "f16": np.float16, "u8": np.uint8}
# shape, groups, layout, dtype, inverse
CASES = [
    ((1, 116, 28, 28), 2, "nchw", "f32", False),
    ((8, 464, 7, 7), 2, "nchw", "f32", False),
    ((1, 116, 28, 28), 2, "nhwc", "f32", False),
    ((1, 116, 28, 28), 2, "nhwc", "f32", True),
    ((1, 272, 14, 14), 4, "nhwc", "f32", False),
    ((1, 384, 28, 28), 8, "nhwc", "f16", False),
    ((4, 232, 14, 14), 2, "nhwc", "u8", False),
    ((1, 116, 28, 28), 2, "nChw16c", "f32", False),
    ((1, 116, 28, 28), 2, "nChw16c", "f32", True),
    ((16, 464, 7, 7), 2, "nChw16c", "f32", False),
    ((1, 240, 28, 28), 3, "nChw16c", "f16", False),
    ((1, 544, 14, 14), 4, "nChw16c", "u8", False),
    ((1, 232, 14, 14), 2, "nChw8c", "f32", False),
    ((1, 768, 14, 14), 8, "nChw4c", "f32", False),
    ((1, 1024, 14, 14), 32, "nhwc", "f32", False),
    ((1, 1024, 14, 14), 32, "nChw16c", "f32", False),
]


def aligned(shape: list[int], dtype: Any) -> Any:
    """Random bits that start at a cache line, as a framework's tensors do."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.random.default_rng(0).integers(0, 256, size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def main() -> None:
    client, ratios = Client(), []
    set_num_threads(1)
    for shape, groups, layout, dtype, inverse in CASES:
        config = {
            "op": "shuffle",
            "shape": shape,
            "groups": groups,
            "layout": layout,
            "dtype": dtype,
            "inverse": inverse,
        }
        kernel = client.kernel(config)
        src, dst = (aligned(kernel.manifest["arguments"][0]["shape"], SIZES[dtype]) for _ in range(2))
        runs = kernel.bind(src=src, dst=dst), partial(ctypes.memmove, dst.ctypes.data, src.ctypes.data, src.nbytes)
        calls = BYTES_A_ROUND // src.nbytes
        rounds = [[timeit.timeit(run, number=calls) / calls * 1e6 for run in runs] for _ in range(ROUNDS)]
        ours, copy = map(min, zip(*rounds, strict=True))
        ratios.append(ours / copy)
        name = f"{'×'.join(map(str, shape))}, {groups} groups, {layout}, {dtype}{', inverse' * inverse}"
        print(f"{name:50}{ours:7.2f} µs, copy {copy:6.2f} µs: {ratios[-1]:.2f}×")
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}×, worst {max(ratios):.2f}×")


if __name__ == "__main__":
    main()
