"""Turns a module into one graph config with named inputs and outputs, through `torch.export`."""

import functools
import inspect
import operator
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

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
from kernelgen_client.torch.nodes import bounds, example, formula, innermost_module, is_item, known
from kernelgen_client.torch.operators import rule_for
from kernelgen_client.torch.operators.decomposed import decompositions
from kernelgen_client.torch.partition import ancestors
from kernelgen_client.torch.translation import Translation, refusal

WEIGHTS = "/module."  # the start of a parameter's name in the config
REMEDY = "`kernelgen_client.torch.optimize` runs such a model, and leaves that part to PyTorch"
_FOR_DECODERS = "`kernelgen compile FOLDER` and `hub.compile_pretrained` write a Transformers model with its cache"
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


class FreeSize(NamedTuple):
    """A size that a file must leave to each call. Axes that are given the same one are equal."""

    name: str
    least: int


FreeAxes = Mapping[int, FreeSize]


def _leaves(tree: Any, default: str) -> dict[str, Any]:
    """Name the things in a nest of containers by their keys and indices."""

    def name(path: Sequence[Any]) -> str:
        parts = [str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", "")))) for key in path]
        return ".".join(parts if parts and not parts[0].isdecimal() else [default, *parts])

    return {name(path): leaf for path, leaf in tree_flatten_with_path(tree)[0]}


def _tensors(leaves: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Tensor)}


def _holders(leaves: Mapping[str, Any]) -> list[str]:
    """Describe the objects, such as a decoder's cache, that hold tensors which a file cannot name."""
    return [
        f"{name!r} is a {type(leaf).__name__}"
        for name, leaf in leaves.items()
        if not isinstance(leaf, Tensor) and _holds_tensors(leaf, set())
    ]


def _holds_tensors(thing: Any, seen: set[int]) -> bool:
    """A module's or a function's tensors are weights, and do not count."""
    if isinstance(thing, Tensor):
        return True
    if id(thing) in seen or callable(thing) or inspect.ismodule(thing):
        return False
    seen.add(id(thing))
    return any(_holds_tensors(part, seen) for part in tree_flatten(getattr(thing, "__dict__", {}))[0])


class _Flat(nn.Module):
    """A call of a module, as a function from tensors to tensors."""

    def __init__(self, module: nn.Module, arguments: Arguments, free: list[FreeAxes] | None) -> None:
        super().__init__()
        self.free = free
        self.note_left_out: Callable[[list[str]], object] = lambda _: None  # a trace restores the attributes
        self.module = module
        self.arguments: Callable[[], Arguments] = lambda: arguments  # a function, so that its tensors are no state

    def forward(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        for tensor in tensors:
            guards.fix_ones(tensor)
        sizes: dict[FreeSize, int] = {}
        for tensor, axes in zip(tensors, self.free or (), strict=False):
            for axis, size in axes.items():
                torch._check(tensor.shape[axis] == sizes.setdefault(size, tensor.shape[axis]))
        leaves, structure = tree_flatten(self.arguments())
        given = iter(tensors)
        args, kwargs = tree_unflatten([next(given) if isinstance(x, Tensor) else x for x in leaves], structure)
        results = _leaves(self.module(*args, **kwargs), "output")
        self.note_left_out(_holders(results))
        return _tensors(results)


def _exported(flat: _Flat, samples: list[Tensor], *, ones_are_free: bool) -> ExportedProgram:
    with guards.tracing(ones_are_free=ones_are_free), torch.no_grad():
        free: Sequence[Iterable[int]] = flat.free or [range(sample.ndim) for sample in samples]
        sizes = [dict.fromkeys(axes, Dim.AUTO) for axes in free]
        program: ExportedProgram = torch.export.export(flat, (samples,), dynamic_shapes=(sizes,), strict=False)
        correct_calls(program.graph_module)
        composite = torch.export.default_decompositions().materialize()
        table = {op: x for op, x in composite.items() if not rule_for(op)} | decompositions()
        program = program.run_decompositions(table)
        guards.join_batches(program.graph)
    return program


def _layer_text(model: nn.Module, path: str) -> str:
    kind = type(dict(model.named_modules()).get(path, model)).__name__
    return f"{path} ({kind})" if path else kind


def untraceable(model: nn.Module, error: Exception) -> ConfigError:
    """The refusal for an error in a trace. It names the innermost layer whose code was running."""
    paths = {id(module): path for path, module in model.named_modules()}
    callers = (id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__))
    *_, path = "", *(paths[caller] for caller in callers if caller in paths)
    return ConfigError(
        f"model: a file holds one graph, and torch.export cannot make it of {_layer_text(model, path)}: "
        f"{cause_of(error).rstrip('.')}. {REMEDY}"
    )


def _program(flat: _Flat, samples: list[Tensor], root: nn.Module) -> ExportedProgram:
    try:
        try:
            program = _exported(flat, samples, ones_are_free=True)
        except Exception:  # the second attempt tells whether free ones were the cause
            program = _exported(flat, samples, ones_are_free=False)
    except Exception as error:
        raise untraceable(root, error) from error
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            name = str(spec.target).removeprefix("module.")
            raise ConfigError(f"model: it changes its arguments or buffers, which a file cannot do: {name}. {REMEDY}")
    return program


