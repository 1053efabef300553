"""The printer, the verifier and rewriting."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from kernelgen.config import parse
from kernelgen.graph.lowering import lower
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Input, Map
from kernelgen.ir.patterns import Add
from kernelgen.ir.printing import text_of
from kernelgen.ir.products import MatMul, Scores
from kernelgen.ir.rewriting import rewrite
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.verifying import InvalidGraph, verify
from kernelgen.passes import PASSES
from kernelgen.passes.options import PassOptions
from support.passes import brief, lowered

MANUAL = (Path(__file__).parents[2] / "docs/graphs.md").read_text(encoding="utf-8")
BRANCH = "y = If(go) <then_branch = a () => (r) { r = Add(x, x) }, else_branch = b () => (r) { r = Neg(x) }>"


def test_a_graph_with_a_body_is_printed():
    graph, _ = lowered("(float[n, 2] x, bool go) => (y)", BRANCH)
    assert text_of(graph).split("\n") == [
        "input x: f32[n, 2]",
        "input go: bool[]",
        "%1: s64[] = cast(go)",
        "size ?1 = %1[0]",
        "%2 = Branch(condition=min(max(?1, 0), 1))",
        "    yes:",
        "        %3: f32[n, 2] = add(x, x)",
        "        return %3",
        "    no:",
        "        %4: f32[n, 2] = neg(x)",
        "        return %4",
        "%5: f32[n, 2] = ResultOf(%2, index=0)",
        "return %5",
    ]


def test_names_stay_text():
    inputs = [{"name": "x\n\x1b", "shape": ["n\n\x9b"]}, {"name": "z", "shape": [2]}]
    nodes = [{"op": "Add", "inputs": ["x\n\x1b", "z"], "outputs": ["y"]}]
    text = text_of(lower(parse({"op": "graph", "opset": 21, "inputs": inputs, "nodes": nodes, "outputs": ["y"]})))
    assert r"input 'x\n\x1b': f32['n\n\x9b']" in text and "do not broadcast" in text
    assert all(line.isprintable() for line in text.split("\n"))


def test_the_manuals_pass_works_and_reaches_into_bodies():
    scope = {"Graph": Graph, "PassOptions": PassOptions, "Add": Add, "Tensor": Tensor, "rewrite": rewrite}
    exec(re.search(r"### Adding a pass.*?```python(.*?)```", MANUAL, re.DOTALL)[1], scope)
    graph, _ = lowered("(float[n, 2] x, bool go) => (y)", BRANCH)
    doubled = scope["double_sums"](graph, None)
    verify(doubled)
    assert brief(doubled) == brief(graph).replace("add(x, x)", "mul(x, 2.0)")
    assert scope["double_sums"](doubled, None) is doubled


def test_the_manual_names_every_pass():
    assert [each.__name__ for each in PASSES if f"`{each.__name__}`" not in MANUAL] == []


@pytest.mark.parametrize(
    ("rules", "fault"),
    [
        ({Map: lambda x: x.builder.add(replace(x, shape=(3, 2)))}, "does not fit its operands"),
        ({MatMul: lambda x: x.builder.add(Scores(x.src, x.weights, shape=x.shape, dtype=x.dtype))}, "used outside"),
        ({Input: lambda x: x.builder.add(replace(x, shape=(2, 3)))}, "does not fit its operands"),
    ],
)
def test_the_verifier_catches_a_wrong_rule(rules, fault):
    graph, _ = lowered("(float[2, 2] x) => (y)", "p = MatMul(x, x)  y = Neg(p)")
    verify(graph)
    with pytest.raises(InvalidGraph, match=fault):
        verify(rewrite(graph, rules))


def test_the_verifier_catches_a_wrong_order():
    graph, _ = lowered("(float[2] x) => (y)", "p = Abs(x)  y = Neg(p)")
    with pytest.raises(InvalidGraph, match="before it is defined"):
        verify(Graph(graph.builder, graph.inputs, graph.statements[::-1], graph.results))
