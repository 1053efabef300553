"""Configs: what a kernel computes, validated and in one normal form."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, WrapValidator
from pydantic.json_schema import SkipJsonSchema

from kernelgen.config.base import OpConfig
from kernelgen.config.brgemm import Brgemm
from kernelgen.config.conv2d import Conv2d
from kernelgen.config.graph import GraphConfig
from kernelgen.config.matmul import Matmul
from kernelgen.config.operand import Operand
from kernelgen.config.post_ops import Binary, Eltwise, PostOp, Sum, with_op
from kernelgen.config.rnn import Rnn
from kernelgen.config.rnn_postgemm import RnnPostgemm
from kernelgen.config.runtime import RuntimeConfig
from kernelgen.config.shuffle import Shuffle
from kernelgen.config.steps import step_class

__all__ = [
    "OPS", "Binary", "Brgemm", "Config", "Conv2d", "Eltwise", "GraphConfig", "Matmul", "Operand", "PostOp", "Rnn",
    "RnnPostgemm", "RuntimeConfig", "Shuffle", "Sum", "parse", "parse_step", "problems",
]  # fmt: skip

OPS: dict[str, type[OpConfig]] = {
    "matmul": Matmul,
    "brgemm": Brgemm,
    "conv2d": Conv2d,
    "shuffle": Shuffle,
    "rnn_postgemm": RnnPostgemm,
    "rnn": Rnn,
    "graph": GraphConfig,
    "runtime": RuntimeConfig,
}


def _by_op(value: object, _union: object) -> OpConfig:
    """Picks the class here, because pydantic's union would put its tag into every error's location."""
    if isinstance(value, OpConfig):
        return value
    wants_runtime = isinstance(value, Mapping) and str(value.get("op")).lower() == "runtime"  # which no refusal offers
    data = with_op(value, [op for op in OPS if op != "runtime" or wants_runtime])
    return OPS[data["op"]].model_validate(data)


Config = Annotated[
    Matmul | Brgemm | Conv2d | Shuffle | RnnPostgemm | Rnn | GraphConfig | SkipJsonSchema[RuntimeConfig],
    Field(discriminator="op"),
    WrapValidator(_by_op),
]
_CONFIG: TypeAdapter[Config] = TypeAdapter(Config, config=ConfigDict(title="config"))


def parse(obj: object) -> Config:
    """Validate decoded JSON. Raises pydantic's ValidationError."""
    return _CONFIG.validate_python(obj)


def parse_step(data: dict[str, Any]) -> Config:
    """Reads a config that the compiler itself wrote, which may be of a kind that no request can name."""
    own = step_class(data)
    return parse(own.model_validate(data) if own else data)


def problems(errors: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Turns pydantic's errors into plain JSON, without the input that they would echo."""
    return [{"loc": list(error["loc"]), "msg": error["msg"], "type": error["type"]} for error in errors]
