"""What matmul, brgemm and conv2d share: three operands, their type rules, a bias and post-ops."""

from collections.abc import Mapping, Sequence

from kernelgen.config.base import BiasType, refuse
from kernelgen.config.operand import Operand, OperandField, Shape, check_dst
from kernelgen.config.post_ops import PostOp, PostOps, check_post_ops, has_sum, in_place_arguments, post_op_arguments
from kernelgen.config.signature import Argument, Role
from kernelgen.config.sized import SizedConfig
from kernelgen.hardware.dtypes import DTYPES


class ProductConfig(SizedConfig):
    src: OperandField = Operand()
    """The left factor, `(m, k)`: a float type of 8 bits or more, s8 or u8."""
    weights: OperandField = Operand()
    """The right factor, `(k, n)`. An integer src needs integer weights."""
    dst: OperandField = Operand()
    """The result, `(m, n)`: any type of 8 bits or more."""
    bias: BiasType | None = None
    """The type of the argument `bias`, `(n,)`, if there is to be one."""
    post_ops: PostOps = ()

    def _check_types(self, *dst_fields: str) -> None:
        """`dst_fields` are the optional fields that this op allows on dst."""
        src, weights = DTYPES[self.src.dtype], DTYPES[self.weights.dtype]
        if src.bits < 8 or src.name == "s32":
            refuse(("src", "dtype"), f"src cannot be {src}; use a float type of 8 bits or more, s8 or u8")
        if weights.name == "s32":
            refuse(("weights", "dtype"), "weights cannot be s32; use a float type or an integer of 4 or 8 bits")
        if src.is_integer and not weights.is_integer:
            refuse(("weights", "dtype"), f"an {src} src needs integer weights, not {weights}")
        check_dst(self.dst, *dst_fields)

    def _refuse_4_bits(self, op: str) -> None:
        if DTYPES[self.weights.dtype].bits == 4:
            refuse(("weights", "dtype"), f"{op} has no 4-bit types such as {self.weights.dtype}; matmul does")

    def _check_post_ops(self, *, rows: bool, strided: bool) -> None:
        check_post_ops(self.post_ops, self._arguments_with(()), rows=rows, strided=strided)

    def _arguments(self) -> tuple[Argument, ...]:
        return self._arguments_with(self.post_ops)

    def _arguments_with(self, post_ops: Sequence[PostOp]) -> tuple[Argument, ...]:
        """The op's own arguments, and those of these post-ops."""
        raise NotImplementedError

    def _in_order(
        self, inputs: list[Argument], shapes: Mapping[str, Shape], output: Shape, post_ops: Sequence[PostOp]
    ) -> tuple[Argument, ...]:
        """`inputs` start with src and weights; `shapes` gives each granularity's shape, and `output` is dst's."""
        arguments = [
            *inputs,
            *self.src.quantisation("src", shapes),
            *self.weights.quantisation("weights", shapes),
            *([Argument("bias", "input", self.bias, shapes["channel"])] if self.bias else []),
            *post_op_arguments(post_ops, {**shapes, "full": self.dst.stored(output)}),
            *self.dst.quantisation("dst", shapes),
        ]
        accumulator = tuple(a.name for a in inputs if a.name == "acc" and a.dtype == self.dst.dtype)
        may_alias = accumulator + in_place_arguments(self.post_ops, self.dst.dtype)
        role: Role = "inout" if has_sum(self.post_ops) else "output"
        return (*arguments, self.dst.argument("dst", role, output, may_alias))
