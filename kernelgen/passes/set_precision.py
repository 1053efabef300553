"""Gives each product the level that the config's `precision` and `mix` ask for, unless it must stay in f32."""

from dataclasses import replace
from functools import partial

from kernelgen.ir.graphs import Graph
from kernelgen.ir.products import Product
from kernelgen.ir.rewriting import Rule, rewrite_chosen
from kernelgen.ir.tensors import Tensor
from kernelgen.passes.delicate import delicate_products
from kernelgen.passes.options import PassOptions


def set_precision(graph: Graph, options: PassOptions) -> Graph:
    """A product of constants runs once, at load, so it keeps f32."""
    if options.precision == "highest" and not options.levels:
        return graph
    reasons = delicate_products(graph, options.classical)
    rules: dict[Tensor, Rule] = {}
    for x in graph.all_tensors():
        level = options.levels.get(x.node, options.precision)
        if not isinstance(x, Product) or x.constant or level == "highest":
            continue
        if x not in reasons:
            rules[x] = partial(_at_level, level=level)
        elif x.is_float:
            graph.builder.remarks.append((x.node, "precision", f"kept in f32: {reasons[x]}"))
    return rewrite_chosen(graph, rules)


def _at_level(x: Product, level: str) -> Tensor:
    return x.builder.add(replace(x, precision=level))
