"""Finds the products that must stay in f32 at every level of precision.

A level bounds an error relative to the size of a whole row. That is no bound for what turns a small error into a large
one: a rounding, an index, an angle or a logarithm. Another product on the way blurs the errors of those before it, so
most rules take only the nearest products.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Polynomial
from kernelgen.ir.graphs import Control, Graph, Loop, ResultOf
from kernelgen.ir.nodes import Input, Map, OwnKernel, ReadSize, Reduce, Scatter, Softmax, Take, Weight
from kernelgen.ir.patterns import Add, Cast, Mul
from kernelgen.ir.products import Conv, MatMul, Product, Recurrence
from kernelgen.ir.tensors import Tensor, in_order

_COUNTING_TYPES = ("s32", "u32", "s64", "u64")  # narrower integers hold samples or codes, and these positions or ids
_SAMPLES_A_FRAME = 32  # a vocoder's layers at so coarse a rate, or a coarser one, set the phase of its wave
_SPARE_FRAMES = 4  # that a transposed convolution computes beyond its input's end
_COLOURS = 4  # an image of at most so many channels holds raw pixels
_JUMPS = ("floor", "ceil", "mod", "remainder")
# The logarithm of one of these is about as accurate as its argument.
_SQUASHING = ("exp", "exp_of_negative", "logistic", "soft_relu", "tanh", "erf")


def delicate_products(graph: Graph, classical: Collection[int]) -> dict[Tensor, str]:
    """Gives the reason for each. `classical` has the nodes of ai.onnx.ml."""
    flow = _Flow(graph)
    rules = {
        "it multiplies positions, a mask or a table, such as a Fourier transform's": _tables,
        "its result decides a size": _deciding_sizes,
        "its result decides which elements or which branch later layers take": _deciding_indices,
        "its result is rounded to whole numbers, or must equal a number": _rounded,
        "its results are compared with thresholds of their own, as a tree's features are": _thresholded,
        "its result is an angle": _angles,
        "its small results count as much as its large ones, as in a spectrum": _spectra,
        "it leads to a vocoder's later stages, which turn a small error into another phase": _before_vocoders,
        "its filters cancel on an image's smooth parts, and a norm enlarges what is left": _patch_embeddings,
    }
    reasons: dict[Tensor, str] = {}
    for reason, rule in rules.items():
        for x in rule(flow):
            reasons.setdefault(x, reason)
    for x in flow.nearest(x for x in flow.tensors if x.node in classical):
        reasons.setdefault(x, "it is in or just before a classical model, whose features have any scales")
    return reasons


class _Flow:
    """Where each tensor's elements come from, also across branches and the turns of loops."""

    def __init__(self, graph: Graph) -> None:
        self.tensors = list(graph.all_tensors())
        self.products = [x for x in self.tensors if isinstance(x, Product)]
        self._carried: dict[Tensor, Sequence[Tensor]] = {}  # what a loop's parameter may hold
        for x in self.tensors:
            if isinstance(x, Loop):
                for parameter, *values in zip(x.body.inputs, x.initial, x.body.results, strict=False):
                    self._carried[parameter] = values

    def sources(self, x: Tensor) -> Sequence[Tensor]:
        match x:
            case ResultOf(Loop(initial, body), index):
                return [*initial[index : index + 1], body.results[index]]
            case ResultOf(Control(bodies=bodies), index):
                return [body.results[index] for body in bodies]
        return self._carried.get(x) or x.operands

    def before(self, ends: Iterable[Tensor], stops: Callable[[Tensor], bool] = lambda x: False) -> list[Tensor]:
        """The ends and all that leads to them. A tensor that `stops` is included, and its sources are not."""
        return in_order(ends, lambda x: () if stops(x) else self.sources(x))

    def after(self, starts: Iterable[Tensor]) -> set[Tensor]:
        """The starts and all that they lead to."""
        users: dict[Tensor, list[Tensor]] = {}
        for x in self.tensors:
            for source in self.sources(x):
                users.setdefault(source, []).append(x)
        return set(in_order(starts, lambda x: users.get(x, ())))

    def nearest(self, ends: Iterable[Tensor], stops: Callable[[Tensor], bool] = lambda x: False) -> list[Product]:
        """The products that lead to the ends with no other product, and nothing that `stops`, on the way."""
        reached = self.before(ends, lambda x: isinstance(x, Product) or stops(x))
        return [x for x in reached if isinstance(x, Product)]

    def read_for(self, sizes: Iterable[object]) -> list[Tensor]:
        """The tensors from which these sizes are read."""
        atoms: set[Atom] = set()
        for size in {size for size in sizes if isinstance(size, Polynomial)}:
            atoms.update(algebra.unknowns(size))
        return [x.source for x in self.tensors if isinstance(x, ReadSize) and x.atom in atoms]


def _tables(flow: _Flow) -> Iterator[Tensor]:
    """Products with a factor that holds nothing measured or learned."""
    data = flow.after(filter(_is_data, flow.tensors))
    for x in flow.products:
        if not isinstance(x, Recurrence) and not (x.src in data and x.weights in data):
            yield x


