import random

import numpy as np
import pytest

from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.ops.shuffle import shuffle as mover
from kernelgen.reference import example
from support import needs
from support.kernels import build, check, load, recipe, schedules
from support.machines import BEST, EVERY, WIDTHS

LAYOUTS = ["nchw", "nhwc", "nChw4c", "nChw8c", "nChw16c"]


def shuffle(shape, groups, layout, dtype="f32", inverse=False):
    return {"op": "shuffle", "shape": shape, "groups": groups, "layout": layout, "dtype": dtype, "inverse": inverse}


@pytest.mark.covering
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
        (shuffle([1, 601 * 499, 5], 601, "nChw4c"), "elements"),
    ],
)
def test_each_method_stays_within_its_arrays_and_scratch(config, method, on):
    assert schedules(config, on)[0]["method"] == method
    check(config, on)


@pytest.mark.covering
@pytest.mark.parametrize("on", WIDTHS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_runtime_sizes_under_any_schedule(layout, on):
    draw = random.Random(f"runtime {layout} {on}")
    groups, each = draw.choice([1, 2, 3, 4, 8, 17]), draw.choice([1, 3, 15, 16, 17, 33])
    shape = draw.choice([[None], [None, 3], [2, None], [None, None, None], [1, None, 2, None]])
    dtype, inverse = draw.choice(["f32", "bf16", "u8"]), draw.random() < 0.5
    config = shuffle([shape[0], groups * each, *shape[1:]], groups, layout, dtype, inverse)
    names = parse(config).free_sizes
    config["sizes"] = {name: {"typical": draw.choice([0, 1, 3, 50])} for name in names if draw.random() < 0.3}
    schedule = draw.choice(schedules(config, on))
    for choices in ([1], [0, 1, 2], [2, 3, 5], [4, 9]):
        check(config, on, schedule=schedule, **{name: draw.choice(choices) for name in names})


@pytest.mark.parametrize(
    ("channels", "groups", "layout", "dtype", "method"),
    [
        (6, 3, "nchw", "f32", "planes"),
        (6, 3, "nchw", "u8", "planes"),
        (116, 2, "nChw4c", "u8", "permutes"),
        (27, 3, "nhwc", "f16", "permutes"),
        (17 * 35, 17, "nhwc", "f32", "squares"),
        (32 * 48, 32, "nChw4c", "f16", "squares"),
        (17 * 19, 17, "nChw4c", "u8", "staged"),
        (17 * 19, 19, "nChw16c", "f32", "staged"),
    ],
)
def test_each_method_takes_every_number_of_pixels(channels, groups, layout, dtype, method):
    config, on = shuffle([None, channels, None], groups, layout, dtype), f"{BEST}:driver"
    assert schedules(config, on)[0]["method"] == method
    longer = [*range(18, 66, 5), 256, 257, 513, 2**16 + 3] if method == "planes" else [31, 33, 300]
    for n, w in [(0, 5), *((2, w) for w in (*range(18), *longer))]:
        check(config, on, n=n, w=w)


def test_typical_sizes_give_the_schedules_of_fixed_ones():
    config = shuffle([None, 17 * 19, None, None], 17, "nChw8c")
    for side in (2, 28):
        hinted = config | {"sizes": {name: {"typical": side} for name in "hw"}}
        assert schedules(hinted) == schedules(config | {"shape": [1, 17 * 19, side, side]})
    assert schedules(config) == schedules(hinted) != schedules(config | {"shape": [1, 17 * 19, 1, 2]})


def test_a_lower_bound_leaves_out_the_code_for_few_pixels():
    config = shuffle([1, 17 * 19, None], 17, "nChw8c")
    bounded = config | {"sizes": {"w": {"min": 16}}}
    assert len(build(recipe(bounded)).image) < len(build(recipe(config)).image)
    check(bounded, w=16)


@pytest.mark.parametrize("layout", ["nchw", "nChw8c"])
def test_many_empty_images_take_no_time(layout):
    kernel = load(shuffle([None, 32, None], 2, layout))
    src = np.empty((2**40, 32, 0) if layout == "nchw" else (2**40, 4, 0, 8), np.float32)
    assert kernel(src=src).shape == src.shape


@pytest.mark.parametrize("each", [19, 5001, 10**7 + 1])
def test_scratch_is_bounded(each):
    for candidate in Recipe.candidates(parse(shuffle([1, 17 * each, None], 17, "nChw16c")), "avx512"):
        assert mover(candidate.config, candidate.target, candidate.schedule).scratch_bytes <= 4 << 20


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
