"""(slice × number) · y becomes (slice · y) × number.

Queries and keys are such slices after a joint projection. No epilogue can scale them, so it would take a step.
A KV cache counts as one too, since all of it would be scaled again for each token.
"""

from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Concat, Input, Slice
from kernelgen.ir.patterns import Mul
from kernelgen.ir.products import MatMul
from kernelgen.ir.rewriting import rewrite
from kernelgen.ir.tensors import Literal, Tensor, TensorView, in_order
from kernelgen.ir.views import reshape_unchecked, viewed
from kernelgen.passes.options import PassOptions

LARGEST_FACTOR = 256  # a larger one, or its reciprocal, may be what keeps the sums from overflowing or underflowing


def scale_after_products(graph: Graph, options: PassOptions) -> Graph:
    return rewrite(graph, {MatMul: _scaled_after})


def _scaled_after(x: MatMul) -> Tensor:
    if x.weights.constant:
        return x
    if scaled := _scaled_slice(x.src):
        return _scaled_after(x.with_factors(scaled[0], x.weights)) * scaled[1]
    if scaled := _scaled_slice(x.weights):
        return _scaled_after(x.with_factors(x.src, scaled[0])) * scaled[1]
    return x


def _scaled_slice(x: Tensor) -> tuple[Tensor, Tensor] | None:
    """The slice and the number, if the tensor is their product."""
    match x:
        case TensorView(source) if scaled := _scaled_slice(source):
            return viewed(x, scaled[0]), scaled[1]
        case Mul(unscaled, factor, dtype="f32") if _is_slice(unscaled) and _is_movable(factor.core):
            return unscaled, reshape_unchecked(factor.core, ())
    return None


def _is_slice(x: Tensor) -> bool:
    if isinstance(x, Concat):
        return isinstance(x.parts[0].base, Input)
    return isinstance(x, Slice) or (isinstance(x, TensorView) and _is_slice(x.source))


def _is_movable(factor: Tensor) -> bool:
    """True for a moderate number, and for a function of sizes such as 1 / sqrt(head size)."""
    if factor.number is not None:
        return bool(1 / LARGEST_FACTOR <= abs(factor.number) <= LARGEST_FACTOR)
    return factor.count == 1 and all(isinstance(x, Literal) for x in in_order([factor]) if not x.operands)
