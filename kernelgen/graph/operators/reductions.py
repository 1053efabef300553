"""Reductions, running sums, softmax and the norms."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from kernelgen.graph.operators.call import OPERATORS, Call, operator
from kernelgen.graph.operators.elementwise import power, sqrt
from kernelgen.graph.primitives import clip, iota, mean, pad, reduce, scan, where
from kernelgen.graph.values import known_integers
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.ir import algebra
from kernelgen.ir.errors import Refused
from kernelgen.ir.formulas import identity
from kernelgen.ir.nodes import Softmax
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import (
    along,
    expand_to,
    flip,
    narrow,
    normal_axes,
    normal_axis,
    replaced,
    reshape,
    resized,
    squeeze,
    unsqueeze,
)

Axes = Sequence[int]


def precise(x: Tensor) -> Tensor:
    """Widens 16-bit floats to f32, in which long sums and squares are safe."""
    return x.to("f32") if x.dtype in ("f16", "bf16") else x


def _real(x: Tensor) -> Tensor:
    return x if x.is_float else x.to("f64")


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    x = _real(x)
    top = reduce("larger", x, axes)
    shift = where(abs(top) < float("inf"), top, 0)
    return reduce("add", (x - shift).apply("exp"), axes).apply("log") + shift


_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "Sum": functools.partial(reduce, "add"),
    "Prod": functools.partial(reduce, "mul"),
    "Min": functools.partial(reduce, "min"),
    "Max": functools.partial(reduce, "max"),
    "Mean": mean,
    "L1": lambda x, axes: reduce("add", abs(x), axes),
    "L2": lambda x, axes: sqrt(reduce("add", _real(x) * _real(x), axes)),
    "SumSquare": lambda x, axes: reduce("add", x * x, axes),
    "LogSum": lambda x, axes: reduce("add", _real(x), axes).apply("log"),
    "LogSumExp": _log_sum_exp,
}
# Results of 32-bit integers saturate, as in ONNX Runtime. Each is computed in a type that is exact up to that point.
_SATURATING = {"Sum": "s64", "L1": "s64", "SumSquare": "f64", "Prod": "f64"}


@operator(*(f"Reduce{name}" for name in _REDUCTIONS))
def _reduce(n: Call, x: Tensor, given: Tensor | None = None) -> Tensor:
    axes = normal_axes(n.integers("axes", given) or (() if n["noop_with_empty_axes"] else range(x.rank)), x.rank)
    name = n.node.op.removeprefix("Reduce")
    if name in _SATURATING and x.dtype in ("s32", "u32") and x.value is None:
        wide = _REDUCTIONS[name](x.to(_SATURATING[name]), axes)
        result = clip(wide, DTYPES[x.dtype].low, DTYPES[x.dtype].high).to(x.dtype)
    else:
        result = _REDUCTIONS[name](precise(x), axes).to(x.dtype)
    return result if n["keepdims"] else squeeze(result, *axes)


def place_of(function: str, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """Argmin or argmax, as `function` says. NaN counts as both the lowest and the highest element."""
    size = x.shape[axis]
    x.builder.require_natural(size - 1, "an empty axis has no extreme")
    hit = x.eq(reduce(function, x, [axis]))
    if x.is_float:
        hit |= ~x.eq(x)
    index = iota(x.builder, size, axis, x.rank)
    return reduce("max" if last else "min", where(hit, index, 0 if last else size - 1), [axis])


@operator("ArgMax", "ArgMin")
def _arg(n: Call, x: Tensor) -> Tensor:
    axis = normal_axis(n["axis"], x.rank)
    result = place_of(n.node.op.removeprefix("Arg").lower(), x, axis, bool(n["select_last_index"]))
    return result if n["keepdims"] else squeeze(result, axis)


@operator("CumSum", "CumProd")
def _cumulative(n: Call, x: Tensor, given: Tensor) -> Tensor:
    (axis,) = normal_axes(known_integers(given, "the axis"), x.rank)
    function = "add" if n.node.op == "CumSum" else "mul"
    if n["reverse"]:
        x = flip(x, axis)
    if n["exclusive"]:
        zeros = (0,) * x.rank
        shifted = pad(x, replaced(zeros, axis, 1), zeros, identity(function, x.dtype))
        x = narrow(shifted, axis, 0, x.shape[axis])
    y = scan(function, x, axis)
    return flip(y, axis) if n["reverse"] else y


def softmax(x: Tensor, axes: Axes, *, empty_rows_are_zero: bool = False, sink: Tensor | None = None) -> Tensor:
    if not x.is_float:
        raise Refused(f"it is not defined for {x.dtype}")
    axes = normal_axes(axes, x.rank)
    return x.builder.add(Softmax(x, axes, empty_rows_are_zero, sink, shape=x.shape, dtype=x.dtype))


@operator("Softmax", "LogSoftmax", "Hardmax")
def _softmax(n: Call, x: Tensor) -> Tensor:
    axis = normal_axis(n["axis"], x.rank)
    y = precise(x)
    axes = [axis] if n.opset >= 13 else range(axis, x.rank)
    if n.node.op == "Hardmax":
        rows = x if n.opset >= 13 else reshape(x, (*x.shape[:axis], algebra.product(x.shape[axis:])))
        hit = place_of("max", rows, axis).eq(iota(n.builder, rows.shape[axis], axis, rows.rank))
        return reshape(hit.to(x.dtype), x.shape)
    if n.node.op == "Softmax":
        return softmax(y, axes).to(x.dtype)
    shifted = y - reduce("larger", y, axes)
    return (shifted - reduce("add", shifted.apply("exp_of_negative"), axes).apply("log")).to(x.dtype)


def squared_distances(x: Tensor, points: Tensor) -> Tensor:
    """From each row of `x` to each column of `points`. It subtracts first, so a large offset costs no precision."""
    x.builder.require_equal(x.shape[1], points.shape[0], "the rows differ in length from the points")
    differences = unsqueeze(resized(x, (x.shape[0], points.shape[0])), 2) - unsqueeze(points, 0)
    return squeeze(reduce("add", differences * differences, [1]), 1)


def inverse_root(x: Tensor, axes: Iterable[int], epsilon: float) -> Tensor:
    """1 / sqrt(mean(x²) + ε)."""
    return 1 / sqrt(mean(x * x, axes) + epsilon)


def standardised(x: Tensor, axes: Axes, epsilon: float) -> Tensor:
    centred = precise(x) - mean(precise(x), axes)
    return centred * inverse_root(centred, axes, epsilon)


def affine(x: Tensor, scale: Tensor, bias: Tensor | None, dtype: str) -> Tensor:
    scaled = x * expand_to(scale.to(x.dtype), x.shape)
    return (scaled + expand_to(bias.to(x.dtype), x.shape) if bias else scaled).to(dtype)


@operator("LayerNormalization")
def layer_norm(n: Call, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> tuple[Tensor, ...]:
    axes = range(normal_axis(n.get("axis", -1), x.rank), x.rank)
    epsilon = n.get("epsilon", 1e-5)
    middle = mean(precise(x), axes)
    statistics = middle, inverse_root(precise(x) - middle, axes, epsilon)
    return affine(standardised(x, axes, epsilon), scale, bias, x.dtype), *(each.to("f32") for each in statistics)


@operator("RMSNormalization")
def rms_norm(n: Call, x: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    factor = inverse_root(precise(x), range(normal_axis(n.get("axis", -1), x.rank), x.rank), n.get("epsilon", 1e-5))
    return affine(precise(x) * factor, scale, None, scale.dtype), factor.to("f32")


@operator("InstanceNormalization")
def _instance_norm(n: Call, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    scale, bias = along(scale, 1, x.rank), along(bias, 1, x.rank)
    return affine(standardised(x, range(2, x.rank), n["epsilon"]), scale, bias, x.dtype)


@operator("GroupNormalization")
def _group_norm(n: Call, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    groups = reshape(x, (x.shape[0], n["num_groups"], x.shape[1] // n["num_groups"], *x.shape[2:]))
    y = standardised(groups, range(2, groups.rank), n["epsilon"])
    if n.opset >= 21:  # before that, each group has one scale
        y = reshape(y, x.shape)
    scale, bias = along(scale, 1, y.rank), along(bias, 1, y.rank)
    return reshape(affine(y, scale, bias, x.dtype), x.shape)


@operator("BatchNormalization")
def _batch_norm(n: Call, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
    """In training mode, as a layer that keeps no running statistics is exported, it uses the batch's own."""
    y = precise(x)
    axis = min(x.rank - 1, 1)
    scale, bias, middle, variance = (
        (along(each, axis, x.rank) if each.rank == 1 else each).to(y.dtype) for each in parameters
    )
    if not (n["training_mode"] or (n.opset < 14 and any(n.node.outputs[1:]))):
        factor = scale / sqrt(variance + n["epsilon"])
        return (affine(y, factor, bias - middle * factor, x.dtype),)
    axes = [0] if n["spatial"] == 0 else [each for each in range(x.rank) if each != 1]
    centred = y - mean(y, axes)
    own = mean(y, axes), mean(centred * centred, axes)
    running = (
        old * n["momentum"] + new * (1 - n["momentum"]) for old, new in zip((middle, variance), own, strict=True)
    )
    statistics = (reshape(each, parameters[2].shape).to(parameters[2].dtype) for each in (*running, *own))
    return affine(standardised(x, axes, n["epsilon"]), scale, bias, x.dtype), *statistics


def norm(n: Call, x: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
    """The p-norm, for the node's `p`. `total` sums over the norm's axes."""
    y = precise(x)
    p: Any = n["p"]
    return power(n, total(power(n, abs(y), n.builder.like(p, y))), n.builder.like(1 / p, y))


@operator("LpNormalization")
def _lp_norm(n: Call, x: Tensor) -> Tensor:
    length = norm(n, x, lambda y: reduce("add", y, [n["axis"]]))
    return where(length.eq(0), 0, precise(x) / length).to(x.dtype)


OPERATORS.update(
    GlobalAveragePool=lambda n, x: mean(precise(x), range(2, x.rank)).to(x.dtype),
    GlobalMaxPool=lambda n, x: reduce("max", x, range(2, x.rank)),
    GlobalLpPool=lambda n, x: norm(n, x, lambda y: reduce("add", y, range(2, x.rank))).to(x.dtype),
)
