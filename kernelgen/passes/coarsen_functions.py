"""After a product of a lower precision, GELU, the logistic function, softmax and norms are no finer than it is.

`maths/coarse.py` has the functions, each with an error below that of a product at its level.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.polynomial import Polynomial

from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Map, Softmax
from kernelgen.ir.patterns import Add, Div, Mul
from kernelgen.ir.rewriting import Rule, rewrite_chosen
from kernelgen.ir.tensors import Tensor
from kernelgen.passes.options import PassOptions
from kernelgen.passes.rounded import rounded_tensors
from kernelgen.passes.use_reciprocals import by_reciprocal

_GRADES = {"high": "near", "medium": "rough", "low": "rough"}
_SLOPE = math.sqrt(2 / math.pi)
# GELU is x × (1 + gate(p(x))) / 2. For each gate: GELU's name, and the coefficients of p.
_GELUS = {"erf": ("gelu_erf", (0, math.sqrt(0.5))), "tanh": ("gelu_tanh", (0, _SLOPE, 0, 0.044715 * _SLOPE))}
_SPELLING = 1e-4  # the relative error with which people write those coefficients
_DEEPEST = 6  # of the operations that spell p


def coarsen_functions(graph: Graph, options: PassOptions) -> Graph:
    rules: dict[Tensor, Rule] = {}
    for x, level in rounded_tensors(graph).items():
        if x.dtype == "f32" and isinstance(x, Map | Softmax):
            rules[x] = partial(_coarsened, grade=_GRADES[level])
    return rewrite_chosen(graph, rules)


def _coarsened(x: Tensor, grade: str) -> Tensor | None:
    match x:
        case Softmax():
            return x.builder.add(replace(x, exp=f"{grade}_exp_of_negative"))
        case Map("logistic" | "gelu_erf" | "gelu_tanh" as function, (source,)):
            return source.apply(f"{grade}_{function}")
        case Mul():
            return _gelu(x, grade)
        case Div():
            return by_reciprocal(x)
    return None


def _gelu(product: Mul, grade: str) -> Tensor | None:
    """The product as one function, if it spells GELU with its three factors in any order."""
    factors = [product.first, *_factors(product.second)], [*_factors(product.first), product.second]
    for three in factors:
        others = [x for x in three if x.number != 0.5]
        if len(three) != 3 or len(others) != 2:
            continue
        for x, gate in (others, others[::-1]):
            if name := _gated_gelu(x, gate):
                return x.apply(f"{grade}_{name}")
    return None


def _factors(x: Tensor) -> Sequence[Tensor]:
    return x.arguments if isinstance(x, Mul) else [x]


def _gated_gelu(x: Tensor, gate: Tensor) -> str | None:
    """The name of the GELU that is x × gate / 2."""
    if not isinstance(gate, Add):
        return None
    for function, one in (gate.arguments, gate.arguments[::-1]):
        if one.number == 1 and isinstance(function, Map) and function.function in _GELUS:
            name, coefficients = _GELUS[function.function]
            found = _polynomial(function.first, x, _DEEPEST)
            if found is not None and len(found) == len(coefficients):
                return name if np.allclose(found.coef, coefficients, rtol=_SPELLING, atol=0) else None
    return None


def _polynomial(y: Tensor, x: Tensor, depth: int) -> Polynomial | None:
    """y as a polynomial in x, if it is one."""
    if y is x:
        return Polynomial([0, 1])
    if y.number is not None:
        return Polynomial([y.number]) if math.isfinite(y.number) else None
    if depth == 0 or not isinstance(y, Add | Mul):
        return None
    left, right = (_polynomial(each, x, depth - 1) for each in y.arguments)
    if left is None or right is None:
        return None
    return left + right if isinstance(y, Add) else left * right
