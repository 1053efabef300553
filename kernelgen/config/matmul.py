"""The matrix product, in every number type."""

from typing import Any, Literal

from pydantic import ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema

from kernelgen.config.base import Dimension, Flag, dim, refuse
from kernelgen.config.operand import Shape
from kernelgen.config.product import ProductConfig
from kernelgen.config.signature import Argument
from kernelgen.hardware.dtypes import DTYPES

EXAMPLES: list[Any] = [
    {"op": "matmul", "m": 128, "n": 768, "k": 768},
    {
        "op": "matmul", "m": None, "n": 3072, "k": 768, "bias": "f32",
        "src": {"dtype": "f32", "quantize": 128},
        "weights": {
            "dtype": "u4", "transposed": True, "const": True, "scale": "group", "zero_point": "group", "group": 128,
        },
        "post_ops": [{"op": "gelu_erf"}, {"op": "add", "arg": "residual"}],
    },
]  # fmt: skip


class Matmul(ProductConfig):
    """dst = store(post_ops(src @ weights + bias) / dst_scale + dst_zero_point), on the operands' real values."""

    model_config = ConfigDict(json_schema_extra={"examples": EXAMPLES})

    op: Literal["matmul"]
    m: Dimension | None
    """The rows of src and dst, or null to take them from each call."""
    n: Dimension | None
    """The columns of weights and dst. Null as for m, unless weights are const, grouped or 4-bit or src is quantised."""
    k: Dimension | None
    """The length of each dot product. Null as for n."""
    batch: Dimension | None = Field(default_factory=lambda: None)  # a factory keeps "default: null" out of the schema
    """If present, even as null, a leading axis on src, dst, non-const weights, and row and full arguments."""
    batched: SkipJsonSchema[bool] = Field(default=False, exclude=True)
    batch_invariant: Flag = False
    """With const weights: a row of dst has the same bits for every m."""

    @classmethod
    def _complete(cls, data: dict[str, Any]) -> dict[str, Any]:
        return data | {"batched": "batch" in data}

    def canonical(self) -> dict[str, Any]:
        return super().canonical() | ({"batch": self.batch} if self.batched else {})

    def _check(self) -> None:
        by_weights = ("tensor", "channel", "group")
        self.src.restrict("src", "transposed", "strided", "quantize", scale=("tensor", "row"), zero_point=("tensor",))
        self.weights.restrict(
            "weights", "transposed", "strided", "const", "group", "scale_dtype", scale=by_weights, zero_point=by_weights
        )
        self._check_types("transposed", "strided")
        self._check_blocks()
        self._check_runtime_sizes()
        if self.batch_invariant and not self.weights.const:
            refuse(("batch_invariant",), "batch_invariant needs const weights")
        self._check_post_ops(rows=True, strided=True)

    def _check_blocks(self) -> None:
        group, quantize = self.weights.group, self.src.quantize
        grouped = "group" in (self.weights.scale, self.weights.zero_point)
        if grouped and not group:
            refuse(("weights", "group"), "a group scale or zero point needs group, the rows of k in each", "missing")
        if group and not grouped:
            refuse(("weights", "group"), "nothing is grouped; set scale or zero_point to 'group' too")
        if quantize and not DTYPES[self.src.dtype].is_float:
            refuse(("src", "quantize"), f"only a float src can be quantised, and this one is {self.src.dtype}")
        if quantize and not DTYPES[self.weights.dtype].is_integer:
            refuse(("src", "quantize"), f"quantize needs integer weights, not {self.weights.dtype}")
        if quantize and group and group % quantize:
            refuse(("src", "quantize"), f"{quantize} does not divide the weights' group of {group}")

    def _check_runtime_sizes(self) -> None:
        obstacles = {
            "const weights": self.weights.const,
            "grouped weights": self.weights.group,
            "4-bit weights": DTYPES[self.weights.dtype].bits == 4,
            "a quantised src": self.src.quantize,
        }
        for name, size in (("n", self.n), ("k", self.k)):
            for obstacle, present in obstacles.items():
                if size is None and present:
                    refuse((name,), f"{name} cannot be null with {obstacle}")

    def _arguments(self) -> tuple[Argument, ...]:
        m, n, k = dim(self.m, "m"), dim(self.n, "n"), dim(self.k, "k")
        batch = (dim(self.batch, "batch"),) if self.batched else ()
        shapes: dict[str, Shape] = {"tensor": (), "row": (*batch, m), "channel": (n,)}
        if group := self.weights.group:
            shapes["group"] = (-(-int(k) // group), n)
        if self.weights.const:
            weights = self.weights.argument("weights", "const", (k, n))
        else:
            weights = self.weights.argument("weights", "input", (*batch, k, n))
        src = self.src.argument("src", "input", (*batch, m, k))
        return self._in_order([src, weights], shapes, (*batch, m, n))
