"""The other tests here mean something only if the harness notices a fault."""

import numpy as np
import pytest

from support import driver
from support.guard import fence
from support.kernels import build, recipe
from support.machines import BEST, FOREIGN, machine


@pytest.mark.parametrize("on", [f"{BEST}:driver", FOREIGN[0]])
def test_reading_past_an_array_crashes(on):
    built = build(recipe({"op": "matmul", "m": 1, "n": 1, "k": None}, on))
    arguments = {name: fence(np.ones(16, np.float32), at_end=True) for name in ("src", "weights")}
    arguments["dst"] = fence(np.zeros(1, np.float32), at_end=True, writable=True)
    driver.call(machine(on).launcher, built, arguments, {"k": 16}, task_by_task=False)
    assert arguments["dst"].array.item() == 16
    with pytest.raises(AssertionError, match="status -11"):
        driver.call(machine(on).launcher, built, arguments, {"k": 32}, task_by_task=False)


def test_a_write_between_strided_rows_is_noticed():
    fenced = fence(np.zeros((2, 3), np.float32), at_end=False, strided=True, writable=True)
    assert not fenced.spilled()
    fenced.room[3 * 4] = 0
    assert fenced.spilled()
