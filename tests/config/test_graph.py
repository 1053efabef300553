"""The `graph` config's validation, limits and canonical form."""

import pytest
from pydantic import ValidationError

from kernelgen.config import parse
from kernelgen.config.graph import MAX_NESTING, MAX_NODES, MAX_VALUES

NODE = {"op": "Relu", "inputs": ["x"], "outputs": ["y"]}
GRAPH = {"op": "graph", "opset": 17, "inputs": [{"name": "x", "shape": ["n", 3]}], "nodes": [NODE], "outputs": ["y"]}


def nested(depth, nodes=(NODE,)):
    for _ in range(depth):
        nodes = [
            {"op": "If", "outputs": ["y"], "attributes": {"then_branch": {"nodes": list(nodes), "outputs": ["y"]}}}
        ]
    return {"nodes": nodes}


def test_spellings_share_one_canonical_form():
    plain = GRAPH | {
        "constants": [{"name": "c", "shape": [], "values": [2.0]}],
        "nodes": [NODE | {"attributes": {"a": 1, "b": 2}}],
    }
    spelled = GRAPH | {
        "opset": {"ai.onnx": 17.0},
        "inputs": [{"name": "x", "dtype": "Float32", "shape": ["n", 3.0]}],
        "constants": [{"name": "c", "values": 2}],
        "nodes": [NODE | {"domain": "ai.onnx", "name": "", "attributes": {"b": 2, "a": 1}}],
        "weights": [],
        "winograd": True,
    }
    assert parse(spelled).canonical() == parse(plain).canonical() == plain


def test_bodies_and_tensors_in_attributes_round_trip():
    attributes = {"value": {"dtype": "f16", "values": ["-inf", float("nan"), 1]}, "texts": ["a"], "alpha": float("inf")}
    canonical = parse(GRAPH | nested(MAX_NESTING, [NODE | {"attributes": attributes}])).canonical()
    assert parse(canonical).canonical() == canonical
    assert "['-inf', 'nan', 1.0]" in str(canonical)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"outputs": []}, "at least 1 item"),
        ({"opset": "new"}, "expected a whole number"),
        ({"inputs": [{"name": "x", "shape": [-1]}]}, "expected a size below"),
        ({"inputs": [{"name": "x", "shape": [1] * 17}]}, "at most 16 items"),
        ({"inputs": [{"name": "x", "dtype": "string", "shape": []}]}, "'string' is not valid here"),
        ({"weights": [{"name": "x", "shape": []}]}, "'x' is defined twice"),
        ({"constants": [{"name": "c", "shape": [3], "values": [1, 2]}]}, "2 values do not fill the shape"),
        ({"constants": [{"name": "c", "dtype": "u8", "values": [256]}]}, "256 is not a value of type u8"),
        ({"constants": [{"name": "c", "values": [0] * (MAX_VALUES + 1)}]}, "at most 4096 items"),
        ({"nodes": [NODE | {"attributes": {"a": [[1]]}}]}, "expected a number"),
        ({"nodes": [NODE | {"attributes": {"a": "\ud800"}}]}, "Unicode|unicode"),
        ({"sizes": {"m": {"max": 3}}}, "'m' is no size of an input"),
        ({"nodes": [NODE] * (MAX_NODES + 1)}, "50,000 nodes"),
        (nested(1, [NODE] * MAX_NODES), "50,000 nodes"),
        (nested(MAX_NESTING + 1), "nested 8 deep"),
        (nested(400), "nested 8 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(change, message):
    with pytest.raises(ValidationError, match=message):
        parse(GRAPH | change)


TWO_NODES = GRAPH | {"nodes": [NODE | {"name": "first"}, NODE | {"outputs": ["z"]}]}


def test_a_mix_has_one_canonical_form():
    spelled = TWO_NODES | {"precision": "HIGH", "mix": {"Low": [1, "first", 0], "medium": []}}
    assert parse(spelled).canonical() == TWO_NODES | {"precision": "high", "mix": {"low": [0, 1]}}
    assert parse(TWO_NODES | {"precision": "highest", "mix": {"highest": [0]}}).canonical() == TWO_NODES


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        ({"low": [2]}, "no node 2"),
        ({"low": ["second"]}, "no node 'second'"),
        ({"low": [""]}, "expected a node's name"),
        ({"low": [True]}, "expected a node's name"),
        ({"lo": [0]}, "did you mean 'low'"),
        ({"low": [0], "high": ["first"]}, "listed under 'low' too"),
    ],
)
def test_a_bad_mix_is_refused(mix, message):
    with pytest.raises(ValidationError, match=message):
        parse(TWO_NODES | {"mix": mix})
