"""Tasks are fine enough for many threads, and give the same bits however a pool groups them."""

import itertools
import random

import numpy as np
import pytest

from kernelgen.config import parse
from kernelgen.reference import example, mismatch
from support.abi import Entries, aligned_bytes
from support.machines import BEST, EVERY, machine

WIDE = [on for on in EVERY if on.startswith("avx512:") or on == "avx512"]
TILES = [on for on in EVERY if on.startswith("amx")]
SUM = {"post_ops": [{"op": "sum"}]}  # an element that is stored twice is wrong
INT8 = {"src": {"dtype": "u8", "zero_point": "tensor"}, "weights": {"dtype": "s8", "const": True}}
U4 = {"dtype": "u4", "scale": "group", "group": 32, "transposed": True, "const": True}


def conv(shape, out_channels, kernel=3, **fields):
    common = {"op": "conv2d", "shape": shape, "out_channels": out_channels, "layout": "nhwc", **SUM}
    return common | {"kernel": kernel, "padding": 1 if kernel == 3 else 0} | fields


def token(n, k, **fields):
    return {"op": "matmul", "m": None, "n": n, "k": k, "weights": {"const": True}, **SUM} | fields


CASES = {  # each has its config, its runtime sizes, the fewest tasks that it may have, and the machines
    "pointwise": (conv([1, 160, 7, 7], 960, 1), {}, 32, [BEST, *WIDE]),
    "strided": (conv([2, 3, 45, 46], 64, stride=2), {}, 46, [BEST]),
    "one row": (conv([1, 8, 1, 700], 16, (1, 5), padding=(0, 2, 0, 2)), {}, 64, [BEST]),
    "staged": (conv([1, 32, None, None], 40, algorithm="direct", **INT8), {"h": 19, "w": 23}, 19, [BEST, *TILES]),
    "bytes": (conv([1, 32, 19, 23], 40, **INT8), {}, 15, [BEST]),
    "depthwise": (conv([1, 24, 28, 28], 24, groups=24, layout="nchw"), {}, 28, [BEST]),
    "winograd": (conv([1, 128, 28, 28], 128), {}, 28, [BEST, *WIDE]),
    "winograd in bands": (conv([None, 20, 18, 22], 36, algorithm="winograd_4x3"), {"n": 3}, 12, [BEST]),
    "1-D winograd": (conv([2, 20, 1, 300], 36, (1, 11), dilation=(1, 3), algorithm="winograd_1d_8"), {}, 32, [BEST]),
    "token": (token(896, 4864), {"m": 1}, 56, [BEST, *WIDE]),
    "two tokens": (token(203, 4864), {"m": 2}, 2, [BEST]),
    "4-bit token": (token(203, 16384, src={"quantize": 32}, weights=U4), {"m": 1}, 13, [BEST]),
    "byte token": (token(300, 8192, **INT8), {"m": 1}, 10, TILES),
}


@pytest.mark.parametrize(("name", "on"), [(name, on) for name, case in CASES.items() for on in case[3]])
def test_any_grouping_of_tasks_gives_the_same_bits(name, on):
    if machine(on).launcher is not None:
        pytest.skip("the entries are called in this process")
    config, sizes, fewest, _ = CASES[name]
    given = example(parse(config), **sizes)
    dst = given["dst"].copy()
    kernel = Entries(config, on, arguments=given | {"dst": dst}, **sizes)
    kernel.pack()
    plan = kernel.plan()
    shared, local = aligned_bytes(plan.shared_bytes), aligned_bytes(plan.thread_bytes)
    choose = random.Random(0)

    def result(groups):
        dst[:] = given["dst"]
        for phase in range(plan.phases):
            tasks = kernel.call("tasks", phase)
            cuts = sorted(choose.sample(range(1, tasks), min(groups, tasks) - 1))
            for begin, end in reversed(list(itertools.pairwise([0, *cuts, tasks]))):
                local[:] = 0xFF
                kernel.call("run", phase, begin, end, shared, local)
        return dst.copy()

    assert kernel.call("tasks", plan.phases - 1) >= fewest
    whole = result(1)
    assert mismatch(parse(config), given, {"dst": whole}) is None
    for groups in (3, 16, 1000):
        assert np.array_equal(result(groups), whole)
