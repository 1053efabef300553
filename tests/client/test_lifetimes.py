"""A loaded kernel: what cannot become one, what it holds, and when it lets go."""

import gc
import pickle
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

from kernelgen_client import ArgumentError, LoadError, kernel
from kernelgen_client.loading import runtime
from support import kernels
from support.calls import CONFIGS, F32, assert_right, example, load


def test_bound_const_arguments_are_let_go_and_the_others_kept():
    arguments = example("int8", m=2)
    call, src, weights = load("int8").bind(**arguments), *(weakref.ref(arguments[n]) for n in ("src", "weights"))
    expected = call()
    del arguments
    assert weights() is None
    assert src() is not None
    assert np.array_equal(call(), expected)


def test_calls_leave_reference_counts_as_they_were():
    arguments, offsets = example("two outputs", batch=2), example("offset", count=2)
    out, wrong = F32((2, 5)), offsets | {"src_offsets": np.array([0, -1]), "dst": F32((3, 6))}
    watched = [*arguments.values(), out, wrong["dst"], out.dtype]

    def call():
        load("two outputs")(**arguments, dst=out)
        load("two outputs").bind(**arguments)()
        with pytest.raises(ArgumentError):
            load("offset")(**wrong)
        gc.collect()

    call()
    before = [sys.getrefcount(x) for x in watched]
    call()
    assert [sys.getrefcount(x) for x in watched] == before
    dropped = weakref.ref(load("two outputs")(**arguments)[1])
    assert dropped() is None


def _mapping_at(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        if int(span.split("-")[0], 16) <= address < int(span.split("-")[1], 16):
            return permissions
    return "----"


def test_code_is_never_writable_and_goes_with_its_last_kernel():
    fresh, arguments = kernels.load(CONFIGS["plain"]), example("plain", m=3)
    address, bound = fresh._binding._code.address, fresh.bind(**arguments)
    del fresh
    assert _mapping_at(address) == "r-xp"
    assert_right("plain", arguments, bound())
    del bound
    assert "x" not in _mapping_at(address)


def test_what_a_kernel_says_about_itself():
    layer = load("plain").bind(bias=F32(6))
    assert (layer.key, layer.target) == (kernels.recipe(CONFIGS["plain"]).key, kernels.BEST)
    assert layer.manifest["config"]["n"] == 6
    assert "matmul(src, weights, dst)" in repr(layer)
    with pytest.raises(TypeError, match="config"):
        pickle.dumps(layer)


def test_what_cannot_be_loaded():
    built = kernels.build(kernels.recipe(CONFIGS["plain"]))
    foreign = "neon" if built.manifest["arch"] == "x86_64" else "avx2"
    for change, message in [({"abi": 2}, "ABI 2"), ({"target": foreign}, foreign)]:
        with pytest.raises(LoadError, match=message):
            kernel.load(built.manifest | change, built.image, None)
    with pytest.raises(LoadError, match="not a kernel"):
        kernels.load(runtime.CONFIG)
