"""Kernels as modules: tensors in, a new tensor out."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from kernelgen_client import Kernel
from kernelgen_client.quantize import Array
from kernelgen_client.torch.kernels import TYPES, Config, Kernels, array, is_channels_last

KEPT_SHAPES = 8  # of a layer whose kernel depends on its input's shape
MOST_POST_OPS = 36


@dataclass
class Fusion:
    """What a kernel does after its product. The layer is called with a tensor for each of `operands`."""

    post_ops: list[Config] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    operands: list[str] = field(default_factory=list)

    def constant(self, op: str, values: Tensor) -> None:
        """One value, or one for each channel."""
        name, single = f"arg{len(self.post_ops)}", values.numel() == 1
        self.constants[name] = values.float().reshape(() if single else -1).numpy()
        self.post_ops.append({"op": op, "arg": name, "broadcast": "tensor" if single else "channel"})

    def operand(self, op: str, dtype: torch.dtype) -> None:
        self.operands.append(f"arg{len(self.post_ops)}")
        self.post_ops.append({"op": op, "arg": self.operands[-1], "dtype": TYPES[dtype]})

    def applied(
        self, config: Config, constants: dict[str, Array], bias: Tensor | None
    ) -> tuple[Config, dict[str, Array]]:
        config, constants = config | {"post_ops": self.post_ops}, constants | self.constants
        if bias is None:
            return config, constants
        return config | {"bias": "f32"}, constants | {"bias": bias.float().numpy()}


class Linear(nn.Module):
    def __init__(self, kernels: Kernels, weights: Tensor, bias: Tensor | None, fusion: Fusion) -> None:
        super().__init__()
        (self.n, self.k), self.operands = weights.shape, fusion.operands
        self.kernel = kernels.bound(*fusion.applied(*kernels.matmul(weights), bias))

    def forward(self, src: Tensor, *operands: Tensor) -> Tensor:
        dst = src.new_empty((*src.shape[:-1], self.n))
        named = {name: array(x).reshape(-1, self.n) for name, x in zip(self.operands, operands, strict=True)}
        self.kernel(array(src).reshape(-1, self.k), dst=array(dst).reshape(-1, self.n), **named)
        return dst


class Conv2d(nn.Module):
    """`channels_last` makes it use that layout whatever src has, so that a chain of layers converts only once."""

    def __init__(
        self,
        kernels: Kernels,
        weights: Tensor,
        bias: Tensor | None,
        fusion: Fusion,
        window: Config,
        channels_last: bool,
    ) -> None:
        super().__init__()
        self.kernels, self.operands, self.channels_last = kernels, fusion.operands, channels_last
        config = {"op": "conv2d", "out_channels": len(weights), "kernel": weights.shape[2:], **window}
        self.config, self.constants = fusion.applied(config, {"weights": array(weights)}, bias)
        self.kernel = functools.lru_cache(KEPT_SHAPES)(self._kernel)

    def _kernel(self, image: Sequence[int], layout: str) -> tuple[Kernel, Sequence[int]]:
        """With the shape of one image of its dst."""
        kernel = self.kernels.bound(self.config | {"shape": [None, *image], "layout": layout}, self.constants)
        return kernel, next(x["shape"][1:] for x in kernel.manifest["arguments"] if x["name"] == "dst")

    def forward(self, src: Tensor, *operands: Tensor) -> Tensor:
        last = self.channels_last or is_channels_last(src)
        kernel, image = self.kernel(src.shape[1:], "nhwc" if last else "nchw")
        dst = src.new_empty((src.shape[0], *image))
        arrays = [(x.permute(0, 2, 3, 1) if last else x).contiguous().numpy() for x in (src, *operands)]
        kernel(arrays[0], dst=dst.numpy(), **dict(zip(self.operands, arrays[1:], strict=True)))
        return dst.permute(0, 3, 1, 2) if last else dst


class Shuffle(nn.Module):
    def __init__(self, kernels: Kernels, groups: int) -> None:
        super().__init__()
        self.kernels, self.groups = kernels, groups
        self.kernel = functools.lru_cache(KEPT_SHAPES)(self._kernel)

    def _kernel(self, shape: Sequence[int], dtype: torch.dtype, layout: str) -> Kernel:
        config: dict[str, Any] = {"op": "shuffle", "shape": shape, "groups": self.groups}
        return self.kernels.bound(config | {"dtype": TYPES[dtype], "layout": layout}, {})

    def forward(self, src: Tensor) -> Tensor:
        last = is_channels_last(src)
        stored = src.movedim(1, -1) if last else src
        dst = src.new_empty(stored.shape)
        self.kernel(src.shape, src.dtype, "nhwc" if last else "nchw")(array(stored), dst=array(dst))
        return dst.movedim(-1, 1) if last else dst
