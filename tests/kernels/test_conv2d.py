import itertools
import random
import re

import numpy as np
import pytest

from kernelgen.config import parse
from kernelgen.hardware.targets import TARGETS
from kernelgen.reference import example
from support import configs, needs
from support.abi import Entries, aligned_bytes
from support.kernels import assembly, build, check, load, recipe, schedules
from support.machines import BEST, DISTINCT, EVERY, machine

LAYOUTS = ["nchw", "nhwc", "nChw4c", "nChw8c", "nChw16c"]
WINOGRAD = ["winograd_2x3", "winograd_4x3"]
METHODS = ["direct", "depthwise", *WINOGRAD]
RESIDUAL = [{"op": "relu"}, {"op": "sum"}, {"op": "relu"}]
FENCED = f"{BEST}:driver"
LANES = machine(BEST).target.lanes


def conv(shape, out_channels, kernel=3, padding=1, **fields):
    return {"op": "conv2d", "shape": shape, "out_channels": out_channels, "kernel": kernel, "padding": padding} | fields


def by(method, shape, out_channels, **fields):
    if method == "depthwise":
        return conv(shape, shape[1], groups=shape[1], **fields)
    return conv(shape, out_channels, algorithm=method, **fields)


def random_config(draw, method, layout):
    fields = {"layout": layout, "padding": [draw.choice([0, 1, 2, 7]) for _ in range(4)]}
    fields |= {"post_ops": configs.post_ops(draw, ["tensor", "channel", "full"])}
    fields |= configs.some(draw, 0.6, bias=["f32", "bf16", "s32"])
    if method not in WINOGRAD:
        for name, values in (("kernel", [1, 2, 3, 5]), ("stride", [1, 1, 2, 3]), ("dilation", [1, 1, 2])):
            fields[name] = draw.choices(values, k=2)
    shape = [draw.choice([1, 2]), draw.choice([3, 8, 21, 36]), draw.randint(9, 15), draw.randint(9, 21)]
    return by(method, shape, draw.choice([2, 16, 27, 70]), **fields)


@pytest.mark.covering
@pytest.mark.parametrize("on", dict.fromkeys([*DISTINCT, *(name for name in ("avx",) if name in EVERY)]))
@pytest.mark.parametrize(("method", "layout"), list(itertools.product(METHODS, LAYOUTS)))
def test_every_method_in_every_layout(method, layout, on):
    draw = random.Random(f"{method} {layout} {on}")
    config = random_config(draw, method, layout)
    check(config, on, schedule=draw.choice(schedules(config, on)))


@pytest.mark.parametrize("method", METHODS)
def test_every_candidate(method):
    config = by(method, [1, 19, 13, 23], 4 * LANES + 3, layout="nhwc", bias="f32", post_ops=RESIDUAL)
    offered = schedules(config)
    assert len(offered) > 1
    for schedule in offered:
        check(config, FENCED, schedule=schedule)


def few_outputs(draw):
    config, groups = random_config(draw, "direct", "nhwc"), draw.choice([1, 1, 3])
    config["shape"][1] = groups * draw.choice([3, 8, 21])
    types = draw.choice([{}, {}, {"src": "f16"}, {"weights": "f16", "dst": "f16"}])
    return config | types | {"groups": groups, "out_channels": groups * draw.choice([1, 2])}


@pytest.mark.covering
@pytest.mark.parametrize("on", DISTINCT)
@pytest.mark.parametrize("seed", range(4))
def test_few_outputs_as_dot_products(seed, on):
    config, sizes = few_outputs(random.Random(seed)), {}
    if seed % 2:
        sizes = dict(zip("hw", config["shape"][2:], strict=True))
        config["shape"][2:] = None, None
    check(config, on, schedule=next(each for each in schedules(config, on) if each["dots"]), **sizes)


