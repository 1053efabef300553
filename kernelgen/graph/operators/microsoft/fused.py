"""Norms, activations and products that ONNX Runtime's optimiser has fused with their neighbours."""

import dataclasses
from typing import Any

from kernelgen.graph.operators import linear as products
from kernelgen.graph.operators.activations import ACTIVATIONS, Activation, gelu
from kernelgen.graph.operators.call import OPERATORS, Call
from kernelgen.graph.operators.images import biased, convolution
from kernelgen.graph.operators.indexing import gather
from kernelgen.graph.operators.reductions import layer_norm, precise, rms_norm, squared_distances
from kernelgen.graph.primitives import full, iota, reduce
from kernelgen.graph.products import linear
from kernelgen.graph.values import require_within
from kernelgen.ir.errors import Refused
from kernelgen.ir.nodes import Dense
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import expand_to, move_axis, squeeze, transposed

_ACTIVATIONS = {"": Activation(lambda x: x)} | {name: each for name, each in ACTIVATIONS.items() if name != "Affine"}


def with_defaults(n: Call, **defaults: Any) -> Call:
    return dataclasses.replace(n, attributes=defaults | n.attributes)


def as_standard(n: Call, op: str, *inputs: Tensor | None, **defaults: Any) -> Any:
    """Translates one of ONNX's operators with this node's attributes."""
    node = n.node.model_copy(update={"op": op})
    opsets = {"": n.get("opset", 13)}
    results = OPERATORS[op](dataclasses.replace(with_defaults(n, **defaults), node=node, opsets=opsets), *inputs)
    if results is NotImplemented:
        raise Refused("it is not supported for these types and attributes")
    return results


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x + expand_to(other, x.shape) if other else x


def skip_layer_norm(
    n: Call, x: Tensor, skip: Tensor, scale: Tensor, shift: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, ...]:
    total = _plus(x, bias) + skip
    return *layer_norm(with_defaults(n, epsilon=1e-12), total, scale, shift), total


def skip_rms_norm(n: Call, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
    """No mean is subtracted, so the one that it gives is 0."""
    total = _plus(x, bias) + skip
    y, factor = rms_norm(with_defaults(n, epsilon=1e-12), total, scale)
    return y, full(n.builder, factor.shape, 0, factor.dtype), factor, total


def _rows(table: Tensor, ids: Tensor, what: str) -> Tensor:
    require_within(ids, 0, table.shape[0] - 1, what)
    return precise(gather(table, 0, ids))


def embed_layer_norm(
    n: Call,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None,
    position_ids: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`mask_index_type` only declares whether the second output exists."""
    total = _rows(words, ids, "the token")
    total = _plus(total, _rows(positions, position_ids or iota(n.builder, ids.shape[1]), "the position"))
    if segment_ids and segments:
        total = _plus(total, _rows(segments, segment_ids, "the segment"))
    elif segment_ids or segments:
        raise Refused("it takes both segment_ids and segment_embedding, or neither")
    ones = mask.eq(1).to("s32") if mask else full(n.builder, (ids.shape[0], 1), 0, "s32")
    lengths = squeeze(reduce("add", ones, [1]), 1)
    y = layer_norm(with_defaults(n, epsilon=1e-12), total, scale, shift)[0]
    return y.to(words.dtype), lengths, total.to(words.dtype)


def bias_gelu(n: Call, x: Tensor, bias: Tensor | None = None) -> Any:
    return gelu(_plus(x, bias))


def fast_gelu(n: Call, x: Tensor, bias: Tensor | None) -> Any:
    return gelu(_plus(x, bias), approximate=True)


def quick_gelu(n: Call, x: Tensor) -> Tensor:
    return x * (x * float(n.get("alpha", 1.702))).apply("logistic")


def _factor(n: Call, x: Tensor, side: str) -> Tensor:
    if n[f"transBatch{side}"]:
        if x.rank < 3:
            raise Refused(f"transBatch{side} needs three axes or more, and its input is {x!r}")
        x = move_axis(x, 0, -2)
    return products.transposed_if(n[f"trans{side}"] and x.rank > 1, x)


def matmul(n: Call, a: Tensor, b: Tensor) -> Tensor:
    if not a.is_float:
        raise Refused(f"it is not defined for {a.dtype}")
    return linear(_factor(n, a, "A"), _factor(n, b, "B")) * float(n.get("alpha", 1))


def gemm(n: Call, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
    function, names = n.choice("activation", _ACTIVATIONS, "")
    for name in names:
        if n[f"activation_{name}"] is None:
            raise Refused(f"its activation lacks activation_{name}")
    y: Tensor = function(products.gemm(n, a, b, c), *(n[f"activation_{name}"] for name in names))
    return y


def conv(n: Call, x: Tensor, weights: Tensor, bias: Tensor | None, added: Tensor | None) -> Tensor:
    function, names = n.choice("activation", _ACTIVATIONS, "")
    parameters = n.get("activation_params", ())
    if len(parameters) < len(names):
        raise Refused(f"its activation needs {len(names)} activation_params")
    y: Tensor = function(_plus(biased(convolution(n, x, weights), bias), added), *parameters[: len(names)])
    return y


def distances(n: Call, a: Tensor, b: Tensor) -> Tensor:
    points = transposed(b)
    squares = squared_distances(a, n.builder.add(Dense(points, shape=points.shape, dtype=points.dtype)))
    is_squared = n.choice("metric", {"sqeuclidean": True, "euclidean": False}, "sqeuclidean")
    return squares if is_squared else squares.apply("sqrt")
