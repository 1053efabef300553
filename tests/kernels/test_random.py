"""Seeded random configs on every machine. KERNELGEN_TEST_CASES sets how many for each; with --all, of each family."""

import os
from random import Random

import pytest

from support.configs import FAMILIES, runtime_sizes
from support.kernels import check, schedules
from support.machines import BEST, EMULATED, EVERY, OLDER

CASES = int(os.environ.get("KERNELGEN_TEST_CASES", 2))
# Machines that repeat a target of EVERY in another way get half as many.
COUNTS = dict.fromkeys([*EMULATED, *OLDER, f"{BEST}:driver"], (CASES + 1) // 2) | dict.fromkeys(EVERY, CASES)


@pytest.mark.covering(always=lambda family, on, seed: on == BEST)
@pytest.mark.parametrize(("on", "seed"), [(on, seed) for on, count in COUNTS.items() for seed in range(count)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_config(family, on, seed):
    r = Random(f"{family} {on} {seed}")
    config = FAMILIES[family](r)
    schedule = r.choice(schedules(config, on)) if seed % 2 else None
    check(config, on, schedule=schedule, seed=seed, **runtime_sizes(r, config))
