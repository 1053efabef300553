"""Winograd of bytes gives exactly the direct sums."""

import numpy as np
import pytest

from kernelgen import reference
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.hardware.targets import TARGETS
from support.kernels import check
from support.machines import EVERY

CENTRED = {
    "src": {"dtype": "u8", "zero_point": "tensor"},
    "weights": {"dtype": "u8", "zero_point": "channel"},
    "dst": "s32",
}
SCALED = {
    "src": {"dtype": "s8", "scale": "tensor"},
    "weights": {"dtype": "s8", "scale": "channel"},
    "dst": {"dtype": "u8", "scale": "tensor", "zero_point": "tensor"},
    "bias": "f32",
    "post_ops": [{"op": "sum"}, {"op": "relu"}],
}


def layer(shape, outputs, algorithm="winograd_4x3", **fields):
    sizes = {"shape": shape, "out_channels": outputs, "kernel": 3, "padding": 1}
    return {"op": "conv2d", **sizes, "layout": "nhwc", "algorithm": algorithm, **fields}


def test_odd_sizes_with_an_epilogue():
    config = layer([None, 21, None, None], 27, "winograd_2x3", **SCALED, padding=[0, 3, 2, 1])
    check(config, n=2, h=5, w=9)
    check(config, n=1, h=1, w=0)


def check_largest_sums(config, **options):
    """Every product is ±255², in patterns that give each transform its largest values. That takes several chunks."""
    arguments = reference.example(parse(config))
    signs = np.resize([1, 1, 0, 1, 1, 0, 0, 1, 0], 9).astype(bool)
    arguments["src"][0] = 255
    arguments["src"][1] = 255 * (signs[:, None] == signs)[..., None]
    arguments["weights"][:2] = np.array([255, 0])[:, None, None, None]
    arguments["weights"][2] = 255 * np.eye(3)
    arguments["weights_zero_point"][:3] = 0, 255, 0
    for zero_point in (0, 255):
        arguments["src_zero_point"] = np.full_like(arguments["src_zero_point"], zero_point)
        check(config, arguments=arguments, **options)
        arguments["src"] = 255 - arguments["src"]


def test_the_largest_sums_are_exact():
    check_largest_sums(layer([3, 131, 9, 9], 19, **CENTRED))


@pytest.mark.thorough
@pytest.mark.parametrize("on", EVERY)
@pytest.mark.parametrize(("algorithm", "channels"), [("winograd_2x3", 931), ("winograd_4x3", 131)])
def test_on_every_target(algorithm, channels, on):
    check_largest_sums(layer([3, channels, 9, 9], 70, algorithm, **CENTRED), on=on)


@pytest.mark.parametrize(("on", "algorithm"), [("avx2", "winograd_4x3"), ("amx", "direct"), ("neon_dot", "direct")])
def test_auto_takes_it_where_16_bits_are_quick_enough(on, algorithm):
    config = layer([1, 64, 56, 56], 64, "auto", **SCALED)
    assert Recipe.of(parse(config), TARGETS[on]).schedule.algorithm == algorithm
