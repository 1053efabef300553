"""Branches, loops, sequences and optionals."""

import numpy as np
from onnx import TensorProto, helper

from support.graphs import Net, tensor_type
from support.operators.draw import generator


@generator("If")
def if_(d):
    x = d.constant(d.tensor(d.shape(2)))
    forms = (
        lambda net: net.Neg(x),
        lambda net: net.Concat(x, x, axis=0),
        lambda net: net.Transpose(x),
        lambda net: net.Flatten(x),
        lambda net: net.ReduceSum(net.Sigmoid(x), keepdims=0),
    )
    bodies = {name: Net(prefix=name) for name in ("then_branch", "else_branch")}
    graphs = {name: body.graph(d.pick(*forms)(body)) for name, body in bodies.items()}
    return d.apply(d.tensor(d.pick([], [1]), np.bool_), **graphs)


@generator("Loop")
def loop(d):
    x, body = d.tensor(d.shape(1, 2), extreme=False), Net(prefix="body")
    turn, going = body.input("turn", [], np.int64), body.input("going", [], bool)
    state = body.input("state", [None] * x.ndim)
    last = d.constant(d.uniform([], 0, 4))
    count = d.maybe(np.array(d.between(d.pick(-1, 1, 1), 5, 0.7)), 0.7)
    stops = count is None or d.chance()
    again = body.Less(body.Cast(turn, to=TensorProto.FLOAT), last) if stops else body.Identity(going)
    following = body.Concat(state, state, axis=0) if d.chance() else body.Tanh(state)
    outputs = [again, following, body.ReduceMax(state, keepdims=0)][: d.number(2, 3)]
    return d.apply(count, d.maybe(d.tensor([], np.bool_)), x, body=body.graph(*outputs), outputs=len(outputs) - 1)


@generator("Scan")
def scan(d):
    body, width, length, count = Net(prefix="body"), d.size(), d.size(), d.number(1, 2)
    total = body.Tanh(body.Sum(*(body.input(f"part{i}", [None]) for i in range(count + 1))))
    options = {"body": body.graph(total, body.Neg(total)), "num_scan_inputs": count}
    directions = d.maybe(d.numbers(count, 0, 1))
    axes = d.maybe([d.axis(2) for _ in range(count)])
    scanned = (np.moveaxis(d.uniform([length, width], -1, 1), 0, axis).copy() for axis in axes or [0] * count)
    options |= {"scan_input_axes": axes, "scan_input_directions": directions}
    options |= {"scan_output_axes": d.maybe([d.axis(2)]), "scan_output_directions": d.maybe([d.number(0, 1)])}
    return d.apply(d.uniform([width], -1, 1), *scanned, **options, outputs=2)


@generator("Optional", "OptionalGetElement", "OptionalHasElement")
def optional(d):
    x = d.tensor(d.shape())
    if d.op != "OptionalGetElement" and d.chance():
        return [d.OptionalHasElement(d.Optional(type=helper.make_tensor_type_proto(TensorProto.FLOAT, None)))]
    given = x if d.opset >= 18 and d.op != "Optional" and d.chance() else d.Optional(x)
    return [d.OptionalHasElement(given), d.OptionalGetElement(given)]


@generator(
    "ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert",
    "SequenceLength",
)  # fmt: skip
def sequence(d):
    shape, dtype, count = d.shape(1, 3), d.pick(np.float32, np.int64, np.bool_), d.number(1, 3)
    new_axis = d.flag()
    axis = d.axis(len(shape) + bool(new_axis))

    def item():
        sizes = list(shape)
        if not new_axis:
            sizes[axis] = d.size()
        return d.tensor(sizes, dtype)

    def position(low, high):
        return np.array(d.between(low, high), d.pick(np.int32, np.int64))

    if d.op == "SequenceEmpty":
        count, items = 1, d.SequenceInsert(d.SequenceEmpty(dtype=tensor_type(dtype)), item())
    else:
        items = d.SequenceConstruct(*(item() for _ in range(count)))
    items = d.SequenceInsert(items, item(), *[position(-count, count)] * d.number(0, 1))
    items = d.SequenceErase(items, *[position(-count - 1, count)] * d.number(0, 1))
    joined = d.ConcatFromSequence(items, axis=axis, **({} if new_axis is None else {"new_axis": new_axis}))
    return [joined, d.SequenceLength(items), d.SequenceAt(items, position(-count, count - 1))]


@generator("SplitToSequence")
def split_to_sequence(d):
    shape = d.shape(2)
    axis, lengths = d.maybe(d.axis(len(shape))), [d.size(0, 3), d.size(), d.size()]
    shape[axis or 0] = sum(lengths)
    split = d.pick(None, np.array(d.between(1, 3)), np.array(lengths))
    (items,) = d.apply(d.tensor(shape, d.dtype()), split, axis=axis, keepdims=d.flag())
    picked = (d.SequenceAt(items, np.array(position)) for position in (0, -1))
    return [d.SequenceLength(items), *picked, d.ConcatFromSequence(items, axis=(axis or 0) if split is not None else 0)]
