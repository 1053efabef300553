"""What a model's layers add to a lone product at a lower precision: a norm's gains, and a tied table."""

import numpy as np
import pytest

from kernelgen.building.recipe import Recipe
from kernelgen.config import parse_step
from kernelgen.reference.precision import NOISE
from support import driver
from support.graphs import Net, floats, plan, session, thorough
from support.guard import blank, fence
from support.kernels import build
from support.machines import BEST, machine


def test_a_norms_large_gains_do_not_drown_the_other_features():
    """One feature is a hundred times the others, and the columns that are judged do not read it."""
    x, gains, weights = floats(40, 256), np.ones(256, "f4"), floats(256, 128)
    x[:, 5], gains[5], weights[5, 64:] = 20, 8, 0
    errors = []
    for is_known in (True, False):
        net = Net()
        feeds = {"x": x} if is_known else {"x": x, "gains": gains}
        scale = gains if is_known else net.input("gains", [256])
        model = net.model(net.MatMul(net.LayerNormalization(net.input("x", ["rows", 256]), scale), weights))
        right, got = (session(model, precision=level).run(None, feeds)[0][:, 64:] for level in ("highest", "high"))
        errors.append(np.linalg.norm(got - right) / np.linalg.norm(right))
    assert errors[0] <= errors[1] / 2


def test_weights_behind_two_norms_are_still_packed_once():
    net = Net()
    x, weights = net.input("x", ["rows", 128]), net.constant(floats(128, 128))
    y = net.Add(*(net.MatMul(net.LayerNormalization(x, floats(128, seed=seed)), weights) for seed in range(2)))
    assert not any("src_gains" in kernel for kernel in plan(net.model(y), precision="high")["kernels"])


@pytest.mark.parametrize(
    ("level", "on"),
    [
        ("low", BEST),
        ("high", "amx:emulated"),
        thorough("high", BEST),
        thorough("medium", "amx:emulated"),
        thorough("low", "avx512_vnni:emulated"),
        thorough("low", "neon_i8mm"),
    ],
)
def test_a_tied_tables_rows_are_read_back_from_rounded_weights(level, on):
    where = machine(on)
    config = {"op": "columns", "m": None, "n": 70, "k": 651, "weights": {"const": True}, "precision": level}
    weights, index = floats(651, 70) * 10 ** floats(651, 1), np.array([69, 0, 17])
    given = {"src": index, "weights": weights, "dst": blank([3, 651], "f4")}
    arrays = {name: fence(x, at_end=True, writable=name == "dst", slack=where.slack) for name, x in given.items()}
    driver.call(
        where.launcher or [], build(Recipe.of(parse_step(config), where.target)), arrays, {"m": 3}, task_by_task=False
    )
    error = (arrays["dst"].array - weights.T[index]) / weights.std(1)
    assert np.sqrt(np.mean(error**2)) < NOISE[level]
