"""A size's typical value chooses among plans. It decides no value, rank or error."""

import ast
from pathlib import Path

import numpy as np
import pytest

import kernelgen
from kernelgen.graph.operators.call import OPERATORS
from kernelgen.ir import algebra
from kernelgen_client import ArgumentError
from support.graphs import Net, assert_close, check, config_of, floats, plan_config, session, thorough
from support.operators.comparison import compare, judged_calls
from support.operators.draw import GENERATORS, case

LARGEST = 2**31 - 1


def test_only_planning_asks_for_a_typical_value():
    root = Path(kernelgen.__file__).parent
    users = {
        path.relative_to(root).as_posix()
        for folder in ("ir", "graph", "passes")
        for path in (root / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute | ast.alias)
        and (node.attr if isinstance(node, ast.Attribute) else node.name) in ("typical", "usual", "estimate")
    }
    assert users == {"ir/algebra.py", "ir/polynomials.py"}


def test_there_is_no_typical_value_while_nodes_are_translated(monkeypatch):
    net = Net()
    config = config_of(net.model(net.Relu(net.input("x", ["n"])))) | {"sizes": {"n": {"typical": 7}}}
    assert plan_config(config)["model"]["outputs"][0]["shape"][0]["typical"] == 7
    monkeypatch.setitem(OPERATORS, "Relu", lambda n, x: x * algebra.typical(x.count))
    with pytest.raises(AssertionError, match="no typical value during lowering"):
        plan_config(config)


@pytest.mark.parametrize("typical", [1, 2, LARGEST])
def test_ranks_and_errors_are_the_same_under_any_hint(typical):
    net, sizes = Net(), {"n": {"typical": typical}}
    x = net.input("x", ["n", 1, 3])
    model = net.model(net.Squeeze(x), net.Gather(x, np.int64(0)))
    check(model, {"x": floats(1, 1, 3)}, {"x": floats(4, 1, 3)}, sizes=sizes)
    with pytest.raises(ArgumentError, match="the index 0 is out of range"):
        session(model, sizes=sizes).run(None, {"x": floats(0, 1, 3)})


def test_attention_with_a_free_head_size_is_the_same_under_any_hint():
    net, x = Net(), np.eye(2, dtype=np.float32)[None]
    q = net.input("q", [1, 2, "width"])
    model = net.model(net.MultiHeadAttention(q, q, q, num_heads=1, domain="com.microsoft"))
    for typical in (2, 64):
        results = session(model, sizes={"width": {"typical": typical}}).run(None, {"q": x})
        assert_close(results, [np.float32([[[0.66976, 0.33024], [0.33024, 0.66976]]])])


USUAL = ["Conv", "MatMul", "MaxPool", "Resize", "Softmax"]


@pytest.mark.parametrize("op", [op if op in USUAL else thorough(op) for op in sorted(GENERATORS)])
def test_an_operator_is_right_under_any_hint(op):
    for each in (case(op, seed) for seed in range(30)):
        names = {size.dim_param for x in each.model.graph.input for size in x.type.tensor_type.shape.dim} - {""}
        if names and (calls := list(judged_calls(each))):
            for typical in (1, LARGEST):
                compare(each, calls, sizes={name: {"typical": typical} for name in names})
            return
    pytest.skip("it has no free size")
