"""Matrix products."""

import string
from collections import Counter
from typing import NamedTuple

from kernelgen.graph.operators.call import OPERATORS, Call, operator
from kernelgen.graph.operators.reductions import precise
from kernelgen.graph.primitives import iota, reduce, take
from kernelgen.graph.products import linear
from kernelgen.ir import algebra
from kernelgen.ir.errors import Refused
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import expand, expand_to, permute, reshape, squeeze, transposed, unsqueeze

OPERATORS["MatMul"] = lambda n, a, b: linear(a, b)


def transposed_if(flag: object, x: Tensor) -> Tensor:
    return transposed(x) if flag else x


def _times(x: Tensor, factor: float) -> Tensor:
    if x.is_float:
        return x * factor
    return x * int(factor) if factor % 1 == 0 else (x.to("f64") * factor).to(x.dtype)


@operator("Gemm")
def gemm(n: Call, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if b.rank != 2:
        raise Refused(f"{b!r} is not a matrix")
    # Opset 29 defines a vector's product as a vector. Before it, ONNX Runtime takes a vector as one row, which
    # PyTorch's export of a linear layer after a squeeze relies on.
    if a.rank == 1 and n.opset < 29:
        a = unsqueeze(a, 0)
    y = _times(linear(transposed_if(n["transA"] and a.rank > 1, a), transposed_if(n["transB"], b)), n.get("alpha", 1))
    return y + expand_to(_times(c, n.get("beta", 1)), y.shape) if c and n.get("beta", 1) else y


class _Labelled(NamedTuple):
    tensor: Tensor
    labels: str

    def diagonal(self) -> "_Labelled":
        x = self.tensor
        once = "".join(dict.fromkeys(self.labels))
        if once == self.labels:
            return self
        shape = tuple(x.shape[self.labels.index(label)] for label in once)
        for label, size in zip(self.labels, x.shape, strict=True):
            x.builder.require_equal(size, shape[once.index(label)], f"the axes of the label {label} differ")
        places = [iota(x.builder, shape[axis], axis, len(once)) for axis in map(once.index, self.labels)]
        return _Labelled(take(x, places, shape), once)

    def keeping(self, labels: str) -> "_Labelled":
        gone = [axis for axis, label in enumerate(self.labels) if label not in labels]
        left = "".join(label for label in self.labels if label in labels)
        return _Labelled(squeeze(reduce("add", self.tensor, gone), *gone), left)

    def ordered(self, labels: str) -> Tensor:
        return permute(self.tensor, map(self.labels.index, labels))


def _contract(a: _Labelled, b: _Labelled, later: str) -> _Labelled:
    """Multiplies two operands, and sums over the labels that are not among the `later` ones."""
    a, b = a.keeping(later + b.labels), b.keeping(later + a.labels)
    batch = "".join(x for x in a.labels if x in b.labels and x in later)
    inner = "".join(x for x in a.labels if x in b.labels and x not in later)
    rows, columns = ("".join(x for x in own.labels if x not in batch + inner) for own in (a, b))
    left, right = a.ordered(batch + rows + inner), b.ordered(batch + inner + columns)
    outer, down, across = len(batch), len(batch + rows), len(batch + inner)
    shared = tuple(map(left.builder.broadcast, left.shape[down:], right.shape[outer:across]))
    m, n, k = left.shape[outer:down], right.shape[across:], algebra.product(shared)
    left = reshape(expand(left, left.shape[:down] + shared), (*left.shape[:outer], algebra.product(m), k))
    right = reshape(expand(right, right.shape[:outer] + shared + n), (*right.shape[:outer], k, algebra.product(n)))
    y = linear(left, right) if inner else left * right
    return _Labelled(reshape(y, y.shape[:outer] + m + n), batch + rows + columns)


@operator("Einsum")
def _einsum(n: Call, *inputs: Tensor) -> Tensor:
    left, arrow, right = "".join(n["equation"].split()).partition("->")
    if not set(left + right) <= set(string.ascii_letters + ".,"):
        raise Refused("its equation has characters that are no labels")
    dots = "0123456789!@#$%^"[: max(x.rank for x in inputs)]  # labels for the axes that an ellipsis stands for
    operands = []
    for x, labels in zip(inputs, left.split(","), strict=True):
        labels = labels.replace("...", dots[len(dots) - (x.rank - len(labels) + 3) :])
        if len(labels) != x.rank:
            raise Refused(f"its equation does not fit {x!r}")
        operands.append(_Labelled(x, labels).diagonal())
    used = "".join(dot for dot in dots if any(dot in x.labels for x in operands))
    once = "".join(sorted(label for label, count in Counter(left).items() if count == 1 and label.isalpha()))
    result = right.replace("...", used) if arrow else used + once
    if len(operands) != 2 or not set(operands[0].labels) ^ set(operands[1].labels) <= set(result):
        operands = [_Labelled(precise(x), labels) for x, labels in operands]  # partial sums could overflow a half
    total = operands[0]
    for done, operand in enumerate(operands[1:], 2):
        total = _contract(total, operand, result + "".join(x.labels for x in operands[done:]))
    return total.keeping(result).ordered(result).to(inputs[0].dtype)
