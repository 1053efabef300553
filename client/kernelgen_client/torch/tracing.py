"""One call of a module as a graph with kernels, and the test of which other calls that graph can serve."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from kernelgen_client.torch.graph import example, op_name
from kernelgen_client.torch.kernels import Kernels, is_channels_last
from kernelgen_client.torch.rewrite import Rewriter

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.SymInt)
KEPT_SHAPES = 1024


class Untraceable(Exception):
    """Why a call cannot become a graph."""


def _require_plain(leaves: Sequence[object], verb: str) -> None:
    for leaf in leaves:
        if not isinstance(leaf, (Tensor, *_PLAIN)):
            raise Untraceable(f"it {verb} a {type(leaf).__name__}, which a graph cannot hold")


def _memory_format(tensor: Tensor) -> torch.memory_format:
    return torch.channels_last if tensor.ndim == 4 and is_channels_last(tensor) else torch.contiguous_format


class Call:
    """A call's distinct tensors, and in `kind` all else that a graph takes for granted."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.leaves, self.spec = tree_flatten((args, kwargs))
        _require_plain(self.leaves, "takes")
        self.tensors = list({id(x): x for x in self.leaves if isinstance(x, Tensor)}.values())
        if any(x.is_nested or x.layout != torch.strided for x in self.tensors):
            raise Untraceable("it takes a tensor that is not dense")
        self.places = {id(tensor): index for index, tensor in enumerate(self.tensors)}
        self.formats = [_memory_format(tensor) for tensor in self.tensors]
        self.kind = self.spec, torch.is_autocast_enabled("cpu"), self.formats, [*map(self._describe, self.leaves)]

    def filled(self, tensors: Sequence[Tensor]) -> list[Any]:
        """The leaves, with other tensors in the places of this call's."""
        return [tensors[self.places[id(leaf)]] if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]

    def _describe(self, leaf: object) -> tuple[object, ...]:
        if isinstance(leaf, Tensor):
            return self.places[id(leaf)], leaf.dtype, leaf.device, leaf.ndim
        return type(leaf), leaf


class _Flat(nn.Module):
    """A call of a module, as a function from tensors to a list."""

    def __init__(self, module: nn.Module, call: Call, specs: list[TreeSpec]) -> None:
        """`specs` gets the structure of the result."""
        super().__init__()
        self.module, self.fill, self.spec, self.keep_spec = module, call.filled, call.spec, specs.append

    def forward(self, tensors: list[Tensor]) -> list[Any]:
        leaves = self.fill(tensors)
        args, kwargs = tree_unflatten(leaves, self.spec)
        outputs, spec = tree_flatten(self.module(*args, **kwargs))
        _require_plain(outputs, "returns")
        if list(map(id, tree_flatten((args, kwargs))[0])) != list(map(id, leaves)):
            raise Untraceable("it changes its arguments")
        self.keep_spec(spec)
        return outputs


def _export(flat: _Flat, call: Call) -> ExportedProgram:
    """Every size stays free that the model's code does not fix."""
    samples = [x.detach().clone(memory_format=form) for x, form in zip(call.tensors, call.formats, strict=True)]
    sizes = [{axis: Dim.AUTO for axis, size in enumerate(x.shape) if size > 1} for x in samples]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "The tensor attribute.* assigned during export")
            program: ExportedProgram = torch.export.export(flat, (samples,), dynamic_shapes=(sizes,), strict=False)
            program = program.run_decompositions({})  # which makes in-place ops functional
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable(f"torch.export failed: {(str(error).strip() or repr(error)).splitlines()[0]}") from error
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs):
        raise Untraceable("it changes its arguments or buffers")
    if any(op_name(node).startswith("as_strided") for node in program.graph.nodes):
        raise Untraceable("it depends on the strides of its tensors")
    return program


class Trace:
    def __init__(self, module: nn.Module, call: Call, kernels: Kernels, path: str) -> None:
        specs: list[TreeSpec] = []
        program = _export(_Flat(module, call, specs), call)
        stored = program.state_dict | program.constants
        nodes = program.graph.find_nodes(op="placeholder")
        pairs = zip(nodes, program.graph_signature.input_specs, strict=True)
        weights = {
            node: stored[spec.target] for node, spec in pairs if spec.kind != InputKind.USER_INPUT and spec.target
        }
        self._inputs = [example(node) for node in nodes[len(weights) :]]
        self.kind, self._spec, self._weights = call.kind, specs[-1], list(weights.values())
        self._formats = call.formats
        self.entries = Rewriter(program.graph_module, weights, kernels, path).run()
        self._forward = program.graph_module.forward
        self.serves = functools.lru_cache(KEPT_SHAPES)(self._serves)

    def _serves(self, shapes: tuple[torch.Size, ...]) -> bool:
        """Whether these shapes keep all that the trace assumed: fixed sizes, equal ones, and its branches."""
        if not self._inputs:
            return True
        tensors = [
            torch.empty(shape, device="meta", memory_format=form)
            for shape, form in zip(shapes, self._formats, strict=True)
        ]
        environment = self._inputs[0].fake_mode.shape_env
        guards = environment.produce_guards_expression(self._inputs, ignore_static=False)
        return not guards or bool(environment.evaluate_guards_expression(guards, tensors))

    def __call__(self, call: Call) -> Any:
        return tree_unflatten(self._forward(*self._weights, *call.tensors), self._spec)
