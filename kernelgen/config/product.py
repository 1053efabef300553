"""What matmul, brgemm and conv2d share: three operands, their type rules, a bias and post-ops."""

from collections.abc import Mapping

from kernelgen.config.base import BiasType, refuse
from kernelgen.config.operand import Operand, OperandField, Shape, check_dst
from kernelgen.config.post_ops import Binary, PostOps, Sum
from kernelgen.config.precision import PrecisionField
from kernelgen.config.signature import Argument, Role
from kernelgen.config.sized import SizedConfig
from kernelgen.hardware.dtypes import DTYPES

LONGEST_EXACT = 33025  # so many products of two centred bytes fit in s32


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
    precision: PrecisionField = "highest"
    """How far a product of floats may round its operands: not at all, or about as TF32, bf16 or 8 bits would."""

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
        """`rows` and `strided` say whether this op offers those kinds of argument."""
        without_post_ops = self.model_copy(update={"post_ops": ()})
        names = {argument.name for argument in without_post_ops._arguments()}
        for index, step in enumerate(self.post_ops):
            if isinstance(step, Sum) and any(isinstance(earlier, Sum) for earlier in self.post_ops[:index]):
                refuse(("post_ops", index, "op"), "a chain has at most one sum")
            if not isinstance(step, Binary):
                continue
            if step.arg in names:
                refuse(("post_ops", index, "arg"), f"{step.arg!r} is already an argument of this kernel")
            if step.broadcast == "row" and not rows:
                refuse(("post_ops", index, "broadcast"), "this op's output has no rows; use tensor, channel or full")
            if step.strided and not strided:
                refuse(("post_ops", index, "strided"), "only a matmul's post-op arguments can be strided")
            names.add(step.arg)

    def _in_order(self, inputs: list[Argument], shapes: Mapping[str, Shape], output: Shape) -> tuple[Argument, ...]:
        """`inputs` start with src and weights; `shapes` gives each granularity's shape, and `output` is dst's."""
        shapes = {**shapes, "full": self.dst.stored(output)}
        binaries = [step for step in self.post_ops if isinstance(step, Binary)]
        # These may be dst itself, since each element is read just before it is overwritten.
        may_alias = [x.name for x in inputs if x.name == "acc" and x.dtype == self.dst.dtype]
        may_alias += [step.arg for step in binaries if step.broadcast == "full" and step.dtype == self.dst.dtype]
        role: Role = "inout" if any(isinstance(step, Sum) for step in self.post_ops) else "output"
        return (
            *inputs,
            *self.src.quantisation("src", shapes),
            *self.weights.quantisation("weights", shapes),
            *([Argument("bias", "input", self.bias, shapes["channel"])] if self.bias else []),
            *(Argument(step.arg, "input", step.dtype, shapes[step.broadcast], step.strided) for step in binaries),
            *self.dst.quantisation("dst", shapes),
            self.dst.argument("dst", role, output, tuple(may_alias)),
        )
