"""RNN, GRU and LSTM. The usual cells run on the RNN kernel.

For the others, one product serves all steps' inputs, and a loop has each step's own product and cell.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kernelgen.graph.control import Turn, loop
from kernelgen.graph.operators.call import Call, operator
from kernelgen.graph.operators.elementwise import elu, leaky, softplus
from kernelgen.graph.operators.indexing import reversed_sequences
from kernelgen.graph.operators.shapes import split
from kernelgen.graph.primitives import clip, concat, full, where
from kernelgen.graph.products import matmul, recur
from kernelgen.graph.values import require_within
from kernelgen.ir.algebra import Size
from kernelgen.ir.errors import Refused
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import along, fixed, flip, move_axis, permute, pick, reshape, transposed, unsqueeze

Activation = Callable[[Tensor], Tensor]
# name: the function of x and its parameters, and their defaults
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (lambda x: x.apply("max", 0), ()),
    "tanh": (lambda x: x.apply("tanh"), ()),
    "sigmoid": (lambda x: x.apply("logistic"), ()),
    "affine": (lambda x, a, b: x * a + b, (1, 0)),
    "leakyrelu": (leaky, (0.01,)),
    "thresholdedrelu": (lambda x, a: where(x > a, x, 0), (1,)),
    "scaledtanh": (lambda x, a, b: (x * b).apply("tanh") * a, (1, 1)),
    "hardsigmoid": (lambda x, a, b: clip(x * a + b, 0, 1), (0.2, 0.5)),
    "elu": (elu, (1,)),
    "softsign": (lambda x: x / (abs(x) + 1), ()),
    "softplus": (softplus, ()),
}
_CELLS = {"RNN": (1, ("tanh",)), "GRU": (3, ("sigmoid", "tanh")), "LSTM": (4, ("sigmoid", "tanh", "tanh"))}  # gates


def _activations(n: Call, names: Sequence[str]) -> Iterator[Activation]:
    """Each takes from the node's lists as many parameters as it has."""
    lists = [iter(n[name] or ()) for name in ("activation_alpha", "activation_beta")]
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise Refused(f"there is no activation {name!a}")
        function, defaults = _ACTIVATIONS[name.lower()]
        yield _bound(function, [next(values, default) for values, default in zip(lists, defaults, strict=False)])


def _bound(function: Callable[..., Tensor], parameters: Sequence[float]) -> Activation:
    return lambda x: function(x, *parameters)


class _Cell:
    def __init__(
        self, n: Call, weights: Tensor, bias: Tensor, peepholes: Tensor | None, functions: Sequence[Activation]
    ) -> None:
        self.n, self.weights, self.bias, self.functions = n, transposed(weights), bias, functions
        self.peepholes: Sequence[Any] = self._gates(peepholes, 3) if peepholes else [None] * 3

    def _gates(self, x: Tensor, count: int) -> tuple[Tensor, ...]:
        return split(x, x.rank - 1, [self.weights.shape[0]] * count)

    def _activate(self, number: int, x: Tensor, peephole: Tensor | None = None, state: Tensor | None = None) -> Tensor:
        x = x + peephole * state if peephole else x
        return self.functions[number](x if self.n["clip"] is None else clip(x, -self.n["clip"], self.n["clip"]))

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self._activate(0, matmul(h, self.weights) + self.bias + x)]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        (xz, xr, xn), hidden = self._gates(x, 3), self.weights.shape[0]
        if self.n["linear_before_reset"]:
            hz, hr, hn = self._gates(matmul(h, self.weights) + self.bias, 3)
            hn = self._activate(0, xr + hr) * hn
        else:
            (first, last), (early, late) = (
                split(y, y.rank - 1, [2 * hidden, hidden]) for y in (self.weights, self.bias)
            )
            hz, hr = self._gates(matmul(h, first) + early, 2)
            hn = matmul(self._activate(0, xr + hr) * h, last) + late
        keep = self._activate(0, xz + hz)
        return [(1 - keep) * self._activate(1, xn + hn) + keep * h]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        (i, o, f, g), (pi, po, pf) = self._gates(matmul(h, self.weights) + self.bias + x, 4), self.peepholes
        i = self._activate(0, i, pi, c)
        c = (1 - i if self.n["input_forget"] else self._activate(0, f, pf, c)) * c + i * self._activate(1, g)
        return [self._activate(0, o, po, c) * self.functions[2](c), c]


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    return reversed_sequences(x, lengths, 0, 1) if lengths else flip(x, 0)


