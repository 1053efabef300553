"""The operators that prepare features, or present results."""

from kernelgen.graph.operators.call import Call
from kernelgen.graph.operators.indexing import gather
from kernelgen.graph.operators.ordering import order_keys
from kernelgen.graph.primitives import concat, pad, reduce, take_along, where
from kernelgen.graph.values import require_all, require_within
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Shape
from kernelgen.ir.errors import Refused
from kernelgen.ir.nodes import OwnKernel
from kernelgen.ir.tensors import Tensor, primitive
from kernelgen.ir.views import along, narrow, reshape, resized, unsqueeze


@primitive
class Found(OwnKernel):
    """The last place of each s64 key in a sorted table, or the table's length for one that is not there."""

    keys: Tensor
    table: Tensor

    kernel = "find"
    is_by_rows = True

    def sizes(self) -> Shape:
        return self.count, self.table.count


def as_rows(x: Tensor) -> Tensor:
    """A vector is one row."""
    return unsqueeze(x, 0) if x.rank == 1 else x


def _by_feature(x: Tensor, *parameters: Tensor) -> list[Tensor]:
    """The input, and parameters that broadcast to it. Each has one number, or one for each element of the last axis."""
    for each in parameters:
        if each.count != 1:
            x.builder.require_equal(x.shape[-1], each.count, "it needs a number for each feature")
            x = resized(x, (*x.shape[:-1], each.count))
    return [x, *(along(each, x.rank - 1, x.rank) for each in parameters)]


def scale(n: Call, x: Tensor, offset: Tensor, factor: Tensor) -> Tensor:
    dtype = "f64" if x.dtype == "f64" else "f32"
    x, offset, factor = (each.to(dtype) for each in _by_feature(x, offset, factor))
    return ((x - offset) * factor).to("f32")


def impute(n: Call, x: Tensor, imputed: Tensor, replaced: Tensor) -> Tensor:
    if x.is_float != imputed.is_float:
        raise Refused(f"its input is {x.dtype}, and its imputed values are {imputed.dtype}")
    x, imputed, replaced = (each.to(x.dtype) for each in _by_feature(x, imputed, replaced))
    is_missing = x.eq(replaced) | ~(x.eq(x) | replaced.eq(replaced))
    return where(is_missing, imputed, x)


def binarize(n: Call, x: Tensor, threshold: Tensor) -> Tensor:
    if x.is_float:
        require_all(x.eq(x), "its input has a NaN")
    dtype = "f32" if x.dtype == "f32" else "f64"
    return (x.to(dtype) > reshape(threshold, ()).to(dtype)).to(x.dtype)


def normalize(n: Call, x: Tensor) -> Tensor:
    """`MAX` divides by the largest element, and not by the largest magnitude. A row whose norm is 0 stays as it is."""
    x = x.to("f32")
    axes = [min(x.rank - 1, 1)]
    match n.choice("norm", ("MAX", "L1", "L2"), "MAX"):
        case "MAX":
            norm = reduce("larger", x, axes)
        case "L1":
            norm = reduce("add", abs(x), axes)
        case _:
            norm = reduce("add", x * x, axes).apply("sqrt")
    return x / where(norm.eq(0), 1, norm)


def one_hot(n: Call, x: Tensor, categories: Tensor) -> Tensor:
    x = unsqueeze(x, x.rank)
    is_hit = x.to("s64").eq(categories)
    if x.is_float:
        is_hit &= x.eq(x)
    if not n.get("zeros", 1):
        require_all(reduce("max", is_hit, [x.rank - 1]), "its input has a value that is none of its categories")
    return is_hit.to("f32")


def encode_labels(n: Call, x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The keys are sorted, with any NaN last. The values end with one more: that of every other key."""
    if x.is_float != keys.is_float:
        raise Refused(f"its input is {x.dtype}, and its keys are {keys.dtype}")
    n.builder.require_natural(keys.count - 1, "it has no keys")
    n.builder.require_equal(values.count, keys.count + 1, "it needs a value for each key, and a default")
    places = n.builder.add(Found(order_keys(x), order_keys(keys), shape=x.shape, dtype="s64"))
    return take_along(values, 0, places)


def extract(n: Call, x: Tensor, indices: Tensor) -> Tensor:
    """As in ONNX Runtime, elements of a vector make a matrix of one row."""
    indices = reshape(indices, (indices.count,))
    require_within(indices, 0, x.shape[-1] - 1)
    if indices.number is not None:
        return as_rows(gather(x, x.rank - 1, indices))
    return as_rows(take_along(x, x.rank - 1, indices))


def join(n: Call, *inputs: Tensor) -> Tensor:
    """Each input's rows are cut, or padded with zeros, to its stated length."""
    parts = []
    for x, length in zip(map(as_rows, inputs), n["inputdimensions"], strict=True):
        rows = reshape(x.to("f32"), (x.shape[0], algebra.product(x.shape[1:])))
        kept = algebra.smaller(rows.shape[1], length)
        parts.append(resized(pad(narrow(rows, 1, 0, kept), [0, 0], [0, length - kept]), (x.shape[0], length)))
    return concat(parts, 1)


def zip_map(n: Call, x: Tensor) -> Tensor:
    """The caller has the keys, and makes the maps from these rows."""
    n.builder.require_equal(x.shape[-1], n["keys"], "it needs a column for each label")
    rows = as_rows(x).to("f32")
    return resized(rows, (rows.shape[0], n["keys"]))
