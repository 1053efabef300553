"""The product at its own interface, with no op round it."""

import ast
from pathlib import Path

import numpy as np
import pytest

from kernelgen.config import Operand
from kernelgen.hardware.dtypes import F32
from kernelgen.ir.algebra import round_up
from kernelgen.lang import View
from kernelgen.ops import product as package
from kernelgen.ops.product import (
    InPlace,
    Matrices,
    Matrix,
    Original,
    Panels,
    Product,
    Region,
    Scratch,
    Unpacked,
    even_tiles,
    pack_matrix,
    whole_tiles,
)
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.product import Blocking, Factors
from support.functions import execute
from support.guard import blank
from support.machines import WIDTHS

RANDOM = np.random.default_rng(0)


def product(f, n, k, rows, vectors, block_k, const=False):
    factors = Factors(Arithmetic.floats(f.target), n, k, weights=Operand(const=const))
    blocking = Blocking(rows, vectors, block_k, round_up(n, vectors * f.target.lanes), prefetch=const)
    return Product(factors, blocking, 8, (0, 100))


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


@pytest.mark.parametrize("on", WIDTHS)
def test_operands_and_results_in_scratch_as_attention_has_them(on):
    """(queries @ keysᵀ)² @ values, whose scores never leave the stack."""
    m, length, depth = 7, 37, 20

    def attend(f, queries, keys, values, out):
        scores = View(f.stack(4 * m * 96), F32, (96, 1))
        first, second = product(f, length, depth, 4, 2, 16), product(f, depth, length, 3, 1, 32)
        packed = f.stack(max(first.format.size(16, 96), second.format.size(32, 96)))
        weights = Unpacked(Original(keys.T, along_k=True), Panels(first.format, packed, 16))
        squared = Scratch(scores, lambda _, x: x * x)
        first.multiply(Matrix(queries, whole_tiles([m])), weights, Region(0, m, 0, length), squared, depth)
        weights = Unpacked(Original(values), Panels(second.format, packed, 32))
        second.multiply(Matrix(scores, even_tiles([m])), weights, Region(0, m, 0, depth), Scratch(out), length)

    queries, keys, values = floats(m, depth), floats(length, depth), floats(length, depth)
    out = execute(attend, on, queries=queries, keys=keys, values=values, out=blank((m, 32), "f4"))["out"]
    np.testing.assert_allclose(out[:, :depth], (queries.astype(float) @ keys.T) ** 2 @ values, rtol=0, atol=1e-3)


@pytest.mark.parametrize("on", WIDTHS)
def test_one_packed_copy_gives_the_same_bits_under_every_blocking(on):
    m, n, k, blockings = 9, 53, 70, [(1, 1, 16), (2, 3, 80), (4, 2, 32), (3, 1, 48)]

    def multiply(f, src, weights, out):
        fmt = product(f, n, k, 1, 1, k).format
        panels = Panels(fmt, f.stack(fmt.size(k, n)), k)
        pack_matrix(panels, n, 0, k, Original(weights))
        for i, blocking in enumerate(blockings):
            rows = Matrix(src, whole_tiles([m]))
            product(f, n, k, *blocking, const=True).multiply(rows, panels, Region(0, m, 0, n), Scratch(out[i]), k)

    src, weights = floats(m, k), floats(k, n)
    out = execute(multiply, on, src=src, weights=weights, out=blank((len(blockings), m, 64), "f4"))["out"][..., :n]
    np.testing.assert_allclose(out[0], src.astype(float) @ weights, rtol=0, atol=1e-4)
    assert (out == out[0]).all()


@pytest.mark.parametrize("on", WIDTHS)
def test_a_list_of_blocks_resumes_a_part_of_k_in_a_part_of_the_result(on):
    def multiply(f, src, weights, out):
        rows, matrices = Matrices(lambda i: src[i], 3, whole_tiles()), InPlace(lambda i: weights[i], f.target.lanes)
        product(f, 48, 11, 2, 1, 16).multiply(
            rows, matrices, Region(1, 4, 16, 48), Scratch(out), 6, first=5, resumes=True
        )

    src, weights, expected = floats(3, 5, 11), floats(3, 11, 48), floats(5, 48)
    out = execute(multiply, on, src=src, weights=weights, out=expected)["out"]
    expected[1:4, 16:] += (src[:, 1:4, 5:] @ weights[:, 5:, 16:]).sum(0)
    np.testing.assert_allclose(out, expected, rtol=0, atol=1e-5)


def test_it_knows_none_of_its_callers():
    trees = [ast.parse(path.read_text()) for path in Path(package.__file__).parent.glob("*.py")]
    modules = {node.module for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    outside = {
        name for name in modules if name.startswith(("kernelgen.ops", "kernelgen.config", "kernelgen.schedules"))
    }
    assert {name.removeprefix("kernelgen.") for name in outside if not name.startswith(package.__name__)} == {
        "ops.output", "ops.program", "schedules.arithmetic", "schedules.product", "schedules.tile",
    }  # fmt: skip