def _sequence(
    cell: Callable[..., list[Tensor]], x: Tensor, state: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    """The last state, and then all outputs."""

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


def _tuned_cell(n: Call, x: Tensor, w: Tensor, r: Tensor, names: Sequence[str]) -> str | None:
    """The RNN kernel's name for the node's cell, if it has that cell."""
    op = n.node.op
    plain = n["clip"] is None and not n["input_forget"] and (op != "GRU" or n["linear_before_reset"])
    usual = tuple(name.lower() for name in names) == _CELLS[op][1]
    fits = x.dtype == w.dtype == r.dtype == "f32" and min(fixed(w.shape + r.shape) or [0]) > 0
    return {"RNN": "vanilla", "GRU": "gru", "LSTM": "lstm"}[op] if plain and usual and fits else None


@operator("RNN", "GRU", "LSTM")
def _recurrent(n: Call, x: Tensor, w: Tensor, r: Tensor, *more: Tensor | None) -> tuple[Tensor, ...]:
    bias, lengths, *initial, peepholes = (*more, *[None] * 5)[:5]
    backwards = n.choice("direction", {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
    (gates, usual), hidden, count = _CELLS[n.node.op], r.shape[-1], len(backwards)
    x, lengths = move_axis(x, 0, 1) if n["layout"] else x, lengths and lengths.to("s64")
    (_, batch, _), rows = x.shape, gates * hidden
    if lengths:
        n.builder.require_equal(lengths.count, batch, "it needs a length for each sequence")
        require_within(lengths, 0, x.shape[0], "the sequence length")
    w, r = reshape(w, (count, rows, w.shape[-1])), reshape(r, (count, rows, hidden))
    bias = reshape(bias, (count, 2, rows)) if bias else full(n.builder, (count, 2, rows), 0, x.dtype)
    states = [
        reshape(move_axis(given, 0, 1) if n["layout"] else given, (count, batch, hidden))
        if given
        else full(n.builder, (count, batch, hidden), 0, x.dtype)
        for given in initial[: 1 + (gates == 4)]
    ]
    names, sides = n["activations"] or usual * count, []
    functions = list(_activations(n, names))
    for side, back in enumerate(backwards):
        own_w, own_r, biases, *state = (pick(each, 0, side) for each in (w, r, bias, *states))
        w_bias, r_bias, own = pick(biases, 0, 0), pick(biases, 0, 1), slice(side * len(usual), (side + 1) * len(usual))
        if not lengths and not peepholes and (tuned := _tuned_cell(n, x, w, r, names[own])):
            *last, y = recur(tuned, x, [own_w, own_r, w_bias, r_bias], state, back)
        else:
            holes = peepholes and pick(reshape(peepholes, (count, 3 * hidden)), 0, side)
            cell = getattr(_Cell(n, own_r, r_bias, holes, functions[own]), n.node.op.lower())
            projected = matmul(x, transposed(own_w)) + w_bias
            *last, y = _sequence(cell, _reversed(projected, lengths) if back else projected, state, lengths)
            y = _reversed(y, lengths) if back else y
            if lengths:  # an empty sequence ends in zeros and not in its first state, as in ONNX Runtime
                last = [where(along(lengths, 0, 2) > 0, each, 0) for each in last]
        sides.append([unsqueeze(y, 1), *(unsqueeze(each, 0) for each in last)])
    y, *last = (concat(parts, int(not number)) for number, parts in enumerate(zip(*sides, strict=True)))
    return (permute(y, (2, 0, 1, 3)), *(move_axis(each, 0, 1) for each in last)) if n["layout"] else (y, *last)
