"""ONNX's operators as short translations into primitives. One that is not in the table runs by its function body."""

from collections.abc import Mapping, Sequence

from kernelgen.config.base import quoted
from kernelgen.config.graph import Node
from kernelgen.graph.operators import (  # noqa: F401  (each adds to the table)
    activations,
    attention,
    declaring,
    elementwise,
    flow,
    images,
    indexing,
    linear,
    microsoft,
    ml,
    ordering,
    pytorch,
    quantised,
    randomness,
    recurrent,
    reductions,
    sampling,
    schemas,
    sequences,
    shapes,
    signals,
)
from kernelgen.graph.operators.call import OPERATORS, Call, Item
from kernelgen.ir.errors import Refused

LEFT_OUT = ("SequenceMap",)  # although they have a function body


def refusal(node: Node, opsets: Mapping[str, int]) -> str | None:
    """Says why no node of this operator can be built, or gives None if some can."""
    op = quoted(node.op)[1:-1]
    opset = node.opsets(opsets).get("", 0)
    if node.domain == f"{microsoft.DOMAIN}.nchwc":
        return "ONNX Runtime laid it out for one kind of CPU; use the original, or one saved with ORT_ENABLE_EXTENDED"
    if node.domain:
        is_known = f"{node.domain}.{node.op}" in OPERATORS
        return None if is_known else f"{op} of the domain {quoted(node.domain)} is not supported"
    if not (schemas.OLDEST_OPSET <= opset <= schemas.NEWEST_OPSET or schemas.is_as_in_oldest(node.op, opset)):
        return f"opset {opset} is not supported, only {schemas.OLDEST_OPSET} to {schemas.NEWEST_OPSET}"
    schema = schemas.find(node.op, opset)
    if not schema:
        return None if node.op in microsoft.IN_ONNX_DOMAIN else f"ONNX has no operator {op} in opset {opset}"
    is_known = node.op in OPERATORS or (schemas.has_body(schema) and node.op not in LEFT_OUT)
    return None if is_known else f"{op} is not supported"


def translate(call: Call, inputs: Sequence[Item]) -> Sequence[Item]:
    node = call.node
    if reason := refusal(node, call.opsets):
        raise Refused(reason)
    try:
        if node.domain in ("", pytorch.DOMAIN) and (schema := schemas.find(node.op, call.opset)):
            schemas.check_inputs(schema, node.inputs, inputs)
            call.attributes = schemas.attributes_of(node, call.opset)
            function = OPERATORS.get(f"{node.domain}.{node.op}".removeprefix("."))
        elif node.domain == ml.DOMAIN:
            inputs = declaring.prepare(call, ml.SCHEMAS[node.op], inputs, ml.IN_A_CONFIG)
            function = ml.SCHEMAS[node.op].translate
        else:
            inputs = declaring.prepare(call, microsoft.SCHEMAS[node.op], inputs)
            function = OPERATORS[f"{microsoft.DOMAIN}.{node.op}"]
        results = function(call, *inputs) if function else NotImplemented
        if results is NotImplemented:
            if node.domain:
                raise Refused("it is not supported for f64")
            return _by_body(call, inputs)
    except (ValueError, IndexError, ArithmeticError) as error:
        # The translations take for granted what ONNX requires, such as a rank, the length of a list or a divisor that
        # is not 0. Any other exception, such as a TypeError, is a fault of the translation and not of the model.
        shapes_given = ", ".join(map(repr, inputs[:6]))
        raise Refused(f"its attributes and its inputs {shapes_given} do not fit together") from error
    return results if isinstance(results, tuple) else [results]


def _by_body(call: Call, inputs: Sequence[Item]) -> list[Item]:
    body, opset = schemas.body_of(call.node, call.attributes, inputs, call.opset)
    padded = [inputs[place] if place < len(inputs) else None for place in range(len(body.inputs))]
    results = iter(call.run(body, padded, {"": opset}))
    return [next(results, None) if name else None for name in call.node.outputs]
