"""Tensors that are bytes less a zero point, times a scale, however a model spells that. Products read the bytes."""

from typing import NamedTuple

from kernelgen.graph.tensors import VIEWS, Tensor
from kernelgen.graph.views import expand, permute, reshape_unchecked, strided
from kernelgen.hardware.dtypes import DTYPES

BYTES = ("u8", "s8")


class Coded(NamedTuple):
    """All three have one shape. The zero point and the scale have the tensor's type, and are mostly broadcasts."""

    codes: Tensor
    zero: Tensor
    scale: Tensor

    @property
    def is_uniform(self) -> bool:
        return self.zero.core.count == 1 and self.scale.core.count == 1

    @property
    def reach(self) -> int:
        """The largest magnitude that a code less its zero point can have."""
        dtype, zero = DTYPES[self.codes.dtype], self.zero.number
        return int(dtype.high - dtype.low if zero is None else max(dtype.high - zero, zero - dtype.low))

    def varies_only_along(self, axis: int) -> bool:
        return all(x.core.count == x.core.shape[axis] for x in (self.zero, self.scale))

    def with_codes(self, codes: Tensor) -> Tensor:
        """Other codes, decoded as these uniform ones are."""
        zero, scale = (reshape_unchecked(x.core, ()) for x in (self.zero, self.scale))
        return (codes.to(zero.dtype) - zero) * scale


def _map(x: Tensor, function: str) -> tuple[Tensor, ...]:
    return x.operands if x.op == "map" and x.data[0] == function else ()


def viewed(view: Tensor, x: Tensor) -> Tensor:
    """The same view of another tensor."""
    if view.op == "slice":
        return strided(x, view.data[0], view.data[1], view.shape)
    if view.op == "permute":
        return permute(x, view.data)
    return expand(x, view.shape) if view.op == "expand" else reshape_unchecked(x, view.shape)


def _is_code(x: Tensor, dtype: str) -> bool:
    if x.number is not None:
        return bool(x.number % 1 == 0 and DTYPES[dtype].low <= x.number <= DTYPES[dtype].high)
    base = x.base
    if base.value is not None and base.value.dtype.kind in "if":
        return bool(
            ((base.value % 1 == 0) & (base.value >= DTYPES[dtype].low) & (base.value <= DTYPES[dtype].high)).all()
        )
    return any(operand.dtype == dtype for operand in _map(base, "cast"))


def coded(x: Tensor) -> Coded | None:
    if x.op in VIEWS:
        inner = coded(x.operands[0])
        return inner and Coded(*(viewed(x, part) for part in inner))
    if x.dtype not in ("f32", "s32"):
        return None
    zero, scale = (expand(x.graph.scalar(number, x.dtype), x.shape) for number in (0, 1))
    x, scale = _map(x, "mul") or (x, scale)
    x, zero = _map(x, "sub") or (x, zero)
    codes = next((operand for operand in _map(x, "cast") if operand.dtype in BYTES), None)
    return Coded(codes, zero, scale) if codes and _is_code(zero, codes.dtype) else None
