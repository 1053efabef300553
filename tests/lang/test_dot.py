"""Dot-product instructions and their portable definitions give the same sums."""

import ml_dtypes
import numpy as np
import pytest

from kernelgen.lang import dot, matrix_dot, small_dot
from support.functions import execute
from support.machines import EVERY, machine

BF16 = ml_dtypes.bfloat16


def operands(rng, a_type, b_type, lanes):
    """Totals and two factors. Integers span their types; floats are small whole numbers, so every sum is exact."""

    def draw(dtype):
        integer = np.issubdtype(dtype, np.integer)
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if integer else (-100, 100)
        values = rng.integers(low, high, 4 * lanes // np.dtype(dtype).itemsize, endpoint=True)
        values[:4] = max(low + 1, high, key=abs)  # these would saturate a 16-bit sum
        return values.astype(dtype)

    total = rng.integers(-1000, 1000, lanes).astype("i4" if np.issubdtype(a_type, np.integer) else "f4")
    return {"total": total, "a": draw(a_type), "b": draw(b_type)}


def run(multiply, on, arrays):
    def body(f, total, a, b):
        vectors = (view.load(len(arrays[name])) for name, view in (("total", total), ("a", a), ("b", b)))
        total.store(multiply(*vectors))

    return execute(body, on, **arrays)["total"].tolist()


def lane_sums(total, a, b):
    return (total + (a.astype("f8") * b.astype("f8")).reshape(len(total), -1).sum(1)).tolist()


def integer_lanes(on):
    target = machine(on).target
    return target.lanes if target.has("avx2") else 4


@pytest.mark.parametrize("on", EVERY)
@pytest.mark.parametrize("types", [("f4", "f4"), (BF16, BF16), ("i2", "i2"), ("u1", "i1"), ("i1", "u1"), ("i1", "i1")])
def test_dot(types, on):
    arrays = operands(np.random.default_rng(0), *types, integer_lanes(on))
    if types[0] == "i2":
        arrays["a"] //= 4  # keeps the sums within s32
    assert run(dot, on, arrays) == lane_sums(**arrays)


@pytest.mark.parametrize("on", [name for name in EVERY if name.partition(":")[0] in ("sse41", "avx2", "avx512")])
@pytest.mark.parametrize("small", "ab")
def test_small_dot_is_exact_if_one_side_has_four_bits(small, on):
    arrays = operands(np.random.default_rng(1), "i1", "u1", integer_lanes(on))
    arrays[small] >>= 4
    assert run(small_dot, on, arrays) == lane_sums(**arrays)


@pytest.mark.parametrize("on", [name for name in EVERY if name.startswith("neon")])
@pytest.mark.parametrize("dtype", ["i1", "u1", BF16])
def test_matrix_dot(dtype, on):
    arrays = operands(np.random.default_rng(2), dtype, dtype, 4)
    rows, columns = (arrays[name].astype("f8").reshape(2, -1) for name in "ab")
    assert run(matrix_dot, on, arrays) == (arrays["total"] + (rows @ columns.T).ravel()).tolist()
