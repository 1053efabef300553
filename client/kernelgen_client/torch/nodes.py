"""Reads what a node of an ATen graph says about its result. Nothing here adds a guard to the trace."""

import math
import operator
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from kernelgen_client.torch.builder import Shape

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LARGE = 1009  # a size that no stride or padding makes 1


def example(node: Node) -> Any:
    """Return the node's traced result: a fake tensor, a number, or several."""
    return node.meta.get("val")


def formula(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def known(number: Any) -> Any:
    """Return a Python number, or None if the value may differ from call to call."""
    if not isinstance(number, SYMBOLIC):
        return number
    return None if formula(number).free_symbols else number.node.pytype(formula(number))


def shape_of(tensor: Tensor) -> Shape:
    return tuple(map(known, tensor.shape))


def bounds(size: torch.SymInt) -> tuple[int, int]:
    limits = size.node.shape_env.bound_sympy(formula(size))
    return int(max(limits.lower, 0)), int(min(limits.upper, 2**31 - 1))


def _sampled(size: Any) -> int:
    if not isinstance(size, torch.SymInt):
        return int(size)
    ranges = size.node.shape_env.var_to_range
    expression = formula(size)
    samples = {x: sympy.Integer(max(min(_LARGE, ranges[x].upper), ranges[x].lower)) for x in expression.free_symbols}
    return int(expression.xreplace(samples))


def memory_order(tensor: Tensor) -> list[int]:
    """Return the tensor's axes, from the outermost in memory to the innermost."""
    sizes = list(map(_sampled, tensor.shape))
    strides = list(map(_sampled, tensor.stride()))
    return sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1))


def is_dense(tensor: Tensor) -> bool:
    order = memory_order(tensor)
    sizes = [_sampled(tensor.shape[axis]) for axis in order]
    strides = [_sampled(tensor.stride(axis)) for axis in order]
    return 0 in sizes or all(size == 1 or strides[i] == math.prod(sizes[i + 1 :]) for i, size in enumerate(sizes))


def op_name(node: Node) -> str:
    """Return the op's name without its overload."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def innermost_module(node: Node) -> str:
    """Return the tracer's name for the module whose code made this node, or "" if there is none."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return str(stack[-1][0]) if stack else ""


def is_item(node: Node) -> bool:
    """True if the node picks one of an op's results."""
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    target = node.target
    return isinstance(target, torch._ops.OpOverload) and (
        target.is_view or target.__name__.startswith(("_unsafe_view", "unsafe_split"))
    )
