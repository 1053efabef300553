"""A pass's graph before and after, as text. The model is a line or two in ONNX's own syntax."""

import re
import textwrap

from onnx import parser

from kernelgen.config import parse
from kernelgen.graph.lowering import lower
from kernelgen.hardware.targets import TARGETS
from kernelgen.ir.printing import text_of
from kernelgen.ir.verifying import verify
from kernelgen.passes import PASSES
from kernelgen.passes.options import PassOptions
from support.graphs import config_of


def lowered(signature, nodes, **fields):
    """Inputs whose names begin with w are weights."""
    imports = '<ir_version: 10, opset_import: ["": 24, "com.microsoft": 1]>'
    config = config_of(parser.parse_model(f"{imports} net {signature} {{ {nodes} }}"))
    config["weights"] = [x for x in config["inputs"] if x["name"].startswith("w")]
    config["inputs"] = [x for x in config["inputs"] if x not in config["weights"]]
    config = parse(config | fields)
    return lower(config), config


def around(wanted, signature, nodes, unfused=(), **fields):
    graph, config = lowered(signature, nodes, **fields)
    for each in PASSES[: PASSES.index(wanted) + 1]:
        before, graph = graph, each(graph, PassOptions.of(config, TARGETS["avx2"], unfused))
        verify(graph)
    return before, graph


def brief(graph):
    """Without declarations, checks, shapes and the slices of a batch."""
    lines = (line for line in text_of(graph).split("\n") if not re.match(r" *(input|weight|check|slices)\b", line))
    return "\n".join(re.sub(r": (\w+)\[.*?\] =", r": \1 =", line, count=1) for line in lines)


def changes(wanted, signature, nodes, before, after, **fields):
    graphs = around(wanted, signature, nodes, **fields)
    assert list(map(brief, graphs)) == [textwrap.dedent(text).strip() for text in (before, after)]


def result(wanted, signature, nodes, **fields):
    return brief(around(wanted, signature, nodes, **fields)[1])


def leaves_alone(wanted, signature, nodes, **fields):
    before, after = around(wanted, signature, nodes, **fields)
    return after is before
