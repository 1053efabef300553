"""On a real GPU. Skipped where there is none, in CI too."""

from random import Random

import numpy as np
import pytest

from kernelgen import reference
from kernelgen.config import parse
from kernelgen_client import ArgumentError, LoadError, kernel
from kernelgen_client.cuda import driver
from support import configs, gpu

LAYER = {
    "op": "matmul", "m": None, "n": 512, "k": 256, "src": "f16", "dst": "f32",
    "weights": {"dtype": "f16", "transposed": True, "const": True},
}  # fmt: skip


def load(config, target, tilings=None):
    try:
        driver.devices_for(target)
    except LoadError as error:
        pytest.skip(str(error))
    built = gpu.build(gpu.recipe(config, target, tilings))
    return kernel.load(built.manifest, built.image, None)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


def whole_numbers(torch, *shape):
    """Small enough for every sum to be exact."""
    return torch.randint(-4, 5, shape, device="cuda").half()


def check(config, target, tilings, **sizes):
    loaded, arguments = load(config, target, tilings), reference.example(parse(config), **sizes)
    dst = loaded(**{name: np.array(value) for name, value in arguments.items()})
    assert reference.mismatch(parse(config), arguments, {"dst": dst}) is None, (config, tilings, sizes)


@pytest.mark.parametrize("target", driver.TARGETS)
@pytest.mark.parametrize("first", range(0, 60, 15))
def test_random_configs(target, first):
    for seed in range(first, first + 15):
        random = Random(f"device{seed}")
        config = (configs.f32, configs.floats, configs.int8)[seed % 3](random)
        check(config, target, random.choice(["large", "medium", "small"]), **configs.runtime_sizes(random, config))


@pytest.mark.parametrize("name", ["wide", "square", "short", "narrow"])
@pytest.mark.parametrize("first", range(0, 24, 6))
def test_random_configs_on_warpgroups(name, first):
    for seed in range(first, first + 6):
        random = Random(f"{name}{seed}")
        config = (configs.int8 if seed % 3 == 0 else configs.floats)(random)
        config |= {"m": None, "n": 16 * random.randint(1, 50), "k": 16 * random.randint(1, 100)}
        config["batch_invariant"] = False
        if seed % 3 == 0:
            config["src"] |= {"transposed": False, "zero_point": None}
            config["weights"] |= {"transposed": True, "zero_point": None}
        else:
            config["src"]["dtype"] = config["weights"]["dtype"] = random.choice(["bf16", "f16"])
        sizes = configs.runtime_sizes(random, config) | {"m": 8 * random.randint(1, 90)}
        check(config, "sm_90a", f"{name}+medium", **sizes)


@pytest.mark.parametrize("target", driver.TARGETS)
def test_pytorch_tensors_on_a_stream(target, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        weights = whole_numbers(torch, 512, 256)
        layer = load(LAYER, target).bind(weights=weights)
        for m in (1, 40, 3000, 70001) * 3:  # the later calls find their checks done
            src = whole_numbers(torch, m, 256)
            assert torch.equal(layer(src).double(), src.double() @ weights.double().T)
        unaligned = whole_numbers(torch, 3000 * 256 + 1)[1:].view(3000, 256)
        assert torch.equal(layer(unaligned).double(), unaligned.double() @ weights.double().T)
        with pytest.raises(ArgumentError, match="src: cannot use"):
            layer(src.requires_grad_())


@pytest.mark.parametrize("target", driver.TARGETS)
@pytest.mark.parametrize("m", [8, 100, 5000])
def test_each_call_of_a_chain_sees_the_last_ones_result(target, m, torch):
    """In a stream and in a graph, although a kernel of sm_90a starts before the last one has ended."""
    shift = torch.eye(512, device="cuda").roll(1, 1).half()
    layer = load(LAYER | {"k": 512, "dst": "f16"}, target).bind(weights=shift)
    start = whole_numbers(torch, m, 512)

    def chain():
        x = start
        for _ in range(50):
            x = layer(x)
        return x

    assert torch.equal(chain(), start.roll(-50, 1))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain()
    start.neg_()
    graph.replay()
    assert torch.equal(result, start.roll(-50, 1))


@pytest.mark.parametrize("target", driver.TARGETS)
def test_cupy_arrays_on_a_stream(target):
    matmul = load(LAYER, target)
    cupy = pytest.importorskip("cupy")
    random = np.random.default_rng(0)
    weights = random.integers(-4, 5, (512, 256)).astype(np.float16)
    with cupy.cuda.Stream(non_blocking=True):
        layer = matmul.bind(weights=cupy.asarray(weights))
        for _ in range(4):
            src = random.integers(-4, 5, (300, 256)).astype(np.float16)
            assert np.array_equal(layer(cupy.asarray(src)).get(), src.astype(np.float32) @ weights.T.astype(np.float32))
