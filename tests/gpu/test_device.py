"""On a real GPU. Skipped where there is none, in CI too."""

from random import Random

import numpy as np
import pytest

from kernelgen import reference
from kernelgen.config import parse
from kernelgen_client import LoadError, kernel
from kernelgen_client.cuda import driver
from support import configs, gpu


def load(config, target, tilings=None):
    try:
        driver.devices_for(target)
    except LoadError as error:
        pytest.skip(str(error))
    built = gpu.build(gpu.recipe(config, target, tilings))
    return kernel.load(built.manifest, built.image, None)


@pytest.mark.parametrize("target", driver.TARGETS)
def test_random_configs(target):
    for seed in range(60):
        random = Random(f"device{seed}")
        config = (configs.f32, configs.floats, configs.int8)[seed % 3](random)
        loaded = load(config, target, random.choice(["large", "medium", "small"]))
        arguments = reference.example(parse(config), **configs.runtime_sizes(random, config))
        dst = loaded(**{name: np.array(value) for name, value in arguments.items()})
        assert reference.mismatch(parse(config), arguments, {"dst": dst}) is None, config


def test_pytorch_tensors_on_a_stream():
    matmul = load({"op": "matmul", "m": None, "n": 512, "k": 256, "src": "bf16", "weights": "bf16"}, "sm_80")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    with torch.cuda.stream(torch.cuda.Stream()):
        src, weights = (torch.randint(-4, 5, shape, device="cuda").bfloat16() for shape in ((3000, 256), (256, 512)))
        assert torch.equal(matmul(src, weights).double(), src.double() @ weights.double())
