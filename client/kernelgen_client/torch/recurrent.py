"""PyTorch's recurrent layers as one op for each layer and direction. PyTorch's own would be traced a step at a time."""

from typing import Any

import torch
from torch import Tensor, nn

LAYERS = (nn.RNN, nn.LSTM, nn.GRU)


@torch.library.custom_op("kernelgen::recur", mutates_args=())
def recur(mode: str, x: Tensor, states: list[Tensor], weights: list[Tensor], reverse: bool) -> list[Tensor]:
    """From `[steps, batch, inputs]` to each step's output and the last states. This body is for when no kernel runs."""
    first = [state[None] for state in states]
    function, settings = getattr(torch, mode.lower()), (len(weights) > 2, 1, 0.0, False, False, False)
    y, *last = function(x.flip(0) if reverse else x, first if mode == "LSTM" else first[0], weights, *settings)
    return [(y.flip(0) if reverse else y).contiguous(), *(state[0].clone() for state in last)]


@recur.register_fake
def _(mode: str, x: Tensor, states: list[Tensor], weights: list[Tensor], reverse: bool) -> list[Tensor]:
    (steps, batch, inputs), hidden = x.shape, weights[1].shape[1]
    torch._check(inputs == weights[0].shape[1])
    torch._check(steps > 0)
    for state in states:
        torch._check(state.ndim == 2 and state.dtype == x.dtype)
        torch._check(state.shape[0] == batch)
        torch._check(state.shape[1] == hidden)
    return [x.new_empty((steps, batch, hidden)), *(x.new_empty((batch, hidden)) for _ in states)]


def obstacle(module: Any, input: Any = None, hx: Any = None, *_: Any, **__: Any) -> str | None:
    """Why PyTorch must run this call."""
    if type(module) not in LAYERS:
        return "it is a subclass of a recurrent layer"
    if module.proj_size:
        return "the rnn kernel has no projection"
    if not isinstance(input, Tensor) or input.ndim not in (2, 3):
        return "it takes a PackedSequence"
    if input.dtype != torch.float32 or module.weight_ih_l0.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return "the rnn kernel is for f32"
    return "it has dropout, and is training" if module.training and module.dropout else None


def forward(module: Any, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
    is_batch, is_lstm, suffixes = input.ndim == 3, module.mode == "LSTM", ["", "_reverse"][: 1 + module.bidirectional]
    x = input[:, None] if not is_batch else input.transpose(0, 1) if module.batch_first else input
    count = module.num_layers * len(suffixes)
    last: list[list[Tensor]] = []
    if hx is None:
        first = [x.new_zeros((count, x.shape[1], module.hidden_size))] * (1 + is_lstm)
    else:
        first = [state if is_batch else state[:, None] for state in (hx if is_lstm else [hx])]
        torch._check(len(first) == 1 + is_lstm and all(state.shape[0] == count for state in first))
    names = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"][: 4 if module.bias else 2]
    for layer in range(module.num_layers):
        outputs = []
        for suffix in suffixes:
            weights = [getattr(module, f"{name}_l{layer}{suffix}") for name in names]
            y, *states = recur(module.mode, x, [state[len(last)] for state in first], weights, bool(suffix))
            outputs.append(y)
            last.append(states)
        x = torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
    final = [torch.stack(states) if is_batch else torch.cat(states) for states in zip(*last, strict=True)]
    y = x[:, 0] if not is_batch else x.transpose(0, 1) if module.batch_first else x
    return y, tuple(final) if is_lstm else final[0]
