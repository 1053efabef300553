"""Says in the graph which layout each kernel needs of its operands, and the caller of the results.

Planning then writes a tensor in that layout where it can, and copies it where it cannot.
"""

from dataclasses import replace
from typing import Any

from kernelgen.ir import algebra
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Dense, MatrixOperand, OwnKernel, ReadSize, cache_of
from kernelgen.ir.products import CHANNELS_LAST, Coding, Conv, MatMul, Recurrence, TiedRows
from kernelgen.ir.rewriting import Rule, rewrite, with_results
from kernelgen.ir.tensors import Tensor, mapped
from kernelgen.ir.views import inverse, permute, reshape_unchecked, transposed
from kernelgen.passes.options import PassOptions


def require_layouts(graph: Graph, options: PassOptions) -> Graph:
    rules: dict[type[Tensor], Rule] = {MatMul: _matmul, Conv: _convolution, TiedRows: _tied_rows}
    graph = rewrite(graph, rules | dict.fromkeys((Recurrence, OwnKernel, ReadSize), _all_dense))
    return with_results(graph, _output)


def _dense(x: Tensor) -> Tensor:
    return x if isinstance(x, Dense) else x.builder.add(Dense(x, shape=x.shape, dtype=x.dtype))


def _matrices(x: Tensor) -> Tensor:
    return x.builder.add(MatrixOperand(x, shape=x.shape, dtype=x.dtype))


def _with_dense_tensors(value: Any) -> Any:
    return mapped(value, lambda part: _dense(part) if isinstance(part, Tensor) else part)


def _all_dense(x: Tensor) -> Tensor:
    return x.builder.add(replace(x, **{name: _with_dense_tensors(value) for name, value in x.fields().items()}))


def _weights(x: Tensor, coding: Coding) -> Tensor:
    """Codes with scales must lie along k."""
    return transposed(_dense(transposed(x))) if coding.group else _matrices(x)


def _matmul(x: MatMul) -> Tensor:
    """The kernel has at most one axis of entries. With one matrix of weights, all rows of src are one matrix too."""
    k, n = x.src.shape[-1], x.shape[-1]
    batch = () if x.weights.rank == 2 else (algebra.product(x.shape[:-2]),)
    m = x.shape[-2] if batch else algebra.product(x.shape[:-1])
    coding = _with_dense_tensors(x.coding)
    src = _matrices(reshape_unchecked(x.src, (*batch, m, k)))
    weights = _weights(reshape_unchecked(x.weights, (*batch, *x.weights.shape[-2:])), coding)
    flat = x.builder.add(replace(x, src=src, weights=weights, coding=coding, shape=(*batch, m, n)))
    return reshape_unchecked(flat, x.shape)


def _convolution(x: Conv) -> Tensor:
    coding = _with_dense_tensors(x.coding)
    image = permute(_dense(permute(x.src, CHANNELS_LAST)), inverse(CHANNELS_LAST))
    return x.builder.add(replace(x, src=image, weights=_dense(x.weights), coding=coding))


def _tied_rows(x: TiedRows) -> Tensor:
    coding = _with_dense_tensors(x.coding)
    return x.builder.add(replace(x, index=_dense(x.index), weights=_weights(x.weights, coding), coding=coding))


def _output(x: Tensor) -> Tensor:
    """A cache has a layout of its own, with room to grow."""
    return x if cache_of(x) else _dense(x)
