"""The element-wise step that follows a vanilla recurrent cell's matrix product."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from kernelgen.config.base import BiasType, Dimension, Flag, dim, refuse
from kernelgen.config.operand import Operand, OperandField, Shape, check_dst
from kernelgen.config.post_ops import Activation, Eltwise, PostOp
from kernelgen.config.signature import Argument
from kernelgen.config.sized import SizedConfig

EXAMPLES: list[Any] = [{"op": "rnn_postgemm", "batch": None, "hidden": 512, "activation": {"op": "relu"}}]


class RnnPostgemm(SizedConfig):
    """dst = store(activation(src × src_scale + bias) / dst_scale + dst_zero_point), all `(batch, hidden)`."""

    model_config = ConfigDict(json_schema_extra={"examples": EXAMPLES})

    op: Literal["rnn_postgemm"]
    batch: Dimension | None
    """Null takes it from each call."""
    hidden: Dimension | None
    """Null takes it from each call."""
    src: OperandField = Operand()
    """f32 or s32, with an optional tensor or channel scale."""
    dst: OperandField = Operand()
    """Any type of 8 bits or more."""
    bias: BiasType | None = "f32"
    """The type of the argument `bias`, `(hidden,)`, or null for none."""
    activation: Activation = Eltwise(op="tanh")
    """Any eltwise post-op."""
    copied: Flag = Field(default=False, alias="copy")  # BaseModel has a method called copy
    """Adds the output `dst_copy`, with the values of dst."""
    training: Flag = False
    """Adds the output `workspace`, with the values of dst."""

    @property
    def post_ops(self) -> tuple[PostOp, ...]:
        return (self.activation,)

    @property
    def outputs(self) -> tuple[str, ...]:
        wanted = {"dst": True, "dst_copy": self.copied, "workspace": self.training}
        return tuple(name for name, is_wanted in wanted.items() if is_wanted)

    def _check(self) -> None:
        self.src.restrict("src", "strided", scale=("tensor", "channel"), zero_point=())
        if self.src.dtype not in ("f32", "s32"):
            refuse(("src", "dtype"), f"src is a product's accumulator, so f32 or s32, not {self.src.dtype}")
        check_dst(self.dst, "strided")

    def _arguments(self) -> tuple[Argument, ...]:
        shape = (dim(self.batch, "batch"), dim(self.hidden, "hidden"))
        shapes: dict[str, Shape] = {"tensor": (), "channel": shape[1:]}
        return (
            self.src.argument("src", "input", shape),
            *self.src.quantisation("src", shapes),
            *([Argument("bias", "input", self.bias, shapes["channel"])] if self.bias else []),
            *self.dst.quantisation("dst", shapes),
            *(self.dst.argument(name, "output", shape) for name in self.outputs),
        )
