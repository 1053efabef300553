"""Translates ATen's ops to ONNX's. Each is translated by itself, since the graph compiler does all the fusing."""

import operator
from typing import Any

import torch

from kernelgen_client.torch.operators import indexing, layers, pointwise, reductions, shapes  # noqa: F401
from kernelgen_client.torch.operators.table import RULES, Rule

# Python's arithmetic on sizes. Each has at least one value among its operands.
SIZE_RULES: dict[Any, Rule] = {
    operator.add: lambda g, a, b: a + b,
    operator.sub: lambda g, a, b: a - b,
    operator.mul: lambda g, a, b: a * b,
    operator.neg: lambda g, a: -a,
    operator.mod: lambda g, a, b: g.cast(a, torch.int64).apply("Mod", b),
    operator.floordiv: RULES["floor_divide.default"],
    torch.sym_max: lambda g, a, b: g.cast(a, torch.int64).apply("Max", b),
    torch.sym_min: lambda g, a, b: g.cast(a, torch.int64).apply("Min", b),
    torch.sym_sum: lambda g, sizes: sum(sizes),
    torch.ops.aten.sym_size.int: lambda g, x, dim: x.size(dim),
    torch.ops.aten.sym_numel.default: lambda g, x: x.apply("Size", dtype=torch.int64),
}


def rule_for(target: Any) -> Rule | None:
    if not isinstance(target, torch._ops.OpOverload):
        return None
    return RULES.get(target.__name__ if target.namespace == "aten" else f"{target.namespace}::{target.__name__}")
