"""Traces a recurrent layer as one op for each layer and direction. PyTorch's own is traced a step at a time."""

from typing import Any

import torch
from torch import Tensor, nn

LAYERS = (nn.RNN, nn.LSTM, nn.GRU)


@torch.library.custom_op("kernelgen::recur", mutates_args=())
def recur(mode: str, x: Tensor, states: list[Tensor], weights: list[Tensor], reverse: bool) -> list[Tensor]:
    """Map `[steps, batch, inputs]` to each step's output and the last states. This body runs where no kernel does."""
    first = [state[None] for state in states]
    y, *last = getattr(torch, mode.lower())(
        x.flip(0) if reverse else x, first if mode == "LSTM" else first[0], weights,
        has_biases=len(weights) > 2, num_layers=1, dropout=0.0, train=False, bidirectional=False, batch_first=False,
    )  # fmt: skip
    return [(y.flip(0) if reverse else y).contiguous(), *(state[0].clone() for state in last)]


@recur.register_fake
def _(mode: str, x: Tensor, states: list[Tensor], weights: list[Tensor], reverse: bool) -> list[Tensor]:
    steps, batch, inputs = x.shape
    hidden = weights[1].shape[1]
    torch._check(inputs == weights[0].shape[1])
    torch._check(steps > 0)
    for state in states:
        torch._check(state.ndim == 2 and state.dtype == x.dtype)
        torch._check(state.shape[0] == batch)
        torch._check(state.shape[1] == hidden)
    return [x.new_empty((steps, batch, hidden)), *(x.new_empty((batch, hidden)) for _ in states)]


def obstacle(module: Any, input: Any = None, hx: Any = None, *_: Any, **__: Any) -> str | None:
    """Return the reason, if any, why PyTorch must run this call."""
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
    is_batch = input.ndim == 3
    is_lstm = module.mode == "LSTM"
    x = input if is_batch else input[:, None]
    if is_batch and module.batch_first:
        x = x.transpose(0, 1)
    suffixes = ["", "_reverse"] if module.bidirectional else [""]
    count = module.num_layers * len(suffixes)
    state_count = 2 if is_lstm else 1
    if hx is None:
        first = [x.new_zeros((count, x.shape[1], module.hidden_size))] * state_count
    else:
        first = [state if is_batch else state[:, None] for state in (hx if is_lstm else [hx])]
        torch._check(len(first) == state_count and all(state.shape[0] == count for state in first))
    names = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"] if module.bias else ["weight_ih", "weight_hh"]
    last: list[list[Tensor]] = []
    for layer in range(module.num_layers):
        outputs = []
        for suffix in suffixes:
            weights = [getattr(module, f"{name}_l{layer}{suffix}") for name in names]
            y, *states = recur(module.mode, x, [state[len(last)] for state in first], weights, bool(suffix))
            outputs.append(y)
            last.append(states)
        x = torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
    final = [torch.stack(states) if is_batch else torch.cat(states) for states in zip(*last, strict=True)]
    if not is_batch:
        x = x[:, 0]
    elif module.batch_first:
        x = x.transpose(0, 1)
    return x, (tuple(final) if is_lstm else final[0])
