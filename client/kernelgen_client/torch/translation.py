"""Translates the nodes of an ATen graph to a `graph` config, one at a time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from kernelgen_client.torch.builder import OPSET, TYPES, Builder, OnnxValue, Untranslatable
from kernelgen_client.torch.nodes import (
    SYMBOLIC,
    bounds,
    example,
    formula,
    is_dense,
    is_item,
    is_view,
    known,
    memory_order,
    op_name,
    shape_of,
)
from kernelgen_client.torch.operators import SIZE_RULES, rule_for
from kernelgen_client.torch.operators.indexing import inverse

NUMBER_TYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
TYPICAL_ROWS = 32  # of a matrix of floats. Other sizes are taken to be as typical as a session takes them


def _arguments(node: Node) -> Iterator[Any]:
    """Yield all of a node's arguments, in the order of the op's schema."""
    assert isinstance(node.target, torch._ops.OpOverload)
    for place, argument in enumerate(node.target._schema.arguments):
        yield node.args[place] if place < len(node.args) else node.kwargs.get(argument.name, argument.default_value)


def _dtype(tensor: Any) -> torch.dtype:
    if not isinstance(tensor, Tensor):
        raise Untranslatable("it takes or gives something that is no tensor")
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_nested:
        raise Untranslatable("it has a tensor that is not dense or not on the CPU")
    if tensor.dtype not in TYPES or tensor.is_neg():
        raise Untranslatable(f"there is no such kernel for {tensor.dtype}")
    return tensor.dtype


def _typical(tensor: Tensor, axis: int) -> int:
    """Guess a free size. The example gives no hint, so that the config is the same whichever call comes first."""
    if axis == 0:
        return TYPICAL_ROWS if tensor.ndim < 3 and tensor.is_floating_point() else 1
    is_image = None in shape_of(tensor)[3:]
    return 224 if is_image else 128


class Translation:
    """Declare the inputs and weights, add the nodes in order, and ask for the config."""

    def __init__(self) -> None:
        self.graph = Builder()
        self.origins: list[Node | None] = []  # of each of the config's nodes
        self.inputs: list[dict[str, Any]] = []
        self.weights: list[dict[str, Any]] = []
        self.dims: dict[Any, tuple[OnnxValue, int]] = {}  # for a size's formula, an input and its axis of that size
        self._names: dict[Any, str] = {}
        self._sizes: dict[str, dict[str, int]] = {}
        self._values: dict[Node, Any] = {}
        self.tables: dict[Node, OnnxValue] = {}  # what an embedding reads in place of a weight

    def input(self, node: Node, name: str, order: Sequence[int] | None = None) -> OnnxValue:
        """Declare an input, which is given with its axes in this order."""
        tensor = example(node)
        if isinstance(tensor, SYMBOLIC):
            value = OnnxValue(self.graph, name, NUMBER_TYPES[type(tensor)], is_number=True)
            self.inputs.append({"name": name, "dtype": TYPES[value.dtype][0], "shape": []})
        else:
            order = order or range(tensor.ndim)
            value = OnnxValue(self.graph, name, _dtype(tensor)).permute(inverse(order))
            value.shape = shape_of(tensor)
            shape = [self._declared(value, tensor, axis, name) for axis in order]
            self.inputs.append({"name": name, "dtype": TYPES[value.dtype][0], "shape": shape})
        self._values.setdefault(node, value)
        return value

    def _declared(self, value: OnnxValue, tensor: Tensor, axis: int, name: str) -> Any:
        """Return a fixed size, or the name of a free one."""
        size: Any = tensor.shape[axis]
        if known(size) is not None:
            return known(size)
        low, high = bounds(size)
        if low == high:
            return low
        if formula(size) not in self._names:
            self.dims[formula(size)] = value, axis
            self._names[formula(size)] = f"{name}_{axis}"
            typical = min(max(_typical(tensor, axis), low), high)
            self._sizes[f"{name}_{axis}"] = {"min": low, "max": high, "typical": typical}
        return self._names[formula(size)]

    def weight(self, node: Node, name: str, shape: Sequence[int]) -> None:
        self._values[node] = value = OnnxValue(self.graph, name, _dtype(example(node)), tuple(shape))
        self.weights.append({"name": name, "dtype": TYPES[value.dtype][0], "shape": list(shape)})

    def is_implied(self, node: Node) -> bool:
        """True if the node is a number that is fixed, or is the size of an input."""
        result = example(node)
        return isinstance(result, (*SYMBOLIC, int, float)) and (
            known(result) is not None or formula(result) in self.dims
        )

    def value(self, node: Node) -> Any:
        if node not in self._values and self.is_implied(node):
            if (number := known(example(node))) is not None:
                return number
            tensor, axis = self.dims[formula(example(node))]
            self._values[node] = size = tensor.measured(axis)
            size.is_number = True
        return self._values[node]

    def add(self, node: Node) -> None:
        """Translate one node, or raise `Untranslatable`."""
        self.origins += [None] * (len(self.graph.nodes) - len(self.origins))
        if is_item(node):
            self._values[node] = self._described(self.value(node.all_input_nodes[0])[node.args[1]], example(node))
        elif not self.is_implied(node):
            self._values[node] = self._size(node) if isinstance(example(node), SYMBOLIC) else self._op(node)
        self.origins += [node] * (len(self.graph.nodes) - len(self.origins))

    def _size(self, node: Node) -> OnnxValue:
        operands: Any = map_arg(node.args, self.value)
        if node.target not in SIZE_RULES or not isinstance(example(node), torch.SymInt):
            raise Untranslatable("it gives one of Python's numbers")
        self.graph.dtype = torch.int64
        name = self.graph.cast(SIZE_RULES[node.target](self.graph, *operands), torch.int64).name
        return OnnxValue(self.graph, name, torch.int64, is_number=True)

    def _op(self, node: Node) -> Any:
        if not (rule := rule_for(node.target)):
            raise Untranslatable("there is no kernel for it")
        graph = self.graph
        expected = example(node)
        several = isinstance(expected, list | tuple)
        first = expected[0] if several and expected else expected
        graph.dtype = _dtype(first)
        graph.shape = shape_of(first)
        graph.count = len(expected) if several else 1
        arguments: Any = list(map_arg(list(_arguments(node)), self.value))
        if node.target is torch.ops.aten.embedding.default:
            arguments[0] = self.tables.get(node.all_input_nodes[0], arguments[0])
        results = rule(graph, *arguments)
        if not several:
            return self._described(results, expected)
        if any(user.users and user.args[1] not in range(len(results)) for user in node.users if is_item(user)):
            raise Untranslatable("only its first result has a kernel")
        return results

    def _described(self, value: OnnxValue, tensor: Tensor) -> OnnxValue:
        return OnnxValue(self.graph, value.to(_dtype(tensor)).name, tensor.dtype, shape_of(tensor))

    def config(self, outputs: Mapping[str, OnnxValue]) -> dict[str, Any]:
        nodes = [
            *self.graph.nodes,
            *({"op": "Identity", "inputs": [x.name], "outputs": [k]} for k, x in outputs.items()),
        ]
        self.origins += [None] * (len(nodes) - len(self.origins))
        return {
            "op": "graph", "opset": OPSET, "inputs": self.inputs, "weights": self.weights, "sizes": self._sizes,
            "constants": list(self.graph.constants.values()), "nodes": nodes, "outputs": list(outputs),
        }  # fmt: skip

    def as_stored(self, node: Node) -> OnnxValue:
        """Return the node's value with its axes in the order in which they lie in PyTorch's result."""
        value: OnnxValue = self.value(node)
        return value.permute(memory_order(example(node)))


def refusal(node: Node) -> str | None:
    """Return the reason, if any, why this node cannot be translated."""
    trial = Translation()
    try:
        if not rule_for(node.target) and node.target not in SIZE_RULES and not trial.is_implied(node):
            raise Untranslatable("there is no kernel for it")
        for operand in (x for x in node.all_input_nodes if not trial.is_implied(x)):
            tensor = example(operand)
            if isinstance(tensor, SYMBOLIC):
                trial.input(operand, operand.name)
            else:
                _dtype(tensor)
                trial.weight(operand, operand.name, shape_of(tensor))  # type: ignore[arg-type]
        trial.add(node)
    except Untranslatable as error:
        return str(error)
    needs_no_strides = is_view(node) or all(op_name(user) in ("slice_scatter", "select_scatter") for user in node.users)
    result = example(node)
    if isinstance(result, Tensor) and not needs_no_strides and not is_dense(result):
        return "its result has gaps between its elements"
    return None
