import random

import numpy as np
import pytest

from kernelgen.config import parse
from kernelgen.reference import example
from support import needs
from support.kernels import build, check, recipe, schedules
from support.machines import BEST, DISTINCT, EVERY

LAYOUTS = ["nchw", "nhwc", "nChw4c", "nChw8c", "nChw16c"]
WIDTHS = [*DISTINCT, *(name for name in ("avx",) if name in EVERY)]


def shuffle(shape, groups, layout, dtype="f32", inverse=False):
    return {"op": "shuffle", "shape": shape, "groups": groups, "layout": layout, "dtype": dtype, "inverse": inverse}


@pytest.mark.parametrize("on", WIDTHS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_shuffles_under_any_schedule(layout, on):
    draw = random.Random(f"{layout} {on}")
    for dtype in ("f32", "bf16", "u8"):
        groups, each = draw.choice([1, 2, 3, 4, 8, 17]), draw.choice([1, 3, 15, 16, 17, 33, 70])
        spatial = [draw.randint(1, 7) for _ in range(draw.randint(0, 3))]
        config = shuffle([draw.randint(1, 3), groups * each, *spatial], groups, layout, dtype, draw.random() < 0.5)
        check(config, on, schedule=draw.choice(schedules(config, on)))


@pytest.mark.parametrize("on", [f"{BEST}:driver", *(name for name in ("neon",) if name in EVERY)])
@pytest.mark.parametrize(
    ("config", "method"),
    [
        (shuffle([2, 6, 101, 173], 3, "nchw"), "planes"),
        (shuffle([2, 116, 9, 9], 2, "nChw8c", inverse=True), "permutes"),
        (shuffle([2, 135, 9, 9], 3, "nChw16c", "f16"), "permutes"),
        (shuffle([3, 17 * 35, 2], 17, "nhwc"), "squares"),
        (shuffle([2, 32 * 48, 7], 32, "nChw8c", "f16"), "squares"),
        (shuffle([2, 17 * 19, 7, 5], 17, "nChw4c", "u8"), "staged"),
        (shuffle([2, 17 * 19], 19, "nChw16c"), "staged"),
    ],
)
def test_each_method_stays_within_its_arrays_and_scratch(config, method, on):
    assert schedules(config, on)[0]["method"] == method
    check(config, on)


@pytest.mark.parametrize("shape", [[0, 4, 3], [2, 0, 3], [2, 4, 0]])
@pytest.mark.parametrize("layout", ["nhwc", "nChw8c"])
def test_empty_arrays(shape, layout):
    assert check(shuffle(shape, 2, layout))["dst"].size == 0


@pytest.mark.parametrize("groups", [1, 3])
def test_padding_lanes_are_ignored_and_come_out_zero(groups):
    config = shuffle([1, 18, 5], groups, "nChw16c")
    src = example(parse(config))["src"]
    src[:, 1, :, 2:] = np.nan
    dst = check(config, arguments={"src": src})["dst"]
    assert not dst[:, 1, :, 2:].view(np.int32).any() and not np.isnan(dst).any()


def test_bits_are_those_of_pytorch_and_the_inverse_restores_them():
    torch = needs.module("torch")
    src = np.random.default_rng(0).integers(0x7F800001, 0x7FFFFFFF, (2, 5, 58), np.int32)  # NaNs, signalling ones too
    config = shuffle([2, 58, 5], 2, "nhwc")
    dst = check(config, arguments={"src": src.view(np.float32)})["dst"]
    expected = torch.channel_shuffle(torch.from_numpy(src).permute(0, 2, 1), 2).permute(0, 2, 1)
    assert np.array_equal(dst.view(np.int32), expected.numpy())
    assert np.array_equal(check(config | {"inverse": True}, arguments={"src": dst})["dst"].view(np.int32), src)


@pytest.mark.parametrize(("groups", "layout"), [(3, "nhwc"), (3, "nChw16c"), (300, "nhwc"), (300, "nChw8c")])
def test_code_stays_small_at_a_million_channels(groups, layout):
    assert len(build(recipe(shuffle([8, 300 * 3337, 14, 14], groups, layout))).image) < 8192
