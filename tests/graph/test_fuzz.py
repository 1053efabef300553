"""Any JSON gives a plan or a refusal, soon, and its canonical form is a fixed point."""

import copy
import functools
import json
import random
from unittest import mock

import pytest
from onnx import defs
from pydantic import ValidationError

from kernelgen.config import parse
from kernelgen.config.errors import Unsupported
from kernelgen.graph.operators.call import OPERATORS
from kernelgen.graph.operators.schemas import NEWEST_OPSET
from kernelgen.hardware.targets import TARGETS
from kernelgen.planning import linking
from kernelgen.planning import plan as planning
from support.graphs import config_of, floats, plan, single
from support.operators.draw import GENERATORS, case
from support.random_graphs import random_graph

INTEGERS = [0, 0, 1, 1, 1, 2, 2, 3, 4, -1, -1, -2, 7, 1000, 2**31 - 1, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, 0.5, 1.0, 2.0, -1.5, 1e-30, 1e38, 1e300, "inf", "-inf", "nan"]
JUNK = [None, True, "", "x0", "é\0", 2**64, 0.5, [], [[]], {}, {"nodes": []}, {"values": [1]}, [None], *INTEGERS]
TYPES = ["f32"] * 8 + ["s64", "s32", "u8", "s8", "bool", "f16", "bf16", "f64", "u64"]
WORDS = ["linear", "cubic", "nearest", "reflect", "wrap", "SAME_UPPER", "add", "ij,jk", "...i->i", "reverse", "LEFT"]


def outcome(data):
    try:
        config = parse(data)
    except ValidationError:
        return "invalid"
    canonical = json.dumps(config.canonical(), allow_nan=False)
    assert json.dumps(parse(json.loads(canonical)).canonical()) == canonical
    try:
        planned = planning.plan(config, TARGETS["avx2"])
    except Unsupported:
        return "refused"
    linking.configs(json.loads(json.dumps(planned, allow_nan=False)))
    return "planned"


@functools.cache
def valid(seed):
    return config_of(random_graph(seed)[0])


def places(data):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ():
        yield data, key
        yield from places(value)


