"""A case is a small model of one operator, with the feeds of several calls.

A generator runs once for each call. It makes the same choices each time, but some sizes and values vary. What varied
becomes a free size or an input, and the rest is mostly fixed.
"""

import functools
import random
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, defs, helper

from kernelgen.graph.operators.schemas import NEWEST_OPSET, OLDEST_OPSET
from support.graphs import Net

CALLS = 3
GENERATORS = {}
TYPES = {"float": np.float32, "double": np.float64, "float16": np.float16, "bool": np.bool_}
TYPES |= {f"{sign}int{bits}": np.dtype(f"{sign}int{bits}").type for sign in ("", "u") for bits in (8, 16, 32, 64)}
LARGE = {2: 200.0, 4: 1e4, 8: 1e4}  # by a float's bytes: sums of these neither overflow nor hide all other terms


def generator(*ops):
    def register(function):
        GENERATORS.update(dict.fromkeys(ops, function))
        return function

    return register


@functools.cache
def versions(op):
    """The opsets in which the operator changed, from the oldest supported one on."""
    schemas = [x for x in defs.get_all_schemas_with_history() if (x.name, x.domain) == (op, "") and not x.deprecated]
    oldest = 9 if op == "Scan" else OLDEST_OPSET  # its first version is refused
    return sorted({max(x.since_version, oldest) for x in schemas if x.since_version <= NEWEST_OPSET})


