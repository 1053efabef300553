"""Seeded random matmul and brgemm configs on every machine. KERNELGEN_TEST_CASES sets how many of each family."""

import os
from random import Random

import pytest

from support.configs import FAMILIES, runtime_sizes
from support.kernels import check, schedules
from support.machines import EMULATED, EVERY, HOST, OLDER

CASES = int(os.environ.get("KERNELGEN_TEST_CASES", 2))
MACHINES = list(dict.fromkeys([*EVERY, *EMULATED, *OLDER, f"{HOST[0]}:driver"]))


@pytest.mark.parametrize("seed", range(CASES))
@pytest.mark.parametrize("on", MACHINES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_config(family, on, seed):
    r = Random(f"{family} {on} {seed}")
    config = FAMILIES[family](r)
    schedule = r.choice(schedules(config, on)) if seed % 2 else None
    check(config, on, schedule=schedule, seed=seed, **runtime_sizes(r, config))
