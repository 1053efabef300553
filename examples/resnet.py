"""A ResNet of basic blocks, with timm's names for its tensors, on kernelgen's kernels.

Each convolution is one call with its batch norm, residual and ReLU inside. Images stay in `nhwc`, and every array is
bound ahead, so a pass allocates nothing. The batch, height and width are runtime sizes, so a new shape builds nothing.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from kernelgen_client import Client

EPSILON = 1e-5  # of every batch norm


def blocks(tensors: dict[str, np.ndarray]) -> Iterator[tuple[str, int]]:
    """Each residual block's name and stride, in order."""
    names = [name.removesuffix(".conv1.weight") for name in tensors if name.endswith(".conv1.weight")]
    for name in sorted(names, key=lambda name: [int(part) for part in name.removeprefix("layer").split(".")]):
        yield name, 2 if f"{name}.downsample.0.weight" in tensors else 1


def network(layers, tensors: dict[str, np.ndarray], x):
    """The architecture, on any implementation of `conv`, `pool` and `classify`."""
    x = layers.pool(layers.conv(x, "conv1", "bn1", 2))
    for name, stride in blocks(tensors):
        inner = layers.conv(x, f"{name}.conv1", f"{name}.bn1", stride)
        if stride > 1:
            x = layers.conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride, relu=False)
        x = layers.conv(inner, f"{name}.conv2", f"{name}.bn2", 1, residual=x)
    return layers.classify(x)


def _array(*shape: int) -> np.ndarray:
    """On a cache line's boundary, so that no vector straddles two."""
    room = np.zeros(4 * np.prod(shape) + 64, np.uint8)
    return np.ndarray(shape, np.float32, room, -room.ctypes.data % 64)


class ResNet:
    def __init__(self, client: Client, tensors: dict[str, np.ndarray], shape: tuple[int, int, int, int]) -> None:
        """`shape` is the (n, c, h, w) that the kernels are made fastest for. The client is not needed afterwards."""
        self.client, self.tensors = client, tensors
        self.kernels = {}  # by layer, with their weights bound
        self.lay_out(shape)

    def lay_out(self, shape: tuple[int, ...]) -> None:
        """Allocates every layer's result for images of this shape, and binds the kernels to them."""
        self.shape = shape
        self.steps: list[Callable[[], object]] = []
        self.images = _array(shape[0], *shape[2:], shape[1])
        self.logits = network(self, self.tensors, self.images)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        if images.shape != self.shape:
            self.lay_out(images.shape)
        for channel in range(images.shape[1]):
            self.images[..., channel] = images[:, channel]
        for step in self.steps:
            step()
        return self.logits.copy()

    def conv(self, x, name: str, norm: str, stride: int, *, relu: bool = True, residual=None) -> np.ndarray:
        """A residual is added in place: its array becomes the result."""
        weights, (n, height, width, channels) = self.tensors[f"{name}.weight"], x.shape
        if name not in self.kernels:
            gain = self.tensors[f"{norm}.weight"] / np.sqrt(self.tensors[f"{norm}.running_var"] + EPSILON)
            bias = self.tensors[f"{norm}.bias"] - gain * self.tensors[f"{norm}.running_mean"]
            size, post_ops = weights.shape[-1], ["sum"] * (residual is not None) + ["relu"] * relu
            config = {
                "op": "conv2d", "shape": [None, channels, None, None], "out_channels": len(weights), "layout": "nhwc",
                "kernel": size, "stride": stride, "padding": size // 2, "bias": "f32", "post_ops": post_ops,
                "sizes": {"n": {"typical": n}, "h": {"typical": height}, "w": {"typical": width}},
            }  # fmt: skip
            self.kernels[name] = self.client.kernel(config).bind(weights=weights * gain[:, None, None, None], bias=bias)
        dst = _array(n, -(-height // stride), -(-width // stride), len(weights)) if residual is None else residual
        self.steps.append(self.kernels[name].bind(src=x, dst=dst))
        return dst

    def pool(self, x: np.ndarray) -> np.ndarray:
        """The maximum over 3×3 at stride 2, in NumPy, one axis at a time."""
        for axis in (1, 2):
            even, odd = np.moveaxis(x, axis, 0)[0::2], np.moveaxis(x, axis, 0)[1::2]
            x = _array(*x.shape[:axis], len(even), *x.shape[axis + 1 :])
            result, pairs = np.moveaxis(x, axis, 0), len(odd)
            self.steps += [
                partial(np.maximum, even[:pairs], odd, out=result[:pairs]),
                partial(np.copyto, result[pairs:], even[pairs:]),
                partial(np.maximum, result[1:], odd[: len(even) - 1], out=result[1:]),
            ]
        return x

    def classify(self, x: np.ndarray) -> np.ndarray:
        weights, bias = self.tensors["fc.weight"], self.tensors["fc.bias"]
        means, logits = _array(len(x), x.shape[-1]), _array(len(x), len(weights))
        if "fc" not in self.kernels:
            config = {"op": "matmul", "m": None, "n": len(weights), "k": x.shape[-1], "bias": "f32"}
            kernel = self.client.kernel(config | {"weights": {"transposed": True, "const": True}})
            self.kernels["fc"] = kernel.bind(weights=weights, bias=bias)
        self.steps += [partial(np.mean, x, (1, 2), out=means), self.kernels["fc"].bind(src=means, dst=logits)]
        return logits
