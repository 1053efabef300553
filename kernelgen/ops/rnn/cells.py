"""The cells, on one vector of hidden units. Gates come in PyTorch's order, each in two parts with their biases."""

from collections.abc import Sequence

from kernelgen.config import Rnn
from kernelgen.lang import Value, fma
from kernelgen.maths import functions
from kernelgen.maths.singles import logistic, tanh

INSTRUCTIONS = {"vanilla": 25, "lstm": 110, "gru": 70}  # about, for one vector


def cell(config: Rnn, from_src: Sequence[Value], from_state: Sequence[Value], memory: Value) -> tuple[Value, Value]:
    """Returns the new h and the new memory, which is c in an LSTM and h in the others."""
    gates = [x + h for x, h in zip(from_src, from_state, strict=True)]
    if activation := config.activation:
        h = functions.compute(activation.op, [gates[0]], activation.alpha or 0, activation.beta or 0)
        return h, h
    if config.cell == "lstm":
        admit, forget, candidate, emit = gates
        memory = fma(logistic(forget), memory, logistic(admit) * tanh(candidate))
        return logistic(emit) * tanh(memory), memory
    reset, update = logistic(gates[0]), logistic(gates[1])
    candidate = tanh(fma(reset, from_state[2], from_src[2]))
    h = fma(1.0 - update, candidate, update * memory)
    return h, h
