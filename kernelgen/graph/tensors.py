"""The graph of primitives: its nodes, and what it has learnt about sizes. A tensor's `op` is one of these:

- input, weight: `data` is its name.
- literal: `value` holds it. iota: 0, 1, 2, … along its one axis. buffer: it lies dense in the `Buffer` that `data` is.
- reshape, expand, permute, slice: views. `data` has the operand's axis for each axis, or the starts and the steps.
- map: the operands have its shape, and `data` is the function with its alpha and beta.
- reduce, scan: `data` is the function and the axes. A reduction leaves those as 1.
- take: the source, then indices of the result's shape. For each axis of the source, `data[0]` has the axis that
  it follows, or None for the next index. An index out of range is clamped.
- concat: `data` is the axis.
- scatter: the target, the updates, then indices of their shape. `data` is a take's, and a function or None.
- kernel: `data` names a kernel of dense arrays, and has its sizes.
- columns: indices, then a matmul's further operands. `data` is its `Coding` and its type. See `tables.py`.
- matmul, conv: see `products.py`. branch, loop, part, parameter: see `control.py`.

Tensors are immutable, and equal ones are made once. The functions in `views.py` and `primitives.py` make them.
"""

import itertools
import math
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelgen.config.graph import Compression
from kernelgen.graph.folding import NUMPY_TYPES, Array, from_sizes, is_symbolic, sizes_of
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Shape, Size
from kernelgen.ir.errors import Refused

FLOATS = ("f32", "f16", "bf16", "f64")
VIEWS = ("reshape", "expand", "permute", "slice")
FOLDED_ELEMENTS = 256  # larger tensors are never computed while compiling
MAX_RANK = 16
MAX_TENSORS = 2_000_000  # 40 for each node that a graph may have
MAX_ELEMENTS = 2**48
CALLS = algebra.Atom("read", (), (0, 2**60), 0, "-1[calls]")
ENTROPY = algebra.Atom("read", (), (0, 2**60), 0, "-1[entropy]")  # a random number that each call draws


