"""Convolution in int8 and the narrow floats, and with a runtime height and width."""

import re

import numpy as np
import pytest

from kernelgen.config import parse
from kernelgen.reference import example
from support.kernels import assembly, check, load, schedules
from support.machines import BEST, EVERY, WIDTHS

ACTIVATIONS = {"dtype": "u8", "scale": "tensor", "zero_point": "tensor"}
QUANTISED = {"src": ACTIVATIONS, "weights": {"dtype": "s8", "scale": "channel"}, "dst": ACTIVATIONS, "bias": "f32"}
EXACT = {"src": {"dtype": "u8", "zero_point": "tensor"}, "weights": "s8", "dst": "s32"}
CENTRED = EXACT | {"src": {"dtype": "s8", "zero_point": "tensor"}, "weights": {"dtype": "u8", "zero_point": "channel"}}
FENCED = f"{BEST}:driver"


def conv(shape, out_channels, **fields):
    return {
        "op": "conv2d",
        "shape": shape,
        "out_channels": out_channels,
        "kernel": 3,
        "padding": 1,
        "layout": "nhwc",
    } | fields


@pytest.mark.covering(always=lambda config, on: on.startswith(("amx", "neon_i8mm")))
@pytest.mark.parametrize("on", EVERY)
@pytest.mark.parametrize(
    "config",
    [conv([1, 8, 3, 4], 19, **QUANTISED), conv([1, 67, 5, 7], 19, kernel=1, padding=0, **CENTRED)],
    ids=["quantised", "centred"],
)
def test_int8_on_every_target(config, on):
    check(config, on)


@pytest.mark.covering
@pytest.mark.parametrize("on", WIDTHS)
@pytest.mark.parametrize(("outputs", "layout"), [(21, "nhwc"), (63, "nchw")])
def test_int8_depthwise_with_and_without_a_multiplier(outputs, layout, on):
    check(conv([1, 21, 4, 9], outputs, groups=21, layout=layout, **QUANTISED), on)


@pytest.mark.parametrize("on", [name for name in EVERY if re.match("avx512_bf16|amx|neon_i8mm|sse41", name)])
def test_16_bit_floats(on):
    check(conv([1, 5, 3, 4], 19, src="bf16", weights="bf16", dst="bf16", algorithm="direct"), on)
    check(conv([1, 19, 3, 4], 19, groups=19, src="f16", weights="f16", dst="f16"), on)


@pytest.mark.parametrize("weight", [64, -64, 65, -65, 127, -128])
def test_sums_do_not_saturate_where_the_weights_choose_the_instruction(weight):
    """Two neighbouring products of 255 overflow 16 bits from a weight of 65 on. Only the last pair has that weight."""
    config = conv([1, 6, 1, 1], 3, kernel=1, padding=0, **EXACT)
    weights = np.ones((3, 6, 1, 1), np.int8)
    weights[-1, -2:] = weight
    arguments = {"src": np.full((1, 1, 1, 6), 255, np.uint8), "weights": weights, "src_zero_point": np.int32(0)}
    for on in (name for name in ("sse41", "avx2", "avx512") if name in EVERY):
        assert check(config, on, arguments=arguments)["dst"].ravel().tolist() == [1530, 1530, 255 * (4 + 2 * weight)]


