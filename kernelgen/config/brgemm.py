"""The batch-reduce product: the sum of any number of small matrix products."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import ConfigDict

from kernelgen.config.base import Dimension, Flag, Number, refuse, spelled
from kernelgen.config.operand import Operand, Shape
from kernelgen.config.product import ProductConfig
from kernelgen.config.signature import Argument
from kernelgen.hardware.dtypes import DTYPES

Addressing = Literal["stride", "offset", "address"]

EXAMPLES: list[Any] = [
    {"op": "brgemm", "m": 32, "n": 32, "k": 32},
    {"op": "brgemm", "m": 14, "n": 48, "k": 24, "src": "u8", "weights": "s8", "dst": "s32", "addressing": "offset"},
]


class Brgemm(ProductConfig):
    """(alpha × Σ srcᵢ @ weightsᵢ + beta × acc) × the scales + bias, then as matmul. Each call gives the count."""

    model_config = ConfigDict(json_schema_extra={"examples": EXAMPLES})

    op: Literal["brgemm"]
    m: Dimension
    """The rows of each src block and of dst."""
    n: Dimension
    """The columns of each weights block and of dst."""
    k: Dimension
    """The columns of each src block."""
    alpha: Number = 1
    """The factor of the sum of products."""
    beta: Number = 0
    """If not 0, adds the input `acc`, `(m, n)`, with this factor. It is s32 for an integer src, else f32."""
    addressing: Annotated[Addressing, spelled(Addressing)] = "stride"
    """The blocks are stacked (stride), lie at given offsets in flat arrays (offset), or come as lists (address)."""
    virtual_padding: Flag = False
    """Adds `pad_top` and `pad_bottom`: that many first and last rows of each src block are skipped, unread."""

    @property
    def free_sizes(self) -> tuple[str, ...]:
        """The lengths of the flat arrays of offset addressing are left out: they serve only to check the offsets."""
        return ("count",)

    def _check(self) -> None:
        by_weights = ("tensor", "channel")
        self.src.restrict("src", "transposed", "strided", scale=("tensor", "row"), zero_point=("tensor",))
        self.weights.restrict(
            "weights", "transposed", "strided", "const", "scale_dtype", scale=by_weights, zero_point=by_weights
        )
        self._refuse_4_bits(self.op)
        self._check_types("transposed", "strided")
        for name, operand in (("src", self.src), ("weights", self.weights)):
            if self.addressing != "stride" and (operand.const or operand.strided):
                field = "const" if operand.const else "strided"
                refuse((name, field), f"{field} needs stride addressing, not {self.addressing}")
        self._check_post_ops(rows=True, strided=False)

    def _blocks(self, name: str, operand: Operand, shape: Shape) -> Argument:
        if self.addressing == "offset":
            return Argument(name, "input", operand.dtype, (f"{name}_size",))
        stacked = operand.argument(name, "const" if operand.const else "input", ("count", *shape))
        return replace(stacked, list=self.addressing == "address")

    def _arguments(self) -> tuple[Argument, ...]:
        m, n, k = self.m, self.n, self.k
        inputs = [self._blocks("src", self.src, (m, k)), self._blocks("weights", self.weights, (k, n))]
        if self.addressing == "offset":
            inputs += [Argument(name, "input", "s64", ("count",)) for name in ("src_offsets", "weights_offsets")]
        if self.virtual_padding:
            inputs += [Argument(name, "input", "s32", ("count",)) for name in ("pad_top", "pad_bottom")]
        if self.beta:
            dtype = "s32" if DTYPES[self.src.dtype].is_integer else "f32"
            inputs.append(Argument("acc", "input", dtype, self.dst.stored((m, n)), self.dst.strided))
        return self._in_order(inputs, {"tensor": (), "row": (m,), "channel": (n,)}, (m, n))
