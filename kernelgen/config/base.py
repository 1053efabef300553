"""What all configs share: spellings, limits, refusals and the canonical form."""

import ast
import difflib
import inspect
import itertools
import math
import numbers
import reprlib
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Literal, NoReturn, Self, get_args

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    Strict,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, InitErrorDetails, PydanticCustomError

from kernelgen.config.signature import Argument, Signature
from kernelgen.hardware.dtypes import DTYPES

MAX_SIZE = 2**31 - 1
MAX_ARRAY_BYTES = 2**48  # leaves room for any padding and widening within a 64-bit byte count
F32_MAX = float(np.finfo(np.float32).max)

Loc = tuple[str | int, ...]


def _fault(loc: Loc, reason: str, kind: str) -> InitErrorDetails:
    return {"loc": loc, "input": None, "type": PydanticCustomError(kind, "{reason}", {"reason": reason})}


def refuse(loc: Loc, reason: str, kind: str = "unsupported") -> NoReturn:
    """Fail validation at `loc`, which is relative to the value being validated."""
    raise ValidationError.from_exception_data("config", [_fault(loc, reason, kind)])


def quoted(value: object) -> str:
    """Shortens a user's value for a message, in printable ASCII."""
    return reprlib.repr(value).encode("ascii", "backslashreplace").decode()


def suggestion(word: object, valid: list[str], aliases: Mapping[str, str] | None = None) -> str:
    by_spelling = {name.lower(): name for name in valid}
    by_spelling |= {alias: name for alias, name in (aliases or {}).items() if name in valid}
    choices = f"valid: {', '.join(valid)}"
    if not isinstance(word, str):
        return choices
    nearest = difflib.get_close_matches(word[:64].lower(), by_spelling, n=1, cutoff=0.5)
    return f"did you mean {by_spelling[nearest[0]]!r}? ({choices})" if nearest else choices


def choose(value: object, names: Iterable[str], aliases: Mapping[str, str] | None = None, loc: Loc = ()) -> str:
    """The name that `value` spells, in any letter case."""
    by_spelling = {name.lower(): name for name in names}
    word = value.lower() if isinstance(value, str) else ""
    if name := by_spelling.get((aliases or {}).get(word, word)):
        return name
    advice = suggestion(value, list(by_spelling.values()), aliases)
    refuse(loc, f"{quoted(value)} is not valid here; {advice}", "unknown_value")


def spelled(literal: Any, aliases: Mapping[str, str] | None = None) -> BeforeValidator:
    """Lets a `Literal` take any letter case, and these aliases."""
    return BeforeValidator(lambda value: choose(value, get_args(literal), aliases))


def _whole(value: object) -> int:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    refuse((), f"expected a whole number, got {quoted(value)}", "int_type")


def _single_precision(value: object) -> float:
    """Rounds to the shortest decimal for the nearest f32, since that is all a kernel sees of a number."""
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        refuse((), f"expected a number, got {quoted(value)}", "float_type")
    magnitude = abs(value if isinstance(value, int) else float(value))  # a huge int has no float
    if not magnitude < F32_MAX * (1 + 2**-25):
        refuse((), "must be finite and within the range of f32, which ends at 3.4028235e38", "finite_number")
    return float(str(np.float32(value))) + 0.0  # adding zero drops the sign of -0.0


WHOLE = BeforeValidator(_whole)
Dimension = Annotated[int, Field(ge=0, le=MAX_SIZE), WHOLE]
Count = Annotated[int, Field(ge=1, le=MAX_SIZE), WHOLE]
Number = Annotated[float, BeforeValidator(_single_precision)]
Flag = Annotated[bool, Strict()]

TYPE_ALIASES = {
    "float32": "f32", "float16": "f16", "bfloat16": "bf16",
    "float8_e4m3fn": "f8_e4m3", "float8_e5m2": "f8_e5m2", "float4_e2m1fn": "f4_e2m1",
    "int32": "s32", "int8": "s8", "uint8": "u8", "int4": "s4", "uint4": "u4",
}  # fmt: skip
_ByteType = Literal["f32", "f16", "bf16", "f8_e4m3", "f8_e5m2", "s32", "s8", "u8"]
_AnyType = Literal[_ByteType, "u4", "s4", "nf4", "f4_e2m1"]
_BiasType = Literal["f32", "bf16", "f16", "s32"]
ByteType = Annotated[_ByteType, spelled(_ByteType, TYPE_ALIASES)]
AnyType = Annotated[_AnyType, spelled(_AnyType, TYPE_ALIASES)]
BiasType = Annotated[_BiasType, spelled(_BiasType, TYPE_ALIASES)]


def dim(size: int | None, name: str) -> int | str:
    """An entry of an argument's shape: the size, or its name if it is left to the call."""
    return name if size is None else size


@cache
def _statements(cls: type) -> list[ast.AST]:
    [definition] = ast.parse(inspect.getsource(cls)).body
    return list(ast.iter_child_nodes(definition))


def _field_docstring(cls: type, name: str) -> str | None:
    """The text that follows the field, in the nearest class that declares it."""
    owner = next(base for base in cls.__mro__ if name in inspect.get_annotations(base))
    for statements in itertools.pairwise(_statements(owner)):
        match statements:
            case ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(str(text))) if field == name:
                return inspect.cleandoc(text)
    return None


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """Describes each field by its docstring. Pydantic's option for that would parse the source at every import."""
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema)["properties"]
        for name, field in cls.model_fields.items():
            if (field.alias or name) in properties and (text := _field_docstring(cls, name)):
                properties[field.alias or name].setdefault("description", text)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _read(cls, data: object) -> dict[str, Any]:
        if not isinstance(data, Mapping):
            refuse((), f"expected an object, got {quoted(data)}", "dict_type")
        valid = [field.alias or name for name, field in cls.model_fields.items() if not field.exclude]
        if unknown := [name for name in data if name not in valid][:8]:
            faults = [
                _fault((quoted(name).strip("'"),), f"unknown field; {suggestion(name, valid)}", "extra_forbidden")
                for name in unknown
            ]
            raise ValidationError.from_exception_data("config", faults)
        return cls._complete(dict(data))

    @classmethod
    def _complete(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Fills in the defaults that depend on other fields."""
        return data

    def _check(self) -> None:
        """Refuses what no single field shows to be wrong."""

    @model_validator(mode="after")
    def _checked(self) -> Self:
        self._check()
        return self


class OpConfig(Model):
    def _arguments(self) -> tuple[Argument, ...]:
        return ()

    def signature(self) -> Signature:
        return Signature(self._arguments())

    @property
    def free_sizes(self) -> tuple[str, ...]:
        """The runtime sizes that a caller chooses."""
        return ()

    def canonical(self) -> dict[str, Any]:
        """The JSON that all configs of this meaning share: normal spellings, and no field at a fixed default."""
        fields = self.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        return {"op": fields.pop("op")} | fields

    @model_validator(mode="after")
    def _check_bytes(self) -> Self:
        for argument in self.signature().arguments:
            elements = math.prod(max(size, 1) for size in argument.shape if isinstance(size, int))
            if elements * DTYPES[argument.dtype].bytes > MAX_ARRAY_BYTES:
                refuse((), f"{argument.name} of shape {argument.shape} exceeds the limit of 2**48 bytes", "too_large")
        return self
