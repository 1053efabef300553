"""Marks the convolutions in which even Winograd's rounding error would matter.

That kernel keeps each output's error small beside its window, and gives an exact 0 for a window of zeros. It cannot see
that an output is exactly 0 because its weights are, or that two outputs tie because their windows are equal. A function
with a pole or a jump turns the noise in those into a large error. A sum of many elements on the way, as in a product or
a norm, hides it.
"""

from collections.abc import Sequence
from dataclasses import replace

from kernelgen.ir.graphs import Control, Graph, Loop, ResultOf
from kernelgen.ir.nodes import Cleared, Concat, Contiguous, Map, Reduce, Scan, Scatter, Softmax, Take
from kernelgen.ir.products import Conv
from kernelgen.ir.rewriting import rewrite_chosen
from kernelgen.ir.tensors import Tensor, TensorView, in_order
from kernelgen.passes.options import PassOptions

# The functions with a pole or a jump, each with the arguments in which it has that.
_SENSITIVE = {
    **dict.fromkeys(("sqrt", "log", "power", "pow", "floor", "ceil", "round", "saturate", "bitcast"), (0,)),
    **dict.fromkeys(("less", "at_most", "equal", "mod", "remainder"), (0, 1)),
    "div": (1,),
}
_TRANSPARENT = (Map, TensorView, Take, Concat, Scatter, Reduce, Scan, Softmax, Cleared, Contiguous)


def mark_exact_convolutions(graph: Graph, options: PassOptions) -> Graph:
    sensitive: list[Tensor] = []
    carried: dict[Tensor, Sequence[Tensor]] = {}  # what a loop's parameter may hold
    for x in graph.all_tensors():
        match x:
            case Map("cast", arguments) if not x.is_float:
                sensitive += arguments
            case Map(function, arguments):
                sensitive += [arguments[place] for place in _SENSITIVE.get(function, ())]
            case Loop(initial, body):
                for parameter, *values in zip(body.inputs, initial, body.results, strict=False):
                    carried[parameter] = values
    reaching = in_order(sensitive, lambda x: carried.get(x) or _sources(x))
    return rewrite_chosen(graph, {x: _marked for x in reaching if isinstance(x, Conv)})


def _sources(x: Tensor) -> Sequence[Tensor]:
    """The tensors whose single elements may show in this one's."""
    match x:
        case ResultOf(Loop(initial, body), index):
            return [*initial[index : index + 1], body.results[index]]
        case ResultOf(Control(bodies=bodies), index):
            return [body.results[index] for body in bodies]
        case Reduce("add") | Scan("add"):
            return ()
    return x.operands if isinstance(x, _TRANSPARENT) else ()


def _marked(x: Conv) -> Tensor:
    return x.builder.add(replace(x, is_exact=True))
