"""What all primitives share, and the builder that makes them.

A primitive is a subclass of `Tensor` with named fields. Hashing, rewriting, printing and verifying follow from those
fields, so they need no code for each primitive. Tensors are immutable, and equal ones are made once.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, lru_cache
from typing import Any, ClassVar, TypeVar, cast, dataclass_transform

import numpy as np

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Polynomial, Shape, Size
from kernelgen.ir.checks import SizeChecker
from kernelgen.ir.errors import Refused
from kernelgen.ir.folding import NUMPY_TYPES, Array, from_sizes, is_symbolic, sizes_of

T = TypeVar("T")

FLOATS = ("f32", "f16", "bf16", "f64")
MAX_RANK = 16
MAX_TENSORS = 2_000_000  # 40 for each node that a graph may have
MAX_ELEMENTS = 2**48


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def primitive(cls: type[T]) -> type[T]:
    return dataclass(eq=False, repr=False)(cls)


@primitive
class Tensor:
    _: KW_ONLY
    shape: Shape
    dtype: str
    value: Array | None = None  # its elements, if they are few and known while compiling

    # `GraphBuilder.add` sets these.
    builder: "GraphBuilder" = field(init=False)
    node: int = field(init=False)  # the first node that made it, by `graph/numbering.py`; -1 for an input or a weight
    field_values: tuple[Any, ...] = field(init=False)  # those of `fields`
    key: Any = field(init=False)  # equal for equal tensors
    operands: tuple["Tensor", ...] = field(init=False)
    constant: bool = field(init=False)  # it is the same in every call

    varies: ClassVar[bool] = False  # it may change from call to call, whatever its operands
    has_effect: ClassVar[bool] = False  # it is kept even if no result depends on it
    __match_args__: ClassVar[tuple[str, ...]]  # `primitive` lists the own fields here
    __array_ufunc__ = None  # so that NumPy's numbers defer to the operators below

    def fields(self) -> dict[str, Any]:
        """The primitive's own fields: its operands and its attributes."""
        return dict(zip(self.__match_args__, self.field_values, strict=True))

    def captured(self) -> Sequence["Tensor"]:
        """The operands that none of its fields names."""
        return ()

    def is_consistent(self) -> bool:
        """Whether its shape and type fit its operands'. The verifier asks this."""
        return True

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def count(self) -> Size:
        return algebra.product(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def core(self) -> "Tensor":
        """The tensor that this one is a broadcast of, or else itself."""
        return self.source if isinstance(self, Expand) else self

    @property
    def base(self) -> "Tensor":
        """The tensor that this one is a view of, or else itself."""
        tensor = self
        while isinstance(tensor, TensorView):
            tensor = tensor.source
        return tensor

    @property
    def number(self) -> Any:
        """The value of every element, if there is one and it is known while compiling."""
        value = self.core.value
        return None if value is None or value.size != 1 or is_symbolic(value) else value.item()

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.dtype}{list(self.shape)}>"

    def apply(self, function: str, *others: Any, **options: Any) -> "Tensor":
        return self.builder.apply(function, self, *others, **options)

    def to(self, dtype: str) -> "Tensor":
        return self if dtype == self.dtype else self.apply("cast", dtype=dtype)

    def __add__(self, other: Any) -> "Tensor":
        return self.apply("add", other)

    def __mul__(self, other: Any) -> "Tensor":
        return self.apply("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> "Tensor":
        return self.apply("sub", other)

    def __rsub__(self, other: Any) -> "Tensor":
        return self.builder.apply("sub", other, self)

    def __truediv__(self, other: Any) -> "Tensor":
        """Integers round towards zero."""
        return self.apply("div", other)

    def __rtruediv__(self, other: Any) -> "Tensor":
        return self.builder.apply("div", other, self)

    def __mod__(self, other: Any) -> "Tensor":
        return self.apply("mod", other)

    def __neg__(self) -> "Tensor":
        return self.apply("neg")

    def __abs__(self) -> "Tensor":
        return self.apply("abs")

    def __invert__(self) -> "Tensor":
        return self.apply("not")

    def __and__(self, other: Any) -> "Tensor":
        return self.apply("and", other)

    def __or__(self, other: Any) -> "Tensor":
        return self.apply("or", other)

    def __lt__(self, other: Any) -> "Tensor":
        return self.apply("less", other)

    def __le__(self, other: Any) -> "Tensor":
        return self.apply("at_most", other)

    def __gt__(self, other: Any) -> "Tensor":
        return self.builder.apply("less", other, self)

    def __ge__(self, other: Any) -> "Tensor":
        return self.builder.apply("at_most", other, self)

    def eq(self, other: Any) -> "Tensor":
        return self.apply("equal", other)


@primitive
class Leaf(Tensor):
    """A tensor that no step computes."""


@primitive
class Literal(Leaf):
    """A small tensor whose `value` is known while compiling. Its elements may be sizes."""

    content: Hashable  # the value in a form that can be compared


@primitive
class TensorView(Tensor):
    """Elements of the source under other indices. It moves no data."""

    source: Tensor

    def is_consistent(self) -> bool:
        return self.dtype == self.source.dtype


@primitive
class Expand(TensorView):
    """A broadcast. The source has the same rank, and each of its sizes is 1 or the result's."""

    def is_consistent(self) -> bool:
        fits = all(own in (1, size) for own, size in zip(self.source.shape, self.shape, strict=True))
        return fits and super().is_consistent()


class GraphBuilder(SizeChecker):
    """Makes the tensors of one model, during lowering and in every pass."""

    def __init__(self, apply: Callable[..., Tensor]) -> None:
        """`apply` makes an elementwise function of tensors and numbers. The operators of `Tensor` call it."""
        super().__init__()
        self.apply = apply
        # For `explain`: a node, a field of the config, and what that field's pass did or could not do with the node.
        self.remarks: list[tuple[int, str, str]] = []
        self._constants: dict[Hashable, Tensor] = {}  # so that equal constants are one object, even in two branches
        self._serials = itertools.count()

    def serial(self) -> int:
        """A number that is higher than all before it."""
        return next(self._serials)

    def add(self, x: Tensor) -> Tensor:
        """Adds a new tensor to the current graph, without simplifying it. If an equal one is there, gives that."""
        x.field_values = tuple([getattr(x, name) for name in x.__match_args__])
        x.key = (type(x), x.shape, x.dtype, x.field_values)
        if found := self.made.get(x.key):
            return cast(Tensor, found)
        if len(self.statements) > MAX_TENSORS:
            raise Refused(f"the graph has more than {MAX_TENSORS:,} primitives")
        count = _checked_count(x.shape)
        if count == 0 and not (x.varies or isinstance(x, Literal | Expand)):
            return self.literal(np.zeros(cast(tuple[int, ...], x.shape)), x.dtype)
        x.builder = self
        x.node = self.node
        parts = flattened(x.field_values)
        x.operands = (*[part for part in parts if isinstance(part, Tensor)], *x.captured())
        x.constant = count is not None and not x.varies and all(map(_is_constant, parts))
        return self.keep(self._constants.setdefault(x.key, x) if x.constant else x)

    def keep(self, x: Tensor) -> Tensor:
        """Adds a tensor that an earlier graph has too."""
        known = len(self.made)
        found: Tensor = self.made.setdefault(x.key, x)
        if len(self.made) > known:
            self.statements.append(x)
            for size in x.shape:
                if not isinstance(size, int):
                    self.natural[size] = None
        return found

    def literal(self, value: Any, dtype: str) -> Tensor:
        array = np.asarray(value)
        if is_symbolic(array):
            array = from_sizes(sizes_of(array), array.shape, dtype)
        else:
            with np.errstate(all="ignore"):
                array = array.astype(NUMPY_TYPES[dtype])
        content: Any = tuple(sizes_of(array)) if is_symbolic(array) else array.tobytes()
        is_uniform = array.size > 1 and content == content[: len(content) // array.size] * array.size
        if is_uniform:
            first = self.literal(array[(slice(1),) * array.ndim], dtype)
            return self.add(Expand(first, shape=array.shape, dtype=dtype, value=array))
        return self.add(Literal(content, shape=array.shape, dtype=dtype, value=array))

    def sizes(self, sizes: Sequence[Size]) -> Tensor:
        return self.literal(from_sizes(sizes, (len(sizes),), "s64"), "s64")

    def scalar(self, number: Size | float, dtype: str) -> Tensor:
        if isinstance(number, Polynomial):
            return self.literal(from_sizes([number], (), "s64"), "s64").to(dtype)
        if isinstance(number, int) and dtype not in FLOATS:
            return self.literal(from_sizes([number], (), dtype), dtype)
        # Halves are computed in f32, so a formula's own numbers keep that precision.
        held = NUMPY_TYPES["f32" if dtype in ("f16", "bf16") else dtype]
        with np.errstate(over="ignore"):
            return self.add(Literal(repr(number), shape=(), dtype=dtype, value=np.array(number, held)))

    def like(self, operand: Any, model: Tensor) -> Tensor:
        """A number or a size as a tensor of the model's type. A tensor stays as it is."""
        return operand if isinstance(operand, Tensor) else self.scalar(operand, model.dtype)


@lru_cache(maxsize=1024)
def _checked_count(shape: Shape) -> int | None:
    """The number of elements, or None if a size is free. Refuses a shape that no tensor can have."""
    fixed = [size for size in shape if isinstance(size, int)]
    if len(shape) > MAX_RANK:
        raise Refused(f"a tensor has {len(shape)} axes, and the limit is {MAX_RANK}")
    if min(fixed, default=0) < 0 or math.prod(max(size, 1) for size in fixed) > MAX_ELEMENTS:
        raise Refused(f"no tensor can have the shape {list(shape)}")
    return math.prod(fixed) if len(fixed) == len(shape) else None


def flattened(values: Iterable[Any]) -> list[Any]:
    """The values, with each tuple opened at any depth."""
    parts = []
    for value in values:
        if isinstance(value, tuple):
            parts += flattened(value)
        else:
            parts.append(value)
    return parts


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """The value with each part changed that `flattened` would give."""
    if not isinstance(value, tuple):
        return change(value)
    parts = [mapped(part, change) if isinstance(part, tuple) else change(part) for part in value]
    return tuple(parts) if type(value) is tuple else type(value)(*parts)


def _is_constant(part: object) -> bool:
    return part.constant if isinstance(part, Tensor) else not isinstance(part, Polynomial)


def in_order(
    roots: Iterable[Tensor], operands: Callable[[Tensor], Sequence[Tensor]] = lambda tensor: tensor.operands
) -> list[Tensor]:
    """These tensors and all that they depend on, each after its operands."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        tensor, is_ready = pending.pop()
        if is_ready:
            order.append(tensor)
        elif tensor not in seen:
            seen.add(tensor)
            pending.append((tensor, True))
            pending += [(operand, False) for operand in reversed(operands(tensor))]
    return order
