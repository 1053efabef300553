"""Convolutions that round their operands keep each level's promise, whatever the data."""

import random

import numpy as np
import pytest

from kernelgen import reference
from kernelgen.config import parse
from support import configs
from support.kernels import bits, build, check, recipe, run, schedules
from support.machines import EVERY

# The error's RMS over the result's, on ordinary data.
USUAL_ERROR = {"high": 5e-4, "medium": 3e-3, "low": 2.5e-2}
FORMS = {
    "pointwise": {"shape": [None, 300, 5, 7], "kernel": 1, "padding": 0},
    "strided": {"shape": [None, 140, 9, 12], "stride": 2, "algorithm": "direct"},
    "grouped": {"shape": [None, 136, 4, 9], "groups": 2, "layout": "nchw"},
    "gathered": {"shape": [None, 3, 11, 30], "kernel": 7, "stride": 2, "padding": 3},
    "2-D Winograd": {"shape": [None, 100, 6, 30], "algorithm": "winograd_4x3"},
    "1-D Winograd": {"shape": [None, 70, 1, 90], "kernel": [1, 11], "padding": [0, 5], "algorithm": "winograd_1d_8"},
}


def on(target):
    found = [name for name in EVERY if name.partition(":")[0] == target]
    return found[0] if found else pytest.skip(f"nothing here runs {target}")


def layer(level, **fields):
    sizes = {"out_channels": 50, "kernel": 3, "padding": 1}
    return {"op": "conv2d", **sizes, "layout": "nhwc", "precision": level, **fields}


def coarsest(config, machine):
    """The best schedule of those that round most."""
    levels = ["highest", "high", "medium", "low"]
    return max(schedules(config, machine), key=lambda schedule: levels.index(schedule.get("precision", "highest")))


