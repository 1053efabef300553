"""rnn and rnn_postgemm."""

from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from kernelgen.config import Rnn, RnnPostgemm
from kernelgen.reference import epilogue
from kernelgen.reference.bounds import EPS, Expected, RoundedStep
from kernelgen.reference.eltwise import function, logistic
from kernelgen.reference.formats import Arguments, Array
from kernelgen.reference.precision import NOISE


def rnn_postgemm(config: RnnPostgemm, arguments: Arguments, dtype: DTypeLike) -> dict[str, Expected]:
    def read(name: str, _granularity: str = "") -> Array:
        return np.asarray(arguments[name], dtype)

    src = read("src")
    steps = [RoundedStep(lambda x: x * read("src_scale"))] if config.src.scale else []
    steps += epilogue.steps(read, config.bias, config.post_ops, config.dst)
    output = Expected(src, lambda: EPS * abs(src) if config.src.dtype == "s32" else 0, steps, config.dst.dtype)
    return dict.fromkeys(config.outputs, output)


def rnn(config: Rnn, arguments: Arguments, dtype: DTypeLike) -> dict[str, Expected]:
    def read(name: str) -> Array:
        return np.asarray(arguments[name], dtype)

    from_src = read("src") @ read("weights_ih").T + read("bias_ih")
    weights_hh, bias_hh = read("weights_hh").T, read("bias_hh")
    state = {"h_n": read("h0")} | ({"c_n": read("c0")} if config.cell == "lstm" else {})
    dst = np.empty((*from_src.shape[:2], config.hidden), dtype)
    steps = range(len(dst))
    for step in reversed(steps) if config.reverse else steps:
        state = _cell(config, from_src[step], state["h_n"] @ weights_hh + bias_hh, state)
        dst[step] = state["h_n"]
    return {name: Expected(value, partial(_rnn_error, config, value)) for name, value in ({"dst": dst} | state).items()}


def _cell(config: Rnn, from_src: Array, from_state: Array, state: dict[str, Array]) -> dict[str, Array]:
    if config.activation:
        return {"h_n": function(config.activation)(from_src + from_state)}
    if config.cell == "lstm":
        admit, forget, candidate, emit = np.split(from_src + from_state, 4, 1)
        memory = logistic(forget) * state["c_n"] + logistic(admit) * np.tanh(candidate)
        return {"h_n": logistic(emit) * np.tanh(memory), "c_n": memory}
    gated = 2 * config.hidden
    reset, update = np.split(logistic(from_src[:, :gated] + from_state[:, :gated]), 2, 1)
    candidate = np.tanh(from_src[:, gated:] + reset * from_state[:, gated:])
    return {"h_n": update * state["h_n"] + (1 - update) * candidate}


def _rnn_error(config: Rnn, value: Array) -> Array:
    return (3e-5 + 6 * NOISE[config.precision]) * (1 + abs(value))
