"""From a model's raw scores, by row and class, to its labels and its final scores."""

import math

from kernelgen.graph.operators.call import Call
from kernelgen.graph.operators.reductions import place_of, softmax
from kernelgen.graph.primitives import iota, reduce, take_along, where
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import pick, squeeze

_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_WINITZKI = 0.147
_NEAR_ZERO = 1e-7


def transform_of(n: Call) -> str:
    return str(n.choice("post_transform", _TRANSFORMS, "NONE"))


def _probit(p: Tensor) -> Tensor:
    """√2 erf⁻¹(2p − 1) by Winitzki's formula, as ONNX's reference and ONNX Runtime have it. It is within 0.2%."""
    x = p.to("f64") * 2 - 1
    log = (-x * x).apply("log1p")
    half = log * 0.5 + 2 / (math.pi * _WINITZKI)
    size = (((half * half - log / _WINITZKI).apply("sqrt") - half) * 2).apply("sqrt")
    return where(x < 0, -size, size).to(p.dtype)


def _softmax_of_nonzero(x: Tensor) -> Tensor:
    top = reduce("larger", x, [1])
    is_counted = abs(x) > _NEAR_ZERO
    powers = where(is_counted, (x - top).apply("exp"), 0)
    return where(is_counted, powers, x * (-top).apply("exp")) / reduce("add", powers, [1])


def transformed(n: Call, scores: Tensor) -> Tensor:
    """As in ONNX Runtime, a single column takes no transform but `PROBIT`."""
    match transform_of(n):
        case "PROBIT":
            return _probit(scores)
        case _ if scores.shape[1] == 1:
            return scores
        case "LOGISTIC":
            return scores.apply("logistic")
        case "SOFTMAX":
            return softmax(scores, [1])
        case "SOFTMAX_ZERO":
            return _softmax_of_nonzero(scores)
    return scores


def of_both_classes(n: Call, score: Tensor, total: Tensor | float) -> Tensor:
    """Two columns from the second class's score. The first is `total` less that score, but for `LOGISTIC`."""
    is_first = iota(n.builder, 2, 1, 2).eq(0)
    if transform_of(n) == "LOGISTIC":
        return where(is_first, -score, score).apply("logistic")
    both = where(is_first, total - score, score)
    return _probit(both) if transform_of(n) == "PROBIT" else both


def best_label(scores: Tensor, labels: Tensor) -> Tensor:
    """Of equal scores, the first wins."""
    labels.builder.require_equal(scores.shape[1], labels.count, "it needs a score for each label")
    return take_along(labels, 0, squeeze(place_of("max", scores, 1), 1))


def either_label(is_second: Tensor, labels: Tensor) -> Tensor:
    labels.builder.require_equal(labels.count, 2, "one score decides between two labels")
    return where(squeeze(is_second, 1), pick(labels, 0, 1), pick(labels, 0, 0))