@dataclass(eq=False, repr=False)
class Tensor:
    graph: "Graph"
    op: str
    operands: tuple["Tensor", ...]
    data: Any
    shape: Shape
    dtype: str
    serial: int  # the order in which tensors and checks were made
    node: int  # the first of the config's nodes that made it
    constant: bool  # it is the same in every call
    value: Array | None = None

    __array_ufunc__ = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return algebra.product(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def core(self) -> "Tensor":
        """What it is a broadcast of."""
        return self.operands[0] if self.op == "expand" else self

    @property
    def base(self) -> "Tensor":
        """What it is a view of."""
        tensor = self
        while tensor.op in VIEWS:
            tensor = tensor.operands[0]
        return tensor

    @property
    def number(self) -> Any:
        """The value of every element, if there is one and it is known while compiling."""
        value = self.core.value
        return None if value is None or value.size != 1 or is_symbolic(value) else value.item()

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> bool:
        return True

    def apply(self, function: str, *others: Any, **options: Any) -> "Tensor":
        from kernelgen.graph.primitives import apply

        return apply(function, self, *others, **options)

    def _reversed(self, function: str, other: Any) -> "Tensor":
        return self.graph.like(other, self).apply(function, self)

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
        return self._reversed("sub", other)

    def __truediv__(self, other: Any) -> "Tensor":
        """Integers round towards zero."""
        return self.apply("div", other)

    def __rtruediv__(self, other: Any) -> "Tensor":
        return self._reversed("div", other)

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
        return self._reversed("less", other)

    def __ge__(self, other: Any) -> "Tensor":
        return self._reversed("at_most", other)

    def eq(self, other: Any) -> "Tensor":
        return self.apply("equal", other)


@dataclass(frozen=True)
class Check:
    """A relation between sizes that each call must satisfy."""

    size: Size
    is_zero: bool  # or else it is not negative
    message: tuple[str | Size, ...]  # text, and sizes whose values go between
    serial: int
    node: int
    waits: bool = False  # it holds only if the steps before it pass, so it cannot be evaluated ahead of them
    other_case: tuple[str, bool] | None = None  # for a call that fails it: see `cases.py`


class SameName(Exception):
    """Sizes of inputs that are declared with this name have met, so the graph is made again with one size for all."""


@dataclass
class Scope:
    """The whole graph, or the body of a branch or a loop."""

    checks: dict[tuple[Size, bool], Check] = field(default_factory=dict)
    reads: dict[Tensor, dict[algebra.Atom, int]] = field(default_factory=dict)  # the elements that have become sizes
    first: int = -1  # the serial at which it begins


class Graph:
    def __init__(self, compress: Compression | None = None, tied: Mapping[Hashable, Tensor] | None = None) -> None:
        self.compress, self.remarks = compress, dict[int, str]()  # on the nodes that are not compressed as asked
        self.layers: dict[Hashable, Tensor] = {}  # the products with constant weights, by the key of those as a table
        self.tables: set[Hashable] = set()  # the keys of the tables whose rows are looked up
        self.tied = tied or {}  # the layers that are both, of an earlier graph
        self.node = -1  # the one that is being translated
        self.place = ""  # the node inside that one's bodies, as the start of a message
        self.scope = Scope()
        self.names: Mapping[algebra.Atom, str] = {}  # of the inputs' sizes that share a declared name with another
        self.made: ChainMap[Hashable, Tensor] = ChainMap()
        self.natural: ChainMap[Size, None] = ChainMap()  # the sizes that are known not to be negative
        self.counters: list[Size] = [CALLS.size]  # and those of the loops around the node
        self.rank_follows_data = False  # what is made from now on takes a condition on data for granted
        self._serials = itertools.count()

    @property
    def is_in_loop(self) -> bool:
        return len(self.counters) > 1

    def serial(self) -> int:
        if (serial := next(self._serials)) > MAX_TENSORS:
            raise Refused(f"the graph has more than {MAX_TENSORS:,} primitives")
        return serial

    def make(
        self, op: str, operands: Sequence[Tensor], data: Any, shape: Iterable[Size], dtype: str, value: Any = None
    ) -> Tensor:
        """With no simplification."""
        shape = tuple(shape)
        key = op, tuple(operands), data, shape, dtype
        if (found := self.made.get(key)) is not None:
            return found
        if len(shape) > MAX_RANK:
            raise Refused(f"a tensor has {len(shape)} axes, and the limit is {MAX_RANK}")
        fixed = [size for size in shape if isinstance(size, int)]
        if min(fixed, default=0) < 0 or math.prod(max(x, 1) for x in fixed) > MAX_ELEMENTS:
            raise Refused(f"no tensor can have the shape {list(shape)}")
        if 0 in fixed and op not in ("literal", "input", "buffer", "expand") and len(fixed) == len(shape):
            return self.literal(np.zeros(fixed), dtype)
        sizes = [*shape, *(_sizes_in(data) if op == "slice" else ()), *(_sizes_in(data) if op == "literal" else ())]
        constant = op not in ("input", "buffer", "parameter", "branch", "loop") and all(x.constant for x in operands)
        constant = constant and all(isinstance(size, int) for size in sizes)
        self.natural.update(dict.fromkeys(size for size in shape if not isinstance(size, int)))
        tensor = Tensor(self, op, tuple(operands), data, shape, dtype, self.serial(), self.node, constant, value)
        self.made[key] = tensor
        return tensor

    def literal(self, value: Any, dtype: str) -> Tensor:
        array = np.asarray(value)
        if is_symbolic(array):
            array = from_sizes(sizes_of(array), array.shape, dtype)
        else:
            with np.errstate(all="ignore"):
                array = array.astype(NUMPY_TYPES[dtype])
        identity: Any = tuple(sizes_of(array)) if is_symbolic(array) else array.tobytes()
        if array.size > 1 and identity == identity[: len(identity) // array.size] * array.size:
            one = self.literal(array[(slice(1),) * array.ndim], dtype)
            return self.make("expand", [one], None, array.shape, dtype, array)
        return self.make("literal", (), identity, array.shape, dtype, array)

    def sizes(self, sizes: Sequence[Size]) -> Tensor:
        return self.literal(from_sizes(sizes, (len(sizes),), "s64"), "s64")

    def scalar(self, number: Size | float, dtype: str) -> Tensor:
        if isinstance(number, algebra.Polynomial):
            return self.literal(from_sizes([number], (), "s64"), "s64").to(dtype)
        if isinstance(number, int) and dtype not in FLOATS:
            return self.literal(from_sizes([number], (), dtype), dtype)
        # Halves are computed in f32, so a formula's own numbers keep that precision.
        with np.errstate(over="ignore"):
            return self.make("literal", (), repr(number), (), dtype, np.array(number, _precise(dtype)))

    def like(self, operand: Any, model: Tensor) -> Tensor:
        return operand if isinstance(operand, Tensor) else self.scalar(operand, model.dtype)

    # Relations between sizes

    def is_natural(self, size: Size) -> bool:
        return algebra.at_least(size, 0) or size in self.natural

    def _check(self, size: Size, is_zero: bool, message: Iterable[str | Size]) -> None:
        low, high = algebra.bounds(size)
        if low == high == 0 or (not is_zero and self.is_natural(size)):
            return
        if high < 0 or (is_zero and low > 0):
            raise Refused("".join(map(str, message)))
        self._add_check(size, is_zero, message)

    def _add_check(self, size: Size, is_zero: bool, message: Iterable[str | Size]) -> None:
        placed = (self.place, *message) if self.place else tuple(message)
        check = Check(size, is_zero, placed, self.serial(), self.node, self.rank_follows_data)
        self.scope.checks.setdefault((size, is_zero), check)

    def require_natural(self, size: Size, *message: str | Size) -> None:
        self._check(size, False, message)
        if not isinstance(size, int):
            self.natural[size] = None

    def require_valid(self, size: Size, *message: str | Size) -> None:
        """As `require_natural`, for a value on which no shape depends.

        A loop may take no turn, so in its body even a sure failure is left to the call.
        """
        if self.is_in_loop and algebra.at_least(-1, size):
            self._add_check(size, False, message)
        else:
            self.require_natural(size, *message)

    def require_equal(self, a: Size, b: Size, *message: str | Size) -> None:
        self._notice(a, b)
        self._check(a - b, True, [*message, ": ", a, " is not ", b])

    def _notice(self, a: Size, b: Size) -> None:
        if a != b and self.names:
            mine, theirs = (set(algebra.unknowns(size)) for size in (a, b))
            for one, other in itertools.product(sorted(mine - theirs), sorted(theirs)):
                if one in self.names and self.names[one] == self.names.get(other):
                    raise SameName(self.names[one])
            for one, other in itertools.product(sorted(theirs - mine), sorted(mine)):
                if one in self.names and self.names[one] == self.names.get(other):
                    raise SameName(self.names[one])

    def broadcast(self, a: Size, b: Size) -> Size:
        """The size of a result whose operands have these. Either may turn out to be 1."""
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        self._notice(a, b)
        message = ["the sizes ", a, " and ", b, " do not broadcast"]
        for one, other in ((a, b), (b, a)):
            # Rows of a table up to some length, as of position embeddings, are 1 only if that length is.
            cut = algebra.as_atom(one)
            if cut and cut.op == "min" and any(x == other and algebra.at_least(y, 2) for x, y in _both_ways(cut)):
                self._check(a - b, True, message)
                return other
        mismatch = algebra.differs(a, b) * algebra.differs(a, 1) * algebra.differs(b, 1)
        if not (set(algebra.broadcast_members(a)) >= set(algebra.broadcast_members(b))):
            self._check(mismatch, True, message)
        for size in (a, b):
            if algebra.differs(size, 1) == 1:
                return size if isinstance(size, int) or not isinstance(a + b - size, int) else a + b - size
        return algebra.broadcast(a, b)


def _both_ways(atom: algebra.Atom) -> Iterator[tuple[Size, ...]]:
    return itertools.permutations(atom.operands)


def _precise(dtype: str) -> Any:
    return NUMPY_TYPES["f32" if dtype in ("f16", "bf16") else dtype]


def _sizes_in(data: Any) -> Iterator[Size]:
    for part in data if isinstance(data, tuple) else ():
        yield from _sizes_in(part) if isinstance(part, tuple) else [part]


def in_order(roots: Iterable[Tensor], operands: Any = lambda tensor: tensor.operands) -> list[Tensor]:
    """These tensors and all that they depend on, each after its operands."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        tensor, ready = pending.pop()
        if ready:
            order.append(tensor)
        elif tensor not in seen:
            seen.add(tensor)
            pending += [(tensor, True), *((operand, False) for operand in reversed(operands(tensor)))]
    return order


def fingerprint(*constants: Tensor) -> Hashable:
    """Equal for constants that are made alike, even in two branches or two graphs."""
    places = {x: place for place, x in enumerate(in_order(constants))}
    parts = ((x.op, x.data, x.shape, x.dtype, *map(places.get, x.operands)) for x in places)
    return *parts, *map(places.get, constants)
