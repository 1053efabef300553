"""RNN, GRU and LSTM. The usual cells run on the RNN kernel.

For the others, one product serves all steps' inputs, and a loop has each step's own product and cell.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kernelgen.graph.control import Turn, loop
from kernelgen.graph.operators.activations import ACTIVATIONS
from kernelgen.graph.operators.call import Call, operator
from kernelgen.graph.operators.indexing import reversed_sequences
from kernelgen.graph.operators.shapes import split
from kernelgen.graph.primitives import clip, concat, full, where
from kernelgen.graph.products import matmul, recur
from kernelgen.graph.values import require_within
from kernelgen.ir.algebra import Size
from kernelgen.ir.errors import Refused
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import along, fixed, flip, move_axis, permute, pick, reshape, transposed, unsqueeze

Function = Callable[[Tensor], Tensor]
# The activations that a cell may name, with the defaults of their parameters
_DEFAULTS: dict[str, tuple[float, ...]] = {
    "Relu": (), "Tanh": (), "Sigmoid": (), "Softsign": (), "Softplus": (), "Affine": (1, 0), "LeakyRelu": (0.01,),
    "ThresholdedRelu": (1,), "ScaledTanh": (1, 1), "HardSigmoid": (0.2, 0.5), "Elu": (1,),
}  # fmt: skip
_SPELLINGS = {name.lower(): name for name in _DEFAULTS}


class _Kind(NamedTuple):
    name: str  # of the cell in the RNN kernel
    gates: int
    activations: tuple[str, ...]  # the default ones


_KINDS = {
    "RNN": _Kind("vanilla", 1, ("tanh",)),
    "GRU": _Kind("gru", 3, ("sigmoid", "tanh")),
    "LSTM": _Kind("lstm", 4, ("sigmoid", "tanh", "tanh")),
}


def _activations(n: Call, names: Sequence[str]) -> Iterator[Function]:
    """Each activation takes from the node's lists as many parameters as it has."""
    lists = [iter(n[name] or ()) for name in ("activation_alpha", "activation_beta")]
    for given in names:
        name = _SPELLINGS.get(given.lower())
        if not name:
            raise Refused(f"there is no activation {given!a}")
        parameters = [next(values, default) for values, default in zip(lists, _DEFAULTS[name], strict=False)]
        yield _bound(ACTIVATIONS[name].function, parameters)


def _bound(function: Callable[..., Tensor], parameters: Sequence[float]) -> Function:
    return lambda x: function(x, *parameters)


class _Cell:
    def __init__(
        self, n: Call, weights: Tensor, bias: Tensor, peepholes: Tensor | None, functions: Sequence[Function]
    ) -> None:
        self.n = n
        self.weights = transposed(weights)
        self.bias = bias
        self.functions = functions
        self.peepholes: Sequence[Any] = self._gates(peepholes, 3) if peepholes else [None] * 3

    def _gates(self, x: Tensor, count: int) -> tuple[Tensor, ...]:
        return split(x, x.rank - 1, [self.weights.shape[0]] * count)

    def _activate(self, number: int, x: Tensor, peephole: Tensor | None = None, state: Tensor | None = None) -> Tensor:
        if peephole:
            x += peephole * state
        if self.n["clip"] is not None:
            x = clip(x, -self.n["clip"], self.n["clip"])
        return self.functions[number](x)

    def vanilla(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self._activate(0, matmul(h, self.weights) + self.bias + x)]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        xz, xr, xn = self._gates(x, 3)
        hidden = self.weights.shape[0]
        if self.n["linear_before_reset"]:
            hz, hr, hn = self._gates(matmul(h, self.weights) + self.bias, 3)
            hn = self._activate(0, xr + hr) * hn
        else:
            gate_weights, new_weights = split(self.weights, 1, [2 * hidden, hidden])
            gate_bias, new_bias = split(self.bias, 0, [2 * hidden, hidden])
            hz, hr = self._gates(matmul(h, gate_weights) + gate_bias, 2)
            hn = matmul(self._activate(0, xr + hr) * h, new_weights) + new_bias
        keep = self._activate(0, xz + hz)
        return [(1 - keep) * self._activate(1, xn + hn) + keep * h]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        i, o, f, g = self._gates(matmul(h, self.weights) + self.bias + x, 4)
        pi, po, pf = self.peepholes
        i = self._activate(0, i, pi, c)
        f = 1 - i if self.n["input_forget"] else self._activate(0, f, pf, c)
        c = f * c + i * self._activate(1, g)
        return [self._activate(0, o, po, c) * self.functions[2](c), c]


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    return reversed_sequences(x, lengths, 0, 1) if lengths else flip(x, 0)