@pytest.mark.covering
@pytest.mark.parametrize(
    ("level", "target"),
    [
        ("high", "avx2_vnni"),
        ("high", "amx"),
        ("medium", "amx"),
        ("medium", "neon_i8mm"),
        ("low", "amx"),
        ("low", "avx2"),
    ],
)
@pytest.mark.parametrize("form", FORMS)
def test_hard_inputs(form, level, target):
    """One kernel takes them all, since building it is what costs."""
    machine = on(target)
    config = layer(level, **FORMS[form])
    parsed = parse(config)
    schedule = coarsest(config, machine)
    assert schedule["precision"] != "highest" or ("Winograd" in form and target == "neon_i8mm")
    example = reference.example(parsed, n=2)
    is_nchw = parsed.layout == "nchw"
    src = example["src"].transpose(0, 2, 3, 1) if is_nchw else example["src"]
    weights = example["weights"]

    def convolved(src, weights):
        """Returns the result, channels last, and its relative error."""
        given = src.transpose(0, 3, 1, 2) if is_nchw else src
        arguments = {"src": np.ascontiguousarray(given, "f4"), "weights": weights.astype("f4")}
        got = run(config, machine, arguments, schedule=schedule)["dst"]
        assert reference.mismatch(parsed, arguments, {"dst": got}) is None
        right = reference.evaluate(parsed, arguments)["dst"].astype("f8")
        with np.errstate(all="ignore"):
            error = np.linalg.norm(got - right) / np.linalg.norm(right)
        return got.transpose(0, 2, 3, 1) if is_nchw else got, error

    check(config, machine, arguments=example, schedule=schedule)
    plain, error = convolved(src, weights)
    assert error < USUAL_ERROR[level]
    assert np.array_equal(bits(convolved(src[1:], weights)[0]), bits(plain[1:]))
    assert not convolved(0 * src, weights)[0].any()

    # Neither the other image nor the far side of this one notices a pixel.
    for odd in (np.nan, np.inf, 1e30):
        spoilt = src.copy()
        spoilt[0, 0, 0, 1] = odd
        got, _ = convolved(spoilt, weights)
        far = plain.shape[2] // 2
        assert np.array_equal(bits(got[1]), bits(plain[1]))
        assert np.array_equal(bits(got[0, :, far:]), bits(plain[0, :, far:]))

    for a, b in [(1e36, 1), (1e-30, 1e30), (1e30, 1e-30), (1e-15, 1e-15)]:
        assert convolved(src * a, weights * b)[1] < USUAL_ERROR[level], (a, b)
    scales = 10 ** np.linspace(-5, 5, parsed.channels)
    by_weight = np.repeat(scales.reshape(parsed.groups, -1), 50 // parsed.groups, 0)[:, :, None, None]
    assert convolved(src * scales, weights / by_weight)[1] < USUAL_ERROR[level]
    convolved(np.ones_like(src), np.ones_like(weights))  # parallel vectors make the largest sums


def random_layer(draw):
    depth, groups = draw.choice([(3, 1), (20, 1), (37, 2), (64, 1), (130, 1), (530, 1)])
    fields = {
        "shape": [draw.choice([None, 2]), depth * groups, draw.choice([None, 6]), draw.choice([None, 13])],
        "out_channels": groups * draw.choice([48, 70]),
        "groups": groups,
        "kernel": draw.choice([[5, 4]] if depth == 3 else [[3, 3], [3, 3], [1, 5], [2, 3], [1, 1]]),
        "padding": [draw.choice([0, 0, 1, 3]) for _ in range(4)],
        "layout": draw.choice(["nhwc", "nhwc", "nhwc", "nchw", "nChw8c"]),
        "src": draw.choice(["f32", "f32", "f16"]),
        "weights": draw.choice(["f32", "f32", "bf16", {"dtype": "u8", "scale": "channel", "zero_point": "channel"}]),
        "post_ops": configs.post_ops(draw, ["tensor", "channel", "full"]),
    }
    fields |= configs.some(draw, 0.3, stride=[2, [1, 3]], dilation=[[1, 2]], bias=["f32"])
    return layer(draw.choice(list(USUAL_ERROR)), **fields)


@pytest.mark.covering
@pytest.mark.parametrize("machine", EVERY)
@pytest.mark.parametrize("seed", range(6))
def test_random_layers(seed, machine):
    draw = random.Random(f"{seed} {machine}")
    config = random_layer(draw)
    offered = schedules(config, machine)
    rounded = [each for each in offered if each["precision"] != "highest"]
    sizes = {name: size for name, size, given in zip("nchw", (2, 0, 7, 11), config["shape"], strict=True) if not given}
    check(config, machine, schedule=draw.choice(rounded or offered), **sizes)


@pytest.mark.parametrize(
    ("target", "level", "fields", "chosen"),
    [
        ("avx512_vnni", "high", {"kernel": 1, "padding": 0}, ("direct", "high")),
        ("avx512_vnni", "high", {}, ("winograd_4x3", "high")),
        ("avx512_vnni", "low", {"stride": 2}, ("direct", "low")),
        ("amx", "medium", {}, ("direct", "medium")),
        ("neon_i8mm", "medium", {"stride": 2}, ("direct", "medium")),
        ("neon", "low", {}, ("winograd_4x3", "highest")),
        ("avx512_vnni", "low", {"kernel": 1, "padding": 0, "out_channels": 24}, ("direct", "highest")),
    ],
)
def test_a_level_takes_the_fastest_algorithm_and_arithmetic_that_it_allows(target, level, fields, chosen):
    config = layer(level, **{"shape": [1, 128, 28, 28], "out_channels": 128} | fields)
    schedule = recipe(config, on(target)).schedule
    assert (schedule.algorithm, schedule.precision) == chosen


def test_depthwise_layers_keep_f32():
    config = layer("low", shape=[1, 64, 5, 5], out_channels=64, groups=64, kernel=7)
    low, highest = (build(recipe(config | {"precision": level})) for level in ("low", "highest"))
    assert low.image == highest.image


@pytest.mark.covering
@pytest.mark.parametrize("target", ["avx2", "avx512_vnni", "amx", "neon_i8mm"])
@pytest.mark.parametrize(
    "fields",
    [
        {"shape": [2, 3, 9, 21], "kernel": 7, "stride": 2, "padding": 3, "weights": "s8"},
        {"shape": [1, 10, None, None], "groups": 2, "dilation": 2, "weights": {"dtype": "u8", "zero_point": "channel"}},
    ],
)
def test_gathered_windows_of_bytes_are_exact(fields, target):
    config = layer("highest", src={"dtype": "u8", "zero_point": "tensor"}, dst="s32", **fields)
    schedule = next(each for each in schedules(config, on(target)) if each["gathers"])
    check(config, on(target), schedule=schedule, **({"h": 6, "w": 9} if None in config["shape"] else {}))