def test_dot_products_are_the_default_where_they_fill_the_vectors():
    mask, stem = (conv([1, c, 99, 99], o, algorithm="direct", layout="nhwc") for c, o in ((32, 1), (3, 4)))
    assert [schedules(config, "avx2")[0]["dots"] for config in (mask, stem)] == [True, False]
    check(conv([1, 19, 7, 23], LANES // 2 - 1, 5, 2, layout="nhwc", bias="f32", post_ops=RESIDUAL), FENCED)


def test_every_target_has_schedules_for_every_method():
    for method, name in itertools.product(METHODS, EVERY):
        assert schedules(by(method, [None, 40, 9, 9], 50), name)


@pytest.mark.parametrize("algorithm", WINOGRAD)
def test_batches_below_at_and_above_a_band(algorithm):
    """An image is one tile, so a batch can end anywhere in a band and in a register tile."""
    config = conv([None, 5, 2, 2], 20, algorithm=algorithm, layout="nhwc", post_ops=RESIDUAL)
    schedule = schedules(config)[0]
    for n in (*range(schedule["rows"] + 2), *(schedule["band"] + step for step in (-1, 0, 1, schedule["band"]))):
        check(config, n=n)


@pytest.mark.parametrize("step", [-1, 0, 1])
def test_channels_and_pixels_about_a_register_tile(step):
    schedule = schedules(conv([1, 5, 30, 30], 960, 1, 0))[0]
    pixels, channels = schedule["rows"] + step, schedule["vectors"] * LANES + step
    check(conv([2, 5, 1, pixels], channels, 1, 0, layout="nhwc", bias="f32"), FENCED)


@pytest.mark.parametrize("layout", ["nchw", "nhwc", "nChw8c"])
def test_input_channels_in_uneven_chunks(layout):
    config = conv([2, 333, 6, 7], 70, 5, 2, stride=2, layout=layout, post_ops=RESIDUAL)
    chunk = schedules(config)[0]["chunk"]
    assert chunk < 333 and 333 % chunk
    check(config, FENCED)


@pytest.mark.parametrize("on", DISTINCT)
def test_large_weights_for_one_tile_stay_untransformed(on):
    config = conv([None, 301, 4, 3], 70, algorithm="winograd_4x3", bias="f32", post_ops=RESIDUAL)
    compact = next(schedule for schedule in schedules(config, on) if schedule["chunk"])
    assert 301 % compact["chunk"]
    check(config, on, schedule=compact, n=2)


@pytest.mark.parametrize("method", METHODS)
def test_rows_wider_than_a_patch_or_a_band(method):
    check(by(method, [1, 3, 3, 601], 5, post_ops=RESIDUAL), FENCED)


@pytest.mark.parametrize("fields", [{}, {"shape": [1, 64, None, None]}, {"src": "f16"}], ids=str)
def test_one_image_has_tasks_enough_to_share_evenly(fields):
    """Each of the kernel's tasks is run alone, to see what it writes."""
    config = conv([1, 64, 56, 56], 256, 1, 0, layout="nhwc") | fields
    sizes, dst = {"h": 56, "w": 56} if "shape" in fields else {}, np.empty(56 * 56 * 256, np.float32)
    kernel = Entries(config, arguments=example(parse(config), **sizes) | {"dst": dst}, **sizes)
    kernel.pack()
    scratch, written = aligned_bytes(kernel.plan().thread_bytes), []
    for task in range(kernel.call("tasks", 0)):
        dst[:] = np.nan
        kernel.call("run", 0, task, task + 1, 0, scratch)
        written.append(np.flatnonzero(~np.isnan(dst)))
    assert np.array_equal(np.sort(np.concatenate(written)), np.arange(dst.size))
    assert max(map(len, written)) < dst.size / 28


@pytest.mark.parametrize(
    ("groups", "inputs", "outputs", "layout"),
    [(3, 5, 7, "nChw8c"), (2, 16, 24, "nChw16c"), (3, 6, 20, "nhwc"), (5, 1, 2, "nchw"), (9, 2, 2, "nChw4c"),
     (5, 4, 4, "nhwc"), (3, 8, 8, "nchw")],
)  # fmt: skip
def test_groups_do_not_mix_even_where_they_share_a_vector(groups, inputs, outputs, layout):
    config = conv([1, groups * inputs, 5, 6], groups * outputs, groups=groups, layout=layout, post_ops=RESIDUAL[1:])
    arguments = example(parse(config))
    arguments["src"].flat[0] = np.nan
    assert np.isnan(check(config, FENCED, arguments=arguments)["dst"]).sum() == 4 * outputs


@pytest.mark.parametrize("method", ["direct", "depthwise"])
def test_windows_that_reach_far_beyond_the_image(method):
    check(by(method, [1, 6, 5, 7], 9, kernel=[3, 35], dilation=[12, 1], padding=[14, 40, 13, 3], bias="f32"), FENCED)


@pytest.mark.parametrize("algorithm", ["direct", "winograd_4x3"])
@pytest.mark.parametrize(
    ("shape", "out_channels"), [([0, 3, 4, 4], 2), ([2, 0, 4, 4], 2), ([1, 3, 0, 4], 2), ([1, 3, 4, 4], 0)]
)
def test_sizes_of_zero(algorithm, shape, out_channels):
    check(conv(shape, out_channels, padding=2, algorithm=algorithm, bias="f32", layout="nChw4c"), FENCED)


@pytest.mark.parametrize("algorithm", WINOGRAD)
def test_the_error_bound_holds_over_many_channels(algorithm):
    config = conv([1, 2048, 8, 8], 16, algorithm=algorithm, layout="nhwc")
    for schedule in {bool(schedule["chunk"]): schedule for schedule in schedules(config)}.values():
        check(config, FENCED, schedule=schedule)


@pytest.mark.parametrize(("method", "layout"), [*zip(METHODS, ["nhwc", "nchw", "nchw", "nChw16c"], strict=True)])
def test_dst_may_be_the_residual(method, layout):
    config = by(method, [1, 9, 7, 9], 21, layout=layout, post_ops=[{"op": "add", "arg": "residual"}])
    arguments = example(parse(config))
    expected, both = check(config, arguments=arguments)["dst"], arguments["residual"].copy()
    load(config)(**arguments | {"residual": both, "dst": both})
    np.testing.assert_array_equal(both, expected)


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("batch", [0, 5])
def test_a_pointwise_batch_in_nhwc_is_one_image(batch, groups):
    check(conv([batch, 3, 2, 3], 6, 1, 0, groups=groups, layout="nhwc", post_ops=RESIDUAL), FENCED)


@pytest.mark.parametrize(("channels", "depth", "stride"), [(3 * LANES, LANES, 2), (256, LANES, 1), (256, 1, 1)])
def test_groups_of_one_vector_and_crowded_depthwise_pixels(channels, depth, stride):
    fields = {"groups": channels // depth, "stride": stride, "layout": "nhwc", "bias": "f32", "post_ops": RESIDUAL}
    config = conv([2, channels, 7, 19], channels, [3, 5], [1, 2], **fields)
    assert "rows" not in schedules(config)[0]
    check(config, FENCED)


def test_groups_whose_pixels_crowd_the_cache():
    check(conv([1, 256, 5, 9], 256, groups=16, layout="nhwc"), FENCED)


def test_results_are_pytorchs():
    torch = needs.module("torch")
    window = {"stride": [2, 1], "dilation": [1, 2], "groups": 2}
    config = conv([2, 6, 9, 11], 10, [3, 2], [1, 2], bias="f32", **window)
    arguments = example(parse(config))
    tensors = [torch.tensor(arguments[name]) for name in ("src", "weights", "bias")]
    expected = torch.nn.functional.conv2d(*tensors, padding=[1, 2], **window)
    np.testing.assert_allclose(load(config)(**arguments), expected.numpy(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("on", DISTINCT)
@pytest.mark.parametrize(
    ("config", "algorithm", "reason"),
    [
        (conv([1, 64, 56, 56], 64), "winograd_4x3", "estimated cycles an image: winograd_4x3"),
        (conv([1, 256, 2, 2], 256), "direct", "estimated cycles an image: direct"),
        (conv([1, 1, 56, 56], 64), "direct", "estimated cycles an image: direct"),
        (conv([1, 64, 56, 56], 64, stride=2), "direct", "Winograd needs"),
        (conv([1, 64, 56, 56], 64, algorithm="winograd_2x3"), "winograd_2x3", "the config asks"),
    ],
)
def test_the_schedule_says_which_algorithm_and_why(config, algorithm, reason, on):
    schedule = schedules(config, on)[0]
    assert schedule["algorithm"] == algorithm and schedule["reason"].startswith(reason)


@pytest.mark.parametrize("method", METHODS)
def test_code_does_not_grow_with_the_shape(method):
    small, large = (
        build(recipe(by(method, [n, channels, size, size], channels, layout="nhwc"))).manifest
        for n, channels, size in ((1, 64, 28), (64, 1024, 896))
    )
    assert large["code_size"] < 2 * small["code_size"] < 32_000
    assert large["schedule"]["reason"]


@pytest.mark.covering
@pytest.mark.parametrize("target", ["sse41", "avx", "avx2", "avx512", "neon"])
@pytest.mark.parametrize("algorithm", ["direct", "winograd_2x3"])
def test_the_register_tile_does_not_spill(algorithm, target):
    text = assembly(conv([1, 64, 14, 14], 64, algorithm=algorithm, layout="nhwc"), target)
    product, vector = (r"mul|fmadd", r"[xyz]mm") if TARGETS[target].arch == "x86_64" else ("fmla", r"\bq\d")
    tiles = re.findall(r"^multiply\w*:.*?^\.Lfunc_end", text, re.MULTILINE | re.DOTALL)
    loops = [m[2] for tile in tiles for m in re.finditer(r"^(\.LBB\w+):((?:\n\t.*)*?)\1$", tile, re.MULTILINE)]
    loops = [loop for loop in loops if len(re.findall(product, loop)) >= 8]
    assert loops
    assert not [line for loop in loops for line in loop.splitlines() if re.search(vector, line) and "sp" in line]


@pytest.mark.parametrize(("area", "channels"), [(2, 8), (3, 8), (2, 2048), (3, 2048), (6, 2048)])
def test_a_fixed_image_has_the_edge_tiles_that_any_batch_needs(area, channels):
    """With many channels the weights are prefetched, and the tiles of a region are of even height."""
    config = conv([None, channels, 1, area], 48, kernel=1, padding=0, layout="nhwc", sizes={"n": {"typical": 64}})
    for batch in (1, 2, 3, 4, 5, 7, 19):
        check(config, n=batch)
