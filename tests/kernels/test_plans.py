"""What kernels say of themselves before they run: their packed weights, scratch, work and limits."""

import numpy as np
import pytest

from kernelgen.building.recipe import Recipe
from kernelgen.config import parse, parse_step
from kernelgen.config.steps import FusedMatmul
from kernelgen.hardware.targets import TARGETS
from kernelgen.ops import formats
from kernelgen.reference import example
from kernelgen.schedules.gemm import Problem
from kernelgen_client import ArgumentError
from support.abi import Entries
from support.kernels import check, load, schedules
from support.machines import BEST, EVERY

CONST = {"const": True}
U4 = {"dtype": "u4", "scale": "group", "zero_point": "group", "group": 32, "transposed": True} | CONST
INT8 = {"src": {"dtype": "u8", "zero_point": "tensor"}, "weights": {"dtype": "s8"} | CONST}
LAYER = {"op": "matmul", "m": None, "n": 150, "k": 1100, "weights": CONST}
CONV = {"op": "conv2d", "shape": [1, 600, 6, 6], "out_channels": 50, "kernel": 3, "algorithm": "direct"}
RNN = {"op": "rnn", "cell": "gru", "steps": 3, "batch": 1, "input": 20, "hidden": 70}
WIDE = [BEST, *(on for on in EVERY if on.startswith("amx"))]


@pytest.mark.covering
@pytest.mark.parametrize("rank", [1, 3, 4])
@pytest.mark.parametrize(
    ("config", "others", "on"),
    [
        (LAYER, [{"m": 1}, {"m": 300}], BEST),
        (LAYER | {"n": 2}, [{"m": 1}], BEST),
        (LAYER | {"src": {"quantize": 32}, "weights": U4, "m": 1}, [{"m": 40}], BEST),
        *((LAYER | INT8 | {"m": 1}, [{"m": 40}], on) for on in WIDE),
        (CONV, [{"shape": [2, 600, 30, 30], "layout": "nhwc"}], BEST),
        (CONV | {"algorithm": "winograd_2x3"}, [{"shape": [2, 600, 30, 30]}], BEST),
        (RNN, [{"batch": 30}], BEST),
    ],
    ids=lambda value: value["op"] if isinstance(value, dict) else "",
)
def test_all_schedules_of_a_layer_share_one_packed_copy(config, others, on, rank):
    arguments, offered = example(parse(config)), schedules(config, on)
    kernels = [Entries(config, on, offered[i], arguments) for i in (0, min(rank, len(offered) - 1))]
    kernels += [Entries(config | other, on, arguments=arguments) for other in others]
    assert len({kernel.manifest["packed_format"] for kernel in kernels}) == 1
    first, *rest = (kernel.pack() for kernel in kernels)
    assert first.any() and all(np.array_equal(first, packed) for packed in rest)


@pytest.mark.parametrize(
    ("config", "target", "expected"),
    [
        (LAYER | {"n": 1024, "k": 128}, "avx512", "f32x1x64"),
        (LAYER | {"n": 96}, "avx512", "f32x1x48"),
        (LAYER | {"n": 100}, "avx512", "f32x1x16"),
        (LAYER | {"n": 1024}, "avx512", "f32x1x16"),
        (LAYER | {"n": 64}, "avx2", "f32x1x16"),
        (LAYER | INT8 | {"n": 64}, "amx", "s8x4x16+sum"),
        (RNN | {"hidden": 256}, "avx512", "f32x1x64"),
        (RNN | {"hidden": 512}, "avx512", "f32x1x16"),
    ],
)
def test_only_weights_that_stay_in_l2_have_wide_panels(config, target, expected):
    assert packed_formats(parse(config), target) == {expected}


def test_a_models_look_up_reads_the_narrow_panels_of_its_product():
    config = LAYER | {"n": 64}
    layer = FusedMatmul.model_construct(**dict(parse(config)))
    assert packed_formats(parse_step(config | {"op": "columns"}), "avx512") == {"f32x1x16"}
    assert Problem.of(layer, swapped=False).factors(TARGETS["avx512"], "vectors").panel == 16


def packed_formats(config, target):
    return {
        formats(config, recipe.target, recipe.schedule).get("packed_format")
        for recipe in Recipe.candidates(config, target)
    }


