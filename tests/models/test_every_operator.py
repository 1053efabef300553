"""Every supported operator of ONNX beside ONNX Runtime: over its attributes and opsets, free sizes and extreme values.

`support/operators` draws the cases, and its `differences` lists where a result differs on purpose. Without --all, an
operator gets one case in its newest opset, and one in its oldest if its form has changed since.
"""

import itertools
from pathlib import Path

import pytest
from onnx import defs

from kernelgen.config.graph import Node
from kernelgen.graph.operators import refusal
from kernelgen.graph.operators.schemas import NEWEST_OPSET
from support.operators.comparison import compare, judged_calls
from support.operators.differences import KEPT
from support.operators.draw import GENERATORS, case, versions

CASES_AT_LENGTH = 24
MOST_DRAWS = 40  # in a search for a case of some kind
ELSEWHERE = {"Attention", "RotaryEmbedding"}  # beside the attention operators of com.microsoft
NOT_DRAWN = {"sparse_value", "value_string", "value_strings"}  # these attributes are refused


def test_every_supported_operator_has_a_generator():
    names = {schema.name for schema in defs.get_all_schemas() if not schema.domain}
    supported = {name for name in names if not refusal(Node(op=name, outputs=()), {"": NEWEST_OPSET})}
    assert supported - ELSEWHERE == GENERATORS.keys()


def test_the_generators_use_every_attribute_and_optional_input():
    unused = {}
    for op in GENERATORS:
        schemas = [defs.get_schema(op, opset) for opset in versions(op)]
        wanted = {name for schema in schemas for name in schema.attributes} - NOT_DRAWN
        wanted |= {x.name for schema in schemas for x in schema.inputs if x.option.name == "Optional"}
        for seed in itertools.takewhile(lambda _, wanted=wanted: wanted, range(MOST_DRAWS)):
            each = case(op, seed)
            wanted -= each.attributes.keys() | each.inputs[0].keys()
        unused |= {op: wanted} if wanted else {}
    assert not unused


def test_the_manual_lists_the_kept_differences():
    page = (Path(__file__).parents[2] / "docs" / "operators.md").read_text(encoding="utf-8")
    rows = [f"| {', '.join(x.operators)} | {x.reason} |" for x in KEPT]
    table = page.partition("| operators | difference |\n|---|---|\n")[2].partition("\n\n")[0]
    assert table.splitlines() == rows


def form(op, opset):
    schema = defs.get_schema(op, opset)
    return len(schema.inputs), {name: x.default_value for name, x in schema.attributes.items()}


def judged(op, seeds):
    return ((seed, each, calls) for seed in seeds if (calls := list(judged_calls(each := case(op, seed)))))


@pytest.mark.parametrize("op", sorted(GENERATORS))
def test_an_operator_agrees_with_onnx_runtime(op, request):
    if request.config.getoption("all"):
        chosen = list(judged(op, range(CASES_AT_LENGTH)))
        assert len(chosen) >= CASES_AT_LENGTH // 4
    else:
        count = len(versions(op))  # a seed's remainder chooses the opset
        firsts = [0] if form(op, versions(op)[0]) == form(op, versions(op)[-1]) else [0, count - 1]
        chosen = [next(judged(op, range(first, MOST_DRAWS * count, count))) for first in firsts]
    for seed, each, calls in chosen:
        try:
            compare(each, calls)
        except Exception as error:
            error.add_note(f"case({op!r}, {seed}) in opset {each.opset}, with {each.attributes}")
            raise