def extremes(dtype, *, in_sums):
    if np.dtype(dtype).kind != "f":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([low, low + 1, high - 1, high, high // 2 + 1, high // 3, 0, 1], dtype)
    info = np.finfo(dtype)
    sizes = [0, np.inf, info.smallest_subnormal, info.tiny / 3, info.tiny, LARGE[info.bits // 8], 1]
    if not in_sums:
        sizes += [info.max, info.max / 3, info.max**0.5 * 2, info.tiny**0.5 / 2, 0.5, 2.5, 88.7, 104, 710, 1 - info.eps]
        sizes += [2.0**31, 2.0**63, 1e10, 1e22] if info.bits > 16 else []
    return np.array([*sizes, *np.negative(sizes), np.nan], dtype)


class Draw(Net):
    """What a generator chooses with. Choices of structure must not depend on a size or a value."""

    def __init__(self, op, seed, call):
        self.op, self._seed, self._call = op, seed, call
        self._structure = random.Random(f"{op} {seed}")
        known = versions(op)
        super().__init__(known[-1 - seed % len(known)])
        self.schema, self.arrays = defs.get_schema(op, self.opset), {}
        self.values = self.pick("ordinary", "ordinary", "ties", "extreme", "extreme")
        self._free = self.pick(0, 0.4, 1)  # the share of sizes that vary
        self.is_elementwise = False  # each result is held to its own size, and not to the largest result's
        self.is_random = False

    def constant(self, value, name=None):
        name = f"x{len(self.arrays)}"
        self.arrays[name] = np.asarray(value, np.float32 if type(value) is float else None)
        return name

    def apply(self, *inputs, outputs=1, **named):
        """The operator's node. Each name is an attribute or an input as the opset has it, or else is left out."""
        formals, inputs = [x.name for x in self.schema.inputs], list(inputs)
        named = {name: value for name, value in named.items() if value is not None}
        for place, name in enumerate(formals):
            if name in named:
                inputs += [None] * (place + 1 - len(inputs))
                inputs[place] = np.array(named[name], np.int64) if isinstance(named[name], list) else named[name]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {name: np.asarray(x).tolist() if isinstance(x, np.ndarray | np.generic) else x
                      for name, x in named.items() if name in self.schema.attributes}  # fmt: skip
        attributes = {name: x for name, x in attributes.items() if x != []}
        return self.node(self.op, *inputs, outputs=min(outputs, self.schema.max_output), **attributes)

    # The same in every call

    def pick(self, *options):
        return self._structure.choice(options)

    def chance(self, probability=0.5):
        return self._structure.random() < probability

    def maybe(self, value, probability=0.6):
        return value if self.chance(probability) else None

    def flag(self):
        return self.pick(None, 0, 1, 1)

    def number(self, low, high):
        return self._structure.randint(low, high)

    def numbers(self, count, low, high):
        return [self.number(low, high) for _ in range(count)]

    def axis(self, rank):
        return self.axes(rank, 1)[0]

    def axes(self, rank, count=None):
        """Different ones in any order. Before opset 11, few operators take a negative one."""
        chosen = self._structure.sample(range(rank), self.number(1, rank) if count is None else count)
        return [axis - rank if self.opset >= 11 and self.chance(0.4) else axis for axis in chosen]

    def dtype(self, place=0, kinds="biuf"):
        """One of those that the operator allows for that input, and most often f32."""
        formal = self.schema.inputs[place].type_str
        allowed = next(
            (x.allowed_type_strs for x in self.schema.type_constraints if x.type_param_str == formal), [formal]
        )
        types = [x for name, x in TYPES.items() if f"tensor({name})" in allowed and np.dtype(x).kind in kinds]
        return np.float32 if np.float32 in types and self.chance(0.55) else self.pick(*types)

    # These may vary from call to call

    def random(self, varies):
        """A source of numbers that differ between calls with that probability."""
        is_varied = self.chance(varies)
        return np.random.default_rng([self._structure.getrandbits(32), self._call if is_varied else 0])

    def between(self, low, high, varies=0.25):
        return int(self.random(varies).integers(low, high + 1))

    def size(self, low=1, high=5):
        return self.between(low, high, self._free)

    def shape(self, low=1, high=4, *, empty=False):
        """Of a rank between the two. One axis is sometimes longer than a vector."""
        rank, least = self.number(low, high), 0 if empty and self.chance(0.2) else 1
        long = self.number(0, 2 * rank)
        return [self.size(least, 40 if axis == long else 4) for axis in range(rank)]

    def broadcasting(self, shape):
        """A shape that broadcasts to this one."""
        sizes = shape[self.number(0, len(shape)) if self.chance(0.4) else 0 :]
        return [size if self.between(0, 3, self._free / 2) else 1 for size in sizes]

    def integers(self, shape, low, high, dtype=np.int64, varies=0.7):
        return np.asarray(self.random(varies).integers(low, high, shape, dtype, endpoint=True))

    def uniform(self, shape, low, high, dtype=np.float32, varies=0.7):
        return np.asarray(self.random(varies).uniform(low, high, shape)).astype(dtype)

    def weight(self, shape, dtype=np.float32):
        return (
            self.uniform(shape, -1, 1, dtype, varies=0.2)
            if np.dtype(dtype).kind == "f"
            else self.integers(shape, 0, 9, dtype, varies=0.2)
        )

    def tensor(self, shape, dtype=np.float32, *, extreme=True):
        rng, kind = self.random(0.85), np.dtype(dtype).kind
        if kind == "b":
            return np.asarray(rng.random(shape) < 0.5)
        numbers = rng.integers(-4, 5, shape) / 2 if self.values == "ties" else rng.standard_normal(shape) * 2
        numbers = np.asarray(numbers if kind == "f" else np.rint(numbers * 4))
        array = np.asarray(abs(numbers) if kind == "u" else numbers).astype(dtype)
        if self.values == "extreme" and extreme:
            share = 0.7 if self.is_elementwise else rng.choice([0.02, 0.2])
            special = rng.choice(extremes(dtype, in_sums=not self.is_elementwise), shape)
            array = np.where(rng.random(shape) < share, special, array)
        return array


class Case(NamedTuple):
    op: str
    opset: int
    model: ModelProto
    feeds: list[dict[str, np.ndarray]]
    inputs: list[dict[str, np.ndarray]]  # for each call, the operator's own by their names in its schema
    attributes: dict[str, Any]
    is_elementwise: bool
    is_random: bool


def case(op, seed):
    draws = [Draw(op, seed, call) for call in range(CALLS)]
    outputs, *_ = map(GENERATORS[op], draws)
    first, feeds, rng = draws[0], [{} for _ in draws], random.Random(seed)
    assert all(draw.nodes == first.nodes for draw in draws), f"the generator of {op} lets a size decide a node"
    net = Net(first.opset)
    net.nodes = first.nodes
    for name, array in first.arrays.items():
        arrays = [draw.arrays[name] for draw in draws]
        if len({(x.shape, x.tobytes()) for x in arrays}) == 1 and rng.random() < 0.9:
            net.constant(array, name)
            continue
        axes = list(zip(*(x.shape for x in arrays), strict=True))
        net.input(name, [x[0] if len(set(x)) == 1 else rng.choice([None, f"size{x}"]) for x in axes], array.dtype)
        for feed, each in zip(feeds, arrays, strict=True):
            feed[name] = each
    node = next(node for node in net.nodes if node.op_type == op)
    formals = [x.name for x in first.schema.inputs]
    formals += [f"more{i}" for i in range(len(node.input))]
    inputs = [{a: x.arrays.get(b) for a, b in zip(formals, node.input, strict=False) if b} for x in draws]
    attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    attributes = {name: x.decode() if isinstance(x, bytes) else x for name, x in attributes.items()}
    return Case(op, first.opset, net.model(*outputs), feeds, inputs, attributes, first.is_elementwise, first.is_random)
