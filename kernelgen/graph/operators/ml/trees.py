"""Ensembles of trees. The client has packed their nodes into a table, as `contract/forests.py` describes."""

from kernelgen.graph.operators.call import Call
from kernelgen.graph.operators.ml.features import as_rows
from kernelgen.graph.operators.ml.scores import best_label, either_label, of_both_classes, transformed
from kernelgen.graph.primitives import where
from kernelgen.graph.values import require_within
from kernelgen.ir.algebra import Shape
from kernelgen.ir.errors import Refused
from kernelgen.ir.nodes import OwnKernel
from kernelgen.ir.tensors import Tensor, primitive
from kernelgen.ir.views import narrow, pick, reshape
from kernelgen_client.contract.forests import FEWEST_COLUMNS, LEAVES_MARGIN, MARGIN


@primitive
class LeafTotals(OwnKernel):
    """By row and target, the sum or the largest of the weights in the leaves that the row reaches."""

    src: Tensor
    table: Tensor
    features: Tensor
    leaves: Tensor | None
    takes_largest: bool

    kernel = "trees"
    is_by_rows = True

    def settings(self) -> dict[str, object]:
        shape = {"targets": self.shape[1], "has_rows": self.leaves is not None}
        return {"dtype": self.dtype, **shape, "takes_largest": self.takes_largest}

    def sizes(self) -> Shape:
        return *self.src.shape, *(x.count for x in self.operands[1:])


def _length(x: Tensor, dtype: str, least: int, what: str) -> int:
    """The kernel clamps what it reads from these arrays, but relies on their types and lengths."""
    if x.dtype != dtype or not isinstance(x.count, int) or not least <= x.count < 2**31:
        raise Refused(f"its {what} must be {dtype} with a fixed length of at least {least}, and is {x!r}")
    return x.count


def _scores(
    n: Call, x: Tensor, table: Tensor, features: Tensor, divisor: Tensor, base: Tensor, leaves: Tensor | None
) -> Tensor:
    dtype = "f64" if "f64" in (x.dtype, base.dtype) else "f32"
    targets = _length(base, dtype, 1, "base")
    words = _length(table, dtype.replace("f", "s"), 2 * MARGIN, "table") - MARGIN
    if words.bit_count() > 1 or _length(features, "s32", FEWEST_COLUMNS, "list of features").bit_count() > 1:
        raise Refused(f"its list of features, and its table less {MARGIN} words, must each be a power of two long")
    if leaves:
        _length(leaves, dtype, targets + LEAVES_MARGIN, "array of leaves")
    x = as_rows(x if x.is_float else x.to("f32")).to(dtype)  # ONNX Runtime compares integers as f32
    n.builder.require_natural(x.shape[1] - 1, "its input has no features")
    require_within(features.apply("shift_right", 1), 0, x.shape[1] - 1, "the feature")
    takes_largest = bool(n["takes_largest"])
    totals = n.builder.add(
        LeafTotals(x, table, features, leaves, takes_largest, shape=(x.shape[0], targets), dtype=dtype)
    )
    if takes_largest:
        totals = where(totals.eq(totals), totals, 0)
    return totals / reshape(divisor, ()) + base


def regress(
    n: Call, x: Tensor, table: Tensor, features: Tensor, divisor: Tensor, base: Tensor, leaves: Tensor | None
) -> Tensor:
    """A mean has the number of trees as its divisor. A minimum is the largest of the negated weights, over −1."""
    scores = transformed(n, _scores(n, x, table, features, divisor, base, leaves))
    return scores.to(x.dtype if n.node.op == "TreeEnsemble" else "f32")


def classify(
    n: Call,
    x: Tensor,
    table: Tensor,
    features: Tensor,
    divisor: Tensor,
    base: Tensor,
    leaves: Tensor | None,
    labels: Tensor,
    boundary: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """With a `boundary`, the second of two labels wins if the score in the column `deciding` is above that.

    If there is only one column, the other class's score is its mirror image in the boundary.
    """
    scores = _scores(n, x, table, features, divisor, base, leaves)
    if not boundary:
        return best_label(scores, labels), transformed(n, scores.to("f32"))
    boundary = pick(boundary, 0, 0)
    deciding = n.choice("deciding", (0,) if base.count == 1 else (0, 1), 0)
    label = either_label(narrow(scores, 1, deciding, 1) > boundary, labels)
    if scores.shape[1] == 1:
        return label, of_both_classes(n, scores, boundary * 2).to("f32")
    return label, transformed(n, scores.to("f32"))
