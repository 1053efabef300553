"""The primitives that run on the product. A product of two integer factors is s32."""

from dataclasses import replace
from typing import NamedTuple, Self, cast

from kernelgen.ir.tensors import Tensor, primitive

PRODUCT_TYPES = ("f32", "f16", "bf16")
CHANNELS_LAST = (0, 2, 3, 1)  # how a convolution's kernel reads and writes images


class Coding(NamedTuple):
    """How a product's kernel turns its operands' elements into factors."""

    src_zero_point: Tensor | None = None  # s32: one number
    weights_zero_point: Tensor | None = None  # s32: one number, one for each column, or like the scales
    weights_scale: Tensor | None = None  # `[groups, n]`
    code_type: str | None = None  # of weights with scales. Two 4-bit codes share a byte along k
    group: int | None = None  # the rows of k that share a scale
    quantize: int | None = None  # src is rounded to 8 bits, in blocks of this many
    src_gains: Tensor | None = None  # those of the norm that makes src: one for each k. They only guide its rounding


PLAIN = Coding()


class Window(NamedTuple):
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]  # the padding of each axis
    after: tuple[int, ...]
    groups: int


@primitive
class Contraction(Tensor):
    """Sums that can pass through an epilogue on their way to memory."""

    src: Tensor
    weights: Tensor
    coding: Coding

    def with_factors(self, src: Tensor, weights: Tensor) -> Self:
        """Adds to the graph a product that differs only in these."""
        return cast(Self, self.builder.add(replace(self, src=src, weights=weights)))


@primitive
class MatMul(Contraction):
    """`[…, m, k]` by `[k, n]`, or by `[…, k, n]` with the same leading axes."""

    is_layer: bool = False  # it is a model's linear layer, whose weights may be compressed
    precision: str = "highest"

    def is_consistent(self) -> bool:
        same_batch = self.weights.rank == 2 or self.weights.shape[:-2] == self.src.shape[:-2]
        return same_batch and self.shape == (*self.src.shape[:-1], self.weights.shape[-1])


@primitive
class Conv(Contraction):
    """`[n, c, h, w]` by `[out, c / groups, kh, kw]`."""

    window: Window
    is_exact: bool = False  # its last bits matter, so each output must be the plain sum over its window
    precision: str = "highest"

    def is_consistent(self) -> bool:
        return self.shape[:2] == (self.src.shape[0], self.weights.shape[0]) and self.rank == self.src.rank == 4


@primitive
class Recurrence(Tensor):
    """A recurrent layer over `[steps, batch, input]`. The result has each step's output, and then the last states."""

    cell: str
    reverse: bool
    src: Tensor
    parameters: tuple[Tensor, ...]  # the weights for the input and for the state, and their two biases
    states: tuple[Tensor, ...]
    precision: str = "highest"


Product = MatMul | Conv | Recurrence  # what lowering makes, and the pass `set_precision` gives a level


@primitive
class TiedRows(Tensor):
    """Rows of a table, as f32, read as columns of a linear layer's packed weights. Indices are clamped."""

    index: Tensor
    weights: Tensor
    coding: Coding
    src_dtype: str  # of the layer, which helps to decide the packed format
    precision: str = "highest"  # likewise


@primitive
class CodedRows(Tensor):
    """The tensor `rows`: those of a quantised table at `index`. A layer could hold that table as these weights."""

    rows: Tensor
    index: Tensor
    weights: Tensor
    coding: Coding


@primitive
class Scores(Tensor):
    """Q·Kᵀ inside an `Attention`. Neither it nor what follows from it ever reaches memory."""

    queries: Tensor
    keys: (
        Tensor  # transposed: `[…, depth, keys]`. If they are s8, they are the codes in a cache's rows, as values may be
    )
    precision: str = "highest"


class Stretches(NamedTuple):
    """Where the entries of a batch lie in an operand that holds them packed. Each is s64, `[entries, 1, 1, 1]`."""

    first: Tensor  # the entry's first position that is there
    length: Tensor
    row: Tensor  # of the operand, at which that position lies


@primitive
class Attention(Tensor):
    """weights·values, where each row of the weights is a function of that row of one `Scores`."""

    weights: Tensor
    values: Tensor
    last_key: Tensor | None = None  # s64, `[…, queries, 1]`: no later key has any weight
    live_values: Tensor | None = None  # s64, `[batch or 1, 1, 1, 1]`: the values from this key on count as zeros
    key_stretches: Stretches | None = None  # keys and values are `[1, heads, …]`, and other keys have no weight
    query_stretches: Stretches | None = None  # so are the queries and the result
    precision: str = "highest"  # the kernel takes the finer of this and that of the `Scores`
    first_key: Tensor | None = None  # as `last_key`: no earlier key has any weight

    def is_consistent(self) -> bool:
        if self.query_stretches:
            return self.shape == self.values.shape
        return self.shape == (*self.weights.shape[:-1], self.values.shape[-1])
