"""The kernels that only the graph compiler asks for. No request can name them, so they check nothing."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator

from kernelgen.config.base import Model, OpConfig
from kernelgen.config.conv2d import Conv2d
from kernelgen.config.matmul import Matmul
from kernelgen.config.operand import Shape
from kernelgen.config.precision import Precision
from kernelgen.config.product import ProductConfig
from kernelgen.config.signature import Argument, Signature
from kernelgen.ir.algebra import Size, from_json, to_json
from kernelgen.ir.formulas import Formula, Read
from kernelgen_client.contract.caches import row_bytes

SizeField = Annotated[Size, PlainValidator(from_json), PlainSerializer(to_json)]
FormulaField = Annotated[Formula, PlainValidator(Formula.from_json), PlainSerializer(Formula.to_json)]


class Nest(OpConfig):
    """A nest of loops around a formula, whose root stores the result."""

    op: Literal["nest"]
    extents: tuple[SizeField, ...]  # of every axis, those that are only reduced over included
    parallel: tuple[int, ...]  # the result's axes that tasks divide, outermost first
    row: tuple[int, ...] = ()  # its other axes, which run inside those
    vector: int | None  # the axis along which vectors lie
    formula: FormulaField
    arrays: tuple[str, ...]
    runtime_sizes: tuple[str, ...]

    def _arguments(self) -> tuple[Argument, ...]:
        """The arrays come first, then the sizes. Only the formula knows shapes, so each array just lists the sizes."""
        return tuple(Argument(name, "input", "u8", self.runtime_sizes) for name in self.arrays)


class Strided(Model):
    """An operand of attention."""

    batch: tuple[SizeField, ...]  # the stride of each parallel axis but the last
    rows: SizeField
    columns: SizeField
    dtype: Literal["f32", "f16", "s8"] = "f32"  # of keys and values. Rows of s8 are those of `contract/caches.py`


class EntryRows(Model):
    """The rows that an entry of attention's batch has in an array. Both formulas are s64, and vary only by entry."""

    first: FormulaField
    count: FormulaField  # at most the axis's extent. The axis's counter starts at 0 in the first of these rows


class AttentionConfig(Nest):
    """dst = formula(queries @ keys) @ values. The last parallel axis counts queries, and the row counts keys."""

    op: Literal["attention"]  # type: ignore[assignment]
    depth: SizeField  # of a query
    width: SizeField  # of a value
    queries: Strided
    keys: Strided
    values: Strided
    dst: Strided
    last_key: FormulaField | None = None  # no later key has any weight in that row
    first_key: FormulaField | None = None  # nor has any earlier one
    live_values: FormulaField | None = None  # the values from this key on count as zeros, and are not read
    query_rows: EntryRows | None = None  # of the queries and of dst
    key_rows: EntryRows | None = None  # of the keys and of the values. With none, the entry's results are 0
    precision: Precision = "highest"  # of both products


class Fused(ProductConfig):
    """A product whose epilogue is a formula. The arrays that the formula reads are arguments of the kernel."""

    formula: FormulaField

    def _in_order(self, inputs: list[Argument], shapes: Mapping[str, Shape], output: Shape) -> tuple[Argument, ...]:
        shapes = {**shapes, "full": output}
        arrays = [Argument(x.array, "input", x.dtype, shapes[x.broadcast]) for x in self.formula.of_kind(Read)]
        return super()._in_order([*inputs, *arrays], shapes, output)


class FusedMatmul(Matmul, Fused):
    src_gains: str | None = None  # the type of a const argument with the gains of the norm that makes src

    def _in_order(self, inputs: list[Argument], shapes: Mapping[str, Shape], output: Shape) -> tuple[Argument, ...]:
        gains = [Argument("src_gains", "const", self.src_gains, (self.k or 0,))] if self.src_gains else []
        return super()._in_order([*inputs, *gains], shapes, output)


class FusedConv2d(Conv2d, Fused):
    pass


