"""Which of the ops that follow a product become its post-ops."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from kernelgen_client.torch.graph import Constants, arguments, example, only_user, op_name, same
from kernelgen_client.torch.kernels import TYPES, Config, refusal
from kernelgen_client.torch.layers import MOST_POST_OPS, Fusion

_SAME_NAME = {
    "relu",
    "tanh",
    "sigmoid",
    "silu",
    "mish",
    "hardswish",
    "hardsigmoid",
    "exp",
    "log",
    "sqrt",
    "abs",
    "square",
}
_BINARY = {"add": "add", "sub": "sub", "mul": "mul", "div": "div", "minimum": "min", "maximum": "max"}
_BATCH_NORM = "_native_batch_norm_legit_no_training"


def _eltwise(node: Node) -> Config | None:
    name, (_, *options) = op_name(node), arguments(node)
    if name in _SAME_NAME:
        return {"op": name}
    if any(isinstance(option, Node) for option in options):
        return None
    match name, options:
        case "gelu", [approximation]:
            return {"op": "gelu_tanh" if approximation == "tanh" else "gelu_erf"}
        case "leaky_relu", [slope]:
            return {"op": "relu", "alpha": slope}
        case "elu", [alpha, 1, 1]:
            return {"op": "elu", "alpha": alpha}
        case "softplus", [sharpness, threshold] if sharpness > 0 and threshold >= 20:
            return {"op": "soft_relu", "alpha": sharpness}
        case "relu6", []:
            return {"op": "clip", "alpha": 0, "beta": 6}
        case "hardtanh" | "clamp" | "clip", [float() | int() as low, float() | int() as high] if (
            -1e38 < low <= high < 1e38
        ):
            return {"op": "clip", "alpha": low, "beta": high}
    return None


@dataclass
class Chain:
    """A product, and the ops after it, each the only user of the one before."""

    nodes: list[Node]
    channel_axis: int  # from the end
    constants: Constants
    fusion: Fusion = field(default_factory=Fusion)
    operands: list[Node] = field(default_factory=list)
    fused: list[str] = field(default_factory=list)  # for the report

    def extend(self) -> None:
        while (node := only_user(self.nodes[-1])) and len(self.fusion.post_ops) + 2 <= MOST_POST_OPS:
            name = op_name(node)
            if name == _BATCH_NORM and (result := self._batch_norm(node)):
                self.nodes += [node, result]
                self.fused.append("batch_norm")
                continue
            if not (name and self._is_alike(node)):
                return
            if name in _BINARY and self._binary(node):
                self.fused.append(name)
            elif node.args[0] is self.nodes[-1] and (post_op := _eltwise(node)):
                self.fusion.post_ops.append(post_op)
                self.fused.append(name)
            elif name not in ("clone", "alias", "detach"):  # which is also what is left of a dropout
                return
            self.nodes.append(node)

    def _is_alike(self, node: object) -> bool:
        value, model = example(node), example(self.nodes[0])
        return isinstance(value, Tensor) and not refusal(value, model.dtype) and same(value.shape, model.shape)

    def _batch_norm(self, node: Node) -> Node | None:
        """Returns the node that picks the result from the op's tuple."""
        src, *parameters, _, epsilon = arguments(node)
        weight, bias, mean, variance = values = [self.constants(x) for x in parameters]
        result = only_user(node)
        if mean is None or variance is None or not result or result.args != (node, 0):
            return None
        known = all((x is None) == (value is None) for x, value in zip(parameters, values, strict=True))
        if not known or example(src).ndim + self.channel_axis != 1:
            return None
        scale = (1 if weight is None else weight.double()) / (variance.double() + epsilon).sqrt()
        self.fusion.constant("mul", scale)
        self.fusion.constant("add", (0 if bias is None else bias.double()) - mean.double() * scale)
        return result

    def _binary(self, node: Node) -> bool:
        op, (first, second, *options) = _BINARY[op_name(node)], arguments(node)
        other = second if first is self.nodes[-1] else first
        if options not in ([], [1], [None]) or first is second or (other is first and op in ("sub", "div")):
            return False
        values = torch.tensor(other, dtype=torch.float64) if isinstance(other, int | float) else self.constants(other)
        if values is not None and not values.is_complex() and self._is_by_channel(values):
            self.fusion.constant(op, values)
        elif self._is_alike(other) and example(other).dtype in TYPES:
            self.fusion.operand(op, example(other).dtype)
            self.operands.append(other)
        else:
            return False
        return True

    def _is_by_channel(self, values: Tensor) -> bool:
        along = values.shape[self.channel_axis] if values.ndim >= -self.channel_axis else 1
        return values.numel() == along
