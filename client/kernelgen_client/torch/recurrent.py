"""PyTorch's recurrent modules and cells on the rnn kernel. Each returns None for a call that it leaves to PyTorch."""

from typing import Any

import torch
from torch import Tensor, nn

from kernelgen_client import Kernel
from kernelgen_client.quantize import Array
from kernelgen_client.torch.kernels import Kernels, array, refusal

CELLS: dict[type, str] = {
    nn.RNN: "vanilla", nn.LSTM: "lstm", nn.GRU: "gru", nn.RNNCell: "vanilla", nn.LSTMCell: "lstm", nn.GRUCell: "gru",
}  # fmt: skip


def why_not(module: nn.Module) -> str | None:
    if getattr(module, "proj_size", 0):
        return "the rnn kernel has no projection"
    if module._forward_pre_hooks:
        return "a hook may change its weights before each call"
    return next(filter(None, (refusal(weights, torch.float32) for weights in module.parameters())), None)


def _fits(tensor: object, *shape: int) -> bool:
    return isinstance(tensor, Tensor) and tensor.shape == shape and not refusal(tensor, torch.float32)


class Recurrent:
    """A stack of layers, in one direction or both. A cell is one layer that takes one step."""

    def __init__(self, kernels: Kernels, module: nn.RNNBase | nn.RNNCellBase) -> None:
        self.module, self.cell = module, CELLS[type(module)]
        self.states = ("h", "c") if self.cell == "lstm" else ("h",)
        suffixes = [[""]]
        if isinstance(module, nn.RNNBase):
            directions = ["", "_reverse"][: 1 + module.bidirectional]
            suffixes = [[f"_l{layer}{direction}" for direction in directions] for layer in range(module.num_layers)]
        self.layers = [[self._kernel(kernels, suffix) for suffix in layer] for layer in suffixes]

    def _kernel(self, kernels: Kernels, suffix: str) -> Kernel:
        module = self.module
        constants: dict[str, Array] = {}
        for part in ("ih", "hh"):
            weights = getattr(module, f"weight_{part}{suffix}")
            bias = getattr(module, f"bias_{part}{suffix}") if module.bias else weights.new_zeros(len(weights))
            constants |= {f"weights_{part}": array(weights), f"bias_{part}": array(bias)}
        sizes = {"steps": None, "batch": None, "input": constants["weights_ih"].shape[1], "hidden": module.hidden_size}
        activation = {"activation": module.nonlinearity} if self.cell == "vanilla" else {}
        config = {"op": "rnn", "cell": self.cell, "reverse": suffix.endswith("reverse"), **sizes, **activation}
        return kernels.bound(config, constants)

    def __call__(self, input: Any, hx: Any = None) -> Any:
        module = self.module
        stepped = isinstance(module, nn.RNNBase)
        if not (isinstance(input, Tensor) and _fits(input, *input.shape[:-1], module.input_size)):
            return None
        batched = input.ndim == 2 + stepped
        if input.ndim not in (1 + stepped, 2 + stepped) or not input.numel():
            return None
        swapped = batched and isinstance(module, nn.RNNBase) and module.batch_first
        src = input.transpose(0, 1) if swapped else input
        count = len(self.layers) * len(self.layers[0])
        shape = (*[count] * stepped, *src.shape[-2:-1] * batched, module.hidden_size)
        first = [src.new_zeros(shape)] * len(self.states) if hx is None else hx if self.cell == "lstm" else [hx]
        if not (isinstance(first, tuple | list) and len(first) == len(self.states)):
            return None
        if not all(_fits(state, *shape) for state in first):
            return None
        last = [src.new_empty(shape) for _ in first]
        states = {f"{name}0": x for name, x in zip(self.states, first, strict=True)}
        states |= {f"{name}_n": x for name, x in zip(self.states, last, strict=True)}
        dst = self._run(src.reshape(len(src) if stepped else 1, -1, module.input_size), states, count)
        final = tuple(last) if self.cell == "lstm" else last[0]
        if not stepped:
            return final
        return dst.transpose(0, 1) if swapped else dst if batched else dst[:, 0], final

    def _run(self, src: Tensor, states: dict[str, Tensor], count: int) -> Tensor:
        steps, batch, _ = src.shape
        arrays = {name: x.numpy().reshape(count, batch, -1) for name, x in states.items()}
        for depth, layer in enumerate(self.layers):
            outputs = [src.new_empty((steps, batch, self.module.hidden_size)) for _ in layer]
            for index, (kernel, dst) in enumerate(zip(layer, outputs, strict=True), depth * len(layer)):
                kernel(src.numpy(), dst=dst.numpy(), **{name: x[index] for name, x in arrays.items()})
            src = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        return src
