"""Reductions, softmax and the norms."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from kernelgen_client.torch.builder import Builder, OnnxValue, Untranslatable, precise
from kernelgen_client.torch.operators.table import Rule, rule, rules

Dims = int | Sequence[int] | None


def _axes(x: OnnxValue, dims: Dims) -> list[int]:
    """An empty or missing `dims` stands for all axes."""
    return list(map(x.axis, [dims] if isinstance(dims, int) else dims or range(x.rank)))


def reduced(op: str, x: OnnxValue, axes: Sequence[int], keep: bool = True) -> OnnxValue:
    return x.apply(f"Reduce{op}", list(axes), keepdims=keep, noop_with_empty_axes=1)


def _reduction(op: str) -> Rule:
    """The elements first take the result's type. Bools are reduced as integers.

    Sums and products of integers wrap in PyTorch. Those of int64 do so in a graph too, where narrower ones saturate.
    """

    def translate(g: Builder, x: OnnxValue, dims: Dims = None, keep: bool = False, *_: Any) -> OnnxValue:
        dtype = torch.int32 if g.dtype == torch.bool else precise(g.dtype)
        if op in ("Sum", "Prod") and not dtype.is_floating_point:
            dtype = torch.int64
        return reduced(op, x.to(g.dtype).to(dtype), _axes(x, dims), keep)

    return translate


def _of_all(op: str) -> Rule:
    return lambda g, x, *_: _reduction(op)(g, x)


def _any(x: OnnxValue, dims: Dims = None, keep: bool = False, *, inverted: bool = False) -> OnnxValue:
    flags = ~x.to(torch.bool) if inverted else x.to(torch.bool)
    found = reduced("Max", flags, [] if dims == [] else _axes(x, dims), keep)
    return ~found if inverted else found


def _place(op: str, x: OnnxValue, dim: int | None, keep: bool) -> OnnxValue:
    y = x.to(torch.uint8) if x.dtype == torch.bool else x
    if dim is None:
        return y.reshape([-1]).apply(f"Arg{op}", dtype=torch.int64).reshape([1] * x.rank if keep else [])
    return y.apply(f"Arg{op}", dtype=torch.int64, axis=x.axis(dim), keepdims=keep)


def _variance(
    g: Builder, x: OnnxValue, dims: Dims, correction: float | None, keep: bool
) -> tuple[OnnxValue, OnnxValue]:
    """Return the variance and the mean."""
    axes = _axes(x, dims)
    y = x.precise()
    centred = y - reduced("Mean", y, axes)
    count = g.cast(math.prod(map(x.size, axes)), y.dtype) - (1 if correction is None else correction)
    return reduced("Sum", centred * centred, axes, keep) / count.apply("Max", 0), reduced("Mean", y, axes, keep)


rules({
    "sum": _of_all("Sum"), "sum.dim_IntList": _reduction("Sum"),
    "mean": _of_all("Mean"), "mean.dim": _reduction("Mean"),
    "prod": _of_all("Prod"), "prod.dim_int": _reduction("Prod"),
    "max amax": _reduction("Max"), "min amin": _reduction("Min"),
    "logsumexp": _reduction("LogSumExp"),
    "any any.dim any.dims": lambda g, *arguments: _any(*arguments),
    "all all.dim all.dims": lambda g, *arguments: _any(*arguments, inverted=True),
    "argmax": lambda g, *arguments: _place("Max", *arguments),
    "argmin": lambda g, *arguments: _place("Min", *arguments),
    "max.dim": lambda g, *arguments: (_reduction("Max")(g, *arguments), _place("Max", *arguments)),
    "min.dim": lambda g, *arguments: (_reduction("Min")(g, *arguments), _place("Min", *arguments)),
    "var.correction": lambda *arguments: _variance(*arguments)[0],
    "std.correction": lambda *arguments: _variance(*arguments)[0].apply("Sqrt"),
    "var_mean.correction": _variance,
    "cumsum": lambda g, x, dim, _: x.to(g.dtype).precise().apply("CumSum", g.cast(x.axis(dim), torch.int64)),
    "_softmax": lambda g, x, dim, _: x.precise().apply("Softmax", axis=x.axis(dim)),
    "_log_softmax": lambda g, x, dim, _: x.precise().apply("LogSoftmax", axis=x.axis(dim)),
    "_safe_softmax": lambda g, x, dim, _: x.to(g.dtype).apply("pytorch.Softmax", axis=x.axis(dim)),
})  # fmt: skip


@rule("linalg_vector_norm")
def _vector_norm(g: Builder, x: OnnxValue, order: float, dims: Dims, keep: bool, _: Any) -> OnnxValue:
    axes = _axes(x, dims)
    y = x.to(precise(g.dtype))
    if order == 2:
        return reduced("L2", y, axes, keep)
    if math.isinf(order):
        return reduced("Max" if order > 0 else "Min", y.apply("Abs"), axes, keep)
    if order == 0:
        return reduced("Sum", (~y.eq(0)).to(y.dtype), axes, keep)
    return reduced("Sum", y.apply("Abs").apply("Pow", order), axes, keep).apply("Pow", 1 / order)


def _standardised(x: OnnxValue, axes: Sequence[int], epsilon: float) -> tuple[OnnxValue, OnnxValue, OnnxValue]:
    """Return (x − mean) / σ, the mean, and 1 / σ, where σ = sqrt(variance + ε)."""
    mean = reduced("Mean", x, axes)
    centred = x - mean
    factor = 1 / (reduced("Mean", centred * centred, axes) + epsilon).apply("Sqrt")
    return centred * factor, mean, factor


def _affine(x: OnnxValue, weight: OnnxValue | None, bias: OnnxValue | None, after: int = 0) -> OnnxValue:
    """Scale and shift `x`, which has `after` more axes behind those of the parameters."""
    x = x if weight is None else x * weight.unsqueeze(*range(1, 1 + after))
    return x if bias is None else x + bias.unsqueeze(*range(1, 1 + after))


@rule("native_layer_norm")
def _layer_norm(
    _: Builder, x: OnnxValue, shape: Sequence[Any], weight: OnnxValue | None, bias: OnnxValue | None, epsilon: float
) -> tuple[OnnxValue, ...]:
    y, *statistics = _standardised(x.precise(), range(x.rank - len(shape), x.rank), epsilon)
    return _affine(y, weight, bias), *statistics


@rule("native_group_norm")
def _group_norm(
    g: Builder, x: OnnxValue, weight: OnnxValue | None, bias: OnnxValue | None, *more: Any
) -> tuple[OnnxValue, ...]:
    batch, channels, *image = x.sizes()
    groups, epsilon = more[-2:]
    grouped = x.precise().reshape([batch, groups, g.cast(channels, torch.int64) / groups, *image])
    y, *statistics = _standardised(grouped, range(2, x.rank + 1), epsilon)
    return _affine(y.reshape(x.sizes()), weight, bias, len(image)), *(z.reshape([batch, groups]) for z in statistics)


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    g: Builder, x: OnnxValue, weight: OnnxValue | None, bias: OnnxValue | None, *more: Any
) -> tuple[OnnxValue]:
    mean, variance, _, epsilon = more
    ones, zeros = (g.cast(number, mean.dtype).expand(mean.sizes()) for number in (1, 0))
    scale = ones if weight is None else weight
    shift = zeros if bias is None else bias
    return (x.apply("BatchNormalization", scale, shift, mean, variance, epsilon=float(epsilon)),)


@rule("_native_batch_norm_legit.no_stats")
def _norm_by_the_batch(
    _: Builder, x: OnnxValue, weight: OnnxValue | None, bias: OnnxValue | None, *more: Any
) -> tuple[OnnxValue]:
    """PyTorch traces an instance norm as this op."""
    training, __, epsilon = more
    if not training:
        raise Untranslatable("it has no statistics")
    return (_affine(_standardised(x.precise(), [0, *range(2, x.rank)], epsilon)[0], weight, bias, x.rank - 2),)


@rule("_weight_norm_interface")
def _weight_norm(_: Builder, direction: OnnxValue, length: OnnxValue, dim: int) -> tuple[OnnxValue]:
    others = [axis for axis in range(direction.rank) if axis != direction.axis(dim)]
    return (direction.precise() * (length.precise() / reduced("L2", direction.precise(), others)),)
