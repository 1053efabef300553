"""A 1×1 convolution of an upsampled image becomes the upsampled convolution, which has fewer pixels to multiply.

Feature pyramids join such images along the channels first. The convolution is then a sum over the parts.
"""

import functools
from dataclasses import replace

from kernelgen.graph.primitives import concat
from kernelgen.ir.algebra import OPERATORS, Size, fold, product
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Concat, Reshape, Slice, Take
from kernelgen.ir.patterns import Add, Mul
from kernelgen.ir.products import PLAIN, Conv, Window
from kernelgen.ir.rewriting import rewrite
from kernelgen.ir.tensors import Expand, Tensor, TensorView, in_order
from kernelgen.ir.views import expand, narrow, replaced, reshape_unchecked, viewed
from kernelgen.passes.options import PassOptions

POINTWISE = Window((1, 1), (1, 1), (0, 0), (0, 0), 1)
NOMINAL = 1024
LEAST_SAVING = 3  # vectors of products for each output, which pay for adding the parts in a pass over memory


def convolve_before_upsampling(graph: Graph, options: PassOptions) -> Graph:
    return rewrite(graph, {Conv: functools.partial(_by_parts, least=LEAST_SAVING * options.target.lanes)})


def _by_parts(x: Conv, least: int) -> Tensor | None:
    """`least` is the number of products that a part must save for each output."""
    is_plain = x.coding == PLAIN and x.src.dtype == "f32" and x.weights.constant and not x.is_exact
    if not is_plain or x.window != POINTWISE or x.weights.shape[2:] != (1, 1):
        return None
    parts = x.src.parts if isinstance(x.src, Concat) and x.src.axis == 1 else (x.src,)
    if all(_saving(part) < least for part in parts):
        return None
    terms, other_parts, other_weights = [], [], []
    start: Size = 0
    for part in parts:
        weights = narrow(x.weights, 1, start, part.shape[1])
        start += part.shape[1]
        if _saving(part) >= least:
            terms.append(_resampled(part, _convolved(x, _steps(part)[0], weights)))
        else:
            other_parts.append(part)
            other_weights.append(weights)
    if other_parts:
        terms.append(_convolved(x, concat(other_parts, 1), concat(other_weights, 1)))
    return functools.reduce(Tensor.__add__, terms)


def _saving(part: Tensor) -> float:
    """Counts the products for each output that are saved by convolving this part before it is resampled."""
    counts = [_nominal(step.count) for step in _steps(part)]
    return _nominal(part.shape[1]) * (1 - counts[0] / max(*counts, 1))


def _nominal(size: Size) -> int:
    """Typical values must not decide how a result is rounded, so here every unknown has the same one."""
    return int(fold(size, lambda _: NOMINAL, {**OPERATORS, "//": lambda a, b: a // (b or 1)}))


def _convolved(like: Conv, src: Tensor, weights: Tensor) -> Tensor:
    """`src` has any number of axes after its channels."""
    image = src if src.rank == 4 else reshape_unchecked(src, (*src.shape[:2], 1, product(src.shape[2:])))
    y = like.builder.add(replace(like, src=image, weights=weights, shape=replaced(image.shape, 1, like.shape[1])))
    return reshape_unchecked(y, replaced(src.shape, 1, like.shape[1]))


def _steps(x: Tensor) -> list[Tensor]:
    """Returns the image that `x` is a linear resampling of, the same for every channel, and the steps up to `x`."""
    steps = in_order([x], _sources)
    return steps if all(map(_sources, steps[1:])) else [x]


def _sources(x: Tensor) -> tuple[Tensor, ...]:
    """Returns the images that `x` is made of, if it is a step of a resampling."""
    match x:
        case TensorView(source) | Take(source) if source.shape[:2] != x.shape[:2]:
            return ()
        case Reshape(source) | Expand(source) | Slice(source, (0, 0, *_), (1, 1, *_)):
            return (source,)
        case Take(source, (0, 1, *places)) if all(map(_ignores_channels, places)):
            return (source,)
        case Mul(Take() as taken, weight) if _ignores_channels(weight):
            return (taken,)
        case Add(left, Mul(Take()) as right):
            return left, right
    return ()


def _ignores_channels(x: Tensor | int) -> bool:
    return x != 1 if isinstance(x, int) else x.core.shape[1] == 1


def _resampled(part: Tensor, image: Tensor) -> Tensor:
    """Resamples an image, which may have other channels, as `part` does its own."""
    origin, *steps = _steps(part)
    new = {origin: image}
    for x in steps:
        shape = replaced(x.shape, 1, image.shape[1])
        match x:
            case TensorView(source):
                new[x] = viewed(replace(x, shape=shape), new[source])
            case Take(source, indices):
                places = tuple(each if isinstance(each, int) else expand(each.core, shape) for each in indices)
                new[x] = x.builder.add(Take(new[source], places, shape=shape, dtype=x.dtype))
            case Mul(taken, weight):
                new[x] = new[taken] * weight.core
            case Add(left, right):
                new[x] = new[left] + new[right]
    return new[part]
