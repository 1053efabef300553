"""Turns a module into one graph config with named inputs and outputs, through `torch.export`."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils._pytree import tree_flatten, tree_flatten_with_path, tree_unflatten

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ConfigError
from kernelgen_client.models.source import Initializer, NodeArg, Source
from kernelgen_client.models.tensors import type_text
from kernelgen_client.torch import guards, weights
from kernelgen_client.torch.builder import TYPES, OnnxValue, Untranslatable
from kernelgen_client.torch.corrections import correct_calls
from kernelgen_client.torch.model import Arguments, cause_of
from kernelgen_client.torch.nodes import example, innermost_module, is_item
from kernelgen_client.torch.operators import rule_for
from kernelgen_client.torch.operators.decomposed import decompositions
from kernelgen_client.torch.partition import ancestors
from kernelgen_client.torch.translation import Translation, refusal

# By the names of SymPy's and PyTorch's classes.
_FORMULAS: dict[str, Callable[[OnnxValue, OnnxValue], OnnxValue]] = {
    "Add": operator.add, "Mul": operator.mul, "Pow": lambda a, b: a.apply("Pow", b),
    "Min": lambda a, b: a.apply("Min", b), "Max": lambda a, b: a.apply("Max", b),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a.apply("Mod", b)),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: (a - a.apply("Mod", b)) / b),
    "Equality": OnnxValue.eq, "Unequality": lambda a, b: ~a.eq(b), "And": operator.and_, "Or": operator.or_,
    "LessThan": operator.le, "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge, "StrictGreaterThan": operator.gt,
}  # fmt: skip


def _named(tree: Any, default: str) -> dict[str, Tensor]:
    """Name the tensors in a nest of containers by their keys and indices."""

    def name(path: Sequence[Any]) -> str:
        parts = [str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", "")))) for key in path]
        return ".".join(parts if parts and not parts[0].isdecimal() else [default, *parts])

    return {name(path): leaf for path, leaf in tree_flatten_with_path(tree)[0] if isinstance(leaf, Tensor)}


class _Flat(nn.Module):
    """A call of a module, as a function from tensors to tensors."""

    def __init__(self, module: nn.Module, arguments: Arguments) -> None:
        super().__init__()
        self.module = module
        self.arguments: Callable[[], Arguments] = lambda: arguments  # a function, so that its tensors are no state

    def forward(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        for tensor in tensors:
            guards.fix_ones(tensor)
        leaves, structure = tree_flatten(self.arguments())
        given = iter(tensors)
        args, kwargs = tree_unflatten([next(given) if isinstance(x, Tensor) else x for x in leaves], structure)
        return _named(self.module(*args, **kwargs), "output")


def _exported(flat: _Flat, samples: list[Tensor], *, ones_are_free: bool) -> ExportedProgram:
    with guards.tracing(ones_are_free=ones_are_free), torch.no_grad():
        sizes = [[Dim.AUTO] * sample.ndim for sample in samples]
        program: ExportedProgram = torch.export.export(flat, (samples,), dynamic_shapes=(sizes,), strict=False)
        correct_calls(program.graph_module)
        composite = torch.export.default_decompositions().materialize()
        table = {op: x for op, x in composite.items() if not rule_for(op)} | decompositions()
        program = program.run_decompositions(table)
        guards.join_batches(program.graph)
    return program


def _program(flat: _Flat, samples: list[Tensor]) -> ExportedProgram:
    try:
        try:
            program = _exported(flat, samples, ones_are_free=True)
        except Exception:  # the second attempt tells whether free ones were the cause
            program = _exported(flat, samples, ones_are_free=False)
    except Exception as error:
        raise ConfigError(
            f"model: a file holds one graph, and torch.export cannot make it: {cause_of(error)}"
        ) from error
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs):
        raise ConfigError("model: it changes its arguments or buffers, which a file cannot do")
    return program


def _evaluated(formula: Any, translation: Translation) -> OnnxValue:
    if formula in translation.dims:
        tensor, axis = translation.dims[formula]
        return tensor.measured(axis)
    if isinstance(formula, sympy.Integer):
        return translation.graph.cast(int(formula), torch.int64)
    operands = [_evaluated(x, translation) for x in formula.args]
    if isinstance(formula, sympy.Not):
        return ~operands[0]
    if type(formula).__name__ not in _FORMULAS:
        raise Untranslatable(f"it has the term {formula}")
    return functools.reduce(_FORMULAS[type(formula).__name__], operands)


def _checks(translation: Translation, inputs: Sequence[Node]) -> Iterator[OnnxValue]:
    """Yield a zero for each branch that the model took on a size. Computing it fails if a call takes the other."""
    environment = example(inputs[0]).fake_mode.shape_env
    names = {x: sympy.Symbol(f"{tensor.name}_{axis}") for x, (tensor, axis) in translation.dims.items()}
    conditions = (environment.replace(guard.expr) for guard in environment.guards)
    for condition in dict.fromkeys(x for x in conditions if x.free_symbols):
        try:
            holds = _evaluated(condition, translation).to(torch.int64)
        except Untranslatable as error:
            raise ConfigError(
                f"model: its code depends on {condition}, and a file cannot check that: {error}"
            ) from None
        nothing = translation.graph.op("ConstantOfShape", (holds - 1).unsqueeze(0))
        translation.graph.nodes[-1]["name"] = f"the model was exported for {condition.xreplace(names)}"
        yield nothing.apply("Size")


def _named_inputs(model: nn.Module, arguments: Arguments) -> dict[str, Tensor]:
    args, kwargs = arguments
    parameters = inspect.signature(model.forward).parameters.values()
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return _named({names[i] if i < len(names) else str(i): x for i, x in enumerate(args)} | kwargs, "input")


def feed_of(model: nn.Module, arguments: Arguments) -> dict[str, Array]:
    """A call of the module, as a feed for its file."""
    return {name: _initializer(x).array() for name, x in _named_inputs(model, arguments).items()}


def _initializer(tensor: Tensor) -> Initializer:
    return Initializer(TYPES[tensor.dtype][0], tuple(tensor.shape), functools.partial(weights.write, tensor))


def source_of(model: nn.Module, arguments: Arguments) -> Source:
    given = _named_inputs(model, arguments)
    if not given:
        raise ConfigError("example_inputs: a model file needs at least one tensor as its input")
    samples = [x.detach().clone(memory_format=torch.contiguous_format) for x in given.values()]
    program = _program(_Flat(model, arguments), samples)
    *nodes, last = program.graph.nodes
    needed = ancestors(last.all_input_nodes, set(nodes))
    work = [node for node in nodes if node in needed and node.op == "call_function"]
    if problems := {f"{node.target}: {why}" for node in work if not is_item(node) and (why := refusal(node))}:
        raise ConfigError(f"model: a file cannot leave ops to PyTorch: {'; '.join(sorted(problems))}")

    translation = Translation()
    stored = program.state_dict | program.constants
    inputs: list[Node] = []
    table: dict[str, Initializer] = {}
    weight_names: dict[int, str] = {}  # by the tensor's id, so that tied weights have one name
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=False):
        if spec.kind == InputKind.USER_INPUT:
            translation.input(node, list(given)[len(inputs)])
            inputs.append(node)
        elif node in needed:
            tensor: Any = stored[str(spec.target)]
            name = weight_names.setdefault(id(tensor), f"/{spec.target}")
            translation.weight(node, name, tensor.shape)
            table[name] = _initializer(tensor)
    for node in work:
        first = len(translation.graph.nodes)
        translation.add(node)
        layer = innermost_module(node).partition(".")[2]
        for made in translation.graph.nodes[first:]:
            made["name"] = f"{layer}/{node.name}"

    keys = program.call_spec.out_spec.context
    outputs = {
        f"{key}.out" if key in given else key: translation.value(x) for key, x in zip(keys, last.args[0], strict=True)
    }
    if not outputs:
        raise ConfigError("model: it returns no tensor")
    name, first_output = next(iter(outputs.items()))
    zero = sum(_checks(translation, inputs), translation.graph.cast(0, torch.int64))
    outputs[name] = first_output.apply("Reshape", first_output.apply("Shape", dtype=torch.int64) + zero, allowzero=1)
    config = translation.config(outputs)
    del config["weights"]
    declared = {x["name"]: NodeArg(x["name"], type_text(x["dtype"]), x["shape"]) for x in config["inputs"]}
    return Source(config, table, declared)
