"""The steps that follow an op's main computation, in f32, before the store."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, WrapValidator

from kernelgen.config.base import F32_MAX, WHOLE, ByteType, Flag, Model, Number, choose, quoted, refuse, spelled

MAX_POST_OPS = 36
IDENTIFIER = "[A-Za-z_][A-Za-z0-9_]{0,63}"

EltwiseName = Literal[
    "relu", "elu", "linear", "clip", "pow", "round", "tanh", "logistic", "exp", "log", "sqrt", "abs", "square",
    "soft_relu", "swish", "mish", "hardsigmoid", "hardswish", "gelu_erf", "gelu_tanh",
]  # fmt: skip
BinaryName = Literal["add", "sub", "mul", "div", "min", "max"]
ELTWISE_NAMES: tuple[str, ...] = get_args(EltwiseName)
BINARY_NAMES: tuple[str, ...] = get_args(BinaryName)
ALIASES = {"sigmoid": "logistic", "silu": "swish", "softplus": "soft_relu", "gelu": "gelu_erf"}

# The parameters that each formula uses, with their defaults. None marks one that must be given.
PARAMETERS: dict[str, dict[str, float | None]] = {
    "relu": {"alpha": 0},
    "elu": {"alpha": 1},
    "linear": {"alpha": 1, "beta": 0},
    "clip": {"alpha": None, "beta": None},
    "pow": {"alpha": 1, "beta": None},
    "soft_relu": {"alpha": 1},
    "swish": {"alpha": 1},
    "hardsigmoid": {"alpha": 1 / 6, "beta": 0.5},
    "hardswish": {"alpha": 1 / 6, "beta": 0.5},
}

_Broadcast = Literal["tensor", "row", "channel", "full"]
Broadcast = Annotated[_Broadcast, spelled(_Broadcast)]


class Eltwise(Model):
    """A function of each element. Its name alone stands for `{op}`."""

    op: EltwiseName
    """`sigmoid`, `silu`, `softplus` and `gelu` are accepted for `logistic`, `swish`, `soft_relu` and `gelu_erf`."""
    alpha: Number | None = None
    """The formula's first parameter, where it has one: relu's slope, clip's lower bound, pow's factor."""
    beta: Number | None = None
    """The formula's second parameter, where it has one: clip's upper bound, pow's exponent."""

    @classmethod
    def _complete(cls, data: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in data.items() if value is not None}
        return {**PARAMETERS.get(str(data.get("op")), {}), **given}

    def _check(self) -> None:
        used = PARAMETERS.get(self.op, {})
        for name, value in (("alpha", self.alpha), ("beta", self.beta)):
            if value is None and name in used:
                refuse((name,), f"{self.op} needs {name}", "missing")
            if value is not None and name not in used:
                refuse((name,), f"{self.op} does not use {name}")
        if self.op == "soft_relu" and abs(self.alpha or 0) < 4 / F32_MAX:
            refuse(("alpha",), "soft_relu divides by alpha, so it cannot be 0 or subnormal")


def _identifier(name: str) -> str:
    if not re.fullmatch(IDENTIFIER, name):
        rule = "up to 64 ASCII letters, digits and underscores, not starting with a digit"
        refuse((), f"{quoted(name)} is not a plain identifier: {rule}", "identifier")
    return name


class Binary(Model):
    """Combines each element, on the left, with an element of a further argument."""

    op: BinaryName
    arg: Annotated[str, Field(json_schema_extra={"pattern": f"^{IDENTIFIER}$"}), AfterValidator(_identifier)]
    """The name of the new argument."""
    broadcast: Broadcast = "full"
    """The argument holds one value for each of these; `full` is shaped and transposed like dst."""
    dtype: ByteType = "f32"
    """The argument's element type."""
    strided: Flag = False
    """For a `full` argument of a matmul: every stride but the last is read from the array at each call."""

    def _check(self) -> None:
        if self.strided and self.broadcast != "full":
            refuse(("strided",), f"only a full argument can be strided, and this one is {self.broadcast}")


class Sum(Model):
    """Adds scale × (what dst held before the call − zero_point). The call must then pass dst."""

    op: Literal["sum"]
    scale: Number = 1
    zero_point: Annotated[int, Field(ge=-(2**31), lt=2**31), WHOLE] = 0


def with_op(value: object, names: Sequence[str], aliases: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Copies the object with its `op` in the normal spelling."""
    if not isinstance(value, Mapping):
        refuse((), f'expected an object with an "op", got {quoted(value)}', "dict_type")
    if "op" not in value:
        refuse(("op",), f"op is required; valid: {', '.join(names)}", "missing")
    return {**value, "op": choose(value["op"], names, aliases, ("op",))}


def _activation(value: object, names: Sequence[str] = ELTWISE_NAMES) -> dict[str, Any]:
    if isinstance(value, Model):
        value = value.model_dump()
    return with_op({"op": value} if isinstance(value, str) else value, names, ALIASES)


def _post_op(value: object, _union: object) -> Model:
    """Picks the class here, because pydantic's union would put its tag into every error's location."""
    data = _activation(value, (*ELTWISE_NAMES, *BINARY_NAMES, "sum"))
    if data["op"] == "sum":
        return Sum.model_validate(data)
    return Binary.model_validate(data) if data["op"] in BINARY_NAMES else Eltwise.model_validate(data)


def _chain(value: object) -> object:
    if not isinstance(value, list | tuple):
        refuse((), f"expected a list of post-ops, got {quoted(value)}", "list_type")
    if len(value) > MAX_POST_OPS:
        refuse((), f"at most {MAX_POST_OPS} post-ops are supported, and there are {len(value)}", "too_long")
    return value


PostOp = Eltwise | Binary | Sum
Activation = Annotated[Eltwise, BeforeValidator(_activation, json_schema_input_type=Eltwise | EltwiseName)]
PostOps = Annotated[
    tuple[Annotated[PostOp, WrapValidator(_post_op, json_schema_input_type=PostOp | EltwiseName)], ...],
    BeforeValidator(_chain),
    Field(description="Applied in order, in f32, after the bias.", json_schema_extra={"maxItems": MAX_POST_OPS}),
]
