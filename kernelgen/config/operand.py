"""An array that an op reads or writes, with its storage order and its quantisation."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from kernelgen.config.base import MAX_SIZE, TYPE_ALIASES, WHOLE, AnyType, Flag, Model, refuse, spelled
from kernelgen.config.signature import Argument, Role
from kernelgen.hardware.dtypes import DTYPES

Shape = tuple[int | str, ...]

_Granularity = Literal["tensor", "row", "channel", "group"]
_ScaleType = Literal["f32", "f16", "bf16"]
Granularity = Annotated[_Granularity, spelled(_Granularity)]
ScaleType = Annotated[_ScaleType, spelled(_ScaleType, TYPE_ALIASES)]
BlockSize = Annotated[int, Field(ge=16, le=MAX_SIZE, multiple_of=16), WHOLE]


class Operand(Model):
    """An array and how to read it: real = scale × (stored − zero_point). A type's name alone stands for `{dtype}`."""

    dtype: AnyType = "f32"
    """The element type. The 4-bit types are passed as uint8, two codes a byte along the stored last axis."""
    transposed: Flag = False
    """The array's last two axes are swapped. Scales and zero points keep their shapes."""
    strided: Flag = False
    """Every stride but the last is read from the array at each call, so views are used in place."""
    scale: Granularity | None = None
    """Adds the argument `<operand>_scale`, with one value for each of these."""
    zero_point: Granularity | None = None
    """Integer types only. Adds the s32 argument `<operand>_zero_point`, with one value for each of these."""
    group: BlockSize | None = None
    """Weights only. The rows of k that share a `group` scale or zero point; the last group may be short."""
    scale_dtype: ScaleType = "f32"
    """Weights only. The type of `weights_scale`."""
    const: Flag = False
    """Weights only. They, their scales and their zero points are repacked once, by `bind`."""
    quantize: BlockSize | None = None
    """A float src with integer weights only. Quantise src to s8 per row and per this many k, and multiply integers."""

    def _check(self) -> None:
        if self.zero_point and not DTYPES[self.dtype].is_integer:
            refuse(("zero_point",), f"only integer types have a zero point, and this operand is {self.dtype}")
        if self.scale_dtype != "f32" and not self.scale:
            refuse(("scale_dtype",), "there is no scale for it to describe; set scale too")

    def restrict(self, name: str, *fields: str, scale: tuple[str, ...], zero_point: tuple[str, ...]) -> None:
        """Refuses all but these optional fields and granularities on the operand called `name`."""
        if others := list(self.model_dump(exclude_defaults=True, exclude={"dtype", "scale", "zero_point", *fields})):
            refuse((name, others[0]), f"this op's {name} cannot have {others[0]}")
        for part, kind, allowed in (("scale", self.scale, scale), ("zero_point", self.zero_point, zero_point)):
            if kind and kind not in allowed:
                options = f"it may be {' or '.join(allowed)}" if allowed else "it can have none"
                refuse((name, part), f"this op's {name} cannot have a {kind} {part}; {options}")

    def stored(self, shape: Shape) -> Shape:
        """The shape of the array that holds values of this logical shape."""
        if self.transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        if DTYPES[self.dtype].bits == 4:
            shape = (*shape[:-1], (int(shape[-1]) + 1) // 2)
        return shape

    def argument(self, name: str, role: Role, shape: Shape, may_alias: tuple[str, ...] = ()) -> Argument:
        dtype = "u8" if DTYPES[self.dtype].bits == 4 else self.dtype
        return Argument(name, role, dtype, self.stored(shape), self.strided, may_alias=may_alias)

    def quantisation(self, name: str, shapes: Mapping[str, Shape]) -> list[Argument]:
        """The scale and zero point arguments, given each granularity's shape."""
        role: Role = "const" if self.const else "input"
        parts = (("scale", self.scale, self.scale_dtype), ("zero_point", self.zero_point, "s32"))
        return [Argument(f"{name}_{part}", role, dtype, shapes[kind]) for part, kind, dtype in parts if kind]


def check_dst(dst: Operand, *fields: str) -> None:
    dst.restrict("dst", *fields, scale=("tensor",), zero_point=("tensor", "channel"))
    if DTYPES[dst.dtype].bits < 8:
        refuse(("dst", "dtype"), f"dst needs a type of 8 bits or more, not {dst.dtype}")


def from_type_name(value: object) -> object:
    return {"dtype": value} if isinstance(value, str) else value


OperandField = Annotated[Operand, BeforeValidator(from_type_name, json_schema_input_type=Operand | AnyType)]
