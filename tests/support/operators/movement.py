"""The operators that move, select or sort elements."""

import math

import numpy as np
from onnx import numpy_helper

from support.graphs import tensor_type
from support.operators.draw import TYPES, generator


def data(d, low=1, high=4, *, empty=True):
    d.is_elementwise = True
    return d.tensor(d.shape(low, high, empty=empty), d.dtype())


def resized(shape, axis, size):
    sizes = list(shape)
    sizes[axis] = size
    return sizes


@generator("NonZero", "Shape", "Size")
def measure(d):
    x = data(d, 1 if d.op == "NonZero" else 0)
    return d.apply(x, start=d.maybe(d.number(-5, 5)), end=d.maybe(d.number(-5, 5)))


@generator("Transpose")
def transpose(d):
    x = data(d, 1, 5)
    return d.apply(x, perm=d.maybe([axis % x.ndim for axis in d.axes(x.ndim, x.ndim)], 0.8))


@generator("Flatten")
def flatten(d):
    x = data(d)
    return d.apply(x, axis=d.pick(None, x.ndim, d.axis(x.ndim), d.axis(x.ndim)))


@generator("Reshape")
def reshape(d):
    x, allowzero = data(d, 0), d.flag() if d.opset >= 14 else None
    order, cuts = d.axes(x.ndim, x.ndim), sorted(d.numbers(d.number(0, 3), 0, x.ndim))
    shape = [math.prod(x.shape[axis] for axis in order[a:b]) for a, b in zip([0, *cuts], [*cuts, x.ndim], strict=True)]
    place, copies = d.between(0, 2 * len(shape)), d.chance()
    if place < len(shape) and x.size:
        shape[place] = -1
    if copies and not allowzero:
        shape = [0 if x.shape[axis : axis + 1] == (size,) else size for axis, size in enumerate(shape)]
    return d.apply(x, shape, allowzero=allowzero)


@generator("Squeeze")
def squeeze(d):
    shape = d.shape(empty=True)
    axes = d.axes(len(shape))
    for axis in axes:
        shape[axis] = 1
    return d.apply(d.tensor(shape, d.dtype()), axes=d.pick(None, axes, axes, axes, []))


@generator("Unsqueeze")
def unsqueeze(d):
    x, count = data(d, 0, 3), d.number(1, 2)
    return d.apply(x, axes=d.axes(x.ndim + count, count))


@generator("Expand")
def expand(d):
    shape = d.shape(0, empty=True)
    return d.apply(d.tensor(d.broadcasting(shape), d.dtype()), shape=d.broadcasting(shape))


@generator("Tile")
def tile(d):
    x = data(d, 1, 3)
    return d.apply(x, [d.between(d.pick(0, 1, 1), 3) for _ in x.shape])


@generator("ConstantOfShape")
def constant_of_shape(d):
    value = numpy_helper.from_array(np.array([d.pick(0, 1, 77)]).astype(d.pick(*TYPES.values())))
    return d.apply(input=d.shape(0, empty=True), value=d.maybe(value))


@generator("EyeLike", "Trilu")
def diagonals(d):
    if d.op == "EyeLike":
        return d.apply(data(d, 2, 2), k=d.maybe(d.number(-5, 5)), dtype=d.pick(None, 1, 6, 7, 11))
    k = d.pick(None, d.integers([], -5, 5), d.integers([], -5, 5), np.array(d.pick(2**40, -(2**40))))
    return d.apply(data(d, 2), k, upper=d.flag())


@generator("Concat")
def concat(d):
    x = data(d)
    axis = d.axis(x.ndim)
    others = (d.tensor(resized(x.shape, axis, d.size(0, 5)), x.dtype) for _ in range(d.number(0, 3)))
    return d.apply(x, *others, axis=axis)


@generator("Split")
def split(d):
    shape, count = d.shape(), d.number(1, 3)
    axis = d.maybe(d.axis(len(shape)))
    lengths = [d.size(0, 5) for _ in range(count)] if d.opset >= 13 else d.numbers(count, 0, 5)
    if d.chance():
        return d.apply(
            d.tensor(resized(shape, axis or 0, sum(lengths)), d.dtype()), axis=axis, split=lengths, outputs=count
        )
    size = count * d.size(3, 5) - (d.between(0, count - 1) if d.opset >= 18 else 0)
    return d.apply(d.tensor(resized(shape, axis or 0, size), d.dtype()), axis=axis, num_outputs=count, outputs=count)


@generator("Slice")
def slice_(d):
    x = data(d)
    axes = d.maybe(d.axes(x.ndim), 0.8)
    count, dtype = len(axes or x.shape), d.dtype(1) if d.opset >= 10 else np.int64
    most = np.iinfo(dtype).max

    def place():
        return d.pick(most, -most - 1, *[d.between(-7, 7, 0.25 if d.opset >= 10 else 0)] * 4)

    lists = {name: [place() for _ in range(count)] for name in ("starts", "ends")}
    lists |= {"axes": axes, "steps": d.maybe([d.pick(1, 2, 3, -1, -1, -2, most, -most) for _ in range(count)])}
    return d.apply(x, **{name: values and np.array(values, dtype) for name, values in lists.items()})


@generator("Pad")
def pad(d):
    mode = d.pick(None, "constant", "edge", "reflect", *["wrap"] * (d.opset >= 19))
    x = data(d, empty=mode in (None, "constant"))
    axes = d.maybe(d.axes(x.ndim)) if d.opset >= 18 else None
    low = d.pick(0, 0, -2)
    pads = [d.between(low, 4, 0.2 if d.opset >= 11 else 0) for _ in 2 * (axes or x.shape)]
    value = d.maybe(d.tensor([], x.dtype))
    return d.apply(
        x, pads=pads, mode=mode, value=d.maybe(1.5), constant_value=value, axes=axes and np.array(axes, d.dtype(3))
    )