class ColumnLookUp(Matmul):
    """dst[i] is the column src[i] of the weights, as f32. The other fields are those of their product."""

    op: Literal["columns"]  # type: ignore[assignment]

    def signature(self) -> Signature:
        weights = (x for x in super().signature().arguments if x.role == "const")
        dst = Argument("dst", "output", "f32", ("m", self.k or 0))
        return Signature((Argument("src", "input", "s64", ("m",)), *weights, dst))


class Encode(OpConfig):
    """Each row of src as a row of an s8 KV cache."""

    op: Literal["encode"]
    size: int

    def _arguments(self) -> tuple[Argument, ...]:
        src = Argument("src", "input", "f32", ("rows", self.size))
        return src, Argument("dst", "output", "s8", ("rows", row_bytes(self.size)))


class Sort(OpConfig):
    """For each row, the places of its k lowest keys, in rising order. Of equal keys, the earlier comes first."""

    op: Literal["sort"]

    def _arguments(self) -> tuple[Argument, ...]:
        return Argument("keys", "input", "s64", ("rows", "n")), Argument("dst", "output", "s64", ("rows", "k"))


class Suppress(OpConfig):
    """Marks each box of a row that overlaps no marked one before it by more than the limit, up to `most` of them."""

    op: Literal["suppress"]

    def _arguments(self) -> tuple[Argument, ...]:
        return (
            Argument("boxes", "input", "f32", ("rows", "n", 4)),  # the two lower edges, then the two upper ones
            Argument("counts", "input", "s64", ("rows",)),  # of the boxes that take part
            Argument("limit", "input", "f32", ()),
            Argument("most", "input", "s64", ()),
            Argument("dst", "output", "u8", ("rows", "n")),
        )


class Trees(OpConfig):
    """For each row and target, the sum of the weights of the leaves that it reaches. See `contract/forests.py`."""

    op: Literal["trees"]
    dtype: Literal["f32", "f64"]
    targets: int
    has_rows: bool  # a leaf has a weight for every target, in `leaves`. Otherwise each tree serves one target
    takes_largest: bool  # in place of the sum. NaN stands for no weight

    def _arguments(self) -> tuple[Argument, ...]:
        leaves = [Argument("leaves", "input", self.dtype, ("weights",))] if self.has_rows else []
        return (
            Argument("src", "input", self.dtype, ("rows", "width")),
            Argument("table", "input", self.dtype.replace("f", "s"), ("words",)),
            Argument("features", "input", "s32", ("columns",)),
            *leaves,
            Argument("dst", "output", self.dtype, ("rows", self.targets)),
        )


class Find(OpConfig):
    """For each key, the last place that has it in a sorted table, or else the table's length, which is not 0."""

    op: Literal["find"]

    def _arguments(self) -> tuple[Argument, ...]:
        return (
            Argument("keys", "input", "s64", ("count",)),
            Argument("table", "input", "s64", ("n",)),
            Argument("dst", "output", "s64", ("count",)),
        )


class Couple(OpConfig):
    """The probability of each class, from the probability in each pair of classes that the earlier one wins."""

    op: Literal["couple"]

    def _arguments(self) -> tuple[Argument, ...]:
        return Argument("src", "input", "f32", ("rows", "pairs")), Argument("dst", "output", "f32", ("rows", "classes"))


class Walker(OpConfig):
    """The interpreter of a model's table of steps."""

    op: Literal["walker"]
    joins: bool = False  # it can also walk several frames together


_FUSED: dict[str, type[OpConfig]] = {"matmul": FusedMatmul, "conv2d": FusedConv2d}
_OWN: dict[str, type[OpConfig]] = {
    "nest": Nest, "attention": AttentionConfig, "columns": ColumnLookUp, "encode": Encode,
    "sort": Sort, "suppress": Suppress, "trees": Trees, "find": Find, "couple": Couple, "walker": Walker,
}  # fmt: skip


def step_class(data: dict[str, Any]) -> type[OpConfig] | None:
    if "formula" in data and data["op"] in _FUSED:
        return _FUSED[data["op"]]
    return _OWN.get(data["op"])
