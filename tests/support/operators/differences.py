"""Where a result differs from ONNX Runtime's on purpose. docs/operators.md lists the same, in the same words."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from support.graphs import by_reference

KEPT = []


class Difference(NamedTuple):
    operators: list[str]
    applies: Callable  # to a case's attributes, and one call's inputs
    judge: Callable | None  # in ONNX Runtime's place, if there is one
    reason: str


def kept(operators, judge):
    """The function tells where the difference shows, and its docstring is the reason."""

    def register(applies):
        KEPT.append(Difference(operators.split(), applies, judge, " ".join(applies.__doc__.split())))
        return applies

    return register


def first(inputs):
    return next(iter(inputs.values()))


def reference(case, feeds, inputs, peer):
    return by_reference(case.model, feeds)


def with_the_limit(case, feeds, inputs, peer):
    return [np.where(first(inputs) == -np.inf, 0, y).astype(y.dtype) for y in peer(feeds)]


def is_same(attributes):
    return attributes.get("auto_pad", "").startswith("SAME")


def is_dilated(attributes):
    return max(attributes.get("dilations", [1])) > 1


def is_nearest(attributes):
    return attributes.get("mode", "nearest") == "nearest"


@kept("ArgMax ArgMin GlobalMaxPool ReduceLogSumExp ReduceMax ReduceMin", reference)
def nan_is_the_extreme(attributes, inputs):
    """A NaN is the extreme, as in PyTorch and ONNX's reference. ONNX Runtime keeps or drops it by its place."""
    return np.isnan(first(inputs)).any()


@kept("Hardmax MaxPool TopK Unique", None)
def nan_has_an_order(attributes, inputs):
    """`MaxPool` passes over a NaN, and the others take it for the largest. ONNX Runtime's result follows its place."""
    return np.isnan(first(inputs)).any()


@kept("GeGLU Gelu Mish", with_the_limit)
def minus_infinity(attributes, inputs):
    """In f32 and f16, −∞ gives 0, which is the function's limit. ONNX Runtime gives NaN."""
    return first(inputs).dtype != np.float64 and (first(inputs) == -np.inf).any()


@kept("GroupNormalization InstanceNormalization LayerNormalization", reference)
def large_offset(attributes, inputs):
    """A large offset costs no precision, since the mean is subtracted first."""
    return (abs(first(inputs)) > 100).any()


@kept("LRN", None)
def outlier(attributes, inputs):
    """A huge value affects its own windows alone. ONNX Runtime's running sum carries it into later channels."""
    return not (abs(first(inputs)) < 100).all()


@kept("AveragePool LpPool MaxPool", None)
def same_with_dilations(attributes, inputs):
    """`SAME` padding allows for dilations, as specified. ONNX Runtime leaves them out, and gives a smaller image."""
    return is_same(attributes) and is_dilated(attributes)


@kept("AveragePool Conv ConvInteger LpPool MaxPool QLinearConv", None)
def stride_far_beyond_the_window(attributes, inputs):
    """`SAME` padding is never negative, as in ONNX's shape inference. Where a stride exceeds the window by 2 or more,
    ONNX Runtime may skip the first elements, or fail."""
    taps = attributes.get("kernel_shape") or inputs.get("W", inputs.get("w")).shape[2:]
    return is_same(attributes) and (np.add(taps, 2) <= attributes.get("strides", 1)).any()


@kept("AveragePool LpPool MaxPool", None)
def valid_with_ceil_mode(attributes, inputs):
    """With `VALID`, `ceil_mode` adds no window, as specified."""
    return attributes.get("auto_pad") == "VALID" and attributes.get("ceil_mode")


@kept("AveragePool", None)
def dilated_overhang(attributes, inputs):
    """With `count_include_pad`, a dilated window counts what `ceil_mode` adds, as ONNX's own test demands."""
    return attributes.get("ceil_mode") and attributes.get("count_include_pad") and is_dilated(attributes)


