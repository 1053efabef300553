"""Makes matrix products and recurrent layers."""

from collections.abc import Sequence

from kernelgen.graph.halves import as_factor, unrounded
from kernelgen.graph.primitives import concat, full, reduce
from kernelgen.ir.errors import Refused
from kernelgen.ir.products import PLAIN, PRODUCT_TYPES, MatMul, Recurrence
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import broadcast_shape, expand, narrow, pick, reshape_unchecked, resized, squeeze, unsqueeze

_GATES = {"vanilla": (0,), "lstm": (0, 2, 3, 1), "gru": (1, 0, 2)}  # ONNX's number for each of the kernel's


def matmul(a: Tensor, b: Tensor, *, is_layer: bool = False) -> Tensor:
    """As NumPy's `matmul`."""
    if not a.rank or not b.rank or a.dtype != b.dtype:
        raise Refused(f"{a!r} and {b!r} are not matrices of one type")
    if a.dtype != "f16":
        return _multiply(a, b, is_layer)
    is_stored = not b.constant and not unrounded(b)  # such as a cache, which is then read as it lies
    return _multiply(as_factor(a), b if is_stored else as_factor(b), is_layer).to(a.dtype)


def linear(a: Tensor, b: Tensor) -> Tensor:
    """A `matmul` that the model itself has. With constant weights it is a layer, which may be compressed."""
    return matmul(a, b, is_layer=b.constant and not a.constant)


def _multiply(a: Tensor, b: Tensor, is_layer: bool) -> Tensor:
    """`b` has the type of `a`, or is f16 where that is f32."""
    if a.rank == 1:
        return squeeze(_multiply(unsqueeze(a, 0), b, is_layer), -2 if b.rank > 1 else -1)
    if b.rank == 1:
        return squeeze(_multiply(a, unsqueeze(b, 1), is_layer), -1)
    builder = a.builder
    builder.require_equal(a.shape[-1], b.shape[-2], "the inner sizes of a matrix product differ")
    k = b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1]
    m, n = a.shape[-2], b.shape[-1]
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]], a)
    shape = (*batch, m, n)
    if k == 0 or 0 in shape:
        return full(builder, shape, 0, a.dtype)
    a = expand(resized(a, (*a.shape[:-1], k)), (*batch, m, k))
    b = resized(b, (*b.shape[:-2], k, n))
    is_shared = set(b.shape[:-2]) <= {1} and (b.constant or b.rank == 2)
    b = reshape_unchecked(b, (k, n)) if is_shared else expand(b, (*batch, k, n))
    may_be_bytes = a.dtype == "s32" and (a.value is None or b.value is None)  # the pass `multiply_bytes` will tell
    if a.dtype in PRODUCT_TYPES or may_be_bytes:
        return builder.add(MatMul(a, b, PLAIN, is_layer, shape=shape, dtype=a.dtype))
    return as_reduction(a, b)


def as_reduction(a: Tensor, b: Tensor) -> Tensor:
    """A matrix product of a type that has no kernel."""
    return squeeze(reduce("add", unsqueeze(a, -1) * unsqueeze(b, -3), [-2]), -2)


def recur(cell: str, x: Tensor, parameters: Sequence[Tensor], states: Sequence[Tensor], reverse: bool) -> list[Tensor]:
    """The last states, and then all outputs. `parameters` are ONNX's W, R and their two biases, for one direction."""
    steps, batch, _ = x.shape
    hidden, width = states[0].shape[1], parameters[0].shape[1]
    x.builder.require_equal(x.shape[2], width, "the input's size does not fit the weights")
    x = resized(x, (steps, batch, width))
    reordered = [concat([narrow(each, 0, gate * hidden, hidden) for gate in _GATES[cell]], 0) for each in parameters]
    shape = (steps + len(states), batch, hidden)
    y = x.builder.add(Recurrence(cell, reverse, x, tuple(reordered), tuple(states), shape=shape, dtype=x.dtype))
    return [*(pick(y, 0, steps + i) for i in range(len(states))), narrow(y, 0, 0, steps)]
