"""Where a model's layers get their kernels, and how tensors reach those without a copy."""

import ctypes
import hashlib
import json
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernelgen_client import Client, Kernel, LoadError
from kernelgen_client.calling import dlpack
from kernelgen_client.quantize import Array, compress

Config = dict[str, Any]
TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


def array(tensor: Tensor) -> Array:
    """A view. Gradients must be off."""
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dlpack.numpy_type("bfloat16"))
    return tensor.numpy()


def is_channels_last(images: Tensor) -> bool:
    return not images.is_contiguous() and images.movedim(1, -1).is_contiguous()


def refusal(tensor: Tensor, *types: torch.dtype) -> str | None:
    """Why a kernel of these types cannot take this tensor."""
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_nested:
        return "it has a tensor that is not dense or not on the CPU"
    return None if tensor.dtype in types else f"there is no such kernel for {tensor.dtype}"


class Kernels:
    """Those of one model. Layers of one shape share their code, and graphs share their packed weights."""

    def __init__(self, client: Client, compression: Mapping[str, Any] | None) -> None:
        self._client, self.compression = client, compression
        self._loaded: dict[str, Kernel] = {}
        self._bound: weakref.WeakValueDictionary[bytes, Kernel] = weakref.WeakValueDictionary()
        self._openmp = ctypes.CDLL(torch._C.__file__)  # its symbols include those of all that it links to

    def bound(self, config: Config, constants: Mapping[str, Array]) -> Kernel:
        text, constants = json.dumps(config), {name: np.array(x, order="C") for name, x in constants.items()}
        digest = hashlib.sha256(text.encode())
        for constant in constants.values():
            digest.update(constant.reshape(-1).view(np.uint8).data)
        if (kernel := self._bound.get(digest.digest())) is None:
            kernel = self._bound[digest.digest()] = self._load(text).bind(**constants)
        return kernel

    def matmul(self, weights: Tensor) -> tuple[Config, dict[str, Array]]:
        """The config and constants that multiply by `(n, k)` weights, which are compressed if that was asked for."""
        dtype, (n, k) = TYPES[weights.dtype], weights.shape
        if self.compression is None:
            operand = {"dtype": dtype, "transposed": True, "const": True}
            config: Config = {"op": "matmul", "m": None, "n": n, "k": k, "weights": operand}
            constants = {"weights": array(weights)}
        else:
            config, constants = compress(array(weights), transposed=True, **self.compression)
        return config | {"src": config.get("src", {}) | {"dtype": dtype}, "dst": dtype}, constants

    def _load(self, config: str) -> Kernel:
        if (kernel := self._loaded.get(config)) is None:
            kernel = self._client.kernel(config)
            with suppress(LoadError):  # a PyTorch without OpenMP has no spinning threads to share
                kernel = kernel.on_openmp(self._openmp)
            self._loaded[config] = kernel
        return kernel
