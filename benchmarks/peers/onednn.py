"""oneDNN's primitives, with weights in the layout that it prefers and activations fused."""

import ctypes

import numpy as np

from benchmarks.peers import dnnl, operands
from benchmarks.peers.dnnl import BIAS, DST, INFERENCE, SRC, WEIGHTS, Primitive
from benchmarks.problem import Contender, Problem
from kernelgen.config import Conv2d, Matmul, Rnn, Shuffle
from kernelgen.reference.formats import from_layout, to_layout

VERSION = dnnl.VERSION


def prepare(problem: Problem, threads: int) -> Contender | None:
    config = problem.config
    try:
        if isinstance(config, Matmul) and not operands.is_compressed(config):
            return _matmul(problem, config)
        if isinstance(config, Conv2d):
            return _in_layout(_conv2d(problem, config), config.layout)
        if isinstance(config, Shuffle):
            return _in_layout(_shuffle(problem, config), config.layout)
        if isinstance(config, Rnn):
            return _rnn(problem, config)
    except dnnl.Unimplemented:
        pass
    return None


def _in_layout(logical: Contender, layout: str) -> Contender:
    return Contender(logical.run, lambda: to_layout(logical.result(), layout))


def _optimized(primitive: Primitive, contender: Contender) -> Contender:
    """Refuse oneDNN's reference implementations: plain loops, which take minutes."""
    if primitive.implementation.startswith("ref"):
        raise dnnl.Unimplemented
    return contender


def _quantize(primitive: Primitive, problem: Problem, channel_axes: int) -> None:
    for index, name in ((SRC, "src"), (WEIGHTS, "weights"), (DST, "dst")):
        for kind in ("scale", "zero_point"):
            if f"{name}_{kind}" in problem.arguments:
                primitive.quantize(kind, index, problem.arguments[f"{name}_{kind}"], channel_axes)


def _matmul(problem: Problem, config: Matmul) -> Contender:
    arguments = problem.arguments
    primitive = Primitive()
    descriptors = (
        primitive.argument(SRC, arguments["src"]),
        primitive.argument(WEIGHTS, operands.weights(problem, config), "any" if config.weights.const else None),
        primitive.argument(BIAS, arguments["bias"][None] if config.bias else None),
        primitive.argument(DST, problem.output()),
    )
    _quantize(primitive, problem, 0b10)
    primitive.activate(step.op for step in config.post_ops)
    return _optimized(primitive, primitive.build("matmul", *descriptors))


def _conv2d(problem: Problem, config: Conv2d) -> Contender:
    arguments = problem.arguments
    layout = config.layout
    primitive = Primitive()
    weights = arguments["weights"]
    if config.groups > 1:
        weights = weights.reshape(config.groups, -1, *weights.shape[1:])
    descriptors = (
        primitive.argument(SRC, from_layout(arguments["src"], layout, config.shape[1]), layout),
        primitive.argument(WEIGHTS, weights, "any"),
        primitive.argument(BIAS, arguments.get("bias")),
        primitive.argument(DST, from_layout(problem.output(), layout, config.out_channels), layout),
    )
    _quantize(primitive, problem, 0b11 if config.groups > 1 else 0b1)
    primitive.activate(step.op for step in config.post_ops)
    gaps = [dilation - 1 for dilation in config.dilation]
    window = map(dnnl.dims, (config.stride, gaps, config.padding[:2], config.padding[2:]))
    return _optimized(primitive, primitive.build("convolution_forward", INFERENCE, dnnl.DIRECT, *descriptors, *window))


def _shuffle(problem: Problem, config: Shuffle) -> Contender:
    channels = config.channels
    primitive = Primitive()
    src = primitive.argument(SRC, from_layout(problem.arguments["src"], config.layout, channels), config.layout)
    dst = primitive.argument(DST, from_layout(problem.output(), config.layout, channels), config.layout)
    return primitive.build("shuffle_forward", INFERENCE, src, dst, 1, ctypes.c_int64(channels // config.groups))


def _rnn(problem: Problem, config: Rnn) -> Contender:
    arguments = problem.arguments
    hidden = config.hidden
    primitive = Primitive()
    order = [1, 0, 2] if config.cell == "gru" else list(range(config.gates))
    weights_ih, weights_hh, bias_ih, bias_hh = (
        operands.gates(arguments[name], order) for name in ("weights_ih", "weights_hh", "bias_ih", "bias_hh")
    )
    bias = bias_ih + bias_hh
    if config.cell == "gru":  # the candidate's two biases stay apart
        bias = np.concatenate([bias[:-hidden], bias_ih[-hidden:], bias_hh[-hidden:]])
    states = [arguments[name][None, None] for name in ("h0", "c0") if name in arguments]
    inputs = [primitive.argument(SRC + i, x) for i, x in enumerate([arguments["src"], *states])]
    weights = [
        primitive.argument(WEIGHTS + i, x.T.reshape(1, 1, -1, config.gates, hidden), "any")
        for i, x in enumerate([weights_ih, weights_hh])
    ]
    rest = [primitive.argument(BIAS, bias.reshape(1, 1, -1, hidden))]
    rest += [primitive.argument(DST + i, x) for i, x in enumerate([problem.output(), *states])]
    if config.activation:
        how = INFERENCE, dnnl.ELTWISE[config.activation.op], dnnl.LEFT_TO_RIGHT
        alpha_and_beta = [ctypes.c_float()] * 2
        return primitive.build("vanilla_rnn_forward", *how, *inputs, *weights, *rest, 0, *alpha_and_beta)
    if config.cell == "lstm":
        weights += [None, None]  # no peephole and no projection
    kind = "lstm_forward" if config.cell == "lstm" else "lbr_gru_forward"
    return primitive.build(kind, INFERENCE, dnnl.LEFT_TO_RIGHT, *inputs, *weights, *rest, 0)
