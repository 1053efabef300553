"""Stores the float weights of linear layers in the type that the config's `compress` asks for."""

from dataclasses import replace

from kernelgen.config.graph import Compression
from kernelgen.graph.halves import converted
from kernelgen.graph.rounding import rounded
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.ir import algebra
from kernelgen.ir.graphs import Graph
from kernelgen.ir.products import PLAIN, PRODUCT_TYPES, Coding, MatMul, TiedRows
from kernelgen.ir.rewriting import rewrite
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import transposed
from kernelgen.passes.options import PassOptions

SMALLEST = 32  # of either side. A smaller matrix is rather a table, such as rotary frequencies, than a layer
SPAN = 64  # of the activations that share a scale, if the weights have no groups


def compress_layers(graph: Graph, options: PassOptions) -> Graph:
    how = options.compress
    if how is None:
        return graph

    def layer(x: MatMul) -> Tensor | None:
        if not x.is_layer:
            return None
        weights, coding, remark = _compressed(x.weights, x.coding, how)
        if remark:
            x.builder.remarks.append((x.node, "compress", remark))
        return x.builder.add(replace(x, weights=weights, coding=coding))

    def tied_rows(x: TiedRows) -> Tensor:
        """Equal tensors are made once, so it goes on sharing its layer's weights."""
        weights, coding, _ = _compressed(x.weights, x.coding, how)
        return x.builder.add(replace(x, weights=weights, coding=coding))

    return rewrite(graph, {MatMul: layer, TiedRows: tied_rows})


def _compressed(weights: Tensor, coding: Coding, how: Compression) -> tuple[Tensor, Coding, str]:
    """The new weights and their coding, with a remark if they are not as asked."""
    if weights.rank != 2 or weights.dtype not in PRODUCT_TYPES:
        return weights, coding, "left as it is: it is quantised already, or has no one matrix of floats"
    k, n = weights.shape
    assert isinstance(k, int) and isinstance(n, int)  # the weights are constant
    if min(k, n) < SMALLEST:
        return weights, coding, f"left as it is: {k} by {n} is too small for a layer"
    if how.dtype in PRODUCT_TYPES:
        return converted(weights, how.dtype), PLAIN, ""
    dtype, group, remark = DTYPES[how.dtype], how.group_size, ""
    if dtype.bits == 4 and how.mixed and (reason := _needs_8_bits(k, n)):
        dtype, group, remark = DTYPES["s8"], None, f"kept at 8 bits: {reason}"
    span = (group or SPAN) if how.quantize == "auto" else how.quantize
    group = group or algebra.round_up(k, span or 16)
    codes, tables = rounded(transposed(weights).to("f32"), dtype, group)
    coding = Coding(
        weights_zero_point=tables.get("zero_point"),
        weights_scale=tables["scale"],
        code_type=dtype.name,
        group=group,
        quantize=span if dtype.is_integer else None,
    )
    return transposed(codes), coding, remark


def _needs_8_bits(k: int, n: int) -> str | None:
    if n >= 16 * k:
        return "its errors go straight into the choice among its many outputs"
    if 2 * n <= k:
        return "it narrows its input, so each of its errors counts for more"
    return None
