"""The activations that are operators of their own, and that recurrent and fused operators name in an attribute."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from kernelgen.graph.operators.call import OPERATORS, Call, operator
from kernelgen.graph.primitives import clip, where
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import expand_to


def _tuned(function: str, x: Tensor, alpha: float = 0) -> Any:
    """Applies one of the functions that exist for f32 alone, or gives NotImplemented."""
    fits = x.dtype != "f64" and math.isfinite(alpha)
    return x.apply(function, alpha=alpha, beta=0) if fits else NotImplemented


def _leaky(x: Tensor, slope: Any) -> Tensor:
    return where(x < 0, x * slope, x)


def _leaky_relu(x: Tensor, alpha: float) -> Tensor:
    tuned = _tuned("relu", x, alpha)
    return _leaky(x, alpha) if tuned is NotImplemented else tuned


def _elu(x: Tensor, alpha: float) -> Tensor:
    tuned = _tuned("elu", x, alpha)
    return where(x > 0, x, x.apply("expm1") * alpha) if tuned is NotImplemented else tuned


def _softplus(x: Tensor) -> Tensor:
    if x.dtype == "f64":
        return x.apply("max", 0) + (-abs(x)).apply("exp").apply("log1p")
    return x.apply("soft_relu", alpha=1)


def _hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return clip(x * alpha + beta, 0, 1)


def gelu(x: Tensor, approximate: bool = False) -> Any:
    return _tuned("gelu_tanh" if approximate else "gelu_erf", x)


class Activation(NamedTuple):
    function: Callable[..., Tensor]  # takes x, and then the parameters
    parameters: tuple[str, ...] = ()


ACTIVATIONS = {
    "Relu": Activation(lambda x: x.apply("max", 0)),
    "Tanh": Activation(lambda x: x.apply("tanh")),
    "Sigmoid": Activation(lambda x: x.apply("logistic")),
    "Softplus": Activation(_softplus),
    "Softsign": Activation(lambda x: x / (abs(x) + 1)),
    "HardSwish": Activation(lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5)),
    "LeakyRelu": Activation(_leaky, ("alpha",)),
    "Elu": Activation(_elu, ("alpha",)),
    "Celu": Activation(lambda x, alpha: where(x > 0, x, (x / alpha).apply("expm1") * alpha), ("alpha",)),
    "ThresholdedRelu": Activation(lambda x, alpha: where(x > alpha, x, 0), ("alpha",)),
    "Selu": Activation(lambda x, alpha, gamma: _elu(x, alpha) * gamma, ("alpha", "gamma")),
    "Clip": Activation(clip, ("alpha", "beta")),
    "HardSigmoid": Activation(_hard_sigmoid, ("alpha", "beta")),
    "ScaledTanh": Activation(lambda x, alpha, beta: (x * beta).apply("tanh") * alpha, ("alpha", "beta")),
    "ParametricSoftplus": Activation(lambda x, alpha, beta: _softplus(x * beta) * alpha, ("alpha", "beta")),
    "Affine": Activation(lambda x, alpha, beta: x * alpha + beta, ("alpha", "beta")),
}


@operator("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish")
@operator("Elu", "Celu", "ThresholdedRelu", "Selu", "HardSigmoid")
def _activate(n: Call, x: Tensor) -> Tensor:
    function, parameters = ACTIVATIONS[n.node.op]
    return function(x, *(n[name] for name in parameters))


OPERATORS.update(
    LeakyRelu=lambda n, x: _leaky_relu(x, n["alpha"]),
    PRelu=lambda n, x, slope: _leaky(x, expand_to(slope, x.shape)),
    Mish=lambda n, x: _tuned("mish", x),
    Gelu=lambda n, x: gelu(x, n.choice("approximate", {"none": False, "tanh": True})),
)
