"""Tells a layer that rounds its operands the gains of the norm before it.

A transformer's few huge activations come from large gains, and would set the scale of all the others. The kernel moves
a part of each such gain into the weights as it packs them (`ops/product/balance.py`).
"""

from collections import defaultdict
from dataclasses import replace

from kernelgen.graph.halves import before_widening
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Reshape
from kernelgen.ir.patterns import Add, Cast, Div, Mul
from kernelgen.ir.products import PLAIN, PRODUCT_TYPES, MatMul, TiedRows
from kernelgen.ir.rewriting import Rule, rewrite_chosen
from kernelgen.ir.tensors import Tensor
from kernelgen.passes.options import PassOptions


def note_gains(graph: Graph, options: PassOptions) -> Graph:
    """Weights that several users share must still be packed once, so all of them need the same gains."""
    gains: dict[Tensor, dict[Tensor, Tensor | None]] = defaultdict(dict)  # by weights, and by their user
    for x in graph.all_tensors():
        if isinstance(x, MatMul | TiedRows):
            gains[x.weights][x] = _gains(x.src) if isinstance(x, MatMul) and _may_round(x) else None
    rules: dict[Tensor, Rule] = {}
    for users in gains.values():
        first, *others = set(users.values())
        if first and not others:
            rules |= dict.fromkeys(users, _noted)
    return rewrite_chosen(graph, rules)


def _may_round(x: MatMul) -> bool:
    has_floats = x.coding == PLAIN and x.weights.dtype in PRODUCT_TYPES
    return x.precision != "highest" and has_floats and x.weights.constant and x.weights.rank == 2


def _noted(x: MatMul) -> Tensor:
    return x.builder.add(replace(x, coding=x.coding._replace(src_gains=_gains(x.src))))


def _gains(x: Tensor) -> Tensor | None:
    """The constant `gains`, if x is normalised rows × gains, perhaps plus a bias."""
    match x:
        case Cast(source) | Reshape(source) if source.shape[-1:] == x.shape[-1:]:
            return _gains(source)
        case Add(first, second) if first.core.constant or second.core.constant:
            return _gains(second if first.core.constant else first)
        case Mul(first, second):
            rows, gains = (second, first.core) if first.core.constant else (first, second.core)
            is_by_column = gains.constant and gains.rank > 0 and gains.count == gains.shape[-1] == x.shape[-1]
            if is_by_column and gains.dtype in PRODUCT_TYPES and _is_normalised(rows):
                return before_widening(gains) or gains
    return None


def _is_normalised(x: Tensor) -> bool:
    """Whether each row is scaled by a number of its own."""
    match x:
        case Cast(source):
            return _is_normalised(source)
        case Mul() | Div():
            return any(not each.core.constant and each.core.shape[-1:] == (1,) for each in x.arguments)
    return False