def _sequence(
    cell: Callable[..., list[Tensor]], x: Tensor, state: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    """Runs a cell over the steps of x. Gives the last state, and then the outputs of all steps."""

    def turn(step: Size, old: list[Tensor]) -> Turn:
        new = cell(pick(x, 0, step), *old)
        if not lengths:
            return Turn(1, new, new[:1])
        going = along(lengths, 0, 2) > step
        return Turn(1, [where(going, a, b) for a, b in zip(new, old, strict=True)], [where(going, new[0], 0)])

    if x.shape[0] != 1:
        return loop(x.builder, x.shape[0], 1, state, turn)
    _, last, (output,) = turn(0, state)
    assert isinstance(output, Tensor)
    return [*last, unsqueeze(output, 0)]


def _suits_kernel(n: Call, x: Tensor, w: Tensor, r: Tensor, names: Sequence[str]) -> bool:
    """True if the RNN kernel has the node's cell, with these activations."""
    plain = n["clip"] is None and not n["input_forget"] and (n.node.op != "GRU" or n["linear_before_reset"])
    usual = tuple(name.lower() for name in names) == _KINDS[n.node.op].activations
    fits = x.dtype == w.dtype == r.dtype == "f32" and min(fixed(w.shape + r.shape) or [0]) > 0
    return bool(plain and usual and fits)


@operator("RNN", "GRU", "LSTM")
def _recurrent(
    n: Call,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
) -> tuple[Tensor, ...]:
    kind = _KINDS[n.node.op]
    backwards = n.choice("direction", {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
    directions = len(backwards)
    hidden = r.shape[-1]
    rows = kind.gates * hidden
    if n["layout"]:
        x = move_axis(x, 0, 1)
    steps, batch, _ = x.shape
    if lengths:
        lengths = lengths.to("s64")
        n.builder.require_equal(lengths.count, batch, "it needs a length for each sequence")
        require_within(lengths, 0, steps, "the sequence length")
    w = reshape(w, (directions, rows, w.shape[-1]))
    r = reshape(r, (directions, rows, hidden))
    bias = reshape(bias, (directions, 2, rows)) if bias else full(n.builder, (directions, 2, rows), 0, x.dtype)

    def initial(given: Tensor | None) -> Tensor:
        if not given:
            return full(n.builder, (directions, batch, hidden), 0, x.dtype)
        return reshape(move_axis(given, 0, 1) if n["layout"] else given, (directions, batch, hidden))

    states = [initial(initial_h), initial(initial_c)] if kind.name == "lstm" else [initial(initial_h)]
    names = n["activations"] or kind.activations * directions
    functions = list(_activations(n, names))
    outputs, lasts = [], []
    for side, back in enumerate(backwards):
        own_w, own_r, biases, *state = (pick(each, 0, side) for each in (w, r, bias, *states))
        w_bias, r_bias = pick(biases, 0, 0), pick(biases, 0, 1)
        own = slice(side * len(kind.activations), (side + 1) * len(kind.activations))
        if not lengths and not peepholes and _suits_kernel(n, x, w, r, names[own]):
            *last, y = recur(kind.name, x, [own_w, own_r, w_bias, r_bias], state, back)
        else:
            holes = pick(reshape(peepholes, (directions, 3 * hidden)), 0, side) if peepholes else None
            cell = getattr(_Cell(n, own_r, r_bias, holes, functions[own]), kind.name)
            projected = matmul(x, transposed(own_w)) + w_bias
            *last, y = _sequence(cell, _reversed(projected, lengths) if back else projected, state, lengths)
            if back:
                y = _reversed(y, lengths)
            if lengths:  # an empty sequence ends in zeros and not in its first state, as in ONNX Runtime
                last = [where(along(lengths, 0, 2) > 0, each, 0) for each in last]
        outputs.append(unsqueeze(y, 1))
        lasts.append([unsqueeze(each, 0) for each in last])
    y = concat(outputs, 1)
    final = [concat(parts, 0) for parts in zip(*lasts, strict=True)]
    if n["layout"]:
        return permute(y, (2, 0, 1, 3)), *(move_axis(each, 0, 1) for each in final)
    return y, *final
