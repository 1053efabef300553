"""Resizing, grids, boxes and signals."""

import numpy as np

from support.operators.draw import generator

SCALES = (0.25, 0.3, 1 / 3, 0.5, 0.6, 2 / 3, 0.7, 0.9, 1, 1.1, 1.2, 1.3, 4 / 3, 1.5, 1.7, 2, 2, 2.5, 3)
COORDINATES = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]


@generator("Resize", "Upsample")
def resize(d):
    mode = d.pick(None, "nearest", "linear", "linear", *["cubic"] * (d.opset >= 11))
    rank = 2 if mode == "cubic" else d.pick(1, 2, 2, 3)
    shape = [d.size(1, 2), d.size(1, 3), *(d.size(1, 30 // rank + 5) for _ in range(rank))]
    dtype = d.pick(np.float32, np.float32, np.float32, np.float16, np.uint8, np.int8, np.int32)
    x = d.tensor(shape, dtype, extreme=mode in (None, "nearest") or np.dtype(dtype).itemsize == 1)
    allowed = [scale for scale in SCALES if scale >= 1 or d.op == "Resize"]
    factors = [allowed[d.between(0, len(allowed) - 1, 0.2 if d.opset >= 9 else 0)] for _ in range(rank)]
    if d.opset < 11:
        return d.apply(x, scales=np.float32([1, 1, *factors]), mode=mode)
    more = ["tf_half_pixel_for_nn"] if d.opset < 13 else ["half_pixel_symmetric"] if d.opset >= 19 else []
    coordinates = d.pick(None, *COORDINATES, *more)
    axes = d.maybe([axis + 2 if axis >= 0 else axis for axis in d.axes(rank, rank)]) if d.opset >= 18 else None
    kept = 0 if axes else 2
    options = {"mode": mode, "coordinate_transformation_mode": coordinates, "axes": axes}
    options["nearest_mode"] = d.pick(None, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    options["antialias"] = d.flag() if mode in ("linear", "cubic") else None
    options["exclude_outside"] = d.flag() if mode == "cubic" else None
    options |= {"cubic_coeff_a": d.maybe(-0.5), "extrapolation_value": d.maybe(7.0)}
    absent = np.float32([]) if d.opset < 13 else None
    roi = np.float32([*[0] * kept, *d.uniform([rank], -0.2, 0.4), *[1] * kept, *d.uniform([rank], 0.6, 1.2)])
    roi = roi if coordinates == "tf_crop_and_resize" else absent
    if d.chance():
        return d.apply(x, roi, np.float32([*[1] * kept, *factors]), **options)
    policy = d.pick(None, "stretch", "not_larger", "not_smaller") if axes else None
    sizes = [*shape[:kept], *(d.between(1, 20) for _ in range(rank))]
    return d.apply(x, roi, absent, sizes, **options, keep_aspect_ratio_policy=policy)


@generator("GridSample")
def grid_sample(d):
    rank, batch, dtype = d.pick(2, 2, 3) if d.opset >= 20 else 2, d.size(1, 2), d.dtype(kinds="f")
    modes = ["linear", "cubic"] if d.opset >= 20 else ["bilinear", "bicubic"]
    x = d.tensor([batch, d.size(1, 3), *(d.size(1, 7) for _ in range(rank))], dtype, extreme=False)
    grid = d.uniform([batch, *d.shape(rank, rank), rank], -d.pick(1, 1.5, 6), 1.5, dtype)
    grid = (grid * 4).round() / 4 if d.values == "ties" else grid
    mode, padding = d.pick(None, "nearest", *modes[: 4 - rank]), d.pick(None, "zeros", "border", "reflection")
    return d.apply(x, grid, mode=mode, padding_mode=padding, align_corners=d.flag())


@generator("AffineGrid")
def affine_grid(d):
    rank, batch = d.number(2, 3), d.size()
    return d.apply(d.uniform([batch, rank, rank + 1], -2, 2), [batch, 3, *d.shape(rank, rank)], align_corners=d.flag())


@generator("RoiAlign")
def roi_align(d):
    x = d.tensor([d.size(1, 3), d.size(1, 3), d.size(1, 12), d.size(1, 12)], d.dtype(), extreme=False)
    count = d.size(d.pick(0, 1, 1), 5)
    corners = d.uniform([count, 2], -2, 9, x.dtype)
    rois = np.concatenate([corners, corners + d.uniform([count, 2], 0, 9, x.dtype)], 1)
    options = {name: d.maybe(d.number(1, 3)) for name in ("output_height", "output_width", "sampling_ratio")}
    options |= {"mode": d.pick(None, "avg", "max"), "spatial_scale": d.maybe(0.5)}
    options["coordinate_transformation_mode"] = d.pick(None, "half_pixel", "output_half_pixel")
    return d.apply(x, rois, d.integers([count], 0, len(x) - 1), **options)


@generator("NonMaxSuppression")
def suppress(d):
    batch, count, centred = d.size(1, 2), d.size(d.pick(0, 1, 1), 40), d.flag()
    boxes, scores = d.tensor([batch, count, 4], extreme=False), d.tensor([batch, d.size(1, 3), count], extreme=False)
    limits = (
        np.array([d.pick(0, 3, 100, 2**63 - 1)]),
        np.float32([d.pick(0, 0.25, 0.5, 1)]),
        np.float32([d.pick(0, -1)]),
    )
    return d.apply(
        abs(boxes) if centred else boxes, scores, *(d.maybe(x, 0.8) for x in limits), center_point_box=centred
    )


@generator("BlackmanWindow", "HammingWindow", "HannWindow")
def window(d):
    size = np.array(d.between(2, 40, 0.5), d.dtype())
    return d.apply(size, periodic=d.flag(), output_datatype=d.pick(None, 1, 11), alpha=d.maybe(0.6), beta=d.maybe(0.4))


@generator("DFT")
def dft(d):
    shape, inverse, onesided = d.shape(2, 3), d.flag(), d.flag()
    parts = 2 if inverse and onesided else 1 if onesided else d.number(1, 2)
    x, axis = d.tensor([*shape, parts], d.dtype(), extreme=False), d.pick(None, 0, 1, -2)
    length = d.maybe(np.array(d.between(2, 70), d.dtype(1)), 0.4)
    return d.apply(x, length, axis=axis if axis is None else np.array(axis), inverse=inverse, onesided=onesided)


@generator("STFT")
def stft(d):
    frame, onesided, dtype = d.between(1, 20, 0.05), d.flag(), d.dtype()
    x = d.tensor([d.size(1, 2), frame + d.size(0, 30), d.number(1, 2) if onesided == 0 else 1], dtype, extreme=False)
    weights, length = d.weight([frame], dtype), np.array(frame)
    return d.apply(
        x, np.array(d.between(1, 9)), *d.pick((weights,), (None, length), (weights, length)), onesided=onesided
    )