def depthwise(shape, **fields):
    return {"op": "conv2d", "shape": shape, "out_channels": shape[1], "groups": shape[1], "kernel": 3} | fields


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        (depthwise([1, 32, 500, 500], dilation=120), {}),
        (depthwise([1, 32, 64, 64], kernel=101, dilation=300, padding=15000), {}),
        (depthwise([1, 32, 9000, 9000], kernel=31, dilation=100, out_channels=64, layout="nhwc"), {}),
        (depthwise([1, 1024, None, None], kernel=31, dilation=100, groups=4, layout="nhwc"), {"h": 4000, "w": 4000}),
        (depthwise([1, 32, None, None], kernel=31, dilation=100, groups=1, src="f16"), {"h": 4000, "w": 4000}),
        (depthwise([1, 4, 7, 7], kernel=32768, padding=16384), {}),
        (depthwise([1, 2, 1, 10**7], kernel=[1, 3]), {}),
        (depthwise([1, 2, 10**7, 1], kernel=[3, 1]), {}),
        (depthwise([1, 32, None, None], stride=1000, dilation=999), {"h": 10**5, "w": 10**5}),
        (depthwise([1, 32, None, None], groups=1, stride=1000, dilation=99) | INT8, {"h": 10**5, "w": 10**5}),
        (depthwise([None, 32, None, None], groups=1, algorithm="winograd_4x3"), {"n": 99, "h": 3, "w": 10**7}),
        (depthwise([1, 256, 900, 900], kernel=15, groups=1) | INT8, {}),
        (RNN | {"steps": None, "batch": None}, {"steps": 10**4, "batch": 10**6}),
        (LAYER | {"src": "f16", "dst": {"transposed": True}}, {"m": 10**8}),
    ],
)
def test_scratch_is_bounded(config, sizes):
    plan = Entries(config, **sizes).plan()
    assert plan.thread_bytes < 3 << 20 and plan.shared_bytes < 9 << 20


def test_each_phase_has_its_own_work():
    staged = Entries(LAYER | {"src": "f16", "n": 4096}, m=64)
    staging, multiplying = (staged.call("work", phase) for phase in range(2))
    assert 0 < 50 * staging < multiplying and staging + multiplying == staged.plan().work

    layer = Entries(RNN | {"steps": 400, "input": 1000})
    work = [layer.call("work", phase) for phase in range(layer.plan().phases)]
    assert [phase for phase, cycles in enumerate(work) if cycles > 10 * work[1]] == [0, 134, 268]
    assert sum(work) == pytest.approx(layer.plan().work, rel=0.05)


def test_plan_refuses_sizes_outside_their_bounds_or_at_odds_with_the_others():
    bounded = LAYER | {"sizes": {"m": {"min": 2, "max": 5}}}
    assert [Entries(bounded, m=m).status() for m in (1, 2, 5, 6)] == [1, 0, 0, 1]
    conv = depthwise([1, 8, None, None], stride=2)
    assert Entries(conv, h=9, w=3).status() == 0
    assert Entries(conv, h=9, w=2).status() == 1
    assert Entries(conv, h=9, w=3, out_h=5).status() == 3  # dst
    with pytest.raises(ArgumentError, match=r"^src: .*\bm\b.*5"):
        load(bounded)(**example(parse(LAYER), m=6))


@pytest.mark.covering
@pytest.mark.parametrize("hint", [{"max": 3}, {"typical": 1}, {"min": 30, "typical": 500}], ids=str)
@pytest.mark.parametrize("weights", [{}, U4], ids=["f32", "u4"])
def test_hints_change_the_schedule_and_no_result(weights, hint):
    config = LAYER | {"n": 300, "k": 320, "weights": weights, "sizes": {"m": hint}}
    for m in (1, 3, 31, 50):
        if hint.get("min", 0) <= m <= hint.get("max", m):
            check(config, m=m)
    assert schedules(config) != schedules(config | {"sizes": {}}) or (weights and hint == {"typical": 1})


def test_a_typical_batch_chooses_a_convolution_s_algorithm():
    config = {"op": "conv2d", "shape": [None, 256, 2, 2], "out_channels": 256, "kernel": 3, "padding": 1}
    assert schedules(config)[0]["algorithm"] == "direct"
    assert schedules(config | {"sizes": {"n": {"typical": 64}}})[0]["algorithm"] == "winograd_2x3"
