"""Replaces the products and shuffles of a functional ATen graph by kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from kernelgen_client.torch import layers
from kernelgen_client.torch.fusion import Chain
from kernelgen_client.torch.graph import Constants, arguments, example, only_user, op_name, same
from kernelgen_client.torch.kernels import TYPES, Kernels, refusal
from kernelgen_client.torch.reports import Entry

aten = torch.ops.aten
_RESHAPES = ("view", "reshape", "_unsafe_view")
_UNREPORTED = {"clone", "alias", "detach", "contiguous", "sym_size", "_to_copy", *_RESHAPES}


class Left(Exception):
    """Why an op stays with PyTorch."""


class Rewriter:
    def __init__(self, module: GraphModule, weights: dict[Node, Any], kernels: Kernels, path: str) -> None:
        self.module, self.graph, self.kernels, self.path = module, module.graph, kernels, path
        self.constants = Constants(weights)
        self.entries: dict[Node, Entry] = {}
        self.convolutions = sum(op_name(node) == "conv2d" for node in self.graph.nodes)

    def run(self) -> list[Entry]:
        for node in list(self.graph.nodes):
            if op_name(node) == "_assert_tensor_metadata":  # a call's types are checked before it gets here
                self.graph.erase_node(node)
        self.graph.eliminate_dead_code()
        for node in self.graph.nodes:
            self.constants.fold(node)
        rules = {"conv2d": self._conv2d, "channel_shuffle": self._shuffle, "transpose": self._written_out_shuffle}
        rules |= dict.fromkeys(("linear", "addmm", "mm", "matmul"), self._linear)
        for node in list(self.graph.nodes):
            if not node._erased and self.constants(node) is None and (rule := rules.get(op_name(node))):
                try:
                    rule(node)
                except Left as reason:
                    self.entries[node] = Entry(self._layer(node), op_name(node), reason=str(reason))
        self.graph.eliminate_dead_code()
        entries = [entry for node in self.graph.nodes if (entry := self.entries.get(node) or self._left(node))]
        self._allow_any_strides()
        self.module.recompile()
        return entries

    def _layer(self, node: Node) -> str:
        """The graph's root is a wrapper, so a name's first part is not the model's."""
        names = [name for name, _ in node.meta.get("nn_module_stack", {}).values()] or [""]
        return ".".join(filter(None, [self.path, names[-1].partition(".")[2]]))

    def _left(self, node: Node) -> Entry | None:
        target, name = node.target, op_name(node)
        if isinstance(target, torch._ops.HigherOrderOperator):
            return Entry(self._layer(node), str(target), reason="blocks nested in a graph are not rewritten")
        if not isinstance(target, torch._ops.OpOverload) or target.is_view or name in _UNREPORTED or not node.users:
            return None
        return Entry(self._layer(node), name or str(target), reason="there is no kernel for it")

    def _allow_any_strides(self) -> None:
        """Kernels may lay out their results otherwise than the traced ops did. The model's outputs do not change."""
        for node in self.graph.nodes:
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
        output = self.graph.output_node()
        for node in output.all_input_nodes:
            if isinstance(value := example(node), Tensor) and torch._prims_common.is_contiguous_or_false(value):
                with self.graph.inserting_before(output):
                    output.replace_input_with(node, self.graph.call_method("contiguous", (node,)))

    def _replace(self, nodes: Sequence[Node], layer: nn.Module, inputs: Sequence[Node], entry: Entry) -> None:
        name = f"kernel_{nodes[0].name}"
        self.module.add_submodule(name, layer)
        with self.graph.inserting_before(nodes[-1]):
            call = self.graph.call_module(name, tuple(inputs))
        call.meta["val"], self.entries[call] = example(nodes[-1]), entry
        nodes[-1].replace_all_uses_with(call)
        for node in reversed(nodes):
            self.graph.erase_node(node)

    def _weights(
        self, node: Node, src: Node, weights: Node, bias: Node | None, *types: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        matrix, vector = self.constants(weights), self.constants(bias)
        if matrix is None or (bias and vector is None):
            raise Left("its weights depend on the input")
        for tensor in (matrix, example(src), example(node)):
            if reason := refusal(tensor, *types):
                raise Left(reason)
        if not example(src).dtype == matrix.dtype == example(node).dtype:
            raise Left("it mixes types, as under autocast")
        if not matrix.numel():
            raise Left("it is empty")
        return matrix, vector

    def _chain(self, node: Node, channel_axis: int) -> tuple[Chain, Entry]:
        chain = Chain([node], channel_axis, self.constants)
        chain.extend()
        return chain, Entry(self._layer(node), op_name(node), tuple(chain.fused))

    def _linear(self, node: Node) -> None:
        match op_name(node), arguments(node):
            case ("linear", [src, weights, bias]) | ("addmm", [bias, src, weights, 1, 1]):
                matrix, vector = self._weights(node, src, weights, bias, *TYPES)
            case _, [src, weights]:
                matrix, vector = self._weights(node, src, weights, None, *TYPES)
            case _:
                raise Left("it has an alpha or a beta")
        if matrix.ndim != 2:
            raise Left("its weights are not one matrix")
        matrix = matrix if op_name(node) == "linear" else matrix.T
        if vector is not None and vector.shape != matrix.shape[:1]:
            raise Left("its bias is not one value for each channel")
        chain, entry = self._chain(node, -1)
        layer = layers.Linear(self.kernels, matrix, vector, chain.fusion)
        self._replace(chain.nodes, layer, [src, *chain.operands], entry)

    def _conv2d(self, node: Node) -> None:
        src, weights, bias, stride, padding, dilation, groups = arguments(node)
        filters, vector = self._weights(node, src, weights, bias, torch.float32)
        if example(src).ndim != 4:
            raise Left("its input has no batch axis")
        if len(node.all_input_nodes) > len({src, weights, bias} - {None}):
            raise Left("its window depends on the input")
        stride, dilation = ([*pair, *pair][:2] for pair in (stride, dilation))
        if isinstance(padding, str):
            totals = [
                step * (size - 1) * (padding == "same") for step, size in zip(dilation, filters.shape[2:], strict=True)
            ]
            padding = [total // 2 for total in totals] + [total - total // 2 for total in totals]
        window = {"stride": stride, "padding": ([*padding] * 4)[:4], "dilation": dilation, "groups": groups}
        chain, entry = self._chain(node, -3)
        layer = layers.Conv2d(self.kernels, filters, vector, chain.fusion, window, self.convolutions > 1)
        self._replace(chain.nodes, layer, [src, *chain.operands], entry)

    def _shuffle(self, node: Node) -> None:
        self._replace_shuffle([node], *arguments(node))

    def _written_out_shuffle(self, node: Node) -> None:
        """`x.view(n, groups, -1, h, w).transpose(1, 2).reshape(x.shape)`, as ShuffleNets have it."""
        split, *axes = arguments(node)
        if sorted(axes) != [1, 2] or op_name(split) not in _RESHAPES or only_user(split) is not node:
            return
        nodes = [split, node]
        while (user := only_user(nodes[-1])) and op_name(user) in ("clone", "contiguous"):
            nodes.append(user)
        if not user or op_name(user) not in _RESHAPES:
            return
        shape, (images, groups, _, *pixels) = example(split.args[0]).shape, example(split).shape
        if len(shape) > 2 and same(example(user).shape, shape) and same((images, *pixels), (shape[0], *shape[2:])):
            self._replace_shuffle([*nodes, user], split.args[0], groups)

    def _replace_shuffle(self, nodes: list[Node], src: Node, groups: object) -> None:
        if reason := refusal(example(src), *TYPES):
            raise Left(reason)
        if not isinstance(groups, int) or example(src).ndim > 5:
            raise Left("it has over three spatial axes, or groups that depend on the input")
        entry = Entry(self._layer(nodes[0]), "channel_shuffle")
        self._replace(nodes, layers.Shuffle(self.kernels, groups), [src], entry)
