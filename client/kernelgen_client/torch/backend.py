"""The backend for `torch.compile`. Dynamo traces, AOTAutograd makes the graph functional, and parts become calls."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from kernelgen_client.errors import ArgumentError
from kernelgen_client.torch import encoder
from kernelgen_client.torch.corrections import correct_calls
from kernelgen_client.torch.guards import correct_guards, join_batches
from kernelgen_client.torch.nodes import example, innermost_module
from kernelgen_client.torch.operators.decomposed import decompositions
from kernelgen_client.torch.part import CompiledPart
from kernelgen_client.torch.partition import Partition
from kernelgen_client.torch.patches import our_trace
from kernelgen_client.torch.reports import Report, Reporter
from kernelgen_client.torch.settings import SharedSettings

_OPTIONS = ("precision", "weights", "padding", "client", "report")


def _weights(module: GraphModule) -> set[Node]:
    """Find the parameters and buffers that the graph does not change, and its own constants."""
    meta: Any = TracingContext.get().fw_metadata
    given = module.graph.find_nodes(op="placeholder")
    places = set(meta.static_input_indices) - set(meta.mutated_inp_runtime_indices)
    nodes = [*(given[place] for place in places), *module.graph.find_nodes(op="get_attr")]
    return {node for node in nodes if isinstance(example(node), Tensor)}


def compile_graph(
    traced: GraphModule, inputs: Sequence[Any], settings: SharedSettings, layer: Callable[[Node], str]
) -> Callable[..., Any]:
    """`layer` names the module that a node is in."""
    encoder.correct_trace()
    correct_calls(traced)
    correct_guards()
    reporter = Reporter(settings.report, traced, layer)

    def forward(module: GraphModule, _: object) -> Any:
        join_batches(module.graph)
        weights = _weights(module)
        partition = Partition(module, weights)
        joined = partition.joined(lambda subgraph: CompiledPart(subgraph, weights, settings, reporter).run)
        reporter.left(partition.left, partition.left)
        return make_boxed_func(joined.forward)

    def forward_for_gradients(module: GraphModule, examples: object) -> Any:
        if settings.skips_padding:  # the backward pass would not know that some results were replaced by zeros
            raise ArgumentError('padding="skip" is for inference: call the model under torch.no_grad()')
        return forward(module, examples)

    def backward(module: GraphModule, _: object) -> Any:
        return make_boxed_func(module.forward)

    with our_trace():
        compilers = {"inference_compiler": forward, "fw_compiler": forward_for_gradients, "bw_compiler": backward}
        return aot_autograd(**compilers, decompositions=decompositions())(traced, inputs)


def _layer_by_source(node: Node) -> str:
    """Name a node's module from Dynamo's source for it, such as `L['self']._modules['blocks'][0]`."""
    source = innermost_module(node)
    return ".".join(word for word in re.findall(r"\w+", source)[2:] if word not in ("_modules", "_orig_mod"))


def kernelgen(
    traced: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`torch.compile(model, backend="kernelgen", options={"precision": …})`. `_OPTIONS` lists the options."""
    options = options or {}
    if unknown := options.keys() - _OPTIONS:
        raise ArgumentError(f"options: expected some of {', '.join(_OPTIONS)}, got {unknown.pop()!r}")
    report = options.get("report") or Report()
    settings = SharedSettings(
        options.get("client"), options.get("weights"), report, options.get("padding"), options.get("precision")
    )
    settings.check()
    return compile_graph(traced, inputs, settings, _layer_by_source)