@generator("CenterCropPad")
def center_crop_pad(d):
    x = data(d, empty=False)
    axes = d.maybe(d.axes(x.ndim))
    return d.apply(x, np.array([d.between(1, 6) for _ in axes or x.shape], d.dtype(1)), axes=axes)


@generator("DepthToSpace", "SpaceToDepth")
def blocks(d):
    (batch, channels, height, width), block = d.shape(4, 4), d.number(1, 3)
    sizes = (
        [channels * block**2, height, width] if d.op == "DepthToSpace" else [channels, height * block, width * block]
    )
    return d.apply(d.tensor([batch, *sizes], d.dtype()), blocksize=block, mode=d.pick(None, "DCR", "CRD"))


def indices(d, shape, size, dtype=np.int64):
    return d.integers(shape, -size if d.opset >= 11 else 0, size - 1, dtype)


@generator("Gather")
def gather(d):
    x = data(d, empty=False)
    axis = d.maybe(d.axis(x.ndim))
    return d.apply(x, indices(d, d.shape(0, 2, empty=True), x.shape[axis or 0], d.dtype(1)), axis=axis)


def reduction(d):
    known = {16: ["add", "mul"], 18: ["min", "max"], 29: ["mean"]}
    return d.pick(None, "none", *(name for since, names in known.items() if d.opset >= since for name in names))


@generator("GatherElements", "Scatter", "ScatterElements")
def elements(d):
    shape, how = d.shape(), reduction(d)
    x, axis = d.tensor(shape, d.dtype(), extreme=how in (None, "none")), d.maybe(d.axis(len(shape)))
    sizes = resized([max(size - d.pick(0, 0, 1), 1) for size in shape], axis or 0, d.size(0, 6))
    index = indices(d, sizes, shape[axis or 0], d.dtype(1))
    return d.apply(x, index, updates=d.tensor(sizes, x.dtype, extreme=how != "mean"), axis=axis, reduction=how)


@generator("GatherND", "ScatterND")
def tuples(d):
    shape, how = d.shape(), reduction(d)
    x = d.tensor(shape, d.dtype(), extreme=how in (None, "none"))
    batch = d.number(0, x.ndim - 1) if "batch_dims" in d.schema.attributes else 0
    depth, outer = d.number(1, x.ndim - batch), [*shape[:batch], *d.shape(0, 2, empty=True)]
    index = np.stack([indices(d, outer, size) for size in shape[batch : batch + depth]], -1)
    updates = d.tensor([*outer, *shape[depth:]], x.dtype, extreme=how != "mean")
    return d.apply(x, index, updates=updates, batch_dims=batch or None, reduction=how)


@generator("TensorScatter")
def tensor_scatter(d):
    x, mode = data(d, 3, empty=False), d.pick(None, "linear", "circular")
    axis = d.maybe(d.number(1, x.ndim - 1))
    room = x.shape[axis or -2]
    length = d.between(1, room)
    starts = d.integers(x.shape[:1], 0, 3 * room if mode == "circular" else room - length)
    return d.apply(x, d.tensor(resized(x.shape, axis or -2, length), x.dtype), d.maybe(starts), axis=axis, mode=mode)


@generator("OneHot")
def one_hot(d):
    usual = (np.int64, np.int64, np.float32), (np.float32, np.float32, np.float32), (np.int32, np.float32, np.int32)
    types = d.pick(*usual, [d.dtype(place, "if") for place in range(3)])
    index = d.integers(d.shape(), -7 if d.opset >= 11 else 0, 7).astype(types[0])
    depth = np.full(d.pick([], [1]), d.between(1, 6), types[1])
    return d.apply(index, depth, d.tensor([2], types[2]), axis=d.maybe(d.axis(index.ndim + 1)))


@generator("ReverseSequence")
def reverse_sequence(d):
    x, batch = data(d, 2, empty=False), d.number(0, 1)
    return d.apply(x, d.integers([x.shape[batch]], 0, x.shape[1 - batch]), batch_axis=batch, time_axis=1 - batch)


@generator("Compress")
def compress(d):
    x = data(d)
    axis = d.maybe(d.axis(x.ndim))
    size = x.size if axis is None else x.shape[axis]
    return d.apply(x, d.tensor([max(size - d.pick(0, 0, 2), 0)], np.bool_), axis=axis)


@generator("TopK")
def top_k(d):
    x = data(d, empty=False)
    axis = d.maybe(d.axis(x.ndim))
    k = d.between(0, x.shape[-1 if axis is None else axis])
    return d.apply(x, K=[k], k=d.number(1, 2), axis=axis, largest=d.flag(), sorted=d.maybe(1), outputs=2)


@generator("Unique")
def unique(d):
    x = data(d, 1, 3, empty=False)
    return d.apply(x, axis=d.maybe(d.axis(x.ndim)), sorted=d.flag(), outputs=d.number(1, 4))


@generator("Pack", "Unpack")
def packing(d):
    shape, word = d.shape(1, 3), d.pick(np.uint8, np.uint32)
    radix, group = d.pick((2 ** d.number(1, 8), None), (d.pick(3, 5, 200), d.number(1, 5)))
    axis = d.maybe(d.axis(len(shape)))
    options = {"radix": radix, "group_size": group} if group else {"bits": radix.bit_length() - 1}
    codes, options = d.integers(shape, 0, radix - 1, np.uint8), options | {"axis": axis}
    if d.op == "Pack":
        return d.apply(codes, output_type=tensor_type(word), **options)
    words = d.Pack(codes, output_type=tensor_type(word), **{name: x for name, x in options.items() if x is not None})
    return d.apply(words, np.array(shape[-1 if axis is None else axis]), **options)
