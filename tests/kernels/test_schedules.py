"""Sizes below, at and above each block of a schedule, and every candidate that tuning could choose."""

import pytest

from support.kernels import check, schedules
from support.machines import BEST, DISTINCT, EVERY, is_made_for, machine

MATMUL = {"op": "matmul", "m": None, "n": None, "k": None, "bias": "f32", "post_ops": ["sum", "relu"]}
INT8 = {"src": {"dtype": "u8", "zero_point": "tensor"}, "weights": {"dtype": "s8", "zero_point": "channel"}}
U4 = {"dtype": "u4", "const": True, "transposed": True, "scale": "group", "zero_point": "group", "group": 32}
TYPES = {"f32": {}, "bf16": {"src": "bf16", "weights": "bf16"}, "int8": INT8}
CONST = {
    "f32": {"weights": {"const": True}},
    "u4": {"weights": U4},
    "quantize": {"src": {"quantize": 32}, "weights": U4},
}


def around(*blocks):
    return sorted({block + step for block in blocks for step in (-1, 0, 1)})


def edges(config, on):
    """For each of m, n and k, the sizes next to the best schedule's blocks."""
    schedule, lanes = schedules(config, on)[0], machine(on).target.lanes
    return {
        "m": around(1, schedule["rows"], 2 * schedule["rows"]),
        "n": around(1, lanes, lanes * schedule["vectors"], schedule["block_n"]),
        "k": around(1, 4, schedule["block_k"], 2 * schedule["block_k"]),
    }


@pytest.mark.covering(always=is_made_for)
@pytest.mark.parametrize("on", EVERY)
@pytest.mark.parametrize("types", TYPES)
def test_runtime_sizes_at_the_edges_of_blocks(types, on):
    """Each axis goes through its edges while the others go through theirs, at another pace."""
    config = MATMUL | TYPES[types]
    axes = edges(config, on)
    for index in range(max(map(len, axes.values()))):
        m, n, k = (sizes[(index + shift) % len(sizes)] for shift, sizes in zip((3, 0, 5), axes.values(), strict=True))
        check(config, on, m=m, n=n, k=k)


@pytest.mark.covering
@pytest.mark.parametrize("step", [-1, 0, 1])
@pytest.mark.parametrize("types", CONST)
def test_fixed_sizes_at_the_edges_of_blocks(types, step):
    config = MATMUL | CONST[types] | {"n": 4096, "k": 4096}
    schedule = schedules(config)[0]
    config |= {"n": 2 * schedule["block_n"] + step, "k": 2 * schedule["block_k"] + step}
    for m in edges(config, BEST)["m"]:
        check(config, m=m)


@pytest.mark.parametrize("on", DISTINCT)
def test_every_number_of_leftover_rows(on):
    config = MATMUL | {"n": 35, "k": 9}
    for m in range(2 * schedules(config, on)[0]["rows"] + 2):
        check(config, on, m=m)


@pytest.mark.parametrize(
    "config",
    [
        MATMUL | {"m": 75, "n": 210, "k": 1100},
        MATMUL | {"m": 2, "n": 210, "k": 300, "weights": {"transposed": True}},
        MATMUL | {"m": 75, "n": 1, "k": 300},
        MATMUL | {"m": 37, "n": 70, "k": 2100} | INT8,
        MATMUL | {"m": 9, "n": 70, "k": 2100} | CONST["quantize"],
        MATMUL | {"op": "brgemm", "m": 15, "n": 50, "k": 23, "beta": 1},
    ],
    ids=["f32", "few-rows", "one-column", "int8", "quantize", "brgemm"],
)
def test_every_candidate(config):
    for schedule in schedules(config):
        check(config, schedule=schedule)


SMALL = {"op": "matmul", "n": 192, "k": 72, "bias": "f32"}
WIDE_PANELS = {
    "one row": SMALL | CONST["f32"] | {"m": 1},
    "three vectors": SMALL | CONST["f32"] | {"m": 9, "n": 96},
    "expanded": SMALL | CONST["u4"] | {"m": 19, "k": 96},
    "quantize": SMALL | CONST["quantize"] | {"m": 2, "k": 96},
    "int8": SMALL | INT8 | {"m": 7, "weights": INT8["weights"] | {"const": True}},
    "gru": {"op": "rnn", "cell": "gru", "steps": 3, "batch": 1, "input": 9, "hidden": 70},
    "lstm": {"op": "rnn", "cell": "lstm", "steps": 2, "batch": 8, "input": 9, "hidden": 40},
}


@pytest.mark.covering
@pytest.mark.parametrize("rank", range(4))
@pytest.mark.parametrize("on", [on for on in EVERY if on.startswith("avx512_vnni")])
@pytest.mark.parametrize("name", WIDE_PANELS)
def test_tiles_of_any_width_read_wide_panels(name, on, rank):
    config = WIDE_PANELS[name]
    check(config, on, schedule=schedules(config, on)[rank])
