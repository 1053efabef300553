"""An activation that a product would round to bf16 is rounded by the step that produces it, and stored so.

The product then reads it in place, and half as many bytes move. Its other users, such as a residual sum, read the
rounded values too: they carry an error of that size already.
"""

from collections import defaultdict
from dataclasses import replace

from kernelgen.config import Operand
from kernelgen.config.precision import PRECISIONS, Precision
from kernelgen.graph.halves import before_widening
from kernelgen.hardware.dtypes import BF16
from kernelgen.hardware.targets import Target
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Map, Reduce
from kernelgen.ir.products import PLAIN, Contraction, Conv, MatMul, TiedRows
from kernelgen.ir.rewriting import Rule, rewrite_chosen
from kernelgen.ir.tensors import Tensor, TensorView
from kernelgen.passes.options import PassOptions
from kernelgen.passes.rounded import rounded_tensors
from kernelgen.schedules.arithmetic import Arithmetic

_COARSE: dict[str, Precision] = {level: level for level in PRECISIONS[PRECISIONS.index("medium") :]}


def round_at_source(graph: Graph, options: PassOptions) -> Graph:
    tied = {x.weights for x in graph.all_tensors() if isinstance(x, TiedRows)}  # their format depends on src's type
    readers = {x for x in graph.all_tensors() if _takes_bf16(x, options.target) and x.operands[1] not in tied}
    if not readers:
        return graph
    users: dict[Tensor, list[Tensor]] = defaultdict(list)
    for x in graph.all_tensors():
        if not isinstance(x, TensorView):
            for operand in x.operands:
                users[operand.base].append(x)
    results = {x.base for each in graph.with_bodies() for x in each.results}
    rules: dict[Tensor, Rule] = dict.fromkeys(readers, _reading_bf16)
    for x, level in rounded_tensors(graph).items():
        is_computed = x.dtype == "f32" and isinstance(x, Map | Reduce | Contraction) and x not in results
        others = [user for user in users[x] if user not in readers]
        widen_as_they_load = all(isinstance(user, Map | Reduce) for user in others)
        if level in _COARSE and is_computed and len(others) < len(users[x]) and widen_as_they_load:
            rules[x] = _stored_in_bf16
    return rewrite_chosen(graph, rules)


def _takes_bf16(x: Tensor, target: Target) -> bool:
    if not isinstance(x, MatMul | Conv) or x.precision not in _COARSE:
        return False
    if x.src.dtype != "f32" or not x.weights.constant or x.coding != PLAIN:
        return False
    if isinstance(x, Conv):
        k, n = x.weights.shape[1], x.weights.shape[0] // x.window.groups
    else:
        k, n = x.weights.shape[-2:]
    if not (isinstance(k, int) and isinstance(n, int)):
        return False
    weights = Operand.model_validate({"dtype": x.weights.dtype, "const": True})
    return Arithmetic.at_precision(_COARSE[x.precision], Operand(), weights, target, k, n).a == BF16


def _reading_bf16(x: Contraction) -> Tensor:
    narrow = before_widening(x.src)
    return x.builder.add(replace(x, src=narrow)) if narrow and narrow.dtype == "bf16" else x


def _stored_in_bf16(x: Tensor) -> Tensor:
    """A saturation rounds as a store does, with the target's instruction."""
    if isinstance(x, Contraction):
        x = _reading_bf16(x)
    return x.apply("saturate", dtype="bf16").to("f32")
