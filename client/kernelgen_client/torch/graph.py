"""Reading an exported graph: a node's arguments, its shape, and its value if the weights alone decide that."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg


def op_name(node: Node) -> str:
    """ATen's name without the overload; empty for anything else."""
    is_aten = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"
    return str(node.target).split(".")[1] if is_aten else ""


def arguments(node: Node) -> list[Any]:
    """Of an ATen op, in the order of its schema, with the defaults filled in."""
    assert isinstance(node.target, torch._ops.OpOverload)
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(parameter.name, parameter.default_value) for parameter in rest)]


def example(node: object) -> Any:
    """The tensor without data that the node gave while it was traced, or whatever else it gave."""
    return node.meta.get("val") if isinstance(node, Node) else node


def same(first: Any, second: Any) -> bool:
    """Whether two sizes or shapes are equal at every call."""
    return bool(statically_known_true(sym_eq(first, second)))


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


class Constants:
    def __init__(self, weights: dict[Node, Any]) -> None:
        self._values = dict(weights)

    def __call__(self, node: object) -> Tensor | None:
        value = self._values.get(node) if isinstance(node, Node) else None
        return value if isinstance(value, Tensor) else None

    def fold(self, node: Node) -> None:
        """Nodes must come in the graph's order."""
        inputs = node.all_input_nodes
        if op_name(node) and inputs and all(x in self._values for x in inputs) and not node.is_impure():
            assert callable(node.target)
            args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
            self._values[node] = node.target(*args, **kwargs)
