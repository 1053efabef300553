"""Recognises a dequantised tensor: (bytes − zero point) × scale, of which either step may be left out."""

from typing import NamedTuple

from kernelgen.graph.primitives import full
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.ir.patterns import Cast, Mul, Sub
from kernelgen.ir.tensors import Tensor, TensorView
from kernelgen.ir.views import reshape_unchecked, viewed

BYTES = ("u8", "s8")


class Dequantised(NamedTuple):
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


def dequantised(x: Tensor) -> Dequantised | None:
    if x.dtype not in ("f32", "s32"):
        return None
    match x:
        case TensorView(source) if inner := dequantised(source):
            return Dequantised(*(viewed(x, part) for part in inner))
        case Mul(Sub() | Cast() as centred, scale) if inner := dequantised(centred):
            return inner._replace(scale=scale)
        case Sub(Cast(codes), zero) if codes.dtype in BYTES and _holds_codes(zero, codes.dtype):
            return Dequantised(codes, zero, full(x.builder, x.shape, 1, x.dtype))
        case Cast(codes) if codes.dtype in BYTES:
            return Dequantised(codes, full(x.builder, x.shape, 0, x.dtype), full(x.builder, x.shape, 1, x.dtype))
    return None


def _holds_codes(x: Tensor, dtype: str) -> bool:
    """Whether each element is provably a value of that type of byte."""
    match x.base:
        case Tensor(value=value) if value is not None and value.dtype.kind in "if":
            return bool(((value % 1 == 0) & (value >= DTYPES[dtype].low) & (value <= DTYPES[dtype].high)).all())
        case Cast(codes):
            return codes.dtype == dtype
    return False