def mutated(seed):
    return changed(random.Random(seed), copy.deepcopy(valid(seed // 25)))


def changed(rng, data):
    for _ in range(rng.randint(1, 2)):
        everywhere = list(places(data))
        holder, key = rng.choice(everywhere)
        alike = [other[name] for other, name in everywhere if type(other[name]) is type(holder[key])]
        if rng.random() < 0.15:
            del holder[key]
        else:
            pool = [*OPERATORS] if key == "op" else INTEGERS if isinstance(holder[key], int) else alike
            holder[key] = copy.deepcopy(rng.choice(JUNK if rng.random() < 0.25 else pool))
    return data


def lone_node(seed):
    """An operator with inputs and attributes of the kinds that its schema names, and of any shape and value."""
    rng = random.Random(seed)
    op = rng.choice(sorted(name for name in OPERATORS if "." not in name))
    opset = rng.choice(
        [version for version in (9, 11, 13, 18, NEWEST_OPSET, NEWEST_OPSET) if defs.has(op, version)] or [7]
    )
    data = {"op": "graph", "opset": opset, "inputs": [], "weights": [], "constants": []}
    schema, usual, rank = defs.get_schema(op, opset), rng.choice(TYPES), rng.choice([0, 1, 2, 2, 3, 3, 4, 4, 5])
    sizes = [rng.choice([0, 1, 2, 2, 3, 4, 4, "n", "m", 2**20]) for _ in range(2)]

    def integers(length):
        return [rng.choice(INTEGERS[: rng.choice([9, 9, 12, 99])]) for _ in range(length)]

    def tensor(name, formal):
        allowed = next(
            (x.allowed_type_strs for x in schema.type_constraints if x.type_param_str == formal.type_str),
            [formal.type_str],
        )
        dtype = usual if "tensor(float)" in allowed else "s64" if "tensor(int64)" in allowed else rng.choice(TYPES[7:])
        if name != "x0" and rng.random() < (0.7 if dtype == "s64" else 0.3):
            length = rng.choice([1, 1, 2, rank, rank, 2 * rank])
            values = [rng.choice(FLOATS) for _ in range(length)] if "f" in dtype else integers(length)
            data["constants"].append(
                {"name": name, "dtype": dtype, "values": values[0] if length == 1 and rng.random() < 0.5 else values}
            )
        else:
            shape = [rng.choice(sizes) for _ in range(rank if rng.random() < 0.7 else rng.randint(0, 3))]
            is_weight = all(isinstance(size, int) for size in shape) and rng.random() < 0.3
            data["weights" if is_weight else "inputs"].append({"name": name, "dtype": dtype, "shape": shape})
        return name

    def attribute(kind):
        length = rng.choice([1, rank, max(rank - 2, 0), max(rank - 2, 0), max(2 * rank - 4, 0)])
        return {
            "INT": integers(1)[0], "INTS": integers(length), "FLOAT": rng.choice(FLOATS), "STRING": rng.choice(WORDS),
            "FLOATS": rng.choices(FLOATS, k=length), "TENSOR": {"values": [2.5]},
        }.get(kind, [])  # fmt: skip

    formals = schema.inputs[: rng.randint(schema.min_input, max(len(schema.inputs), schema.min_input))]
    inputs = [tensor(f"x{i}", formal) for i, formal in enumerate(formals * (1 + (schema.max_input > 99)))]
    attributes = {
        k: attribute(x.type.name) for k, x in sorted(schema.attributes.items()) if x.required or rng.random() < 0.25
    }
    outputs = [f"y{i}" for i in range(rng.randint(1, len(schema.outputs)))]
    return data | {
        "nodes": [{"op": op, "inputs": inputs, "outputs": outputs, "attributes": attributes}],
        "outputs": outputs,
    }


def near_miss(seed):
    """A valid use of an operator, but for one input that is absent, free, or of another kind, type or rank."""
    rng = random.Random(seed)
    data = config_of(case(rng.choice(sorted(GENERATORS)), seed).model)
    node = rng.choice(data["nodes"] or [{}])  # a `Constant` becomes a weight
    inputs = node.setdefault("inputs", [])
    if not inputs or rng.random() < 0.25:
        return changed(rng, data)
    place = rng.randrange(len(inputs) + (rng.random() < 0.2))
    old = inputs[min(place, len(inputs) - 1)]
    shape = [rng.choice([0, 1, 2, 3, "n", "n", None]) for _ in range(rng.randint(0, 4))]
    data["inputs"].append({"name": "other", "dtype": rng.choice(TYPES[5:]), "shape": shape})
    makers = [
        {"op": "Identity", "inputs": ["other"]},
        {"op": "CastLike", "inputs": ["other", old]},
        {"op": "Expand", "inputs": [old, "free"]},
        {"op": "SplitToSequence", "inputs": ["other"]},
        {"op": "SequenceConstruct", "inputs": [old]},
        {"op": "SequenceEmpty"},
        {"op": "Optional"},
    ]
    data["inputs"].append({"name": "free", "dtype": "s64", "shape": [rng.randint(1, 4)]})
    data["nodes"].append(rng.choices(makers, [2, 4, 4, 1, 1, 1, 1])[0] | {"outputs": ["new"], "opset": 21})
    inputs[place : place + 1] = ["" if rng.random() < 0.2 else "new"]
    return data


@pytest.mark.parametrize("error", [TypeError, AttributeError, KeyError])
def test_a_fault_of_a_translation_is_not_blamed_on_the_model(error, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Relu", mock.Mock(side_effect=error))
    with pytest.raises(error):
        plan(single("Relu", {"x": floats(3)}))


@pytest.mark.parametrize(("make", "count"), [(mutated, 400), (lone_node, 400), (near_miss, 150)])
def test_any_config_gives_a_plan_or_a_refusal(make, count, request):
    seeds = range(50 * count if request.config.getoption("all") else count)
    assert {outcome(make(seed)) for seed in seeds} == {"invalid", "refused", "planned"}