@kept("ConvTranspose", None)
def stride_beyond_the_window(attributes, inputs):
    """`SAME` gives the size times the stride, as specified, also for a window that is shorter than the stride."""
    taps = np.array(inputs["W"].shape[2:])
    reach = (taps - 1) * attributes.get("dilations", 1) + 1 + attributes.get("output_padding", 0)
    return is_same(attributes) and (reach < attributes.get("strides", 1)).any()


@kept("Col2Im", reference)
def dilated_columns(attributes, inputs):
    """Dilations hold for images of one or three axes too, as in ONNX's reference. ONNX Runtime misplaces those."""
    return is_dilated(attributes) and len(inputs["block_shape"]) != 2


@kept("MatMulInteger QLinearMatMul", reference)
def empty_sums(attributes, inputs):
    """A sum of no terms is 0. ONNX Runtime leaves it unwritten."""
    return first(inputs).shape[-1] == 0


@kept("ReduceMean", reference)
def empty_mean(attributes, inputs):
    """The mean of no floats, which ONNX leaves undefined, is NaN as in PyTorch. ONNX Runtime gives 0."""
    return first(inputs).size == 0 and first(inputs).dtype.kind == "f"


@kept("LogSoftmax", None)
def infinite_logit(attributes, inputs):
    """A row with +∞ or NaN is all NaN, as in PyTorch. In f64, ONNX Runtime gives −∞ for its other elements."""
    return first(inputs).dtype == np.float64 and not (first(inputs) < np.inf).all()


@kept("Resize Upsample", reference)
def interpolated_integers(attributes, inputs):
    """Integers round to the nearest and saturate, as in ONNX's reference. ONNX Runtime truncates or wraps them."""
    return inputs["X"].dtype.kind != "f" and not is_nearest(attributes)


@kept("Resize", reference)
def negative_axes_with_a_policy(attributes, inputs):
    """`keep_aspect_ratio_policy` holds for negative axes too. ONNX Runtime leaves those as they are."""
    return attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch" and min(attributes["axes"]) < 0


@kept("Resize", None)
def ratio_on_an_edge(attributes, inputs):
    """With `sizes`, the scale is their exact ratio. ONNX Runtime rounds it to f32, and so may take the other
    neighbour of a place that is exactly on an edge."""
    if "sizes" not in inputs or not is_nearest(attributes):
        return False
    old = np.take(inputs["X"].shape, attributes.get("axes", range(inputs["X"].ndim)))
    for size, length in zip(old.tolist(), inputs["sizes"].tolist(), strict=True):
        halves = np.arange(2 * length, dtype=np.float32) / 2
        exact, rounded = halves.astype(float) * size / length, halves / (np.float32(length) / np.float32(size))
        if ((exact * 2 % 1 == 0) & (exact != rounded)).any():
            return True
    return False


@kept("Shrink", None)
def beyond_f32(attributes, inputs):
    """Large integers and f64 keep their precision. ONNX Runtime computes in f32."""
    return first(inputs).dtype != np.float32 and (abs(first(inputs).astype(float)) > 2**24).any()


@kept("Slice", reference)
def backwards_to_the_largest_end(attributes, inputs):
    """A backward slice that ends at the largest integer is empty, as specified. ONNX Runtime runs it to the start."""
    return "steps" in inputs and ((inputs["steps"] < 0) & (inputs["ends"] >= 2**31 - 1)).any()


@kept("SplitToSequence", reference)
def keepdims_with_a_split(attributes, inputs):
    """`keepdims` is ignored where `split` is given, as specified."""
    return "split" in inputs and attributes.get("keepdims") == 0


@kept("DFT", reference)
def real_inverse_of_a_length(attributes, inputs):
    """A real inverse of a given length is NumPy's `irfft`, as in ONNX's reference. ONNX Runtime's is not."""
    return attributes.get("inverse") and attributes.get("onesided") and "dft_length" in inputs


@kept("Bernoulli", reference)
def inverted_probability(attributes, inputs):
    """It gives 1 with the input's probability, as specified. ONNX Runtime gives 0 with it."""
    return True
