"""Element types, as the configs name them and as kernels compute with them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from kernelgen_client.contract import rounding


@dataclass(frozen=True, eq=False)
class DType:
    """Each type exists once, so types compare by identity."""

    name: str
    bits: int
    kind: Literal["float", "signed", "unsigned", "bool", "pointer"]

    @cached_property
    def bytes(self) -> int:
        return self.bits // 8

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def low(self) -> int:
        return -(1 << self.bits - 1) if self.kind == "signed" else 0

    @property
    def high(self) -> int:
        return self.low + (1 << self.bits) - 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        """A copy of a type is the type itself, which this module has under this name."""
        return self.name.upper()


F64, F32, F16, BF16, F8_E4M3, F8_E5M2, NF4, F4_E2M1 = _FLOATS = [
    DType(name, bits, "float")
    for name, bits in {
        "f64": 64, "f32": 32, "f16": 16, "bf16": 16, "f8_e4m3": 8, "f8_e5m2": 8, "nf4": 4, "f4_e2m1": 4,
    }.items()
]  # fmt: skip
S64, S32, S16, S8, S4 = _SIGNED = [DType(f"s{bits}", bits, "signed") for bits in (64, 32, 16, 8, 4)]
U64, U32, U16, U8, U4 = _UNSIGNED = [DType(f"u{bits}", bits, "unsigned") for bits in (64, 32, 16, 8, 4)]
BOOL = DType("bool", 1, "bool")
POINTER = DType("pointer", 64, "pointer")

DTYPES = {dtype.name: dtype for dtype in (*_FLOATS, *_SIGNED, *_UNSIGNED)}

CODE_VALUES = {DTYPES[name]: values for name, values in rounding.CODE_VALUES.items()}


def unsigned(bits: int) -> DType:
    return DTYPES[f"u{bits}"]


def signed(bits: int) -> DType:
    return DTYPES[f"s{bits}"]
