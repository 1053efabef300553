"""Reports what was replaced in a model, and why the rest was left."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from kernelgen_client.tolerance.choice import PrecisionChoice
from kernelgen_client.torch.nodes import example, is_item, is_view, op_name
from kernelgen_client.torch.partition import ancestors

_SPELLINGS = {"iadd": "add", "isub": "sub", "imul": "mul", "truediv": "div", "itruediv": "div"}
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution", "recur")


class Entry(NamedTuple):
    layer: str  # its name in the model
    op: str
    fused: tuple[str, ...] = ()
    reason: str | None = None  # why it was left to PyTorch


class Report:
    """What runs in kernels and what in PyTorch. It grows if later calls take other paths through the model."""

    def __init__(self) -> None:
        self.choice: PrecisionChoice | None = None  # what `tolerance` chose
        self._entries: Counter[Entry] = Counter()
        self._lock = threading.Lock()

    def add(self, *entries: Entry) -> None:
        """Add the entries of one path through the model. What another path has reported does not count again."""
        counts = Counter(entries)
        if any(self._entries[entry] < count for entry, count in counts.items()):
            with self._lock:
                self._entries = self._entries | counts

    @property
    def replaced(self) -> list[Entry]:
        return [entry for entry in self._entries.elements() if entry.reason is None]

    @property
    def left(self) -> list[Entry]:
        return [entry for entry in self._entries.elements() if entry.reason is not None]

    def __str__(self) -> str:
        lines = [f"Replaced by kernels: {len(self.replaced)}"]
        lines += [f"  {entry.layer or '(model)'}: {' + '.join((entry.op, *entry.fused))}" for entry in self.replaced]
        lines.append(f"Left to PyTorch: {len(self.left)}")
        counts = Counter((entry.op, entry.reason) for entry in self.left)
        first = {(entry.op, entry.reason): entry.layer or "(model)" for entry in reversed(self.left)}
        for (op, reason), count in counts.items():
            others = f" and {count - 1} more" if count > 1 else ""
            lines.append(f"  {op} in {first[op, reason]}{others}: {reason}")
        if self.choice:
            lines.append(str(self.choice))
        return "\n".join(lines)


class _SourceCall(NamedTuple):
    """A call in the model's own code. It may have become several of ATen's ops."""

    node: str
    layer: str
    op: str


class Reporter:
    """Tells a report about one graph, in the words of the model's code."""

    def __init__(self, report: Report, traced: GraphModule, layer: Callable[[Node], str]) -> None:
        """`traced` is Dynamo's graph, and `layer` names the module that one of its nodes is in."""
        self._report = report
        self._calls = {node.name: _SourceCall(node.name, layer(node), _spelled(node)) for node in traced.graph.nodes}

    def _call(self, node: Node) -> _SourceCall:
        sources = node.meta.get("from_node") or []
        while sources and sources[0].name not in self._calls:
            sources = sources[0].from_node
        return self._calls[sources[0].name] if sources else _SourceCall(node.name, "", op_name(node))

    def left(self, nodes: Iterable[Node], reason: str | Mapping[Node, str]) -> None:
        reasons = {self._call(node): reason if isinstance(reason, str) else reason[node] for node in nodes}
        self._report.add(*(Entry(call.layer, call.op, reason=why) for call, why in reasons.items()))

    def replaced(
        self, model: Mapping[str, Any], origins: Sequence[Node | None], compressed: Collection[Node] | None
    ) -> None:
        """Add an entry for each step of a manifest's `model`. `compressed` are the weights, if that was asked for."""
        entries: dict[int, Entry] = {}
        listed: set[_SourceCall] = set()
        # A copy into another layout names the op that needs it, and must not take that op from its own step.
        for number, step in sorted(enumerate(model["steps"]), key=lambda item: item[1]["kind"] == "copy"):
            nodes = [node for index in sorted(step["nodes"]) if (node := origins[index]) and _is_work(node)]
            nodes.sort(key=lambda node: op_name(node) not in _PRODUCTS)
            if calls := [call for call in dict.fromkeys(map(self._call, nodes)) if call not in listed]:
                entries[number] = Entry(calls[0].layer, calls[0].op, tuple(call.op for call in calls[1:]))
                listed.update(calls)
        self._report.add(*(entries[number] for number in sorted(entries)))
        if compressed is not None:
            reasons = _uncompressed(origins, compressed)
            remarks = (
                x for x in model["remarks"] if x.get("field", "compress") == "compress"
            )  # a cached model may name none
            reasons |= {node: f"its weights are {x['text']}" for x in remarks if (node := origins[x["node"]])}
            self.left(reasons, reasons)


def _uncompressed(origins: Sequence[Node | None], weights: Collection[Node]) -> dict[Node, str]:
    """Find the layers that the compiler does not take for linear ones with constant weights, and say why."""
    inside = dict.fromkeys(filter(None, origins))
    reasons = {node: "it is no linear layer" for node in inside if op_name(node) in ("convolution", "recur")}
    for node in inside:
        if op_name(node) in ("mm", "addmm"):
            sources = {x for y in ancestors(node.all_input_nodes[-1:], inside) for x in (y, *y.all_input_nodes)}
            if any(x not in inside and x not in weights and not is_view(x) and _is_tensor(x) for x in sources):
                reasons[node] = "they are not the same at every call"
    return {node: f"its weights are not compressed: {why}" for node, why in reasons.items()}


def _is_tensor(node: Node) -> bool:
    return isinstance(example(node), torch.Tensor | list | tuple)


def _is_work(node: Node) -> bool:
    return _is_tensor(node) and not is_view(node) and not is_item(node)


def _spelled(node: Node) -> str:
    """Return `relu` for `x.relu_()`, `F.relu` and `torch.ops.aten.relu.default` alike."""
    if op_name(node) == "recur":
        return re.sub("_.*", "", str(node.args[0]).lower())
    name = op_name(node).strip("_")
    return _SPELLINGS.get(name, name)
