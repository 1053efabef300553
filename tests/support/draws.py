"""Random nodes, each with several feeds.

A generator is called once for each feed. What it takes from `form` is the same each time, and decides the node. What it
takes from `data` differs, and an axis whose size differs is free in the model.
"""

import random
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from support.graphs import MICROSOFT, Net

FEEDS = 3


class Weight(NamedTuple):
    """An input that is an initializer. Its values come from `Draw.weights`."""

    array: np.ndarray


class Node(NamedTuple):
    op: str
    inputs: list
    attributes: dict = {}  # noqa: RUF012  (never changed). One that is None is left out
    outputs: int | list = 1
    domain: str = MICROSOFT
    opset: int = 21
    tolerance: float = 1e-4
    defined: object = None  # from ONNX Runtime's outputs or ours, to the parts that the operator defines
    peer: object = None  # the node that ONNX Runtime runs instead, where its CPU lacks this form


class Values:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def floats(self, *shape, scales=(1,)):
        return np.asarray(self.rng.standard_normal(shape) * self.choice(*scales), np.float32)

    def scales(self, *shape):
        return np.asarray(self.rng.uniform(0.01, 0.05, shape), np.float32)

    def integers(self, low, high, *shape, dtype=np.int32):
        """From low to high, both included. Those two are likelier than the rest."""
        ends = np.where(self.rng.random(shape) < 0.5, low, high)
        inside = self.rng.integers(low, high, shape, endpoint=True)
        return np.where(self.rng.random(shape) < 0.2, ends, inside).astype(dtype)

    def codes(self, dtype, *shape):
        return self.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)


class Draw:
    def __init__(self, seed, feed):
        self.form, self.weights, self.data = random.Random(seed), Values(seed), Values(seed, feed + 1)
        self.is_fixed = self.chance(0.2)

    def chance(self, probability=0.5):
        return self.form.random() < probability

    def choice(self, *options):
        return self.form.choice(options)

    def maybe(self, value, probability=0.5):
        return value if self.chance(probability) else None

    def size(self, *options, free=1):
        """A size that differs from feed to feed, with that probability."""
        fixed, is_free = self.choice(*options), self.chance(free) and not self.is_fixed
        return self.data.choice(*options) if is_free else fixed


def model_of(nodes):
    """The model of these draws of one node, and their feeds."""
    first, net, names = nodes[0], Net(nodes[0].opset), []
    for place, x in enumerate(first.inputs):
        if x is None or isinstance(x, Weight):
            names.append(x and net.constant(x.array))
        else:
            sizes = zip(*(np.shape(node.inputs[place]) for node in nodes), strict=True)
            shape = [each[0] if len(set(each)) == 1 else None for each in sizes]
            names.append(net.input(f"x{place}", shape, x.dtype))
    attributes = {name: value for name, value in first.attributes.items() if value is not None}
    outputs = net.node(first.op, *names, outputs=first.outputs, domain=first.domain, **attributes)
    model = net.model(*filter(None, outputs))
    if first.op == "MultiHeadAttention" and len(outputs) == 4:  # ONNX Runtime cannot infer the type of `qk`
        model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    places = {x.name: int(x.name[1:]) for x in net.inputs}
    return model, [{name: np.array(node.inputs[i], order="C") for name, i in places.items()} for node in nodes]


def drawn(generator, seed):
    return [generator(Draw(seed, feed)) for feed in range(FEEDS)]