def _evaluated(term: Any, translation: Translation) -> OnnxValue:
    if term in translation.dims:
        tensor, axis = translation.dims[term]
        return tensor.measured(axis)
    if isinstance(term, sympy.Integer):
        return translation.graph.cast(int(term), torch.int64)
    operands = [_evaluated(x, translation) for x in term.args]
    if isinstance(term, sympy.Not):
        return ~operands[0]
    if type(term).__name__ not in _FORMULAS:
        raise Untranslatable(f"it has the term {term}")
    return functools.reduce(_FORMULAS[type(term).__name__], operands)


def _conditions(inputs: Sequence[Node]) -> list[Any]:
    """The conditions on the inputs' sizes under which the trace holds."""
    environment = example(inputs[0]).fake_mode.shape_env
    conditions = (environment.replace(guard.expr) for guard in environment.guards)
    return list(dict.fromkeys(x for x in conditions if x.free_symbols))


def _require_free(inputs: Sequence[Node], free: Sequence[FreeAxes]) -> None:
    """Refuse a trace that has fixed one of these sizes, or does not hold for their least values."""
    least = {}
    for node, axes in zip(inputs, free, strict=True):
        for axis, wanted in axes.items():
            size = example(node).shape[axis]
            if known(size) is not None or bounds(size)[0] > wanted.least:
                raise ConfigError(f"model: its code cannot be traced for every number of {wanted.name}. {REMEDY}")
            least[formula(size)] = wanted
    for condition in _conditions(inputs):
        if not condition.subs({symbol: size.least for symbol, size in least.items()}):
            named = condition.xreplace({symbol: sympy.Symbol(size.name) for symbol, size in least.items()})
            raise ConfigError(f"model: its code takes another way unless {named}, and a file holds one. {REMEDY}")


def _checks(translation: Translation, inputs: Sequence[Node]) -> Iterator[OnnxValue]:
    """Yield a zero for each branch that the model took on a size. Computing it fails if a call takes the other."""
    names = {x: sympy.Symbol(f"{tensor.name}_{axis}") for x, (tensor, axis) in translation.dims.items()}
    for condition in _conditions(inputs):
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
    leaves = _leaves({names[i] if i < len(names) else str(i): x for i, x in enumerate(args)} | kwargs, "input")
    if holders := _holders(leaves):
        raise ConfigError(
            f"example_inputs: {holders[0]}, whose tensors a file would keep as constants. Pass tensors, lists or "
            f"dicts. {_FOR_DECODERS}"
        )
    return _tensors(leaves)


def feed_of(model: nn.Module, arguments: Arguments) -> dict[str, Array]:
    """A call of the module, as a feed for its file."""
    return {name: _initializer(x).array() for name, x in _named_inputs(model, arguments).items()}


def _initializer(tensor: Tensor) -> Initializer:
    return Initializer(TYPES[tensor.dtype][0], tuple(tensor.shape), functools.partial(weights.write, tensor))


def source_of(
    model: nn.Module, arguments: Arguments, free: Mapping[str, FreeAxes] | None = None, root: nn.Module | None = None
) -> Source:
    """By default every size is `free` that the model leaves so. Layers are named by their paths from `root`."""
    root = model if root is None else root
    given = _named_inputs(model, arguments)
    if not given:
        raise ConfigError("example_inputs: a model file needs at least one tensor as its input")
    samples = [x.detach().clone(memory_format=torch.contiguous_format) for x in given.values()]
    flat = _Flat(model, arguments, [free[name] for name in given] if free else None)
    left_out: list[str] = []
    flat.note_left_out = lambda holders: left_out.extend(holders)
    program = _program(flat, samples, root)
    for holder in dict.fromkeys(left_out):
        warnings.warn(f"the output {holder}, which the file leaves out. {_FOR_DECODERS}", stacklevel=3)
    (root_path,) = (path for path, module in flat.named_modules() if module is root)

    def layer_of(node: Node) -> str:
        return innermost_module(node).removeprefix(root_path).removeprefix(".")

    *nodes, last = program.graph.nodes
    needed = ancestors(last.all_input_nodes, set(nodes))
    work = [node for node in nodes if node in needed and node.op == "call_function"]
    problems: dict[str, str] = {}  # with the first layer that has each
    for node in work:
        if not is_item(node) and (why := refusal(node)):
            problems.setdefault(f"{node.target}: {why}", layer_of(node))
    if problems:
        listed = "; ".join(f"in {_layer_text(root, layer)}, {problem}" for problem, layer in sorted(problems.items()))
        raise ConfigError(f"model: a file cannot leave ops to PyTorch: {listed}. {REMEDY}")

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
    if flat.free:
        _require_free(inputs, flat.free)
    for node in work:
        first = len(translation.graph.nodes)
        translation.add(node)
        for made in translation.graph.nodes[first:]:
            made["name"] = f"{layer_of(node)}/{node.name}"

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
