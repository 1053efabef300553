"""Runs a PyTorch model's linear, convolution, channel-shuffle and recurrent layers as kernels.

fast = optimize(model, example_inputs)
print(report(fast))
"""

from collections.abc import Mapping
from typing import Any, TypeVar

try:
    from torch import nn
except ModuleNotFoundError as error:
    error.add_note("kernelgen_client.torch needs PyTorch: install the package with its extra, [torch]")
    raise

import numpy as np

from kernelgen_client import ArgumentError, Client, ConfigError
from kernelgen_client.quantize import compress
from kernelgen_client.torch.kernels import Kernels
from kernelgen_client.torch.model import Forward, optimised
from kernelgen_client.torch.reports import Entry, Report

__all__ = ["Entry", "Report", "optimize", "report"]

M = TypeVar("M", bound=nn.Module)
_COMPRESSION = ("dtype", "group", "scale_dtype", "quantize")


def optimize(
    model: M, example_inputs: Any, *, weights: str | Mapping[str, Any] | None = None, client: Client | None = None
) -> M:
    """A copy of `model` for inference, of the same class. `model` is not changed.

    `example_inputs` is a tuple of positional arguments, a mapping of keyword arguments, or the one argument.
    `weights` compresses the linear layers' weights: a type such as "u4", or a mapping of `quantize.compress`'s options.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    fast = optimised(model, Kernels(client or Client(), _compression(weights)), Report())
    if isinstance(example_inputs, Mapping):
        fast(**example_inputs)
    else:
        fast(*(example_inputs if type(example_inputs) is tuple else (example_inputs,)))
    return fast


def report(model: nn.Module) -> Report:
    """What `optimize` replaced in the model that it returned, and why it left the rest."""
    forward = getattr(model, "forward", None)
    if not isinstance(forward, Forward):
        raise ArgumentError("model: expected one that optimize returned")
    return forward.report


def _compression(weights: object) -> Mapping[str, Any] | None:
    if weights is None:
        return None
    options = weights if isinstance(weights, Mapping) else {"dtype": weights}
    for name in options.keys() - _COMPRESSION:
        raise ConfigError(f"weights: expected options among {', '.join(_COMPRESSION)}, got {name!r}")
    compress(np.zeros((1, 1)), **options)  # so that a bad value is refused now, even if no layer uses it
    return options
