"""Ops that make a detector's boxes: from anchors, and from what the network predicts about them.

A box is [left, top, right, bottom]. Where it counts pixels, its last row and column belong to it, so it is one wider
and one taller than the difference of its edges. Paddle calls that "not normalized", or "pixel_offset".
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opstep.runtime.dialects.paddle.kernels.declare import op
from opstep.runtime.ops.declarations import Semantics
from opstep.runtime.primitives.activations import logistic
from opstep.runtime.primitives.arrays import arange, astype, beside, check_fits, choose, dtype_of, full, namespace
from opstep.runtime.values.device import Array, HostArray
from opstep.runtime.values.lod import Lod
from opstep.runtime.values.tensor import Value, format_shape, lod_of

_SAME_RATIO = 1e-6
"""Paddle takes aspect ratios that are this close for one."""


@op(
    "paddle.prior_box(Input, Image) -> Boxes, Variances",
    "pd_op.prior_box(input, image) -> out, var",
    means=Semantics(family="shape", roles={"data": (), "like": ("Input", "input")}),
    raw=True,
    lod=None,
)
def prior_box(
    features: Array,
    image: Array,
    *,
    min_sizes: Sequence[float],
    max_sizes: Sequence[float] = (),
    aspect_ratios: Sequence[float] = (),
    variances: Sequence[float] = (),
    flip: bool = True,
    clip: bool = True,
    step_w: float = 0,
    step_h: float = 0,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> tuple[HostArray, HostArray]:
    if features.ndim != 4 or image.ndim != 4 or len(variances) != 4:
        raise ValueError("the feature map and the image must have rank 4, and there must be 4 variances")
    if max_sizes and len(max_sizes) != len(min_sizes):
        raise ValueError(f"there are {len(min_sizes)} min_sizes but {len(max_sizes)} max_sizes")
    sizes = []
    for index, side in enumerate(min_sizes):
        shaped = [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in _all_ratios(aspect_ratios, flip)]
        larger = [(math.sqrt(side * max_sizes[index]),) * 2] if max_sizes else []
        sizes += [shaped[0], *larger, *shaped[1:]] if min_max_aspect_ratios_order else [*shaped, *larger]
    (rows, columns), (height, width) = features.shape[2:], image.shape[2:]
    check_fits(None, (rows, columns, len(sizes), 4), np.float64)
    if not step_w or not step_h:
        step_w, step_h = width / max(columns, 1), height / max(rows, 1)
    grid = np.meshgrid((np.arange(columns) + offset) * step_w, (np.arange(rows) + offset) * step_h)
    centres, halves = np.stack(grid, axis=-1)[:, :, None], np.reshape(sizes, (-1, 2)) / 2
    boxes = np.concatenate([centres - halves, centres + halves], axis=-1) / [width, height, width, height]
    if clip:
        boxes = boxes.clip(0, 1)
    return boxes.astype(dtype_of(features)), np.broadcast_to(variances, boxes.shape).astype(dtype_of(features))


def _all_ratios(given: Sequence[float], flip: bool) -> list[float]:
    ratios = [1.0]
    for ratio in given:
        if ratio <= 0:
            raise ValueError(f"aspect_ratios must be positive, got {list(given)}")
        if all(abs(ratio - known) >= _SAME_RATIO for known in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    return ratios


def centres_and_sizes(boxes: Array, pixel: int) -> tuple[Array, Array]:
    """Two arrays whose last axis is [x, y]. `pixel` is 1 for boxes that count pixels, and else 0."""
    sizes = boxes[..., 2:] - boxes[..., :2] + pixel
    return boxes[..., :2] + sizes / 2, sizes


def decoded(priors: Array, deltas: Array, pixel: int) -> Array:
    """The boxes that lie at a shift from their priors, and whose sizes differ by a logarithm."""
    xp = namespace(deltas)
    centres, sizes = centres_and_sizes(priors, pixel)
    centres, halves = deltas[..., :2] * sizes + centres, xp.exp(deltas[..., 2:]) * sizes / 2
    return xp.concat([centres - halves, centres + halves - pixel], axis=-1)


def _target_lod(attrs: Mapping[str, Any], priors: Value, variances: Value, targets: Value) -> Lod:
    return lod_of(targets)


@op(
    "paddle.box_coder(PriorBox, PriorBoxVar?, TargetBox) -> OutputBox",
    "pd_op.box_coder(prior_box, prior_box_var?, target_box) -> output_box",
    means=Semantics(roles={"data": ("TargetBox", "target_box")}),
    lod=_target_lod,
)
def box_coder(
    priors: Array,
    variances: Array,
    targets: Array,
    *,
    code_type: str = "encode_center_size",
    box_normalized: bool = True,
    axis: int = 0,
    variance: Sequence[float] = (),
) -> Array:
    decoding = choose("code_type", code_type, {"encode_center_size": False, "decode_center_size": True})
    xp, pixel = namespace(targets), 0 if box_normalized else 1
    if priors.ndim != 2 or priors.shape[1] != 4 or (variances is not None and variances.shape != priors.shape):
        raise ValueError("the priors must be [count, 4], and their variances must have the same shape")
    if variances is None:
        variances = beside(targets, np.array([variance or (1, 1, 1, 1)], dtype_of(targets)))
    if not decoding:
        if targets.ndim != 2 or targets.shape[1] != 4:
            raise ValueError(f"the boxes to encode must be [count, 4], got {format_shape(targets.shape)}")
        check_fits(targets, (len(targets), *priors.shape))
        centres, sizes = centres_and_sizes(priors, pixel)
        starts, ends = targets[:, None, :2], targets[:, None, 2:]
        shifts, growth = ((starts + ends) / 2 - centres) / sizes, xp.log(xp.abs((ends - starts + pixel) / sizes))
        return xp.concat([shifts, growth], axis=-1) / variances
    prior_axis = choose("axis", axis, {0: 1, 1: 0})  # The attribute names the axis along which the priors repeat.
    if targets.ndim != 3 or (targets.shape[prior_axis], targets.shape[2]) != tuple(priors.shape):
        raise ValueError(
            f"the deltas must have rank 3, with one for each of {len(priors)} priors along axis {prior_axis}, "
            f"got {format_shape(targets.shape)}"
        )
    if prior_axis == 0:
        priors, variances = priors[:, None], variances[:, None]
    return decoded(priors, variances * targets, pixel)


@op(
    "paddle.yolo_box(X, ImgSize) -> Boxes, Scores",
    "pd_op.yolo_box(x, img_size) -> boxes, scores",
    means=Semantics(family="activation"),
    lod=None,
)
def yolo_box(
    x: Array,
    image_sizes: Array,
    *,
    anchors: Sequence[int] = (),
    class_num: int = 1,
    conf_thresh: float = 0.01,
    downsample_ratio: int = 32,
    clip_bbox: bool = True,
    scale_x_y: float = 1,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> tuple[Array, Array]:
    xp, dtype, count = namespace(x), dtype_of(x), len(anchors) // 2
    overlap_channels = count if iou_aware else 0
    channels = overlap_channels + count * (5 + class_num)
    if x.ndim != 4 or x.shape[1] != channels or tuple(image_sizes.shape) != (x.shape[0], 2):
        raise ValueError(
            f"for {count} anchors and {class_num} classes, the input must be [batch, {channels}, rows, columns], "
            "and the image sizes [batch, 2]"
        )
    batch, _, rows, columns = x.shape
    # From here on the axes are [batch, anchor, row, column, field], and a pair of fields is [x, y].
    fields = xp.moveaxis(x[:, overlap_channels:].reshape(batch, count, 5 + class_num, rows, columns), 2, -1)
    confidence = logistic(fields[..., 4:5])
    if iou_aware:
        overlap = logistic(x[:, :count, :, :, None])
        confidence = confidence ** (1 - iou_aware_factor) * overlap**iou_aware_factor
    image = astype(xp.flip(image_sizes, axis=1), dtype).reshape(batch, 1, 1, 1, 2)
    grid = beside(x, np.array([columns, rows], dtype))
    cells = astype(xp.stack(xp.meshgrid(arange(x, columns), arange(x, rows), indexing="xy"), axis=-1), dtype)
    centres = (cells + logistic(fields[..., :2]) * scale_x_y - (scale_x_y - 1) / 2) * image / grid
    anchor_sizes = beside(x, np.array(anchors, dtype).reshape(count, 1, 1, 2))
    halves = xp.exp(fields[..., 2:4]) * anchor_sizes * image / (grid * downsample_ratio) / 2
    starts, ends, zero = centres - halves, centres + halves, full(x, (), 0)
    if clip_bbox:  # Written as Paddle does, a NaN becomes the image's edge.
        starts, ends = xp.where(starts > 0, starts, zero), xp.where(ends < image - 1, ends, image - 1)
    doubtful = confidence < conf_thresh
    boxes = xp.where(doubtful, zero, xp.concat([starts, ends], axis=-1))
    scores = xp.where(doubtful, zero, confidence * logistic(fields[..., 5:]))
    return boxes.reshape(batch, count * rows * columns, 4), scores.reshape(batch, count * rows * columns, class_num)
