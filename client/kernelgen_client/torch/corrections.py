"""Mends the calls that PyTorch's tracers see otherwise than eager PyTorch runs them, before ATen's graph is made."""

from typing import Any

import torch
import torch.fx.experimental._config as shape_config
from torch.fx import GraphModule, Node

from kernelgen_client.torch.nodes import known, op_name


class RankDependsOnOne(Exception):
    """The graph was traced as if a size of 1 were any other."""


def _first_input(node: Node) -> Any:
    meta = node.all_input_nodes[0].meta
    return meta.get("example_value", meta.get("val"))


def _dropout(node: Node) -> None:
    """A dropout that drops nothing returns its very input, and is traced as a copy."""
    given = dict(zip(("input", "p", "training"), node.args, strict=False)) | dict(node.kwargs)
    if given.get("training", given.get("train")) is False or given.get("p") == 0:
        node.replace_all_uses_with(node.all_input_nodes[0])
        node.graph.erase_node(node)


def _squeeze(node: Node) -> None:
    """Where sizes of 1 are free, a squeeze is traced as if no free size could be 1, and nothing guards that."""
    shape = _first_input(node).shape
    given = [*node.args[1:], *(x for key, x in node.kwargs.items() if key != "input")]
    dims = [dim for x in given for dim in (x if isinstance(x, list | tuple) else [x])]
    sizes = [shape[dim] for dim in dims] if shape and dims and all(type(x) is int for x in dims) else shape
    if shape_config.backed_size_oblivious and not all(size != 1 for size in sizes if known(size) is None):
        raise RankDependsOnOne("it squeezes an axis whose size is free, and is 1")


def _channel_shuffle(node: Node) -> None:
    """A channel shuffle keeps channels last, but is traced as contiguous."""
    x = _first_input(node)
    if x.ndim == 4 and known(x.stride(1)) == 1 and known(x.stride(3)) != 1 and "example_value" in node.meta:
        with node.graph.inserting_after(node):
            last = node.graph.call_method("contiguous", (node,), {"memory_format": torch.channels_last})
        last.meta = node.meta | {"example_value": x}
        node.replace_all_uses_with(last, lambda user: user is not last)


_CORRECTIONS = {"dropout": _dropout, "squeeze": _squeeze, "channel_shuffle": _channel_shuffle}


def correct_calls(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        owner = getattr(node.target, "namespace", None) or getattr(node.target, "__module__", None) or "torch"
        is_pytorchs = node.op.startswith("call") and owner.partition(".")[0] in ("aten", "torch")
        if is_pytorchs and (correct := _CORRECTIONS.get(op_name(node).strip("_"))):
            correct(node)
    module.recompile()
