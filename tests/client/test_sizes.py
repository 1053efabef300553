"""Derived sizes and bounds, in Python and in the native entry. The kernel (echo.c) returns the sizes that it got."""

import random
from pathlib import Path

import numpy as np
import pytest

from kernelgen.config.signature import Argument, Signature
from kernelgen.ir.algebra import argument
from kernelgen_client import ArgumentError, LoadError, kernel
from kernelgen_client.tuning import workload
from support import probe

H, W = argument("h"), argument("w")
WINDOW = {"out_h": (H - 3) // 2 + 1, "out_w": W + 2}
BOUNDS = {"h": (3, 100), "out_w": (0, 50)}
ARGUMENTS = (
    Argument("src", "input", "u8", ("h", "w")),
    Argument("dst", "output", "u8", ("out_h", "out_w")),
    Argument("seen", "output", "s64", (4,)),
)


def artifact(derived=WINDOW, bounds=BOUNDS):
    manifest, image = probe.compiled(Path(__file__).with_name("echo.c"))
    return manifest | Signature(ARGUMENTS, derived, bounds).describe(), image


def load(*rules):
    return kernel.load(*artifact(*rules), probe.runtime_artifact)


def image(h, w):
    return np.zeros((h, w), np.uint8)


def ways_to_call(echo, src, dst):
    return [
        lambda: echo(src, dst=dst),
        lambda: echo.bind(src=src)(dst=dst),
        lambda: echo.bind(dst=dst)(src),
        lambda: echo.bind(dst=dst).bind(src=src)(),
        lambda: echo.bind(src=src).bind(dst=dst)(),
        lambda: echo.bind(dst=dst, src=src)(),
    ]


def test_derived_sizes_are_filled_in_without_running_python(slow_calls):
    echo = load()
    for h, w, out_h in [(3, 0, 1), (8, 5, 3), (100, 48, 49)]:
        src = image(h, w)
        for call in (*ways_to_call(echo, src, image(out_h, w + 2)), echo.bind(src=src), lambda src=src: echo(src)):
            dst, seen = call()
            assert (dst.shape, seen.tolist()) == ((out_h, w + 2), [h, w, out_h, w + 2])
    assert not slow_calls


def test_an_output_that_disagrees_is_refused_in_any_order():
    src_first = r"^dst: expected the shape \(out_h, out_w\), got \(4, 7\); out_h is 3 because h is 8 in src"
    dst_first = r"^src: out_h is 3 because h is 8 in src, but out_h is 4 in dst$"
    messages = [src_first, src_first, dst_first, dst_first, src_first, src_first]
    for call, message in zip(ways_to_call(load(), image(8, 5), image(4, 7)), messages, strict=True):
        with pytest.raises(ArgumentError, match=message):
            call()


@pytest.mark.parametrize(
    ("src", "dst", "message"),
    [
        ((2, 5), (0, 7), "^src: h is 2 in src, and this kernel needs at least 3$"),
        ((101, 5), (50, 7), "^src: h is 101 in src, and this kernel needs at most 100$"),
        ((8, 49), (3, 51), "^(src: out_w is 51 because w is 49 in src|dst: out_w is 51 in dst), .* at most 50$"),
    ],
)
def test_a_size_outside_its_bounds_is_refused_in_any_order(src, dst, message):
    echo = load()
    for call in (*ways_to_call(echo, image(*src), image(*dst)), lambda: echo(image(*src))):
        with pytest.raises(ArgumentError, match=message):
            call()


def random_expression(rng, depth):
    """As a manifest has it, and as Python reads it."""
    if not depth:
        leaf = rng.choice(["h", "w", rng.randint(-9, 9)])
        return leaf, f"({leaf})"
    (left, a), (right, b) = (random_expression(rng, rng.randrange(depth)) for _ in range(2))
    op = rng.choice(["+", "-", "*", "//", "min", "max"])
    return [op, left, right], f"{op}({a}, {b})" if op.isalpha() else f"({a} {op} {b})"


def load_expression(expression):
    manifest, code = artifact(bounds={})
    return kernel.load(manifest | {"derived": {"out_h": expression, "out_w": 0}}, code, probe.runtime_artifact)


def test_both_paths_compute_any_expression_as_python_does():
    rng, outcomes = random.Random(0), set()
    for _ in range(400):
        (expression, text), known = random_expression(rng, 4), {"h": rng.randrange(12), "w": rng.randrange(12)}
        echo, src = load_expression(expression), image(known["h"], known["w"])
        try:
            expected = eval(text, known)
        except ZeroDivisionError:
            expected = -1
        outcomes.add(expected < 0)
        for array in (src, src.view(np.recarray)):  # a subclass takes the path through Python
            if expected < 0:
                with pytest.raises(ArgumentError, match=r"^src: out_h "):
                    echo(array)
            else:
                assert echo(array)[1][2] == expected, expression
    assert outcomes == {False, True}


def test_the_native_entry_rounds_negative_quotients_down(slow_calls):
    echo = load_expression(["+", ["//", ["-", "h", 7], 3], 5])
    assert [echo(image(h, 1))[1][2] for h in range(12)] == [(h - 7) // 3 + 5 for h in range(12)]
    assert not slow_calls


def test_arithmetic_does_not_wrap_around():
    huge = image(2**32, 0)
    assert load_expression(["//", ["*", "h", "h"], "h"])(huge)[1][2] == 2**32
    with pytest.raises(ArgumentError, match=f"^src: out_h is {2**64} .* no array has such a size"):
        load({"out_h": H * H, "out_w": 0}, {})(huge)


def test_an_unknown_operator_is_refused_at_load():
    manifest, code = artifact()
    with pytest.raises(LoadError, match="'%'"):
        kernel.load(manifest | {"derived": {"out_h": ["%", "h", 2]}}, code, probe.runtime_artifact)


def test_a_runtime_of_version_1_leaves_the_rules_to_python(slow_calls):
    echo = kernel.load(*artifact(), probe.released_runtime)
    assert echo(image(8, 5))[1].tolist() == [8, 5, 3, 7]
    with pytest.raises(ArgumentError, match="at least 3"):
        echo(image(2, 5))
    assert len(slow_calls) == 2
    assert echo.bind(src=image(8, 5))()[0].shape == (3, 7)  # no rule is left open
    assert len(slow_calls) == 2


def test_a_tuning_workload_follows_the_rules():
    manifest = artifact()[0] | {"config": {}}
    assert workload.size_sets(manifest, {}) == [{"h": 56, "w": 56}]
    assert workload.size_sets(manifest | {"bounds": {"h": [60, 99], "w": [1, 9]}}, {}) == [{"h": 60, "w": 9}]
    hinted = manifest | {"config": {"sizes": {"h": {"max": 100}, "w": {"typical": 20}}}}
    assert workload.size_sets(hinted, {"h": [5, 9]}) == [{"h": 5, "w": 20}, {"h": 9, "w": 20}]
    assert load()(**workload.random_arguments(manifest, {"h": 9, "w": 20}))[1].tolist() == [9, 20, 4, 22]
    with pytest.raises(ArgumentError, match=r"^out_h: not a runtime size"):
        workload.size_sets(manifest, {"out_h": 3})
    with pytest.raises(ArgumentError, match=r"h is 2 .* at least 3"):
        workload.random_arguments(manifest, {"h": 2, "w": 20})
