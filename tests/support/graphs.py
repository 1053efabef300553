"""Small ONNX models, built in this process and run between guard pages.

net = Net()
y = net.Softmax(net.Add(net.input("x", ["rows", 5]), floats(5)), axis=-1)  # arrays become initializers
check(net.model(y), {"x": floats(3, 5)})
"""

import contextlib
import copy
import functools
import json
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from pydantic import ValidationError

from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.config.errors import Unsupported
from kernelgen.hardware.targets import TARGETS
from kernelgen.planning import linking, manifest
from kernelgen.planning import plan as planning
from kernelgen.planning.assembler import Assembler
from kernelgen_client import ConfigError, host
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.loading import runtime
from kernelgen_client.models import frames, program
from kernelgen_client.onnx import InferenceSession
from kernelgen_client.onnx.translate import read_model
from support import needs
from support.guard import blank, fence

OPSET = 21
MICROSOFT = "com.microsoft"


def floats(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def thorough(*values):
    """Parameters for which a test runs only with --all."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def tensor_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Net:
    """Each operator is a method. Lists of ints become s64 tensors, Python's floats f32, and None an absent input."""

    def __init__(self, opset=OPSET, prefix="t"):
        self.opset, self.prefix, self.inputs, self.nodes, self.initializers = opset, prefix, [], [], []

    def input(self, name, shape, dtype=np.float32):
        self.inputs.append(helper.make_tensor_value_info(name, tensor_type(dtype), shape))
        return name

    def inputs_like(self, feeds):
        return [self.input(name, array.shape, array.dtype) for name, array in feeds.items()]

    def constant(self, value, name=None):
        name = name or f"{self.prefix}c{len(self.initializers)}"
        array = np.asarray(value, np.float32 if type(value) is float else None)
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def node(self, op, *inputs, outputs=None, **attributes):
        """`outputs` is their number or their names, and then the result is a list."""
        given = [x if isinstance(x, str) else "" if x is None else self.constant(x) for x in inputs]
        count = outputs if isinstance(outputs, int) else 1
        names = outputs if isinstance(outputs, list) else [f"{self.prefix}{len(self.nodes)}_{i}" for i in range(count)]
        self.nodes.append(helper.make_node(op, given, names, **attributes))
        return names if outputs else names[0]

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return functools.partial(self.node, op)

    def graph(self, *outputs):
        results = list(map(helper.make_empty_tensor_value_info, outputs))
        return helper.make_graph(self.nodes, self.prefix, self.inputs, results, self.initializers)

    def model(self, *outputs, **more):
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        return helper.make_model(self.graph(*outputs), opset_imports=opsets, ir_version=10, **more)


def single(op, feeds, *more, opset=OPSET, outputs=1, **attributes):
    """A model of one node, whose first inputs are like the feeds."""
    net = Net(opset)
    return net.model(*net.node(op, *net.inputs_like(feeds), *more, outputs=outputs, **attributes))


def loop_body(prefix, **state):
    """A net with a loop's own two inputs, and those."""
    body = Net(prefix=prefix)
    turn, going = body.input(f"{prefix}turn", [], np.int64), body.input(f"{prefix}going", [], bool)
    return body, turn, going, *(body.input(name, shape) for name, shape in state.items())


def branches(net, condition, yes, no):
    """`yes` and `no` each take a net, and give one result."""
    bodies = {side: Net(prefix=f"{net.prefix}{len(net.nodes)}{side}") for side in ("then", "else")}
    graphs = (body.graph(make(body)) for body, make in zip(bodies.values(), (yes, no), strict=True))
    return net.If(condition, **dict(zip(("then_branch", "else_branch"), graphs, strict=True)))


def config_of(model):
    source = read_model(model)
    return source.completed(source.config["inputs"], (), {})


def plan(model, **fields):
    return plan_config(config_of(model) | fields)


def plan_config(config, target="avx512"):
    return planning.plan(parse(config), TARGETS[target])


def step_kinds(model):
    return [step["kind"] for step in plan(model)["model"]["steps"]]


_built = {}


def build(recipe):
    from kernelgen.building import compiler

    if recipe.key not in _built:
        _built[recipe.key] = compiler.build(recipe)
    return _built[recipe.key]


@functools.cache
def _eager_runtime():
    """It shares out even the least work, so that small models run on several threads."""
    from kernelgen.building import compiler
    from kernelgen.runtime import job, workers

    with (
        mock.patch.object(job, "WORK_A_THREAD", 1),
        mock.patch.object(workers, "worth_waking", lambda system, pool, lane, threads, work: work >= 0),
    ):
        return compiler.build(Recipe.of(parse(runtime.CONFIG), host.base_target()))


class Local:
    """Stands in for a Client. `requests` counts the graphs that it was asked for."""

    def __init__(self):
        self.requests = 0
        results = {}
        self.remember, self.recall = results.__setitem__, results.get

    def graph(self, config, target=None):
        self.requests += 1
        try:
            recipe = Recipe.of(parse(json.loads(json.dumps(config))), target or host.host_targets()[0])
            planned = json.loads(json.dumps(self.plan(recipe)))
        except (Unsupported, ValidationError) as error:
            raise ConfigError(str(error)) from error
        kernels = list(map(build, linking.recipes(recipe, planned)))
        return Artifact(*linking.link(recipe, planned, kernels)), runtime.load(*_eager_runtime())

    def plan(self, recipe):
        return planning.plan(recipe.config, recipe.target)


def session(model, *arguments, **options):
    return InferenceSession(model, *arguments, **{"client": Local(), **options})


class _Apart(Local):
    """Gives each kept weight and each buffer of the workspace an address of its own, which `guarded` fills in."""

    def plan(self, recipe):
        places = {"arena": [], "workspace": []}

        class Separating(Assembler):
            def lay_out(self, slots, base, section):
                if (base, section) == ("workspace", "start"):
                    return super().lay_out(slots, base, section)
                for buffer in slots:
                    self.places[buffer] = self.new(), None
                    places[base].append((self.places[buffer][0], self.size(buffer.size)))
                return self.number(0)

        with mock.patch.object(manifest, "Assembler", Separating):
            planned = super().plan(recipe)
        return planned | {"model": planned["model"] | {"apart": places}} if "model" in planned else planned


@contextlib.contextmanager
def guarded(at_end):
    """Gives a client whose sessions' weights, buffers and outputs end, or else begin, at a no-access page."""

    def room(shape, dtype=np.uint8):
        return fence(blank(shape, dtype), at_end=at_end, writable=True).array

    class Guarded(frames.Frame):
        def __init__(self, manifest, *more):
            super().__init__(manifest, *more)
            model = manifest["model"]
            self.apart = model["apart"]
            self.place(model.setdefault("rooms", self.rooms("arena", self.words)))

        def rooms(self, base, sizes):
            return {address: room([max(sizes[size], 0)]) for address, size in self.apart[base]}

        def place(self, rooms):
            for register, array in rooms.items():
                self.words[register] = array.ctypes.data

        def walk(self, section, on_pause=None):
            if section == "run":
                self.buffers = self.rooms("workspace", self.sizes)
                self.place(self.buffers)
            super().walk(section, on_pause)
            if section == "sizes":  # a call leaves those of its last slice
                self.sizes = self.words.tolist()

    with mock.patch.object(program, "Frame", Guarded), mock.patch.object(program, "empty", room):
        yield _Apart()


def slices_of(elements):
    """Meanwhile, a model that is built takes a batch in slices whose tensors have at most so many elements."""
    return mock.patch.object(sys.modules["kernelgen.passes.slice_batch"], "SLICE_ELEMENTS", elements)


def run_guarded(model, all_feeds, at_end=True, **options):
    """The outputs for each feed."""
    with guarded(at_end) as client:
        own = InferenceSession(model, client=client, **options)
        return [own.run(None, {k: fence(x, at_end=at_end).array for k, x in feeds.items()}) for feeds in all_feeds]


def by_reference(model, feeds):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return ReferenceEvaluator(model).run(None, copy.deepcopy(feeds))


def by_onnxruntime(model, feeds):
    peer = needs.module("onnxruntime")
    options = peer.SessionOptions()
    options.graph_optimization_level = peer.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return peer.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_close(results, expected, tolerance=1e-5):
    """Floats may differ by the tolerance times the largest ordinary magnitude, and by that relative to themselves."""
    for result, right in zip(results, map(np.asarray, expected), strict=True):
        assert (result.dtype, result.shape) == (right.dtype, right.shape)
        if right.dtype.kind in "biu":
            np.testing.assert_array_equal(result, right)
        else:
            result, right = result.astype(float), right.astype(float)
            scale = np.abs(right[np.abs(right) < 1e30]).max(initial=1)
            np.testing.assert_allclose(result, right, tolerance, tolerance * scale)


def check(model, *all_feeds, oracle=by_reference, tolerance=1e-5, **options):
    """Holds the model to the oracle, between guard pages. Gives the outputs for the last feed."""
    for feeds, results in zip(all_feeds, run_guarded(model, all_feeds, **options), strict=True):
        assert_close(results, oracle(model, feeds), tolerance)
    return results
