"""From tensors to numbers: values that are known while compiling, sizes that a call reads, and checks on values."""

from kernelgen.graph.primitives import reduce
from kernelgen.graph.simplifying import has_not_wrapped
from kernelgen.ir import algebra, folding
from kernelgen.ir.algebra import Size
from kernelgen.ir.errors import NeedsValues, Refused
from kernelgen.ir.nodes import Concat, Input, Iota, Permute, ReadSize, Reshape, Weight
from kernelgen.ir.patterns import Cast
from kernelgen.ir.tensors import Expand, Tensor, in_order
from kernelgen.ir.views import pick, reshape_unchecked
from kernelgen.runtime.instructions import ANY_VALUE, LARGEST_READ

TRAVELLING_ELEMENTS = 64  # the most that a weight or an input may have, for its value to be asked for


def _ask_for_values(x: Tensor) -> None:
    """Raises NeedsValues if small weights and inputs are all that `x` lacks to be known while compiling."""
    unknown = [leaf for leaf in in_order([x]) if not leaf.operands and leaf.value is None]
    named = [leaf for leaf in unknown if isinstance(leaf, Weight | Input)]
    if unknown and named == unknown and all(algebra.at_least(TRAVELLING_ELEMENTS, leaf.count) for leaf in named):
        raise NeedsValues(leaf.name for leaf in named)


def known(x: Tensor, what: str) -> folding.Array:
    """The value of a tensor that decides a rank, an axis or the kind of code."""
    if x.value is not None and not folding.is_symbolic(x.value):
        return x.value
    _ask_for_values(x)
    raise Refused(f"{what} must be known when the model is built, and here it is computed during the call")


def known_if_constant(x: Tensor) -> folding.Array | None:
    """The value of a small tensor that is the same in every call."""
    if x.constant and x.value is None:
        _ask_for_values(x)
    return x.value if x.constant else None


def known_integers(x: Tensor, what: str) -> list[int]:
    return [int(number) for number in known(x, what).flat]


def _short_length(x: Tensor, what: str) -> int:
    count = x.count
    if not isinstance(count, int) or count > TRAVELLING_ELEMENTS:
        raise Refused(f"the length of {what} must be known when the model is built, and at most {TRAVELLING_ELEMENTS}")
    return count


def as_sizes(x: Tensor, what: str) -> list[Size]:
    """A short tensor's elements as sizes. Those that depend on data are read during the call."""
    known_if_constant(x)
    if x.value is not None and has_not_wrapped(x):
        return folding.sizes_of(x.value)
    length = _short_length(x, what)
    match x:
        case Concat(parts, rank=1):
            return [size for part in parts for size in as_sizes(part, what)]
        case Reshape(source) if isinstance(source.count, int):
            return as_sizes(source, what)
        case Cast(source) if {x.dtype, source.dtype} == {"s32", "s64"} and source.value is None:
            return as_sizes(source, what)
    return [read(x.to("s64"), index) for index in range(length)]


def read(x: Tensor, index: int, bounds: tuple[int, int] = (-LARGEST_READ, LARGEST_READ), usual: Size = 64) -> Size:
    """An element of an s64 tensor, as a size. A value outside the bounds is clamped to them."""
    builder, key = x.builder, (ReadSize, x, index, bounds)
    if key not in builder.made:
        serial = builder.serial()
        builder.made[key] = algebra.unknown("read", str(serial), bounds, usual, serial)
        if atom := algebra.as_atom(builder.made[key]):
            builder.add(ReadSize(x, index, atom, shape=(), dtype="s64"))
    size: Size = builder.made[key]
    return size


def elements(x: Tensor, what: str) -> list[Tensor]:
    """A short vector's elements. Those that were joined come apart again, so that known ones stay known."""
    if isinstance(x, Concat) and x.rank == 1:
        return [element for part in x.parts for element in elements(part, what)]
    length = _short_length(x, what)
    known_if_constant(x)
    return [pick(reshape_unchecked(x, (length,)), 0, index) for index in range(length)]


# Checks on values. Each is a step of its own, so fusion decides neither what is checked nor which node is named.


def require_within(x: Tensor, low: Size, high: Size, what: str = "the index") -> None:
    """Ends the call unless low ≤ x ≤ high for every element of this integer tensor. The error gives the value."""
    if x.is_float or x.dtype == "bool":
        raise Refused(f"{what} is {x.dtype}, and must be an integer")
    has_elements = algebra.smaller(x.count, 1)
    if has_elements == 0:
        return
    for value in _extremes(_unordered(x), low):
        near = algebra.clamp(value, -LARGEST_READ, LARGEST_READ)
        message = what, " ", value, " is out of range: it must be from ", low, " to ", high
        x.builder.require_valid(algebra.smaller(near - low, high - near) * has_elements, *message)


def require_all(condition: Tensor, *message: str | Size) -> None:
    """Ends the call with this message unless every element of a bool tensor is true."""
    has_elements = algebra.smaller(condition.count, 1)
    condition = _unordered(condition)
    if condition.value is None:
        truths = [read(reduce("min", condition, range(condition.rank)).to("s64"), 0, (0, 1), 1)]
    else:
        truths = folding.sizes_of(condition.value)
    for truth in dict.fromkeys(truths):
        condition.builder.require_valid((truth - 1) * has_elements, *message)


def as_divisor(x: Tensor) -> Tensor:
    """The same tensor. If it holds integers, a 0 among them ends the call."""
    if not x.is_float:
        require_all(~x.eq(0), "an integer is divided by 0")
    return x


def _unordered(x: Tensor) -> Tensor:
    """A tensor with the same set of values, without the views that only rearrange or repeat them."""
    while isinstance(x, Reshape | Permute | Expand):
        x = x.source
    return x


def _extremes(x: Tensor, low: Size) -> list[Size]:
    """Some of its elements. If any element is outside a range that begins at `low`, one of these is."""
    if isinstance(x, Iota):
        return [0, x.count - 1]
    if x.value is not None:
        return folding.sizes_of(x.value) if folding.is_symbolic(x.value) else [int(x.value.min()), int(x.value.max())]
    offsets = (x.to("s64") - low).to("u64")  # what is below the range wraps round to above it
    return [read(reduce("max", offsets, range(x.rank)).to("s64") + low, 0, ANY_VALUE)]