def _is_data(x: Tensor) -> bool:
    return isinstance(x, Weight) or (isinstance(x, Input) and x.dtype not in (*_COUNTING_TYPES, "bool"))


def _deciding_sizes(flow: _Flow) -> Iterator[Tensor]:
    """All products before a magnitude that is rounded to a size, as a sound's duration is.

    A count of chosen elements, such as a detector's boxes, is no such size: the whole model lies before it.
    """
    read = flow.read_for(size for x in flow.tensors for size in x.shape)
    integers = flow.before(read, lambda x: x.is_float or x.dtype == "bool" or isinstance(x, OwnKernel))
    magnitudes = [x.first for x in integers if isinstance(x, Cast) and x.first.is_float]
    return (x for x in flow.before(magnitudes, lambda x: x.dtype == "bool") if isinstance(x, Product))


def _deciding_indices(flow: _Flow) -> list[Product]:
    """Routers and codebooks. A choice that no product follows, such as the best class, can only swap near ties."""
    gathers = [x for x in flow.before(flow.products) if isinstance(x, Take | Scatter)]
    indices = [index for x in gathers for index in x.indices if isinstance(index, Tensor)]
    conditions = flow.read_for(value for x in flow.tensors if isinstance(x, Control) for value in x.field_values)
    return flow.nearest(indices + conditions)


def _rounded(flow: _Flow) -> list[Product]:
    """A sum that is exactly 3 in f32 must not become 2.9999."""
    ends: list[Tensor] = []
    for x in flow.tensors:
        match x:
            case Cast(source) if source.is_float and x.dtype in _COUNTING_TYPES:
                ends.append(source)
            case Map(function, arguments) if function in _JUMPS and x.is_float:
                ends += arguments
            case Map("equal", arguments) if arguments[0].is_float and any(map(_may_be_missed, arguments)):
                ends += arguments
    return flow.nearest(ends, lambda x: not x.is_float or isinstance(x, Softmax))


def _may_be_missed(x: Tensor) -> bool:
    """True for a number that a rounded product may miss. It still gives exact zeros and infinities."""
    return x.number is not None and 0 < abs(x.number) < float("inf")


def _thresholded(flow: _Flow) -> list[Product]:
    """Trees that are exported as matrices select raw features, so a small one would get the error of a large one."""
    ends: list[Tensor] = []
    for x in flow.tensors:
        match x:
            case Map("less" | "at_most", arguments) if any(map(_are_thresholds, arguments)):
                ends += arguments
    return flow.nearest(ends, lambda x: not x.is_float)


def _are_thresholds(x: Tensor) -> bool:
    return x.is_float and x.core.constant and x.core.count != 1


def _angles(flow: _Flow) -> list[Product]:
    """Rotary angles and Fourier features. A sine after a convolution is an activation, as in a vocoder."""
    angles = [x.first for x in flow.tensors if isinstance(x, Map) and x.function in ("sin", "cos")]
    return [x for x in flow.nearest(angles) if isinstance(x, MatMul)]


def _spectra(flow: _Flow) -> list[Product]:
    """A transform whose magnitudes are taken, and the last two products before a logarithm, as in log-mel features."""

    def squashes(x: Tensor) -> bool:
        return isinstance(x, Softmax) or (isinstance(x, Map) and x.function in _SQUASHING) or not x.is_float

    logarithms = [x.first for x in flow.tensors if isinstance(x, Map) and x.function == "log"]
    filters = flow.nearest(logarithms, squashes)
    transforms = flow.nearest((operand for x in filters for operand in x.operands), squashes)
    for x in flow.tensors:
        if isinstance(x, Add) and (real := _squared_product(x.first)) and (imaginary := _squared_product(x.second)):
            transforms += [real, imaginary]
    return filters + transforms


def _squared_product(x: Tensor) -> Product | None:
    match x:
        case Mul(left, right) if left is right and isinstance(left.base, Product):
            return left.base
    return None


def _before_vocoders(flow: _Flow) -> list[Product]:
    """All products up to the frames that 1-D convolutions upsample to a wave of one or two channels."""

    def rows(tensors: Iterable[Tensor]) -> list[Conv]:
        return [
            x
            for x in tensors
            if isinstance(x, Conv) and x.shape[2] == 1 and not algebra.at_least(2 * _SPARE_FRAMES, x.shape[3])
        ]

    frames: list[Tensor] = []
    for wave in rows(flow.products):
        if wave.shape[1] in (1, 2):
            for x in rows(flow.before([wave])):
                if algebra.at_least(wave.shape[3], _SAMPLES_A_FRAME * (x.shape[3] - _SPARE_FRAMES)):
                    frames.append(x)
    return [x for x in flow.before(frames) if isinstance(x, Product)]


def _patch_embeddings(flow: _Flow) -> list[Product]:
    """Convolutions of raw pixels whose results are normalised, as in a vision transformer."""
    summed = [x.source for x in flow.tensors if isinstance(x, Reduce) and x.function == "add"]
    return [x for x in flow.nearest(summed) if isinstance(x, Conv) and algebra.at_least(_COLOURS, x.src.shape[1])]
