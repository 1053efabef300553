"""Bounds, typical values and derived sizes, from the config to the manifest and the header."""

import pytest

from kernelgen.backend.header import header
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.hardware.targets import TARGETS
from kernelgen.ir.algebra import argument
from kernelgen.reference import example
from kernelgen.schedules import Fixed

MATMUL = {"op": "matmul", "m": None, "n": None, "k": None}
CONV = {"op": "conv2d", "shape": [None, 4, None, None], "out_channels": 6, "kernel": [7, 3], "stride": [2, 1]}
CONV |= {"padding": [1, 2], "sizes": {"h": {"max": 99, "typical": 56}}}


def test_a_size_is_typical_as_hinted_or_else_as_near_its_default_as_it_may_be():
    config = parse(MATMUL | {"sizes": {"m": {"typical": 16}, "n": {"max": 8}, "k": {"min": 300}}})
    defaults = {"n": 100, "k": 100}
    assert [config.typical(argument(name), defaults) for name in "mnk"] == [16, 8, 300]
    assert config.typical(argument("m") * argument("n") + 1, defaults) == 129
    assert config.typical(7, {}) == 7
    assert [config.bounds(name) for name in "mnk"] == [(0, 2**31 - 1), (0, 8), (300, 2**31 - 1)]


def test_a_derived_size_is_typical_when_its_sources_are():
    config = parse(CONV)
    assert [config.typical(size, {"w": 10}) for size in (*config.out_hw, argument("out_h"))] == [26, 12, 26]


def test_the_manifest_has_bounds_and_derived_sizes_only_where_there_are_some():
    assert not {"bounds", "derived"} & parse(MATMUL | {"sizes": {"m": {"typical": 4}}}).signature().describe().keys()
    manifest = parse(CONV).signature().describe()
    assert manifest["sizes"] == {"n": 3, "h": 4, "w": 5, "out_h": 6, "out_w": 7}
    assert manifest["bounds"] == {"h": [5, 99]}  # the padding alone is as wide as the window
    assert manifest["derived"] == {"out_h": ["+", ["//", ["+", "h", 1], 2], -2], "out_w": ["+", "w", 2]}


@pytest.mark.parametrize(("h", "w"), [(5, 0), (6, 1), (7, 2), (40, 33)])
def test_derived_sizes_are_those_of_the_fixed_config(h, w):
    sizes = parse(CONV).signature().with_derived({"h": h, "w": w})
    assert (sizes["out_h"], sizes["out_w"]) == parse(CONV | {"shape": [1, 4, h, w], "sizes": {}}).out_hw


def test_the_header_explains_each_size():
    text = header([Recipe(parse(CONV), TARGETS["avx2"], Fixed())], "conv")
    comments = {line.split()[1]: line.partition("/* ")[2] for line in text.splitlines() if "    int64_t " in line}
    assert comments["w;"] == "a runtime size */"
    assert comments["h;"] == "a runtime size, from 5 to 99 */"
    assert comments["out_h;"] == "a derived size: set it to (h+1)/2-2 */"


def test_examples_keep_within_the_bounds():
    config = parse(MATMUL | {"sizes": {"m": {"min": 40}, "k": {"max": 2}}})
    assert example(config)["src"].shape == (40, 2)
    with pytest.raises(ValueError, match="k is 3, and this config needs it to be from 0 to 2"):
        example(config, k=3)
    assert example(parse(CONV | {"post_ops": ["sum"]}), n=1, h=9, w=4)["dst"].shape == (1, 6, 3, 6)
    with pytest.raises(ValueError, match=r"out_h is not a runtime size.*: n, h, w"):
        example(parse(CONV), out_h=3)
