import random

import numpy as np
import pytest

from kernelgen.config.post_ops import ELTWISE_NAMES
from support.configs import activation
from support.kernels import check
from support.machines import CONVERTING

POSTGEMM = {"op": "rnn_postgemm", "batch": None, "hidden": None}
QUANTISED = {
    "src": {"dtype": "s32", "scale": "channel", "strided": True},
    "dst": {"dtype": "u8", "scale": "tensor", "zero_point": "tensor", "strided": True},
    "copy": True,
    "training": True,
}


@pytest.mark.parametrize("on", CONVERTING)
def test_quantised_gates_reach_all_three_outputs(on):
    for batch, hidden in [(3, 37), (2, 4096 + 19)]:
        outputs = check(POSTGEMM | QUANTISED, on, batch=batch, hidden=hidden)
        assert np.array_equal(outputs["dst"], outputs["dst_copy"])
        assert np.array_equal(outputs["dst"], outputs["workspace"])


@pytest.mark.parametrize(("batch", "hidden"), [(0, 5), (5, 0), (1, 1), (2, 15), (2, 16), (2, 17), (40, 4096)])
def test_runtime_sizes_around_a_vector_and_a_task(batch, hidden):
    check(POSTGEMM, batch=batch, hidden=hidden)


@pytest.mark.parametrize("seed", range(12))
def test_random_types_and_activations(seed):
    draw = random.Random(seed)
    config = POSTGEMM | {
        "batch": draw.randint(1, 5),
        "hidden": draw.choice([3, 16, 45, 5000]),
        "src": draw.choice(["f32", {"dtype": "s32", "scale": "tensor"}]),
        "dst": draw.choice(["f32", "bf16", "f16", "f8_e4m3", "s8", "s32"]),
        "bias": draw.choice([None, "f32", "bf16", "f16"]),
        "activation": activation(draw, draw.choice(ELTWISE_NAMES)),
    }
    check(config, draw.choice(CONVERTING), seed=seed)