@pytest.mark.parametrize(
    "fields",
    [{}, {"layout": "nChw8c", "stride": 2}, {"weights": {"dtype": "s8", "zero_point": "channel"}, "layout": "nchw"}],
    ids=str,
)
def test_weights_of_seven_bits(fields):
    config = conv([1, 12, 5, 6], 19, **EXACT) | fields
    arguments = example(parse(config))
    check(config, FENCED, arguments=arguments | {"weights": arguments["weights"] // 2})


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("on", [name for name in EVERY if re.match("avx2|neon_dot", name)])
def test_padding_is_the_zero_point(on, groups):
    """An image of real zeros gives zeros, at its edges too."""
    config = conv([1, 4, 3, 3], 4, groups=groups, padding=2, **EXACT)
    arguments = example(parse(config)) | {"src": np.full((1, 3, 3, 4), 201, np.uint8), "src_zero_point": np.int32(201)}
    assert not check(config, on, arguments=arguments)["dst"].any()


def test_depthwise_sums_beyond_what_f32_holds_are_exact():
    config = conv([1, 4, 17, 17], 4, groups=4, kernel=17, padding=0, src="u8", weights="u8", dst="s32")
    arguments = {"src": np.full((1, 17, 17, 4), 255, np.uint8), "weights": np.full((4, 1, 17, 17), 255, np.uint8)}
    assert check(config, arguments=arguments)["dst"].ravel().tolist() == [17 * 17 * 255 * 255] * 4


@pytest.mark.covering
@pytest.mark.parametrize("on", [FENCED, *(name for name in EVERY if name.startswith("avx2_vnni"))])
@pytest.mark.parametrize(("channels", "types", "layout"), [(2500, EXACT, "nhwc"), (9001, CENTRED, "nChw4c")])
def test_blocks_of_k_that_hold_some_taps_or_a_part_of_one(channels, types, layout, on):
    config = conv([1, channels, 2, 3], 17, layout=layout, **types)
    schedule = min(schedules(config, on), key=lambda schedule: schedule["chunk"])
    assert schedule["chunk"] < channels
    check(config, on, schedule=schedule)


@pytest.mark.parametrize("layout", ["nchw", "nhwc", "nChw4c"])
@pytest.mark.parametrize("groups", [1, 6])
def test_staged_windows_that_skip_most_of_the_image(groups, layout):
    window = {"stride": [5, 1], "dilation": [1, 40], "padding": [1, 45]}
    check(conv([1, 6, 23, 30], 12, groups=groups, layout=layout, src="f16", **window), FENCED)
    window = {"kernel": 21, "dilation": [9, 30], "padding": [90, 300]}  # so many taps that the patches shrink
    check(conv([1, 6, 30, 400], 12, groups=groups, layout=layout, src="f16", **window), FENCED)


@pytest.mark.parametrize(
    "fields",
    [
        {"algorithm": "winograd_4x3"},
        {"algorithm": "winograd_2x3", "layout": "nchw", "src": "f16"},
        {"stride": 2, "layout": "nChw8c"},
        {"kernel": 1, "padding": 0},
        {"groups": 10},
        {"groups": 10, "stride": 2, "layout": "nchw", **QUANTISED},
        QUANTISED,
    ],
    ids=str,
)
def test_one_kernel_serves_every_height_and_width(fields):
    config = conv([None, 10, None, None], 10, post_ops=["sum"], **fields)
    for n, h, w in [(2, 1, 1), (1, 2, 3), (1, 5, 6), (2, 7, 7), (1, 3, 9), (0, 4, 4), (1, 40, 15), (1, 2, 531)]:
        check(config, FENCED, n=n, h=h, w=w)


def test_the_client_allocates_dst_for_each_size():
    layer = load(conv([1, 3, None, None], 5, stride=2)).bind(weights=np.ones((5, 3, 3, 3), np.float32))
    for h, w in ((8, 5), (31, 64)):
        dst = layer(np.ones((1, h, w, 3), np.float32))
        assert dst.shape == (1, (h + 1) // 2, (w + 1) // 2, 5) and dst[0, 1, 1, 0] == 27


@pytest.mark.parametrize(
    ("target", "fields", "instruction"),
    [
        ("avx512_vnni", QUANTISED, r"vpdpbusd.*zmm"),
        ("avx512_bf16", {"src": "bf16", "weights": "bf16"}, r"vdpbf16ps.*zmm"),
        ("amx", QUANTISED | {"kernel": 1, "padding": 0}, r"tdpbusd"),
        ("neon_i8mm", QUANTISED, r"ummla"),
    ],
)
def test_each_target_multiplies_with_its_own_instruction(target, fields, instruction):
    assert re.search(instruction, assembly(conv([1, 64, 3, 3], 32, algorithm="direct") | fields, target))
