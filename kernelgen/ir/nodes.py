"""The primitives, apart from the products and control flow. Each result's shape and type are fields of `Tensor`."""

from typing import ClassVar

from kernelgen.ir.algebra import Atom, Shape, Size
from kernelgen.ir.graphs import Branch, ResultOf
from kernelgen.ir.tensors import Leaf, Tensor, TensorView, primitive

Indices = tuple[Tensor | int, ...]  # for each axis: a tensor of indices, or the axis whose own index is used


# Leaves


@primitive
class Input(Leaf):
    name: str

    varies = True
    has_effect = True


@primitive
class RetypedPast(Input):
    """A cache's input, in another type than the model's own."""

    own_dtype: str
    head_size: Size | None  # if its last axis is a row of s8


@primitive
class Weight(Leaf):
    """A constant that the caller supplies at load."""

    name: str


@primitive
class Iota(Leaf):
    """0, 1, 2, … along its one axis."""


# Views. `Expand` is in `tensors.py`, as a literal of equal elements is one.


@primitive
class Reshape(TensorView):
    pass


@primitive
class Permute(TensorView):
    axes: tuple[int, ...]  # the source's axis for each of the result's

    def is_consistent(self) -> bool:
        return self.shape == tuple(self.source.shape[axis] for axis in self.axes) and super().is_consistent()


@primitive
class Slice(TensorView):
    starts: tuple[Size, ...]
    steps: tuple[Size, ...]

    def is_consistent(self) -> bool:
        return self.rank == self.source.rank == len(self.starts) == len(self.steps) and super().is_consistent()


@primitive
class Stored(TensorView):
    """The source itself, which its user should load rather than compute."""


# What a kernel's formula can compute


@primitive
class Elementwise(Tensor):
    """Each element depends on the same element of each operand."""

    def is_consistent(self) -> bool:
        return all(x.shape == self.shape for x in self.operands)


@primitive
class Map(Elementwise):
    """A function of `maths/functions.py` with its parameters, or a conversion to the result's type."""

    function: str
    arguments: tuple[Tensor, ...]
    alpha: float = 0
    beta: float = 0
    rounds: bool = False  # of a cast to f16: its users may not look through it. See `graph/halves.py`

    # The names under which `patterns.py` binds the arguments.

    @property
    def first(self) -> Tensor:
        return self.arguments[0]

    @property
    def second(self) -> Tensor:
        return self.arguments[1]

    @property
    def third(self) -> Tensor:
        return self.arguments[2]


@primitive
class Requantize(Elementwise):
    """round(source) + zero_point, saturated to bytes. The source is scaled integer sums, so it is never NaN."""

    source: Tensor
    zero_point: int


@primitive
class Reduce(Tensor):
    """The reduced axes stay, with size 1."""

    function: str
    source: Tensor
    axes: tuple[int, ...]

    def is_consistent(self) -> bool:
        return self.shape == tuple(1 if axis in self.axes else size for axis, size in enumerate(self.source.shape))


@primitive
class Scan(Tensor):
    """The running reduction along an axis, each element included."""

    function: str
    source: Tensor
    axis: int


@primitive
class Take(Tensor):
    """`source[indices]`. Tensors of indices have the result's shape, and one out of range is clamped."""

    source: Tensor
    indices: Indices

    def is_consistent(self) -> bool:
        return len(self.indices) == self.source.rank and all(x.shape == self.shape for x in self.operands[1:])


@primitive
class Scatter(Tensor):
    """The target after `target[indices] = updates`, in order. Tensors of indices have the updates' shape."""

    target: Tensor
    indices: Indices
    updates: Tensor
    function: str | None = None  # combines the old value and the new one
    in_place: bool = False  # the target has no other user, so it is not copied first

    def is_consistent(self) -> bool:
        return self.shape == self.target.shape and all(x.shape == self.updates.shape for x in self.operands[1:])


@primitive
class Concat(Tensor):
    parts: tuple[Tensor, ...]
    axis: int

    def is_consistent(self) -> bool:
        return self.shape[self.axis] == sum(part.shape[self.axis] for part in self.parts)


@primitive
class KVCache(Concat):
    """An output that is the input `past` with more joined to it. The first part is what `past` contributes.

    A stream gives one buffer for both, with room to grow. Then the first part is in place already.
    """

    past: Tensor


def cache_of(output: Tensor) -> KVCache | None:
    """The cache that an output is, with any scatter into it. In a merged decoder it lies in a branch."""
    match output:
        case (KVCache() as cache) | Scatter(KVCache() as cache, in_place=True):
            return cache
        case ResultOf(Branch() as branch, index) if branch.yes.results[index] not in branch.yes.captured:
            return cache_of(branch.yes.results[index])
    return None


@primitive
class StreamState(Tensor):
    """What a stream must know of a decoder besides its caches. Inputs and outputs are given by their places."""

    # An input and an output that never change, as cross-attention's keys, and whether the first call is fed that
    kept: tuple[tuple[int, int, bool], ...]
    flag: int | None  # the input with which a merged decoder asks whether there is a past
    first_written: Size  # the lowest slot of any cache that the call may have changed

    varies = True
    has_effect = True


# What the pass `expand_composites` spells out, once the passes before it have had their look


@primitive
class Softmax(Tensor):
    source: Tensor
    axes: tuple[int, ...]
    empty_rows_are_zero: bool = False  # otherwise a row of minus infinity gives NaN
    sink: Tensor | None = None  # one more score in each row, whose weight is dropped
    exp: str = "exp_of_negative"  # or a coarser version of that function


@primitive
class Cleared(Tensor):
    """A cache `[batch, heads, slots, size]` with zeros from slot `end` on, where the source may hold anything."""

    source: Tensor
    end: Tensor  # s64, `[batch or 1, 1, 1, 1]`


# Layouts


@primitive
class Contiguous(Tensor):
    """The source in memory, in a layout that a kernel needs. It is copied only if it does not lie so."""

    source: Tensor

    def is_consistent(self) -> bool:
        return (self.shape, self.dtype) == (self.source.shape, self.source.dtype)


@primitive
class Dense(Contiguous):
    """In row-major order."""


@primitive
class MatrixOperand(Contiguous):
    """With a stride for each axis, of which one of the last two is 1."""


# Kernels of dense arrays


@primitive
class OwnKernel(Tensor):
    """A kernel whose arguments are the dense operands in order, the result, and then its sizes."""

    kernel: ClassVar[str]  # the `op` of its config
    is_by_rows: ClassVar[bool] = False  # of the first operand, each row of the result needs only that same row

    def settings(self) -> dict[str, object]:
        """The other fields of its config."""
        return {}

    def sizes(self) -> Shape:
        raise NotImplementedError


@primitive
class InSlices(Tensor):
    """Says that a call may take its batch a slice at a time, and how many entries a slice should have at most."""

    batch: Atom
    most: Size

    varies = True
    has_effect = True


@primitive
class ReadSize(Tensor):
    """Gives the unknown `atom` the value of an element of an s64 tensor, clamped to the atom's bounds."""

    source: Tensor
    index: int
    atom: Atom

    varies = True
    has_effect = True
