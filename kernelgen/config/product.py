"""What matmul and brgemm share: three operands, their type rules, a bias and post-ops."""

from collections.abc import Mapping

from kernelgen.config.base import BiasType, OpConfig, refuse
from kernelgen.config.operand import Operand, OperandField, Shape, check_dst
from kernelgen.config.post_ops import PostOps, has_sum, in_place_arguments, post_op_arguments
from kernelgen.dtypes import DTYPES
from kernelgen.signature import Argument, Role, Signature


class Product(OpConfig):
    src: OperandField = Operand()
    """The left factor, `(m, k)`: a float type of 8 bits or more, s8 or u8."""
    weights: OperandField = Operand()
    """The right factor, `(k, n)`. An integer src needs integer weights."""
    dst: OperandField = Operand()
    """The result, `(m, n)`: any type of 8 bits or more."""
    bias: BiasType | None = None
    """The type of the argument `bias`, `(n,)`, if there is to be one."""
    post_ops: PostOps = ()

    def _check_types(self) -> None:
        src, weights = DTYPES[self.src.dtype], DTYPES[self.weights.dtype]
        if src.bits < 8 or src.name == "s32":
            refuse(("src", "dtype"), f"src cannot be {src}; use a float type of 8 bits or more, s8 or u8")
        if weights.name == "s32":
            refuse(("weights", "dtype"), "weights cannot be s32; use a float type or an integer of 4 or 8 bits")
        if src.is_integer and not weights.is_integer:
            refuse(("weights", "dtype"), f"an {src} src needs integer weights, not {weights}")
        check_dst(self.dst, "transposed", "strided")

    def _signature(
        self, inputs: list[Argument], shapes: Mapping[str, Shape], output: Shape, *, post_ops: bool = True
    ) -> Signature:
        """`inputs` start with src and weights; `shapes` gives each granularity's shape, and `output` is dst's."""
        arguments = [
            *inputs,
            *self.src.quantisation("src", shapes),
            *self.weights.quantisation("weights", shapes),
            *([Argument("bias", "input", self.bias, shapes["channel"])] if self.bias else []),
            *post_op_arguments(self.post_ops if post_ops else (), {**shapes, "full": self.dst.stored(output)}),
            *self.dst.quantisation("dst", shapes),
        ]
        accumulator = tuple(a.name for a in inputs if a.name == "acc" and a.dtype == self.dst.dtype)
        may_alias = accumulator + in_place_arguments(self.post_ops, self.dst.dtype)
        role: Role = "inout" if has_sum(self.post_ops) else "output"
        return Signature((*arguments, self.dst.argument("dst", role, output, may_alias)))
