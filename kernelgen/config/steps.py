"""The kernels that only the graph compiler asks for. No request can name them, so they check nothing."""

import math
from typing import Any, Literal

from kernelgen.config.base import Model, OpConfig
from kernelgen.config.conv2d import Conv2d
from kernelgen.config.matmul import Matmul
from kernelgen.config.post_ops import Binary
from kernelgen.config.signature import Argument, Signature
from kernelgen.hardware.dtypes import DTYPES

Extent = int | str  # a number, or the name of a size that each call passes
CONVERSIONS = ("cast", "bitcast", "saturate")


class Term(Model):
    """One operation of a formula, on the values of earlier terms. `op` is one of these, or of `maths.functions`:

    - number, size, index: the literal `text`, the runtime size `text`, or the counter of the one axis in `axes`;
    - load, store: an element of the array `text`, by `strides`. A further operand is added to its index;
    - result: the sum that a product has made;
    - reduce, scan: the function `text` over `axes`, in all or so far;
    - inside: its first operand, clamped to below its second;
    - cast, bitcast, saturate: its operand's value, its bits, or the nearest value, in this term's type.
    """

    op: str
    dtype: str
    operands: tuple[int, ...] = ()
    text: str = ""
    axes: tuple[int, ...] = ()
    strides: tuple[Extent, ...] = ()
    alpha: float = 0
    beta: float = 0


def identity(function: str, dtype: str) -> float:
    """Of a reduction."""
    low, high = (0, 1) if dtype == "bool" else (-math.inf, math.inf)
    if dtype[0] in "su":
        low, high = DTYPES[dtype].low, DTYPES[dtype].high
    return {"add": 0, "or": 0, "mul": 1, "and": 1, "min": high, "smaller": high, "max": low, "larger": low}[function]


class Nest(OpConfig):
    """A nest of loops around a formula, whose last term stores the result."""

    op: Literal["nest"]
    extents: tuple[Extent, ...]  # of every axis, those that are only reduced over included
    parallel: tuple[int, ...]  # the result's axes that tasks divide, outermost first
    row: tuple[int, ...] = ()  # its other axes, which run inside those
    vector: int | None  # the axis along which vectors lie
    terms: tuple[Term, ...]
    arrays: tuple[str, ...]
    runtime_sizes: tuple[str, ...]

    def signature(self) -> Signature:
        """Addresses, then sizes. Shapes are the formula's business, so each array's only lists the sizes."""
        return Signature(tuple(Argument(name, "input", "u8", self.runtime_sizes) for name in self.arrays))


class Strided(Model):
    """An operand of attention."""

    batch: tuple[Extent, ...]  # the stride of each parallel axis but the last
    rows: Extent
    columns: Extent
    dtype: Literal["f32", "f16"] = "f32"  # keys and values may be f16


class Attention(Nest):
    """dst = formula(queries @ keys) @ values. The last parallel axis counts queries, and the row counts keys."""

    op: Literal["attention"]  # type: ignore[assignment]
    depth: Extent  # of a query
    width: Extent  # of a value
    queries: Strided
    keys: Strided
    values: Strided
    dst: Strided
    last_key: int | None = None  # a term: no later key has any weight in that row
    live_values: int | None = None  # a term: the values from this key on count as zeros, and are not read


class Fused(Model):
    """A product whose epilogue is a formula. Its post-ops only declare the arrays that the formula loads."""

    formula: tuple[Term, ...]


class FusedMatmul(Matmul, Fused):
    pass


class FusedConv2d(Conv2d, Fused):
    pass


class Columns(Matmul):
    """dst[i] is the column src[i] of the weights, as f32. The other fields are those of their product."""

    op: Literal["columns"]  # type: ignore[assignment]

    def signature(self) -> Signature:
        weights = (x for x in super().signature().arguments if x.role == "const")
        dst = Argument("dst", "output", "f32", ("m", self.k or 0))
        return Signature((Argument("src", "input", "s64", ("m",)), *weights, dst))


class Sort(OpConfig):
    """For each row, the places of its k lowest keys, in rising order. Of equal keys, the earlier comes first."""

    op: Literal["sort"]

    def signature(self) -> Signature:
        return Signature(
            (Argument("keys", "input", "s64", ("rows", "n")), Argument("dst", "output", "s64", ("rows", "k")))
        )


class Suppress(OpConfig):
    """Marks each box of a row that overlaps no marked one before it by more than the limit, up to `most` of them."""

    op: Literal["suppress"]

    def signature(self) -> Signature:
        inputs = [
            Argument("boxes", "input", "f32", ("rows", "n", 4)),  # the two lower edges, then the two upper ones
            Argument("counts", "input", "s64", ("rows",)),  # of the boxes that take part
            Argument("limit", "input", "f32", ()),
            Argument("most", "input", "s64", ()),
        ]
        return Signature((*inputs, Argument("dst", "output", "u8", ("rows", "n"))))


class Walker(OpConfig):
    """The interpreter of a model's table of steps."""

    op: Literal["walker"]

    def signature(self) -> Signature:
        return Signature(())


def declare(name: str, broadcast: str, dtype: str) -> dict[str, Any]:
    """The post-op that gives a fused product one more argument."""
    return Binary.model_validate({"op": "add", "arg": name, "broadcast": broadcast, "dtype": dtype}).model_dump()


_FUSED: dict[str, type[OpConfig]] = {"matmul": FusedMatmul, "conv2d": FusedConv2d}
_OWN: dict[str, type[OpConfig]] = {
    "nest": Nest, "attention": Attention, "columns": Columns, "sort": Sort, "suppress": Suppress, "walker": Walker,
}  # fmt: skip


def step_class(data: dict[str, Any]) -> type[OpConfig] | None:
    return (_FUSED if "formula" in data else _OWN).get(data["op"])
